"""SentencePiece vocabularies, as T5, Flan-T5 and mT5 use them."""

import hashlib
import itertools
import re
from collections.abc import Sequence

import numpy as np
import sentencepiece
from google.protobuf.message import DecodeError
from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

from tpuframe.data.config import SENTENCEPIECE_SENTINELS
from tpuframe.data.ragged import Ragged
from tpuframe.data.tokenizers.base import Tokenizer
from tpuframe.errors import DataError

MODEL_FILE = "spiece.model"
SENTINEL_PIECE = re.compile(r"▁?<extra_id_(\d+)>")


class SentencePieceTokenizer(Tokenizer):
    """A SentencePiece model, given as the bytes of its file.

    T5's 100 sentinels follow the pieces, numbered downwards from the last id. A model that already
    holds `<extra_id_N>` pieces, as mT5's does, gets none added.
    """

    kind = "sentencepiece"

    def __init__(self, model_bytes: bytes) -> None:
        self.model_bytes = model_bytes
        try:
            model = ModelProto.FromString(model_bytes)
            own_sentinels = _reserve_sentinels(model)
            self._processor = sentencepiece.SentencePieceProcessor()
            self._processor.LoadFromSerializedProto(model.SerializeToString())
        except (DecodeError, RuntimeError, ValueError) as error:
            raise DataError("this is not a SentencePiece model") from error
        self._check_control_ids(model)
        self.unk_id = self._processor.unk_id()
        #: How many sentinels follow the model's own pieces: `extra_ids` in transformers.
        self.added_sentinels = 0 if own_sentinels else SENTENCEPIECE_SENTINELS
        self.vocab_size = len(model.pieces) + self.added_sentinels
        super().__init__(own_sentinels or range(self.vocab_size - 1, len(model.pieces) - 1, -1))
        self.fingerprint = f"sentencepiece-{_digest(model)}"

    def _check_control_ids(self, model: ModelProto) -> None:
        kinds = [piece.type for piece in model.pieces[:2]]
        if kinds != [ModelProto.SentencePiece.CONTROL] * 2 or self._processor.eos_id() != 1:
            raise DataError(
                "T5 needs padding at id 0 and EOS at id 1, but this SentencePiece model has them "
                f"at {self._processor.pad_id()} and {self._processor.eos_id()}. Train one with "
                "`tpuframe tokenizer`, or with pad_id=0, eos_id=1, unk_id=2 and bos_id=-1"
            )

    def _files(self) -> dict[str, bytes]:
        return {MODEL_FILE: self.model_bytes}

    def _encode(self, texts: Sequence[str], threads: int) -> Ragged:
        if threads > 1:
            each = self._processor.encode(list(texts), num_threads=threads)
        else:
            each = [self._processor.encode(text) for text in texts]
        values = np.fromiter(itertools.chain.from_iterable(each), np.int32)
        return Ragged.from_lengths(values, [len(ids) for ids in each])

    def _decode(self, ids: list[int]) -> str:
        return self._processor.decode(ids)

    def _join(self, parts: list[str]) -> str:
        return " ".join(filter(None, map(str.strip, parts)))


def _reserve_sentinels(model: ModelProto) -> list[int]:
    """Makes the model's own sentinels control pieces, which no text matches, and lists them."""
    found = {}
    for index, piece in enumerate(model.pieces):
        if match := SENTINEL_PIECE.fullmatch(piece.piece):
            piece.type = ModelProto.SentencePiece.CONTROL
            found[int(match[1])] = index
    return [found[number] for number in sorted(found)]


def _digest(model: ModelProto) -> str:
    """Covers what decides the ids, and leaves out the file's notes on how it was trained."""
    digest = hashlib.sha256(model.normalizer_spec.precompiled_charsmap)
    digest.update("\0".join(piece.piece for piece in model.pieces).encode())
    digest.update(np.array([piece.score for piece in model.pieces], "<f4").tobytes())
    return digest.hexdigest()[:16]
