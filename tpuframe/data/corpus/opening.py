"""Decides how a source is held: prepared, streamed from its files, or loaded into memory."""

import io
import logging
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from tpuframe.data.config import DataConfig, DataSpec, Source
from tpuframe.data.corpus.base import Corpus
from tpuframe.data.corpus.encoding import RecordEncoder, overlong_remedy
from tpuframe.data.corpus.prepared import (
    NO_HOLDOUT,
    check_openings,
    expand_mixture,
    is_prepared,
    open_prepared,
)
from tpuframe.data.corpus.streamed import IndexedCorpus, LineCorpus
from tpuframe.data.corpus.tokens import OFFSET_TYPE, TokenCorpus, write_tokens
from tpuframe.data.features import are_documents, keeps_records
from tpuframe.data.holdout import Holdout
from tpuframe.data.prompts import NOT_PREPARED
from tpuframe.data.records import BadRecords, Record
from tpuframe.data.records.files import DataFile
from tpuframe.data.records.indexed import GRAIN, IndexedRecords
from tpuframe.data.records.reader import class_names_of, find_parts
from tpuframe.errors import DataError

logger = logging.getLogger(__name__)

#: Files up to this size are checked and tokenised before training.
SMALL_BYTES = 32 << 20
#: The most that is loaded from files that cannot be streamed.
MOST_BYTES_LOADED = 256 << 20

_PREPARE = "Run `tpuframe prepare CONFIG OUT_DIR` once, then train with data.train=OUT_DIR"
_KEPT_IN_MEMORY = "A reward needs the records at hand, so train on a part of them at a time"


def find_sources(spec: DataSpec, config: DataConfig, split: str = "train") -> list[Source]:
    return config.sources(expand_mixture(spec), split)


def find_holdout(
    sources: Sequence[tuple[Source, RecordEncoder]], config: DataConfig, *, is_eval: bool
) -> Holdout | None:
    """One side of the `data.holdout` split of these sources, or None if there is no holdout.

    For small files the share is exact, except that equal inputs are never separated. Large ones
    cannot be read first, so each of their records is held out with that probability.
    """
    if config.holdout is None:
        return None
    holdout, texts = Holdout(is_eval), dict[str, Iterable[str]]()
    for number, (source, encoder) in enumerate(sources):
        if any(map(is_prepared, source.paths)):
            raise DataError(f"data.holdout: {source.name} is prepared. {NO_HOLDOUT}")
        parts = find_parts(source.paths, config, source.split)
        size = sum(part.size for part in parts if isinstance(part, DataFile))
        if size > SMALL_BYTES or any(path.startswith(GRAIN) for path in source.paths):
            holdout = holdout.with_probability(config.holdout)
        else:
            records = encoder.read(source, config, BadRecords(config.skip_bad_records, quiet=True))
            name = f"{source.name} (source {number})" if source.name in texts else source.name
            texts[name] = map(encoder.holdout_key, records)
    return holdout.with_exactly(config.holdout, texts)


def open_corpus(source: Source, encoder: RecordEncoder, config: DataConfig) -> Corpus:
    """Small sources are tokenised into memory. Large ones are streamed, if their format allows."""
    if prepared := find_prepared(source, encoder):
        return prepared
    if keeps_records(encoder.fields):
        return _loaded(source, encoder, config, _KEPT_IN_MEMORY)
    parts = find_parts(source.paths, config, source.split)
    files = [part for part in parts if isinstance(part, DataFile)]
    if len(parts) == 1 and source.paths[0].startswith(GRAIN):
        return IndexedCorpus(IndexedRecords(source.paths), encoder, config)
    size = sum(file.size for file in files)
    if len(files) == len(parts):
        if all(file.format == "array_record" for file in files):
            names = class_names_of(files[0], encoder.wanted, config)
            indexed = IndexedRecords(tuple(file.path for file in files), names)
            return IndexedCorpus(indexed, encoder, config, files)
        if size > SMALL_BYTES and LineCorpus.can_read(files, encoder.wanted, config):
            return LineCorpus(files, encoder, config)
        if size > SMALL_BYTES and config.reader_version > 1:
            from tpuframe.data.corpus.columnar import ColumnarCorpus, are_large, find_row_groups

            groups = find_row_groups(files)
            # Reading a piece of a large group decodes the rows before it, so loading is preferred.
            most_loaded = MOST_BYTES_LOADED if are_large(groups) else MOST_BYTES_LOADED // 2
            if groups and max(size, sum(group.size for group in groups)) > most_loaded:
                if are_large(groups) and "://" in files[0].path:
                    message = "%s has large row groups, each of which is downloaded many times. %s"
                    logger.warning(message, source.name, _PREPARE)
                return ColumnarCorpus(groups, encoder, config)
    if size > MOST_BYTES_LOADED:
        raise _too_large(source.name, _PREPARE)
    return _loaded(source, encoder, config, _PREPARE)


def _loaded(source: Source, encoder: RecordEncoder, config: DataConfig, remedy: str) -> TokenCorpus:
    bad = BadRecords(config.skip_bad_records)
    records = within_limit(encoder.read(source, config, bad), source.name, remedy)
    corpus = load_corpus(records, encoder)
    corpus.totals.update(skipped=bad.count)
    return corpus


def find_prepared(source: Source, encoder: RecordEncoder) -> TokenCorpus | None:
    """The prepared corpus that a source names, if it names one."""
    if not any(is_prepared(path) for path in source.paths):
        return None
    if keeps_records(encoder.fields):
        raise DataError(f"{source.name}: {NOT_PREPARED}")
    if len(source.paths) > 1:
        raise DataError(
            f"{source.name}: a prepared corpus is a source of its own. List each as "
            "{path: FOLDER, weight: W}"
        )
    corpus = open_prepared(source.paths[0], encoder.tokenizer, encoder.fields)
    check_openings(source.paths[0], encoder)
    for (name, role), longest in zip(encoder.fields, corpus.stats.longest, strict=True):
        if role == "input" and encoder.shortening and longest > encoder.shortening.room:
            raise DataError(
                f"{source.name} has {name}s of up to {longest} tokens, and data.truncate_field "
                "can shorten them only as they are prepared. Prepare it again with this config"
            )
        if encoder.limits and longest > encoder.limits.get(role, longest):
            raise DataError(
                f"{source.name} has {name}s of up to {longest} tokens, but there is room for "
                f"{encoder.limits[role]}. {overlong_remedy(role)}"
            )
    return corpus


def load_corpus(records: Iterable[Record], encoder: RecordEncoder) -> TokenCorpus:
    """Tokenises records into memory, in the same layout as a prepared corpus has on disk."""
    tokens, offsets = io.BytesIO(), io.BytesIO()
    stats = write_tokens(encoder.encode_chunks(records), encoder, tokens, offsets)
    ids = np.frombuffer(tokens.getvalue(), stats.dtype)
    index = np.frombuffer(offsets.getvalue(), OFFSET_TYPE)
    has_index = not are_documents(encoder.fields)
    eos_id = encoder.tokenizer.eos_id
    return TokenCorpus(encoder.fields, ids, index if has_index else None, stats, eos_id)


def within_limit(records: Iterable[Record], name: str, remedy: str) -> Iterator[Record]:
    """Passes records on, and refuses too much text. A compressed file's size cannot tell that."""
    size = 0
    for record in records:
        before, size = size, size + sum(map(len, record.values()))
        if before <= SMALL_BYTES < size:
            logger.warning("%s is large, and every start reads it into memory. %s", name, remedy)
        if size > MOST_BYTES_LOADED:
            raise _too_large(name, remedy)
        yield record


def _too_large(name: str, remedy: str) -> DataError:
    return DataError(
        f"{name} holds over {MOST_BYTES_LOADED >> 20} MiB, in a form that cannot be read in place. "
        + remedy
    )
