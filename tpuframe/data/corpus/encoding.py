"""Tokenises records."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tpuframe.data.config import DataConfig, Source
from tpuframe.data.corpus.base import Documents
from tpuframe.data.features import Field, Sequences, Side, keeps_records
from tpuframe.data.holdout import Holdout
from tpuframe.data.number_fields import as_entries, encode_numbers
from tpuframe.data.pairs import fields_of
from tpuframe.data.prompts import Prompt
from tpuframe.data.ragged import Ragged
from tpuframe.data.records.reader import read_fields
from tpuframe.data.records.record import BadRecords, Fields, Record
from tpuframe.data.shortening import Shortening, Surroundings
from tpuframe.data.templates import Template
from tpuframe.data.text_lists import TextLists, encode_lists
from tpuframe.data.tokenizers import Tokenizer
from tpuframe.errors import DataError

_CHUNK_CHARACTERS = 1 << 20
_CHUNK_RECORDS = 1 << 14


def overlong_remedy(side: str) -> str:
    return f"Raise data.{side}_length, or set data.overlong=truncate"


@dataclass(frozen=True)
class RecordEncoder:
    """Reads the fields that an objective declares, and tokenises them."""

    tokenizer: Tokenizer
    fields: tuple[Field, ...]
    templates: Mapping[str, Template]
    #: The most tokens that an input and a target may have, if longer ones are an error.
    limits: Mapping[str, int] | None = None
    holdout: Holdout | None = None
    #: Whether a list of targets is several references, or else a bad record.
    allows_target_lists: bool = True
    shortening: Shortening | None = None
    unnest: str | None = None
    #: Finds a record whose `text` and `texts` fields are too long, if that is an error.
    first_overlong: Callable[[Sequences], tuple[int, Side] | None] | None = None

    @property
    def wanted(self) -> Fields:
        """The file's columns that the templates refer to."""
        wanted = fields_of(self.fields, self.templates, self.unnest)
        return wanted if self.allows_target_lists else replace(wanted, listed=())

    @property
    def openings(self) -> dict[str, str]:
        """The words that are tokenised with each `text` or `texts` field, such as its prefix."""
        bare = (name for name, role in self.fields if role in ("text", "texts"))
        return {name: self.templates[name].literals[0] for name in bare}

    def read(
        self, source: Source, config: DataConfig, bad: BadRecords | None = None
    ) -> Iterator[Record]:
        return self.kept(read_fields(source.paths, self.wanted, config, bad, source.split))

    def holdout_key(self, record: Record) -> str:
        """Records with the same key fall on the same side of `data.holdout`."""
        return self.templates[self.fields[0].name].render(record)

    def kept(self, records: Iterable[Record]) -> Iterator[Record]:
        """The records on the wanted side of the holdout split."""
        side = self.holdout
        if keeps_records(self.fields):  # Reading whole records makes one of each blank line too.
            records = (x for x in records if any(str(value).strip() for value in x.own.values()))
        return (x for x in records if side is None or side.keeps(self.holdout_key(x)))

    def prompt(self, record: Record) -> Prompt:
        return Prompt.of(record, self.fields, self.templates)

    def encode(self, records: Sequence[Record], threads: int = 1) -> Documents:
        """Fills each field's template from each record, and tokenises the texts."""
        fields = {field.name: self._encode_field(field, records, threads) for field in self.fields}
        shortened = self._shorten(fields, records, self.shortening) if self.shortening else 0
        if self.limits:
            self._refuse_overlong(fields, records, self.limits)
        texts = [fields[name] for name, role in self.fields if role not in ("number", "record")]
        # Only a list of negatives may well be empty.
        needed = [text for text in texts if text is not fields.get("negative")]
        tally = Counter(
            records=len(records),
            tokens=sum(len(text.values) for text in texts),
            unknown=sum(int((text.values == self.tokenizer.unk_id).sum()) for text in texts),
            empty=int(np.any([text.lengths == 0 for text in needed], axis=0).sum()),
        )
        tally.update({"shortened": shortened} if shortened else {})
        for name, field in fields.items():
            if isinstance(field, TextLists):
                fields[name] = encode_lists(field, self.tokenizer.eos_id)
        return Documents(fields, tally)

    def _encode_field(self, field: Field, records: Sequence[Record], threads: int) -> Ragged:
        template = self.templates[field.name]
        if field.role == "number":
            return encode_numbers(records, template, self.tokenizer.eos_id)
        if field.role == "record":
            keys = np.array([self.prompt(record).key for record in records], "<i8")
            return as_entries(keys, self.tokenizer.eos_id)
        if field.role == "texts":
            lists = [template.render_all(record) for record in records]
            texts = [text for listed in lists for text in listed]
            encoded = self.tokenizer.encode_many(texts, sentinels=True, threads=threads)
            return TextLists.of(encoded, np.array([len(x) for x in lists], np.int64))
        # An input or a target may spell out sentinels; pretraining text must not be able to.
        return self.tokenizer.encode_many(
            list(map(template.render, records)), sentinels=field.role != "document", threads=threads
        )

    def _shorten(
        self, fields: dict[str, Ragged], records: Sequence[Record], shortening: Shortening
    ) -> int:
        """Replaces the overlong inputs in `fields`, and returns how many there were."""
        count = 0
        for name, role in self.fields:
            template = self.templates[name]
            overlong = np.flatnonzero(fields[name].lengths > shortening.room)
            if role != "input" or not (template.spelling_of(shortening.field) and overlong.size):
                continue
            each = list(fields[name])
            for index in overlong.tolist():
                record = records[index]
                around = Surroundings.of(shortening.field, template, record)
                each[index] = shortening(template.render(record), each[index], around, record.where)
            fields[name] = Ragged.from_lengths(np.concatenate(each), [len(x) for x in each])
            count += overlong.size
        return count

    def _refuse_overlong(
        self, fields: Sequences, records: Sequence[Record], limits: Mapping[str, int]
    ) -> None:
        overlong = [
            (int(index), name, role)
            for name, role in self.fields
            if role in limits
            for index in np.flatnonzero(fields[name].lengths > limits[role])[:1]
        ]
        if overlong:
            index, name, role = min(overlong, key=lambda found: found[0])
            raise DataError(
                f"{records[index].where}: the {name} has {fields[name].lengths[index]} tokens, "
                f"but there is room for {limits[role]}. {overlong_remedy(role)}"
            )
        if found := self.first_overlong and self.first_overlong(fields):
            too_long = f"a text does not fit in data.{found[1]}_length"
            raise DataError(f"{records[found[0]].where}: {too_long}. {overlong_remedy(found[1])}")

    def encode_chunks(self, records: Iterable[Record]) -> Iterator[Documents]:
        """Tokenises any number of records in bounded memory, on every core."""
        threads = min(os.cpu_count() or 1, 64)
        chunk, size = [], 0
        for record in records:
            chunk.append(record)
            size += sum(len(x) if isinstance(x, str) else sum(map(len, x)) for x in record.values())
            if size >= _CHUNK_CHARACTERS * threads or len(chunk) >= _CHUNK_RECORDS * threads:
                yield self.encode(chunk, threads)
                chunk, size = [], 0
        if chunk:
            yield self.encode(chunk, threads)
