"""Whole records, for an objective whose loss depends on them, as a reward function's does.

A batch holds only numbers. So it carries a key for each record, a hash of its content, under which
every host can look the record up.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

from tpuframe.data.features import Field
from tpuframe.data.records.record import Record
from tpuframe.data.templates import Template

NOT_PREPARED = "a reward needs the records, which a prepared corpus lacks; train on the files"


class Prompt(NamedTuple):
    """A record, with the texts that the templates make of it."""

    #: All of the record's fields, as its file has them.
    own: dict[str, Any]
    #: The file and the line, for messages.
    where: str
    #: Without the prefix.
    input: str
    #: Empty if the record has no target.
    references: tuple[str, ...]

    @classmethod
    def of(cls, record: Record, fields: Sequence[Field], templates: Mapping[str, Template]) -> Self:
        by_role = {role: templates[name] for name, role in reversed(fields)}
        target = by_role["record"]
        has_target = all(name in record for name in target.required)
        references = target.render_each(record) if has_target else ()
        return cls(record.own, record.where, by_role["input"].render(record), references)

    @property
    def key(self) -> int:
        """A signed 64-bit number, which does not depend on where the record lies."""
        content = json.dumps([self.own, self.input, self.references], default=str).encode()
        digest = hashlib.blake2b(content, digest_size=8).digest()
        return int.from_bytes(digest, "little", signed=True)
