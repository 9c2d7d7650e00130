"""ByT5's tokenizer, which needs no vocabulary file."""

from collections.abc import Sequence

import numpy as np

from tpuframe.data.config import BYTE_SENTINELS
from tpuframe.data.ragged import Ragged
from tpuframe.data.tokenizers.base import Tokenizer

_FIRST_BYTE = 3
_FIRST_SENTINEL = _FIRST_BYTE + 256


class ByteTokenizer(Tokenizer):
    """Three control ids, the 256 bytes of UTF-8, then the sentinels, numbered upwards."""

    kind = fingerprint = "bytes"
    vocab_size = _FIRST_SENTINEL + BYTE_SENTINELS

    def __init__(self) -> None:
        super().__init__(range(_FIRST_SENTINEL, self.vocab_size))

    def _encode(self, texts: Sequence[str], threads: int) -> Ragged:
        encoded = [text.encode() for text in texts]
        ids = np.frombuffer(b"".join(encoded), np.uint8).astype(np.int32)
        ids += _FIRST_BYTE
        return Ragged.from_lengths(ids, [len(text) for text in encoded])

    def _decode(self, ids: list[int]) -> str:
        # A model's output, or a piece of a document, may stop in the middle of a character.
        return bytes(i - _FIRST_BYTE for i in ids if i >= _FIRST_BYTE).decode(errors="ignore")

    def _join(self, parts: list[str]) -> str:
        return "".join(parts)
