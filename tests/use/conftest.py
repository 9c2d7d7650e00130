import functools
import json

import pytest

from tests.use.support import BASE, KINDS, RECORDS, TRAINING, tpuframe


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """Gives the run of each kind, which is trained once. Its export lies beside it."""

    @functools.cache
    def run_of(kind):
        folder = tmp_path_factory.mktemp(kind)
        data = folder / "records.jsonl"
        data.write_text("".join(json.dumps(record) + "\n" for record in RECORDS))
        words = [f"model.pretrained={BASE}", f"data.train={data}", f"run_dir={folder}/run"]
        tpuframe("train", "finetune", *words, *TRAINING, *KINDS[kind])
        tpuframe("export", folder / "run", folder / "export")
        return folder / "run"

    return run_of
