import pytest

from tpuframe.data import load_tokenizer
from tpuframe.errors import DataError
from tpuframe.run import load_config
from tpuframe.tasks.text.vocabulary import fit_to_tokenizer, resolve_tokenizer


@pytest.mark.parametrize(("rows", "warns"), [(384, False), (512, False), (32128, True)])
def test_a_table_far_larger_than_the_tokenizer_is_reported(rows, warns, tmp_path, caplog):
    config = load_config("quickstart", [f"model.vocab_size={rows}", f"run_dir={tmp_path}"])
    assert fit_to_tokenizer(config, load_tokenizer("bytes")).model.vocab_size == rows
    assert ("set model.vocab_size=384" in caplog.text) == warns


def test_a_model_with_no_tokenizer_names_the_key(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(DataError, match="holds no tokenizer; set data.tokenizer"):
        resolve_tokenizer(None, str(tmp_path), None)
