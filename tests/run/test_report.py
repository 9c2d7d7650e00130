import json

import numpy as np
import pytest

from tpuframe.cli import main
from tpuframe.run.report import draw, read_curves

pytest.importorskip("matplotlib")


def write_run(folder, *lines, tail=""):
    folder.mkdir()
    (folder / "metrics.jsonl").write_text("".join(json.dumps(x) + "\n" for x in lines) + tail)
    return str(folder)


def test_each_metric_gets_a_panel_and_each_run_a_line(tmp_path, capsys):
    lines = {"step": 1, "learning_rate": 0.1, "loss": 5}, {"step": 2, "loss": None}
    a = write_run(tmp_path / "a", *lines, {"step": 2, "eval_loss": 4}, tail='{"step": 3, "lo')
    b = write_run(tmp_path / "b", {"step": 7, "loss": 3})
    panels = draw({run: read_curves(run) for run in (a, b)}).axes
    assert [panel.get_title() for panel in panels] == ["loss", "eval_loss", "learning_rate"]
    np.testing.assert_equal(panels[0].lines[0].get_xydata(), [[1, 5], [2, np.nan]])
    np.testing.assert_equal(panels[0].lines[1].get_xydata(), [[7, 3]])
    assert main(["report", a]) == 0
    assert capsys.readouterr().out == f"{a}/report.png\n"
    assert (tmp_path / "a/report.png").read_bytes().startswith(b"\x89PNG")
    for name in ("old.png", "old.svg", "old.pdf") * 2:
        assert main(["report", b, f"--out={tmp_path / name}"]) == 0
    (tmp_path / "mine.svg").write_text("<svg/>")
    assert main(["report", a, f"--out={tmp_path / 'mine.svg'}"]) == 2
    assert (tmp_path / "mine.svg").read_text() == "<svg/>"


def test_a_folder_that_is_no_run_is_named(tmp_path, capsys):
    assert main(["report", str(tmp_path / "nowhere")]) == 2
    assert "nowhere: there is no such folder" in capsys.readouterr().err
    assert main(["report", str(tmp_path)]) == 2
    assert "has no lines in metrics.jsonl" in capsys.readouterr().err
