"""`eval`, `predict` and `export`, on a released run whose training data is gone."""

import json
import pathlib
import shutil

import numpy as np
import pytest

from tpuframe.cli import main
from tpuframe.errors import UserError
from tpuframe.run.loading import open_model

SAMPLE = pathlib.Path(__file__).parents[2] / "formats/v1_recommender"
ROWS = [json.loads(line) for line in (SAMPLE / "clicks.jsonl").read_text().splitlines()]


@pytest.fixture(autouse=True)
def run_alone(tmp_path, monkeypatch):
    shutil.copytree(SAMPLE / "run", tmp_path / "run")
    monkeypatch.chdir(tmp_path)
    write("rows.jsonl", ROWS)


def write(name, rows):
    pathlib.Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def read(name):
    return [json.loads(line) for line in pathlib.Path(name).read_text().splitlines()]


def scores_from_export(folder):
    tables, dense = np.load(f"{folder}/tables.npz"), np.load(f"{folder}/dense.npz")

    def linear(name, x):
        return x @ dense[f"{name}.kernel"] + dense[f"{name}.bias"]

    for row in ROWS:
        price = (row["price"] - dense["bottom.layers.0.mean"]) / dense["bottom.layers.0.spread"]
        tags = tables["tags"][row["tags"]].sum(0) / max(len(row["tags"]), 1)
        own = [tables["item"][row["item"]], tags, tables["user"][row["user"]]]
        vectors = np.array([*own, linear("bottom.layers.1.layers.0", price)])
        x = np.r_[vectors.ravel(), (vectors @ vectors.T)[np.triu_indices(4, 1)]]
        (logit,) = linear("top.layers.1", np.maximum(linear("top.layers.0", x), 0))
        yield 1 / (1 + np.exp(-logit))


def test_predict_eval_and_export_agree_at_any_batch_size(capsys):
    unlabelled = [{k: v for k, v in row.items() if k != "label"} | {"note": None} for row in ROWS]
    write("new.jsonl", unlabelled)
    assert main(["predict", "run", "new.jsonl", "--out", "out.jsonl"]) == 0
    results = read("out.jsonl")
    scores = np.array([result.pop("score") for result in results])
    assert results == unlabelled

    assert main(["export", "run", "exported"]) == 0
    np.testing.assert_allclose(scores, list(scores_from_export("exported")), atol=1e-6)

    capsys.readouterr()
    assert main(["eval", "run", "rows.jsonl", "--json", "train.global_batch_size=5"]) == 0
    clicked = np.array([row["label"] == 1 for row in ROWS])
    expected = {
        "loss": -np.log(np.where(clicked, scores, 1 - scores)).mean(),
        "auc": (np.sign(scores[clicked, None] - scores[~clicked]).mean() + 1) / 2,
        "examples": len(ROWS),
    }
    assert json.loads(capsys.readouterr().out) == pytest.approx(expected, abs=1e-6)


def test_an_id_with_no_row_is_named_or_gets_no_score(capsys):
    write("new.jsonl", [ROWS[0], ROWS[1] | {"user": 8}, ROWS[2]])
    assert main(["predict", "run", "new.jsonl"]) == 2
    assert "line 2: 'user' holds 8, not an id from 0 to 7" in capsys.readouterr().err
    assert (
        main(["predict", "run", "new.jsonl", "--out", "a.jsonl", "data.skip_bad_records=true"]) == 0
    )
    assert [result["score"] is None for result in read("a.jsonl")] == [False, True, False]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("predict run rows.jsonl --top 3", "omit --top"),
        ("predict run rows.jsonl --top 0", "at least 1"),
        ("eval run rows.jsonl --checkpoint 7", "no checkpoint of step 7"),
        ("eval run rows.jsonl model.top_mlp=[9]", "does not fit"),
        ("eval run rows.jsonl data.sparse_fields=[user,item]", "does not fit"),
        ("export run run", "is in use"),
        ("generate run --text a", "does not apply"),
    ],
)
def test_misuse_is_named(command, message, capsys):
    assert main(command.split()) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("option", [{"dtype": "bfloat16"}, {"adapter": True}])
def test_an_export_is_whole_and_in_float32(option):
    with pytest.raises(UserError, match="in float32; leave out --"):
        open_model("run").export("new", **option)
