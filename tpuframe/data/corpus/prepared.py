"""The folder that `tpuframe prepare` writes: token files, and last of all a manifest."""

import hashlib
import json
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from etils import epath

from tpuframe import storage
from tpuframe.data.config import DataConfig, DataSpec, Source, SourceConfig, source_entries
from tpuframe.data.corpus.base import Documents
from tpuframe.data.corpus.encoding import RecordEncoder
from tpuframe.data.corpus.tokens import (
    OFFSET_TYPE,
    FileArray,
    TokenCorpus,
    TokenStats,
    write_tokens,
)
from tpuframe.data.features import DOCUMENT_FIELDS, PAIR_FIELDS, Field, are_documents, keeps_records
from tpuframe.data.prompts import NOT_PREPARED
from tpuframe.data.records import BadRecords
from tpuframe.data.records.builtin import BUILTIN
from tpuframe.data.records.files import HUB, stat_file
from tpuframe.data.records.indexed import GRAIN
from tpuframe.data.shortening import Shortening
from tpuframe.data.tokenizers import Tokenizer
from tpuframe.data.tokenizers.subword import split_fingerprint
from tpuframe.errors import ConfigError, DataError

FORMAT_VERSION = 2
# Version 2 lists a corpus's fields. One that holds these alone is still written as version 1.
_VERSION_1_FIELDS = {1: DOCUMENT_FIELDS, 2: PAIR_FIELDS}
NO_HOLDOUT = "A prepared corpus is trained on whole; set data.holdout=null, and give data.eval"

_MANIFEST = "tpuframe_corpus.json"
# Says that the files beside it are an unfinished corpus, and no user's own.
_UNFINISHED = "tpuframe_corpus.unfinished"
_TOKENS = "tokens.bin"
_OFFSETS = "offsets.bin"
_PART = "source-{}"
_ENTRY_KEYS = ("path", "weight", "objective", "prefix", "text_field", "input_field", "target_field")
_MOST_TOKENS_LOADED = 1 << 23


def prepare(
    config: DataConfig,
    tokenizer: Tokenizer,
    folder: str,
    progress: Callable[[Counter[str]], None] = lambda tally: None,
) -> Counter[str]:
    """Tokenises `config.train` into a folder, and returns the count of records and tokens.

    A mixture gets a folder for each source, and a manifest with their weights and objectives.
    """
    if config.train is None:
        raise ConfigError("data.train: is not set, so there is nothing to prepare")
    if config.holdout is not None:
        raise ConfigError(f"data.holdout: {NO_HOLDOUT}")
    if keeps_records(config.converter().fields):
        raise ConfigError(f"data.objective: {NOT_PREPARED}")
    root = storage.to_path(folder)
    _check_unused(root)
    sources = config.sources(config.train)
    if prepared := next((path for s in sources for path in s.paths if is_prepared(path)), None):
        raise DataError(f"data.train: {prepared} is already prepared")
    entries = source_entries(config.train)
    encoders = [
        RecordEncoder(
            tokenizer,
            x.converter.fields,
            x.templates,
            unnest=x.unnest,
            shortening=Shortening.of_source(x, config, tokenizer),
        )
        for x in sources
    ]
    for source, encoder in zip(sources, encoders, strict=True):
        # A mistyped path should fail here, before anything is written.
        next(encoder.read(source, config, BadRecords(config.skip_bad_records, quiet=True)))
    root.mkdir(parents=True, exist_ok=True)
    (root / _UNFINISHED).write_bytes(b"")
    if entries == [SourceConfig(entries[0].path)]:
        totals = _prepare_source(sources[0], config, encoders[0], root, progress)
        (root / _UNFINISHED).unlink()
        return totals
    totals, parts = Counter[str](), []
    for index, (entry, source) in enumerate(zip(entries, sources, strict=True)):
        name = _PART.format(index)
        totals += _prepare_source(source, config, encoders[index], root / name, progress)
        settings = entry.to_mapping().items()
        parts.append({key: x for key, x in settings if key in _ENTRY_KEYS} | {"path": name})
    _write_manifest(root, {"sources": parts})
    (root / _UNFINISHED).unlink()
    return totals


def is_prepared(path: str) -> bool:
    """Whether `prepare` has written, or has begun to write, to this path."""
    if path.startswith((BUILTIN, GRAIN, HUB)):
        return False
    folder = storage.to_path(path)
    names = (_MANIFEST, _UNFINISHED, _TOKENS, _PART.format(0) + "/" + _TOKENS)
    return folder.is_dir() and any((folder / name).exists() for name in names)


def expand_mixture(spec: DataSpec) -> DataSpec:
    """A prepared mixture stands for its weighted list. Anything else stands for itself."""
    if not isinstance(spec, str) or not is_prepared(spec):
        return spec
    root = storage.to_path(spec)
    parts = _read_manifest(root).get("sources")
    if parts is None:
        return spec
    return tuple(SourceConfig.from_mapping(p | {"path": str(root / p["path"])}) for p in parts)


def open_prepared(path: str, tokenizer: Tokenizer, fields: tuple[Field, ...]) -> TokenCorpus:
    root = storage.to_path(path)
    manifest = _read_manifest(root)
    if "sources" in manifest:
        raise DataError(
            f"{path} is a prepared mixture. Give it alone, or list its source-N folders"
        )
    try:
        prepared_with, stored = manifest["tokenizer"], manifest["tokens"]
        stats = TokenStats(
            **stored | {"totals": Counter(stored["totals"]), "longest": tuple(stored["longest"])}
        )
        listed = manifest.get("fields") or _VERSION_1_FIELDS[len(stats.longest)]
        held = tuple(Field(*field) for field in listed)
    except (KeyError, TypeError) as error:
        raise _corrupt(root / _MANIFEST) from error
    (vocabulary, sentinels), wanted = map(split_fingerprint, (prepared_with, tokenizer.fingerprint))
    # A document never holds a sentinel, so only other fields depend on how many there are.
    if vocabulary != wanted[0] or (sentinels != wanted[1] and not are_documents(held)):
        key = (
            "data.tokenizer to the first"
            if vocabulary != wanted[0]
            else f"data.sentinels={sentinels}"
        )
        raise DataError(
            f"{path} was prepared with the tokenizer {prepared_with}, but this run uses "
            f"{tokenizer.fingerprint}. Set {key}, or prepare the corpus again"
        )
    if held != tuple(fields):
        raise DataError(
            f"{path} holds {_describe(held)}, but the objective reads {_describe(fields)}. "
            "Change data.objective, or prepare it again"
        )

    is_small = stats.num_tokens <= _MOST_TOKENS_LOADED
    tokens = _array(root / _TOKENS, stats.dtype, stats.num_tokens, load=is_small)
    if isinstance(tokens, np.ndarray) and hashlib.sha256(tokens.data).hexdigest() != stats.digest:
        raise _corrupt(root / _TOKENS)
    if are_documents(fields):
        return TokenCorpus(fields, tokens, None, stats, tokenizer.eos_id)
    offsets = _array(root / _OFFSETS, OFFSET_TYPE, stats.totals["records"] + 1, load=is_small)
    return TokenCorpus(fields, tokens, offsets, stats, tokenizer.eos_id)


def check_openings(path: str, encoder: RecordEncoder) -> None:
    """Refuses a corpus whose texts were tokenised with other prefixes than this run's."""
    stored = _read_manifest(storage.to_path(path)).get("openings", {})
    for name, opening in encoder.openings.items():
        if encoder.templates[name].fields and stored.get(name, "") != opening:
            raise DataError(
                f"{path} was prepared with {stored.get(name, '')!r} before each {name}, but this "
                f"run has {opening!r}. Give both the same objective, prefixes and templates"
            )


def _describe(fields: tuple[Field, ...]) -> str:
    if are_documents(fields):
        return "plain text"
    return "pairs, for seq2seq" if fields == PAIR_FIELDS else ", ".join(x.name for x in fields)


def _prepare_source(
    source: Source,
    config: DataConfig,
    encoder: RecordEncoder,
    folder: epath.Path,
    progress: Callable[[Counter[str]], None],
) -> Counter[str]:
    def reported(chunks: Iterable[Documents]) -> Iterator[Documents]:
        for documents in chunks:
            progress(documents.tally)
            yield documents

    bad, tokenizer = BadRecords(config.skip_bad_records), encoder.tokenizer
    chunks = encoder.encode_chunks(encoder.read(source, config, bad))
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _MANIFEST).unlink(missing_ok=True)
    with (folder / _TOKENS).open("wb") as tokens, (folder / _OFFSETS).open("wb") as offsets:
        stats = write_tokens(reported(chunks), encoder, tokens, offsets)
        if not storage.is_remote(folder):
            for file in (tokens, offsets):
                file.flush()
                os.fsync(file.fileno())
    stats.totals.update(skipped=bad.count)
    content: dict[str, Any] = {"tokenizer": tokenizer.fingerprint, "tokens": vars(stats)}
    if encoder.fields not in _VERSION_1_FIELDS.values():
        content |= {"format_version": FORMAT_VERSION, "fields": encoder.fields}
    if encoder.openings:
        content["openings"] = encoder.openings
    _write_manifest(folder, content)
    return stats.totals


def _check_unused(root: epath.Path) -> None:
    if (root / _MANIFEST).exists():
        raise DataError(f"{root} already holds a prepared corpus. Delete it, or choose another")
    if not root.exists():
        return
    # What an interrupted run left may be overwritten, and nothing else.
    names = storage.names_in(root)
    own = re.compile(rf"{_UNFINISHED}|{_TOKENS}|{_OFFSETS}|source-\d+|\.{_MANIFEST}.*")
    is_own = _UNFINISHED in names and all(map(own.fullmatch, names))
    if not root.is_dir() or (names and not is_own):
        raise DataError(f"{root} is in use. Choose a new or an empty folder")


def _write_manifest(folder: epath.Path, content: dict[str, Any]) -> None:
    manifest = {"format_version": 1} | content
    storage.write_atomically(folder / _MANIFEST, json.dumps(manifest, indent=2) + "\n")


def _read_manifest(root: epath.Path) -> dict[str, Any]:
    if not (root / _MANIFEST).exists():
        raise DataError(f"`tpuframe prepare` has not finished writing {root}. Run it again")
    try:
        manifest = json.loads((root / _MANIFEST).read_text())
        is_newer = manifest["format_version"] > FORMAT_VERSION
    except (ValueError, KeyError, TypeError) as error:
        raise _corrupt(root / _MANIFEST) from error
    if is_newer:
        raise DataError(f"a newer tpuframe prepared {root}. Upgrade, or prepare the corpus again")
    return manifest


def _array(path: epath.Path, dtype: str, size: int, *, load: bool) -> np.ndarray | FileArray:
    if not path.exists() or (file := stat_file(str(path))).size != size * np.dtype(dtype).itemsize:
        raise _corrupt(path)
    array = FileArray(file, dtype, size)
    return array.read([(0, size)])[0] if load else array


def _corrupt(path: object) -> DataError:
    return DataError(f"{path} is missing, cut short or corrupt. Copy or prepare the corpus again")
