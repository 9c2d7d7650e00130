"""Decides how a source is held: prepared, streamed from its files, or loaded into memory."""

import io
import logging
from collections.abc import Iterable, Iterator

import numpy as np

from tpuframe.data.config import DataConfig, DataSpec, Source
from tpuframe.data.corpus.base import Corpus
from tpuframe.data.corpus.encoding import OVERLONG_REMEDY, RecordEncoder
from tpuframe.data.corpus.prepared import expand_mixture, is_prepared, open_prepared
from tpuframe.data.corpus.streamed import IndexedCorpus, LineCorpus
from tpuframe.data.corpus.tokens import OFFSET_TYPE, TokenCorpus, write_tokens
from tpuframe.data.records import BadRecords, Record, read_records
from tpuframe.data.records.files import DataFile
from tpuframe.data.records.indexed import GRAIN, IndexedRecords
from tpuframe.data.records.reader import find_parts
from tpuframe.errors import DataError

logger = logging.getLogger(__name__)

#: Files up to this size are checked and tokenised before training.
SMALL_BYTES = 32 << 20
#: The most that is loaded from files that cannot be streamed.
MOST_BYTES_LOADED = 256 << 20

_PREPARE = "Run `tpuframe prepare CONFIG OUT_DIR` once, then train with data.train=OUT_DIR"


def find_sources(spec: DataSpec, config: DataConfig) -> list[Source]:
    return config.sources(expand_mixture(spec))


def open_corpus(source: Source, encoder: RecordEncoder, config: DataConfig) -> Corpus:
    if prepared := find_prepared(source, encoder):
        return prepared
    parts = find_parts(source.paths, config)
    files = [part for part in parts if isinstance(part, DataFile)]
    if len(parts) == 1 and source.paths[0].startswith(GRAIN):
        return IndexedCorpus(IndexedRecords(source.paths), encoder, config)
    size = sum(file.size for file in files)
    if len(files) == len(parts):
        if all(file.format == "array_record" for file in files):
            return IndexedCorpus(IndexedRecords(tuple(f.path for f in files)), encoder, config)
        if size > SMALL_BYTES and LineCorpus.can_read(files):
            return LineCorpus(files, encoder, config)
    if size > MOST_BYTES_LOADED:
        raise _too_large(source)
    bad = BadRecords(config.skip_bad_records)
    records = read_records(source.paths, source.fields, config, bad=bad)
    corpus = load_corpus(_within_limit(records, source), encoder)
    corpus.totals.update(skipped=bad.count)
    return corpus


def find_prepared(source: Source, encoder: RecordEncoder) -> TokenCorpus | None:
    """The prepared corpus that a source names, if it names one."""
    if not any(is_prepared(path) for path in source.paths):
        return None
    if len(source.paths) > 1:
        raise DataError(
            f"{source.name}: a prepared corpus is a source of its own. List each as "
            "{path: FOLDER, weight: W}"
        )
    corpus = open_prepared(source.paths[0], encoder.tokenizer, len(source.fields))
    longest, limits = corpus.facts.longest, encoder.limits
    if len(longest) == 2 and limits and (longest[0] > limits[0] or longest[1] > limits[1]):
        raise DataError(
            f"{source.name} has inputs of up to {longest[0]} tokens and targets of up to "
            f"{longest[1]}, but there is room for {limits[0]} and {limits[1]}. {OVERLONG_REMEDY}"
        )
    return corpus


def load_corpus(records: Iterable[Record], encoder: RecordEncoder) -> TokenCorpus:
    tokens, offsets = io.BytesIO(), io.BytesIO()
    facts = write_tokens(encoder.encode_chunks(records), encoder.tokenizer, tokens, offsets)
    index = np.frombuffer(offsets.getvalue(), OFFSET_TYPE) if len(encoder.fields) == 2 else None
    return TokenCorpus(np.frombuffer(tokens.getvalue(), facts.dtype), index, facts)


def _within_limit(records: Iterable[Record], source: Source) -> Iterator[Record]:
    """Counts the text itself, as a file's size says little once it is compressed."""
    size = 0
    for record in records:
        before, size = size, size + sum(map(len, record.values()))
        if before <= SMALL_BYTES < size:
            logger.warning(
                "%s is large, and every start reads all of it into memory. %s",
                source.name,
                _PREPARE,
            )
        if size > MOST_BYTES_LOADED:
            raise _too_large(source)
        yield record


def _too_large(source: Source) -> DataError:
    return DataError(
        f"{source.name} holds over {MOST_BYTES_LOADED >> 20} MiB, and only uncompressed text and "
        f"JSONL can be read in place. {_PREPARE}"
    )
