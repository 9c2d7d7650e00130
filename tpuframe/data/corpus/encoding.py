"""Tokenises records."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tpuframe.data.config import DataConfig, Source
from tpuframe.data.corpus.base import Documents
from tpuframe.data.holdout import Holdout
from tpuframe.data.objectives import overlong
from tpuframe.data.pairs import fields_of
from tpuframe.data.records.reader import read_fields
from tpuframe.data.records.record import BadRecords, Fields, Record
from tpuframe.data.templates import Template
from tpuframe.data.tokenizers import Tokenizer
from tpuframe.errors import DataError

OVERLONG_REMEDY = "Raise data.input_length or data.target_length, or set data.overlong=truncate"

_CHUNK_CHARACTERS = 1 << 20
_CHUNK_RECORDS = 1 << 14


@dataclass(frozen=True)
class RecordEncoder:
    """`limits`, if given, are the most input and target tokens that a pair may have."""

    tokenizer: Tokenizer
    templates: tuple[Template, ...]
    limits: tuple[int, int] | None = None
    holdout: Holdout | None = None
    #: Whether a list of targets is several references, or else a bad record.
    takes_lists: bool = True

    @property
    def is_pair(self) -> bool:
        return len(self.templates) == 2

    @property
    def fields(self) -> Fields:
        fields = fields_of(self.templates)
        return fields if self.takes_lists else replace(fields, listed=())

    def read(
        self, source: Source, config: DataConfig, bad: BadRecords | None = None
    ) -> Iterator[Record]:
        return self.kept(read_fields(source.paths, self.fields, config, bad, source.split))

    def kept(self, records: Iterable[Record]) -> Iterator[Record]:
        """Those on this side of the holdout."""
        side, first = self.holdout, self.templates[0]
        return (record for record in records if side is None or side.keeps(first.render(record)))

    def encode(self, records: Sequence[Record], threads: int = 1) -> Documents:
        # A pair may spell out sentinels; pretraining text must not be able to.
        is_pair = self.is_pair
        fields = tuple(
            self.tokenizer.encode_many(
                list(map(template.render, records)), sentinels=is_pair, threads=threads
            )
            for template in self.templates
        )
        if is_pair and self.limits and (too_long := overlong(fields, self.limits)).any():
            index = int(too_long.argmax())
            raise DataError(
                f"{records[index].where}: the input has {fields[0].lengths[index]} tokens and the "
                f"target {fields[1].lengths[index]}, but there is room for {self.limits[0]} and "
                f"{self.limits[1]}. {OVERLONG_REMEDY}"
            )
        tally = Counter(
            records=len(records),
            tokens=sum(len(field.values) for field in fields),
            unknown=sum(int((field.values == self.tokenizer.unk_id).sum()) for field in fields),
            empty=int(np.any([field.lengths == 0 for field in fields], axis=0).sum()),
        )
        return Documents(fields, tally)

    def encode_chunks(self, records: Iterable[Record]) -> Iterator[Documents]:
        """Tokenises any number of records in bounded memory, on every core."""
        threads = min(os.cpu_count() or 1, 64)
        chunk, size = [], 0
        for record in records:
            chunk.append(record)
            size += sum(map(len, record.values()))
            if size >= _CHUNK_CHARACTERS * threads or len(chunk) >= _CHUNK_RECORDS * threads:
                yield self.encode(chunk, threads)
                chunk, size = [], 0
        if chunk:
            yield self.encode(chunk, threads)
