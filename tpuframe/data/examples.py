"""Runs an objective's conversion on tokenised records, and checks what comes out."""

from typing import NamedTuple

import numpy as np

from tpuframe.data.config import Source
from tpuframe.data.converter import FeatureConverter
from tpuframe.data.features import Examples, FeatureGroup, Sequences, Side, are_documents
from tpuframe.data.framing import Framing
from tpuframe.data.number_fields import decode_numbers
from tpuframe.data.ragged import Ragged
from tpuframe.data.text_lists import decode_lists
from tpuframe.data.tokenizers import Tokenizer
from tpuframe.errors import ConfigError, DataError, UserError


class Conversion(NamedTuple):
    """The examples that were made from some records."""

    #: Each example's named sequences, such as its input and its target.
    sequences: Sequences
    #: The same examples as the features of a batch, not yet packed or padded.
    examples: Examples
    #: How many records had a text cut to fit.
    num_truncated: int
    #: The settings to which they were cut, such as "data.input_length=128".
    exceeded_settings: list[str]

    @property
    def num_left_out(self) -> int:
        """How many examples the objective made no features of."""
        return max(0, len(next(iter(self.sequences.values()))) - len(self.examples))


def refuse_if_all_left_out(source: Source, converted: Conversion) -> None:
    if converted.num_left_out and not len(converted.examples):
        reason = source.converter.left_out_because
        raise DataError(f"every record of {source.name} is left out, because {reason}")


class ExampleMaker:
    """One converter, bound to a tokenizer, a prefix and the lengths of a row."""

    def __init__(
        self,
        converter: FeatureConverter,
        prefix: str,
        tokenizer: Tokenizer,
        lengths: tuple[int, int],
    ) -> None:
        self.converter = converter
        self.reads_documents = are_documents(converter.fields)
        self.framing = Framing(tokenizer, converter.tag + prefix, lengths)
        # The prefix takes some of the input's positions, and EOS is counted as the objective's.
        usable = self.framing.limits["input"] + 1, lengths[1]
        for key, remedy in converter.problems(usable, tokenizer.num_sentinels):
            raise ConfigError(f"data.{key}: {remedy}")
        self.groups = tuple(converter.feature_groups(*lengths))
        self.text_length = converter.text_length(self.framing)

    def __call__(self, fields: Sequences, rng: np.random.Generator) -> Conversion:
        """Truncates and frames each field's tokens, then has the converter make the features."""
        prepared, truncated, exceeded_settings = dict(fields), set[int](), set[str]()
        for name, role in self.converter.fields:
            if role in ("number", "record"):
                prepared[name] = decode_numbers(fields[name], self.framing.tokenizer.eos_id)
            elif role == "texts":
                prepared[name] = decode_lists(fields[name], self.framing.tokenizer.eos_id)
            elif role in ("input", "target"):
                limit = self.framing.limits[role]
                if overlong := np.flatnonzero(fields[name].lengths > limit).tolist():
                    truncated.update(overlong)
                    exceeded_settings.add(f"data.{role}_length={self.framing.lengths[role]}")
                prepared[name] = self.framing.frame(role, fields[name].truncate(limit))
        for side, records in self.converter.overlong(prepared, self.framing).items():
            if len(records) and self.converter.data.overlong == "error":  # In a prepared corpus.
                remedy = "Raise it, or set data.overlong=truncate"
                raise DataError(f"a text does not fit in data.{side}_length. {remedy}")
            if len(records):
                truncated.update(records.tolist())
                exceeded_settings.add(f"data.{side}_length={self.framing.lengths[side]}")
        sequences = self.converter.examples(prepared, self.framing, rng)
        features = self.converter.features(sequences, self.framing)
        if fault := _fault_in_features(features, self.groups):
            raise UserError(f"{type(self.converter).__name__}.features: {fault}.")
        examples = Examples.from_features(features, self.groups)
        return Conversion(sequences, examples, len(truncated), sorted(exceeded_settings))

    def first_overlong(self, fields: Sequences) -> tuple[int, Side] | None:
        """The first record that the converter itself would cut, and the length that it exceeds."""
        found = self.converter.overlong(fields, self.framing).items()
        return min(((int(x.min()), side) for side, x in found if len(x)), default=None)


def _fault_in_features(features: Sequences, groups: tuple[FeatureGroup, ...]) -> str | None:
    """What is wrong with the features that a converter returned, if anything is."""
    declared = [name for group in groups for name in group.features]
    if sorted(features) != sorted(declared):
        return f"it gives {sorted(features)}, but feature_groups declares {sorted(declared)}"
    if wrong := [name for name in declared if not isinstance(features[name], Ragged)]:
        return f"{wrong[0]} must be a Ragged, with one sequence for each example"
    if len({len(features[name]) for name in declared}) > 1:
        counts = ", ".join(f"{name} {len(features[name])}" for name in declared)
        return f"the features hold different numbers of examples ({counts})"
    for group in groups:
        first, *others = group.features
        lengths = features[first].lengths
        for name in others:
            if not np.array_equal(features[name].lengths, lengths):
                return f"{name} and {first} are in one group, so each example needs equal lengths"
        if len(lengths) and not 1 <= lengths.min() <= lengths.max() <= group.length:
            found = f"{lengths.min()} to {lengths.max()}"
            return f"{first} has sequences of {found} positions, where 1 to {group.length} fit"
    return None
