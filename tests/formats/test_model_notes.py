"""Version 1 of an export's input format, and of a custom task's note on its text model."""

import json
import pathlib
import shutil

import numpy as np

from tests.pretrained.support import CASES
from tpuframe import load_pretrained
from tpuframe.run.loading import open_model

HERE = pathlib.Path(__file__).parent


def test_an_exports_input_format_applies(tmp_path):
    for part in (CASES / "no-sentinels/model", HERE / "v1_input_format"):
        shutil.copytree(part, tmp_path, dirs_exist_ok=True)
    (tmp_path / "generation_config.json").write_text('{"max_new_tokens": 160}')
    stored = json.loads((tmp_path / "tpuframe_input_format.json").read_text())["data"]
    config = open_model(str(tmp_path)).config
    assert {key: getattr(config.data, key) for key in stored} == stored
    assert (config.seed, config.tpu.mixed_precision) == (7, True)
    assert config.generate.max_new_tokens is None


def test_a_custom_tasks_run_opens_without_its_module(tmp_path):
    for part in (HERE / "v1/run", HERE / "v1_text_model"):
        shutil.copytree(part, tmp_path, dirs_exist_ok=True)
    (tmp_path / "config.yaml").write_text("task: gone:make_job")
    assert open_model(str(tmp_path)).config.data.prefix == "small: "
    tables = [load_pretrained(run).embedding.table[...] for run in (tmp_path, HERE / "v1/run")]
    np.testing.assert_array_equal(*tables)
