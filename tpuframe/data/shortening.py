"""`data.truncate_field`: an overlong input loses the end of one field, and none of its other text.

The whole text is tokenised as usual, and tokens are then taken out of its middle. So an input that
fits is unchanged, and what remains of a longer one has the ids that it would have had anyway.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from tpuframe.data.config import DataConfig, Source
from tpuframe.data.framing import Framing
from tpuframe.data.templates import Template
from tpuframe.data.tokenizers import Tokenizer
from tpuframe.errors import DataError

# No record can hold this character, since it is not valid Unicode by itself.
_PLACEHOLDER = "\ud800"


class Surroundings(NamedTuple):
    """The text of an input on either side of the field that may be shortened."""

    before: str
    after: str

    @classmethod
    def of(cls, field: str, template: Template, record: Mapping[str, Any]) -> Self:
        """The template must hold the field once."""
        marked = {**record, template.spelling_of(field) or field: _PLACEHOLDER}
        return cls(*template.render(marked).split(_PLACEHOLDER))


@dataclass(frozen=True)
class Shortening:
    field: str
    #: The most tokens that an input may have, not counting the prefix and EOS.
    room: int
    tokenizer: Tokenizer

    @classmethod
    def of_source(cls, source: Source, config: DataConfig, tokenizer: Tokenizer) -> Self | None:
        field = source.truncate_field
        if not (field and any(x.spelling_of(field) for x in source.templates.values())):
            return None
        framing = Framing(tokenizer, source.converter.tag + source.prefix, config.lengths())
        return cls(field, framing.limits["input"], tokenizer)

    def __call__(self, text: str, ids: np.ndarray, around: Surroundings, where: str) -> np.ndarray:
        """At most `room` of `ids`, which are those of `text`. `where` names the record."""
        tokenizer, up_to_field_end = self.tokenizer, text[: len(text) - len(around.after)]
        before, through = tokenizer.encode_many([around.before, up_to_field_end], sentinels=True)
        # A token may span either edge of the field. It then counts as other text, and stays.
        first, end = _common_length(ids, before), _common_length(ids, through)
        if first < len(before):
            characters = len(tokenizer.decode(before))
            while first < end and len(tokenizer.decode(ids[:first])) < characters:
                first += 1
        if (cut := end - (len(ids) - self.room)) >= first:
            return np.concatenate([ids[:cut], ids[end:]])
        others = tokenizer.encode(around.before + around.after, sentinels=True)
        if len(others) > self.room:
            raise DataError(
                f"{where}: even with an empty {self.field!r}, the input has {len(others)} tokens, "
                f"and there is room for {self.room}. Raise data.input_length"
            )
        return others


def _common_length(a: np.ndarray, b: np.ndarray) -> int:
    """How many ids two sequences start with alike."""
    length = min(len(a), len(b))
    return int(np.append(a[:length] != b[:length], True).argmax())
