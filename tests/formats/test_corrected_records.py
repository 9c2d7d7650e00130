"""A run of an earlier release resumes where a correction has changed its records, and only there.

That release wrote v2_uncorrected. It took no notice of the card, and so trained on the test split.
"""

import json
import pathlib
import shutil

import pytest

from tests.tasks.text.test_fine_tuning import tpuframe
from tpuframe.data import DataConfig
from tpuframe.data.corrections import corrections_to_text

SAMPLE = pathlib.Path(__file__).with_name("v2_uncorrected")


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(SAMPLE, tmp_path / "sample"))


def add_a_record(path):
    with open(path, "a") as file:
        file.write('{"input": "one ant", "target": "two ants"}\n')


@pytest.mark.slow
def test_it_resumes_on_the_corrected_records_and_says_so_once():
    _, log = tpuframe("train", "sample.yaml", "train.steps=3")
    assert "resumes on the corrected records" in log and "set: other files" in log
    assert "taking the train split" in log and "1 of 2 eval inputs also occur" in log
    lines = pathlib.Path("run/metrics.jsonl").read_text().splitlines()
    assert sorted({json.loads(line)["step"] for line in lines}) == [1, 2, 3]
    add_a_record("set/cleaned.jsonl")
    _, log = tpuframe("train", "sample.yaml", "train.steps=4", status=2)
    assert "data.train was 6 records" in log and "corrected" not in log


@pytest.mark.slow
def test_a_change_that_no_correction_explains_is_still_refused():
    pathlib.Path("set/README.md").unlink()
    add_a_record("set/gold.jsonl")
    _, log = tpuframe("train", "sample.yaml", "train.steps=3", status=2)
    assert "data.train was 8 records" in log and "corrected" not in log


@pytest.mark.parametrize(
    ("files", "settings", "cause"),
    [
        ({"a.txt": "a\rb\nc\n"}, {}, "carriage return"),
        ({"a.csv": 'text, n\n" a ",1\n'}, {}, "trims"),
        ({"a.csv": 'text\n""\na\n'}, {}, "one empty cell"),
        ({"a.csv": 'text\r\n"a\r\nb"\r\n'}, {}, "line breaks"),
        ({"a.tsv": "text\tn\n" + "a" * 2**20 + '\t1\n"b\t2\n'}, {}, "quotes late"),
        ({"train.txt": "a", "holdout.txt": "b"}, {}, "other files"),
        ({"1/train.txt": "a", "2/train.txt": "b"}, {}, "other files"),
        (
            {"a.jsonl": '{"input": "a", "target": []}'},
            {"objective": "seq2seq", "skip_bad_records": True},
            "empty answer",
        ),
        ({"a.txt": "a"}, {"train": ["own", {"path": "own"}], "holdout": 0.1}, "mixture"),
        (
            {"train.csv": 'text\r\n"a, b\nc"\r\n', "dev.txt": "a\r\n", "b-train.txt": "a\r"},
            {},
            None,
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_correction_is_recognised(files, settings, cause):
    for name, text in files.items():
        pathlib.Path("own", name).parent.mkdir(parents=True, exist_ok=True)
        pathlib.Path("own", name).write_bytes(text.encode())
    found = list(corrections_to_text(DataConfig(**{"train": "own"} | settings)))
    assert [cause in text for text in found] == [True] if cause else found == []
