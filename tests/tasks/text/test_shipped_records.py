"""The commands, on data in the forms in which it is published."""

import json

import pytest

from tests.data.test_layouts import CASES
from tests.models.t5.tiny_checkpoints import write_checkpoint
from tests.tasks.text.test_file_jobs import EXACT
from tests.tasks.text.test_fine_tuning import TENSORS, tpuframe

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), TENSORS)


def test_generate_gives_one_output_for_each_line_and_counts_the_blank_ones(model, tmp_path):
    (tmp_path / "val.source").write_bytes((CASES / "val.source").read_bytes() + b" \n")
    out, template = tmp_path / "out.jsonl", "data.input_template={input} {hint?}"
    files = "--input", tmp_path / "val.source", "--out", out
    _, log = tpuframe("generate", model, *files, "--max-new-tokens=2", template, *EXACT)
    inputs = [json.loads(line)["input"] for line in out.read_text().splitlines()]
    assert inputs == ["Good morning.", "See you\rlater.", "Thank\u2028you.", " "]
    assert "1 of 4 inputs are blank" in log


def test_eval_reads_nested_squad(model):
    fields = "data.input_template={question}", "data.target_field=answers.text"
    nested = CASES / "dev-v1.1.json", "data.unnest=data.paragraphs.qas"
    out, _ = tpuframe("eval", model, *nested, *fields, "--json", *EXACT)
    assert json.loads(out)["examples"] == 2


def test_a_field_of_mixed_types_stops_a_parquet_job_before_it_starts(model, tmp_path):
    rows = [{"input": "a", "id": n} for n in [*range(5000), "last"]]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    out = tmp_path / "out.parquet"
    _, log = tpuframe("embed", model, tmp_path / "in.jsonl", "--out", out, *EXACT, status=2)
    assert "values of 'id'" in log and [x.name for x in tmp_path.iterdir()] == ["in.jsonl"]
