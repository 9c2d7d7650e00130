import dataclasses
import pathlib
import subprocess
import sys

import pytest

from tpuframe.data import DataConfig, SourceConfig
from tpuframe.errors import ConfigError
from tpuframe.objectives.span_corruption import Noise


@pytest.mark.parametrize(
    ("text", "inputs", "targets"), [(141, 128, 29), (568, 512, 114), (1137, 1024, 229)]
)
def test_span_corruption_lengths_are_those_of_t5(text, inputs, targets):
    assert Noise(0.15, 3).longest_text(inputs) == text
    assert DataConfig(input_length=inputs).lengths() == (inputs, targets)


@pytest.mark.parametrize(
    ("settings", "lengths"),
    [
        ({"objective": "seq2seq"}, (512, 256)),
        ({"objective": "seq2seq", "input_length": 64}, (64, 64)),
        ({"objective": "seq2seq", "input_length": 65536, "target_length": 1024}, (65536, 1024)),
        ({"objective": "prefix_lm"}, (512, 256)),
        ({"objective": "ul2"}, (512, 474)),
        ({"train": ["a", {"path": "b", "objective": "seq2seq"}]}, (512, 256)),
        ({"input_length": 2048}, (2048, 456)),
    ],
)
def test_lengths_need_no_data(settings, lengths):
    assert DataConfig(**settings).lengths() == lengths


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"target_length": 100}, "target_length: .*114"),
        ({"input_length": 1}, "input_length: must be at least 2"),
        ({"noise_density": 0}, "noise_density"),
        ({"mean_span_length": 0.5}, "mean_span_length"),
        ({"train": []}, "train: is empty"),
        ({"train": [{"path": "a", "weight": 0}]}, r"train\[0\].weight"),
        ({"train": [{"weight": 1}]}, r"train\[0\].path"),
        ({"delimiter": "comma"}, "delimiter"),
        ({"delimiter": '"'}, "delimiter"),
        ({"encoding": "utf-9"}, "encoding"),
        ({"encoding": "hex"}, "encoding"),
    ],
)
def test_bad_settings_name_their_key(settings, message):
    with pytest.raises(ConfigError, match=message):
        DataConfig(**settings)


def test_a_weighted_list_survives_being_saved():
    config = DataConfig(train=["a", {"path": ["b", "c"], "weight": 2, "prefix": "p: "}])
    assert DataConfig.from_mapping(config.to_mapping()) == config
    assert [(s.paths, s.weight, s.prefix) for s in config.sources(config.train)] == [
        (("a",), 1, ""),
        (("b", "c"), 2, "p: "),
    ]


def test_the_docs_list_every_key():
    page = (pathlib.Path(__file__).parents[2] / "docs" / "data.md").read_text()
    assert [f.name for f in dataclasses.fields(DataConfig) if f"`data.{f.name}`" not in page] == []
    assert [f.name for f in dataclasses.fields(SourceConfig) if f"`{f.name}`" not in page] == []


def test_the_config_imports_no_arrays_and_the_loader_no_jax():
    script = """
import sys
from tpuframe.data import DataConfig
assert "numpy" not in sys.modules
from tpuframe.data import EvalBatches, TrainingBatches
assert "jax" not in sys.modules
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
