"""The table that `tpuframe eval` prints."""

import types

from tpuframe import cli
from tpuframe.cli import model_arguments


def test_a_long_name_stays_apart_from_its_value(monkeypatch, capsys):
    metrics = {"cross_entropy": 6.214, "exact_match_squad": 12.5, "examples": 8}
    model = types.SimpleNamespace(evaluate=lambda file: (metrics, ""))
    monkeypatch.setattr(model_arguments, "open_model", lambda args: model)
    cli.main(["eval", "model", "file"])
    assert capsys.readouterr().out.splitlines() == [
        "cross_entropy     6.21400",
        "exact_match_squad 12.50",
        "examples          8",
    ]
