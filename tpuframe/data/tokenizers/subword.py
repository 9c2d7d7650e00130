"""SentencePiece vocabularies, as T5, Flan-T5 and mT5 use them."""

import hashlib
import itertools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import sentencepiece
from google.protobuf.message import DecodeError

from tpuframe.data.ragged import Ragged
from tpuframe.data.tokenizers.base import SENTINEL_PIECE, SpecialTokenIds, Tokenizer, as_ragged
from tpuframe.data.tokenizers.model_proto import ModelProto, Piece
from tpuframe.errors import DataError

MODEL_FILE = "spiece.model"
T5_SENTINELS = 100


class SentencePieceTokenizer(Tokenizer):
    """A SentencePiece model, given as the bytes of its file.

    `extra_ids` sentinels follow the pieces, numbered downwards from the last id. A model that holds
    `<extra_id_N>` pieces, as mT5's does, gets none added. `controls` replaces the file's own ids.
    """

    kind = "sentencepiece"

    def __init__(
        self,
        model_bytes: bytes,
        *,
        extra_ids: int = T5_SENTINELS,
        controls: SpecialTokenIds | None = None,
    ) -> None:
        self.model_bytes = model_bytes
        self.files = {MODEL_FILE: model_bytes}
        model = parse_model(model_bytes)
        controls = controls or _own_controls(model)
        vars(self).update(controls._asdict())
        own_sentinels = _reserve(model, controls.ids)
        self._processor = sentencepiece.SentencePieceProcessor()
        try:
            self._processor.LoadFromSerializedProto(model.SerializeToString())
        except (RuntimeError, ValueError) as error:
            raise DataError("this is not a SentencePiece model") from error
        self.unk_id = self._processor.unk_id()
        self.eos_token = model.pieces[self.eos_id].piece
        self._folds_spaces = model.normalizer_spec.remove_extra_whitespaces
        #: How many sentinels follow the model's own pieces: `extra_ids` in transformers.
        self.added_sentinels = 0 if own_sentinels else extra_ids
        self.vocab_size = len(model.pieces) + self.added_sentinels
        super().__init__(own_sentinels or range(self.vocab_size - 1, len(model.pieces) - 1, -1))
        pieces = [(piece.piece, piece.score) for piece in model.pieces]
        self.fingerprint = fingerprint_of(model.normalizer_spec.precompiled_charsmap, pieces)
        if not own_sentinels and extra_ids != T5_SENTINELS:
            self.fingerprint += f"+{extra_ids}"
        self.fingerprint += controls.fingerprint

    def token_id(self, token: str) -> int | None:
        found = self._processor.piece_to_id(token)
        return found if self._processor.id_to_piece(found) == token else self._markers.get(token)

    def normalize(self, text: str) -> str:
        return self._processor.normalize(text)

    def _settings(self) -> dict[str, Any]:
        return {"sentinels": self.added_sentinels}

    def _encode(self, texts: Sequence[str], threads: int) -> Ragged:
        if threads > 1:
            return as_ragged(self._processor.encode(list(texts), num_threads=threads))
        return as_ragged([self._processor.encode(text) for text in texts])

    def _decode(self, ids: list[int]) -> str:
        names = self.special_names
        parts: list[str] = []
        for is_sentinel, group in itertools.groupby(ids, names.__contains__):
            run = list(group)
            parts += [names[i] for i in run] if is_sentinel else [self._processor.decode(run)]
        if self._folds_spaces:
            return " ".join(filter(None, (part.strip(" ") for part in parts)))
        return "".join(parts)


def parse_model(content: bytes) -> Any:
    try:
        model = ModelProto.FromString(content)
    except DecodeError as error:
        raise DataError("this is not a SentencePiece model") from error
    if not model.pieces:
        raise DataError("this is not a SentencePiece model")
    return model


def fingerprint_of(character_map: bytes, pieces: Sequence[Sequence[Any]]) -> str:
    """Covers each piece and its score, and leaves out a file's notes on how it was trained."""
    digest = hashlib.sha256(character_map)
    digest.update("\0".join(piece for piece, _ in pieces).encode())
    digest.update(np.array([score for _, score in pieces], "<f4").tobytes())
    return f"sentencepiece-{digest.hexdigest()[:16]}"


def split_fingerprint(fingerprint: str) -> tuple[str, int]:
    """A fingerprint without its count of added sentinels, and that count."""
    count = re.search(r"\+(\d+)", fingerprint)
    return (
        (fingerprint.replace(count[0], ""), int(count[1])) if count else (fingerprint, T5_SENTINELS)
    )


def _own_controls(model: Any) -> SpecialTokenIds:
    """A model with no padding piece pads with its unknown one."""
    ids = {piece.piece: index for index, piece in enumerate(model.pieces)}
    names = model.trainer_spec
    if (eos := ids.get(names.eos_piece)) is None:
        raise DataError(
            "this SentencePiece model has no EOS piece. Train one with `tpuframe tokenizer`, or "
            "without eos_id=-1"
        )
    pad = ids.get(names.pad_piece, ids.get(names.unk_piece, eos))
    return SpecialTokenIds(pad, eos, pad, (), (eos,))


def _reserve(model: Any, control_ids: set[int]) -> list[int]:
    """Makes control ids and sentinels pieces that no text matches, and lists the sentinels."""
    found = {}
    for index, piece in enumerate(model.pieces):
        if match := SENTINEL_PIECE.fullmatch(piece.piece):
            found[int(match[1])] = index
        if (match or index in control_ids) and piece.type != Piece.UNKNOWN:
            piece.type = Piece.CONTROL
    return [found[number] for number in sorted(found)]
