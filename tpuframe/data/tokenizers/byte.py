"""ByT5's tokenizer, which needs no vocabulary file."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from tpuframe.data.ragged import Ragged
from tpuframe.data.tokenizers.base import Tokenizer, any_of, as_ragged

CONTROL_TOKENS = ("<pad>", "</s>", "<unk>")

_FIRST_BYTE = len(CONTROL_TOKENS)
_FIRST_SENTINEL = _FIRST_BYTE + 256


class ByteTokenizer(Tokenizer):
    """Three control ids, the 256 bytes of UTF-8, then 125 sentinels, numbered upwards."""

    kind = fingerprint = "bytes"
    vocab_size = _FIRST_SENTINEL + 125
    #: The id of each token that follows the sentinels.
    added: Mapping[str, int] = {}

    def __init__(self) -> None:
        super().__init__(range(_FIRST_SENTINEL, self.vocab_size))

    def with_tail(self, num_sentinels: int, added: Mapping[str, int]) -> Self:
        """With other ids after the bytes."""
        if (num_sentinels, added) == (self.num_sentinels, self.added):
            return self
        other = type(self)()
        Tokenizer.__init__(other, range(_FIRST_SENTINEL, _FIRST_SENTINEL + num_sentinels))
        other.added = dict(added)
        other.vocab_size = max([_FIRST_SENTINEL + num_sentinels - 1, *added.values()]) + 1
        tail = json.dumps(other._settings(), sort_keys=True).encode()
        other.fingerprint = f"bytes-{hashlib.sha256(tail).hexdigest()[:16]}"
        return other

    def token_id(self, token: str) -> int | None:
        if token in CONTROL_TOKENS:
            return CONTROL_TOKENS.index(token)
        if len(token.encode()) == 1:
            return ord(token) + _FIRST_BYTE
        return self._markers.get(token, self.added.get(token))

    def _settings(self) -> dict[str, Any]:
        return {"sentinels": self.num_sentinels, "added": self.added}

    def _encode(self, texts: Sequence[str], threads: int) -> Ragged:
        if self.added:
            pattern = any_of(self.added)
            return as_ragged([self._with_added(pattern.split(text)) for text in texts])
        encoded = [text.encode() for text in texts]
        ids = np.frombuffer(b"".join(encoded), np.uint8).astype(np.int32)
        ids += _FIRST_BYTE
        return Ragged.from_lengths(ids, [len(text) for text in encoded])

    def _with_added(self, parts: list[str]) -> list[int]:
        ids: list[int] = []
        for index, part in enumerate(parts):
            ids += [self.added[part]] if index % 2 else [b + _FIRST_BYTE for b in part.encode()]
        return ids

    def _decode(self, ids: list[int]) -> str:
        names = {i: name.encode() for name, i in (self._markers | dict(self.added)).items()}
        content = b"".join(
            bytes([i - _FIRST_BYTE]) if _FIRST_BYTE <= i < _FIRST_SENTINEL else names.get(i, b"")
            for i in ids
        )
        # A model's output, or a piece of a document, may stop in the middle of a character.
        return content.decode(errors="ignore")
