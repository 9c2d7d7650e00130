"""Finds a tokenizer by name, file, folder or hub name."""

import base64
import json
import os
import re
from collections.abc import Callable
from typing import Any

from tpuframe import storage
from tpuframe.data.tokenizers.base import DESCRIPTION_FILE, FORMAT_VERSION, Tokenizer
from tpuframe.data.tokenizers.byte import ByteTokenizer
from tpuframe.data.tokenizers.subword import MODEL_FILE, ModelProto, SentencePieceTokenizer
from tpuframe.errors import DataError, UserError
from tpuframe.hub import HUB_NAME, ModelFiles

_CHOICES = "Give bytes, a SentencePiece file, a run directory, a Hugging Face folder or a hub name"

#: Gives the content of a model's file, or None if it has no such file.
_Fetch = Callable[[str], bytes | None]


def load_tokenizer(spec: str | os.PathLike[str]) -> Tokenizer:
    """Loads `bytes`, a SentencePiece file, or the tokenizer of a run, a folder or a hub model."""
    name = os.fspath(spec)
    if name == "bytes":
        return ByteTokenizer()
    try:
        return _load(name)
    except (UserError, OSError) as error:
        raise DataError(f"cannot load the tokenizer {name}: {error}") from error
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise DataError(f"cannot load the tokenizer {name}: a corrupt file ({error!r})") from error


def _load(name: str) -> Tokenizer:
    path = storage.to_path(name)
    if path.is_dir():
        folder = path / "tokenizer" if (path / "tokenizer").is_dir() else path
        absent = f"it holds neither {MODEL_FILE} nor tokenizer.json"
        return _from_files(ModelFiles(str(folder)).read, absent)
    if path.exists():
        content = path.read_bytes()
        return SentencePieceTokenizer(_rebuild(content) if path.suffix == ".json" else content)
    if HUB_NAME.fullmatch(name) and not name.endswith((".model", ".json")):
        return _from_files(
            lambda file: None if file == DESCRIPTION_FILE else ModelFiles(name).read(file),
            absent="there is no such file or folder, and the hub cannot be reached or has no "
            "tokenizer by that name",
        )
    raise DataError(f"there is no such file or folder. {_CHOICES}")


def _from_files(fetch: _Fetch, absent: str) -> Tokenizer:
    if content := fetch(DESCRIPTION_FILE):
        description = json.loads(content)
        if description["format_version"] > FORMAT_VERSION:
            raise DataError("a newer tpuframe saved it; upgrade to read it")
        if description["kind"] == ByteTokenizer.kind:
            return ByteTokenizer()
    if model := fetch(MODEL_FILE):
        return SentencePieceTokenizer(model)
    for file in ("tokenizer_config.json", "config.json"):
        if json.loads(fetch(file) or "{}").get("tokenizer_class") == "ByT5Tokenizer":
            return ByteTokenizer()
    if content := fetch("tokenizer.json"):
        return SentencePieceTokenizer(_rebuild(content))
    raise DataError(f"{absent}. {_CHOICES}")


def _rebuild(tokenizer_json: bytes) -> bytes:
    """The SentencePiece model that a Hugging Face tokenizer.json was converted from."""
    description = json.loads(tokenizer_json)
    unigram = description["model"]
    if "unk_id" not in unigram or unigram.get("type", "Unigram") != "Unigram":
        raise DataError("its tokenizer.json is not a unigram model, as those of T5 are")
    model = ModelProto()
    kinds = ModelProto.SentencePiece
    special = {0: kinds.CONTROL, 1: kinds.CONTROL, unigram["unk_id"]: kinds.UNKNOWN}
    has_bytes = bool(unigram.get("byte_fallback"))
    # The conversion appends T5's sentinels; mT5's own start with a word boundary, and stay.
    vocabulary = [entry for entry in unigram["vocab"] if not entry[0].startswith("<extra_id_")]
    for index, (piece, score) in enumerate(vocabulary):
        is_byte = has_bytes and re.fullmatch("<0x[0-9A-F]{2}>", piece)
        kind = special.get(index, kinds.BYTE if is_byte else kinds.NORMAL)
        model.pieces.add(piece=piece, score=score, type=kind)
    trainer = model.trainer_spec
    trainer.pad_id, trainer.eos_id, trainer.unk_id, trainer.bos_id = 0, 1, unigram["unk_id"], -1
    trainer.byte_fallback = has_bytes
    model.normalizer_spec.precompiled_charsmap = _character_map(description.get("normalizer"))
    return model.SerializeToString()


def _character_map(normalizer: dict[str, Any] | None) -> bytes:
    steps = normalizer.get("normalizers", [normalizer]) if normalizer else []
    return b"".join(base64.b64decode(step.get("precompiled_charsmap") or "") for step in steps)
