"""`tpuframe data`, and the table of `tpuframe report`."""

import json
import sys

from tests.pretrained.support import tpuframe


def test_data_shows_rows_without_a_model_or_a_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pairs.csv").write_text("q,target\nwhy?,because\n")
    words = "data.train=pairs.csv", "data.input_template=Q: {q}", "data.prefix=> "
    printed, _ = tpuframe("data", "finetune", *words, "--rows", "17")
    assert "records    1\n" in printed and printed.count("\nrow ") == 17
    lines = "    input_ids (10 tokens): '> Q: why?</s>'", "    target_ids (8 tokens): 'because</s>'"
    assert printed.endswith("\n".join(["row 17", *lines, ""]))
    assert [path.name for path in tmp_path.iterdir()] == ["pairs.csv"]


def test_data_shows_each_example_of_a_packed_row(tmp_path):
    (tmp_path / "pairs.csv").write_text("input,target\nab,c\n")
    words = f"data.train={tmp_path}/pairs.csv", "data.pack=true", "data.input_length=6"
    printed, _ = tpuframe("data", "finetune", *words, "--rows", "1")
    assert printed.count("  example ") == printed.count("(3 tokens): 'ab</s>'") == 2


def test_data_shows_an_empty_target_and_the_overlap_with_held_out_data(tmp_path):
    (tmp_path / "train.csv").write_text("input,target\nab,\n")
    (tmp_path / "test.csv").write_text("input,target\nab,c\nd,e\n")
    words = f"data.train={tmp_path}", f"data.eval={tmp_path}"
    printed, _ = tpuframe("data", "finetune", *words, "--rows", "1")
    assert "1 of 2 eval inputs also occur in the training data" in printed
    assert printed.endswith("(3 tokens): 'ab</s>'\n    target_ids (1 token): '</s>'\n")


def test_data_shows_the_arrays_of_any_other_task():
    printed, _ = tpuframe("data", "examples/spiral.yaml", "--rows", "2")
    assert printed.count("    point: [") == printed.count("    arm: ") == 2


def write_run(folder, config, *lines):
    folder.mkdir()
    (folder / "config.yaml").write_text(f"run_dir: {folder}\nseed: 0\n{config}")
    (folder / "metrics.jsonl").write_text("".join(json.dumps(x) + "\n" for x in lines))


def test_report_compares_runs_without_matplotlib(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    lines = {"step": 1, "loss": 5, "learning_rate": 0.1}, {"step": 2, "loss": 4, "eval_loss": 4.5}
    write_run(tmp_path / "a", "optimizer: {learning_rate: 1e-3}\ndata: {prefix: 'x: '}", *lines)
    write_run(tmp_path / "b", "optimizer: {learning_rate: 0.01}", {"step": 7, "loss": None})
    assert tpuframe("report", "a", "b")[0].splitlines() == [
        "run  optimizer.learning_rate  data.prefix  step  loss  eval_loss",
        'a    0.001                    "x: "        2     4     4.5',
        "b    0.01                     -            7     nan   -",
    ]
    assert tpuframe("report", "b")[0] == "run  step  loss\nb    7     nan\n"
    assert not list(tmp_path.rglob("*.png"))
