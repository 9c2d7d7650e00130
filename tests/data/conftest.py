import pytest

from tpuframe.data.corpus import opening, prepared, streamed, tokens
from tpuframe.data.records import read_records
from tpuframe.data.tokenizers.training import train_tokenizer


@pytest.fixture
def everything_is_large(monkeypatch):
    """Sends small files down the paths that corpora too large to load take."""
    monkeypatch.setattr(opening, "SMALL_BYTES", 0)
    monkeypatch.setattr(prepared, "_MOST_TOKENS_LOADED", 0)
    monkeypatch.setattr(streamed, "_BLOCK_BYTES", 128)
    monkeypatch.setattr(streamed, "_LOOK_AHEAD", 8)
    monkeypatch.setattr(tokens, "_FILE_BLOCK_TOKENS", 128)


@pytest.fixture(scope="session")
def subwords():
    texts = (record["text"] for record in read_records("builtin:python_docs_eval", ["text"]))
    return train_tokenizer(texts, 300, max_sentences=1000, character_coverage=1.0)
