"""Finds a tokenizer by name, file, folder or hub name."""

import json
import os
from collections.abc import Mapping
from typing import Any

from etils import epath

from tpuframe import storage
from tpuframe.data.tokenizers.base import (
    DESCRIPTION_FILE,
    FORMAT_VERSION,
    SpecialTokenIds,
    Tokenizer,
)
from tpuframe.data.tokenizers.byte import ByteTokenizer
from tpuframe.data.tokenizers.pipeline import PIPELINE_FILE, PipelineTokenizer, pipeline_tokenizer
from tpuframe.data.tokenizers.published import SETTINGS_FILES, read_published
from tpuframe.data.tokenizers.subword import MODEL_FILE, SentencePieceTokenizer
from tpuframe.errors import DataError, UserError
from tpuframe.hub import HUB_NAME, ModelFiles

_CHOICES = (
    "Give bytes, a SentencePiece file, a tokenizer.json, a run directory, a Hugging Face folder "
    "or a hub name"
)


class NoTokenizer(DataError):
    """The place holds no tokenizer, as opposed to one that cannot be read."""


def load_tokenizer(spec: str | os.PathLike[str]) -> Tokenizer:
    """Loads `bytes`, a vocabulary file, or the tokenizer of a run, a folder or a hub model."""
    name = os.fspath(spec)
    if name == "bytes":
        return ByteTokenizer()
    try:
        return _load(name)
    except NoTokenizer as error:
        raise NoTokenizer(f"cannot load the tokenizer {name}: {error}. {_CHOICES}") from None
    except (
        UserError,
        FileNotFoundError,
        PermissionError,
    ) as error:  # An outage is no user's error.
        raise DataError(f"cannot load the tokenizer {name}: {error}") from error
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise DataError(f"cannot load the tokenizer {name}: a corrupt file ({error!r})") from error


def _load(name: str) -> Tokenizer:
    path = storage.to_path(name)
    if path.is_dir():
        folder = path / "tokenizer" if (path / "tokenizer").is_dir() else path
        if (folder / DESCRIPTION_FILE).exists():
            return _saved(folder, json.loads((folder / DESCRIPTION_FILE).read_bytes()))
        found = read_published(ModelFiles(str(folder)).read)
        absent = f"it holds neither {MODEL_FILE} nor {PIPELINE_FILE}"
    elif path.exists() and path.suffix != ".json":
        return SentencePieceTokenizer(path.read_bytes())
    elif path.exists():
        # The files beside a tokenizer.json say which of its tokens pad and end a text.
        beside = SETTINGS_FILES if path.name == PIPELINE_FILE else ()
        paths = {file: path.parent / file for file in beside} | {PIPELINE_FILE: path}
        found = read_published({f: p.read_bytes() for f, p in paths.items() if p.exists()}.get)
        absent = "the file is empty"
    elif HUB_NAME.fullmatch(name) and not name.endswith((".model", ".json")):
        found = read_published(ModelFiles(name).read)
        absent = "there is no such file or folder, and the hub has no tokenizer by that name"
    else:
        found, absent = None, "there is no such file or folder"
    if found is None:
        raise NoTokenizer(absent)
    return found


def _saved(folder: epath.Path, description: Mapping[str, Any]) -> Tokenizer:
    """What `Tokenizer.save` wrote. Version 1 holds T5's control ids, and only spiece.model."""
    if description["format_version"] > FORMAT_VERSION:
        raise DataError("a newer tpuframe saved it; upgrade to read it")
    is_bytes = description["kind"] == ByteTokenizer.kind
    if description["format_version"] == 1:
        if is_bytes:
            return ByteTokenizer()
        return SentencePieceTokenizer(
            (folder / MODEL_FILE).read_bytes(), controls=SpecialTokenIds()
        )
    files = {name: (folder / name).read_bytes() for name in description["files"]}
    saved = description["controls"].items()
    controls = SpecialTokenIds(**{key: tuple(x) if isinstance(x, list) else x for key, x in saved})  # type: ignore[arg-type]
    if description["kind"] == PipelineTokenizer.kind:
        return pipeline_tokenizer(files, controls)
    sentinels = description["sentinels"]
    if is_bytes:
        found = ByteTokenizer().with_tail(sentinels, description["added"])
        return found.starting_at(controls.start_id).with_companions(files)
    tokenizer = SentencePieceTokenizer(files[MODEL_FILE], extra_ids=sentinels, controls=controls)
    tokenizer.files = files
    return tokenizer
