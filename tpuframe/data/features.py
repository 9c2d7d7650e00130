"""The words of the data pipeline: a record has fields, and an example has features.

A field is a value in a data file, such as the text under "input". A feature is one array of a
batch, such as "input_ids". An objective declares both, and says how one becomes the other.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, Self

import numpy as np

from tpuframe.data.ragged import Ragged

Side = Literal["input", "target"]
Role = Literal["input", "target", "document", "number", "record", "text", "texts"]

#: Each key's array is [rows, length].
Batch = dict[str, np.ndarray]
#: One sequence for each record or example, by name.
Sequences = Mapping[str, Ragged]


class Field(NamedTuple):
    """A field that an objective reads from each record. Its role says how it is prepared.

    - `input`: text for the encoder. It gets `data.prefix` and EOS, and fits `data.input_length`.
    - `target`: text for the decoder. It gets EOS, and fits `data.target_length`.
    - `document`: running text, which the objective cuts into examples. It is the only field.
    - `number`: a weight or a score, given to the objective as a sequence of one float.
    - `record`: a target that may be absent. The objective gets the whole record's key in its place,
      as the 64 bits of one float. See `data.prompts`.
    - `text`: tokenised, but left for the objective to frame and to cut.
    - `texts`: the same for a text or a list of them, given as `TextLists`. Empty ones are absent.
    """

    name: str
    role: Role


DOCUMENT_FIELDS = (Field("text", "document"),)
PAIR_FIELDS = (Field("input", "input"), Field("target", "target"))


def are_documents(fields: Sequence[Field]) -> bool:
    return any(field.role == "document" for field in fields)


def keeps_records(fields: Sequence[Field]) -> bool:
    return any(field.role == "record" for field in fields)


@dataclasses.dataclass(frozen=True)
class FeatureGroup:
    """Features that have one value for each position of the same sequence.

    They are packed together into rows of `length`. The batch gains the array `segment_ids`, which
    numbers a row's examples from 1 and is 0 in the padding. An example has the same number in
    every group.
    """

    segment_ids: str
    length: int
    #: int32, padded with the tokenizer's pad id.
    tokens: tuple[str, ...]
    #: int32, padded with 0.
    integers: tuple[str, ...] = ()
    #: float32, padded with 0.
    floats: tuple[str, ...] = ()

    @property
    def features(self) -> tuple[str, ...]:
        return self.tokens + self.integers + self.floats

    @property
    def label(self) -> str:
        """A word for messages: "target" for a group whose last tokens are "target_ids"."""
        return (self.tokens or self.features)[-1].removesuffix("_ids")

    @property
    def dtypes(self) -> dict[str, type[np.generic]]:
        """The type of each of the group's arrays in a batch. The segment ids come last."""
        names = (*self.features, self.segment_ids)
        return {name: np.float32 if name in self.floats else np.int32 for name in names}


def with_lengths(
    groups: Sequence[FeatureGroup], lengths: Sequence[int]
) -> tuple[FeatureGroup, ...]:
    pairs = zip(groups, lengths, strict=True)
    return tuple(dataclasses.replace(group, length=length) for group, length in pairs)


@dataclasses.dataclass(frozen=True)
class Examples:
    """Examples that are ready to be packed: one `Ragged` for each feature group.

    Its values are int32 [positions, the group's features]. A float is kept as its 32 bits, so that
    one copy moves all of a group's features.
    """

    groups: tuple[Ragged, ...]

    @classmethod
    def from_features(cls, features: Sequences, groups: Sequence[FeatureGroup]) -> Self:
        def join(group: FeatureGroup) -> Ragged:
            columns = [
                features[name].values.astype(group.dtypes[name], copy=False).view(np.int32)
                for name in group.features
            ]
            return Ragged(np.stack(columns, axis=1), features[group.features[0]].offsets)

        return cls(tuple(map(join, groups)))

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        by_group = zip(*(part.groups for part in parts), strict=True)
        return cls(tuple(map(Ragged.concatenate, by_group)))

    def __len__(self) -> int:
        return len(self.groups[0])

    @property
    def lengths(self) -> np.ndarray:
        """The positions that each example takes in each group: [examples, groups]."""
        return np.stack([group.lengths for group in self.groups], axis=1)

    def take(self, indices: np.ndarray) -> "Examples":
        return Examples(tuple(group.take(indices) for group in self.groups))
