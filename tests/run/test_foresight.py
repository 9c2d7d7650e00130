"""`plan` and `config` report what `train` would refuse."""

import pathlib

import pytest

from tpuframe.cli import main

PIECES = pathlib.Path(__file__).parents[1] / "formats/v1_lora/run/tokenizer/spiece.model"
SMALL = "model.num_encoder_layers=1", "model.num_decoder_layers=1", "data.input_length=16"
SLICE = "tpu.tpu_version=v5e", "tpu.num_cores=1"


@pytest.mark.parametrize(
    ("command", "override"),
    [
        ("plan", "model.vocab_size=128"),
        ("config", "model.vocab_size=128"),
        ("config", "data.prefix=a prefix that fills the row"),
        ("config", "data.tokenizer=no/such/file.model"),
        ("config", "optimizer.name=optax:nothing"),
    ],
)
def test_the_warning_is_trains_own_refusal(tmp_path, capsys, command, override):
    words = "quickstart", *SMALL, override, f"run_dir={tmp_path}/run"
    assert main(["train", *words]) == 2
    refusal = capsys.readouterr().err.partition("tpuframe: error: ")[2]
    assert main([command, *words, *SLICE]) == 0
    assert f"`tpuframe train` would refuse this config: {refusal}" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["plan", "config"])
def test_a_row_with_more_spans_than_sentinels_gets_no_warning(capsys, command):
    long_rows = f"data.tokenizer={PIECES}", "data.input_length=16384"
    assert main([command, "quickstart", *SMALL, "model.vocab_size=1024", *long_rows, *SLICE]) == 0
    assert "would refuse" not in capsys.readouterr().err


def test_a_sound_config_gets_no_warning(capsys):
    assert main(["config", "quickstart"]) == 0
    assert capsys.readouterr().err == ""
