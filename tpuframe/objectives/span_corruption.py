"""T5's pretraining objective: the model writes the spans that were removed from a text.

text    Thank you for inviting me to your party
input   Thank you <extra_id_0> me to your <extra_id_1>
target  <extra_id_0> for inviting <extra_id_1> party

A long text has more spans than a tokenizer has sentinels. Its sentinels start again from the first
once all are used, and the order of the spans tells apart those that share one.
"""

import bisect
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from tpuframe.config import Problem
from tpuframe.data.config import DataConfig
from tpuframe.data.features import Sequences
from tpuframe.data.framing import Framing
from tpuframe.data.ragged import Ragged, positions_in
from tpuframe.errors import ConfigError
from tpuframe.objectives.base import DocumentObjective


@dataclass(frozen=True)
class Noise:
    """How much of a text is removed, and the lengths that follow. They all count EOS."""

    density: float
    mean_span_length: float

    def removed(self, text_length: int) -> tuple[int, int]:
        """How many tokens T5's rule removes from a text, and in how many spans."""
        tokens = max(1, min(round(text_length * self.density), text_length - 1))
        # Two spans need a kept token between them.
        spans = min(round(tokens / self.mean_span_length), text_length - tokens + 1)
        return tokens, max(1, spans)

    def corrupted_lengths(self, text_length: int) -> tuple[int, int]:
        """The lengths of a text's input and target. Each has one sentinel for each span."""
        tokens, spans = self.removed(text_length)
        return text_length - tokens + spans + 1, tokens + spans + 1

    def longest_text(self, input_length: int) -> int:
        """The longest text whose input fits in `input_length`."""
        lengths = range(1, int(input_length / (1 - self.density)) + 2)
        return bisect.bisect_right(
            lengths, input_length, key=lambda length: self.corrupted_lengths(length)[0]
        )

    def target_length(self, input_length: int) -> int:
        return self.corrupted_lengths(self.longest_text(input_length))[1]


class SpanCorruption(DocumentObjective):
    def __init__(self, data: DataConfig, noise: Noise | None = None) -> None:
        super().__init__(data)
        self.noise = noise or Noise(data.noise_density, data.mean_span_length)

    def examples(self, fields: Sequences, framing: Framing, rng: np.random.Generator) -> Sequences:
        texts = fields["text"].split(self.text_length(framing))
        lengths, which = np.unique(texts.lengths, return_inverse=True)
        removed = np.array([self.noise.removed(n) for n in lengths.tolist()], int).reshape(-1, 2)
        tokens, spans = removed[which].T
        inputs, targets = corrupt_spans(texts, tokens, spans, framing.sentinel_ids, rng)
        return {"input": framing.frame("input", inputs), "target": framing.frame("target", targets)}

    def text_length(self, framing: Framing) -> int:
        """The longest text whose input and target both fit beside their frames."""
        input_room, target_room = (framing.limits[side] + 1 for side in ("input", "target"))
        while self.noise.target_length(input_room) > target_room:
            if input_room <= 2:
                length = framing.lengths["target"]
                raise ConfigError(f"data.target_length: {length} leaves no room; raise it")
            input_room -= 1
        return self.noise.longest_text(input_room)

    def default_target_length(self) -> int:
        return self.noise.target_length(self.data.input_length)

    def identity(self) -> dict[str, Any]:
        keys = ("noise_density", "mean_span_length")
        return {f"data.{key}": getattr(self.data, key) for key in keys}

    def problems(self, lengths: tuple[int, int], num_sentinels: int) -> Iterator[Problem]:
        input_length, target_length = lengths
        if not num_sentinels:
            remedy = "List them in data.added_tokens, or set data.objective=prefix_lm"
            yield (
                "objective",
                "span corruption needs sentinels such as <extra_id_0>, and this tokenizer has "
                f"none. {remedy}",
            )
        elif target_length < (derived := self.noise.target_length(input_length)):
            yield (
                "target_length",
                f"span corruption turns {input_length} input tokens into {derived} target tokens, "
                f"which do not fit in {target_length}. Set data.target_length to {derived} or more "
                "(null derives it from the config's objectives)",
            )


def corrupt_spans(
    texts: Ragged,
    noise: np.ndarray,
    spans: np.ndarray,
    sentinels: np.ndarray,
    rng: np.random.Generator,
) -> tuple[Ragged, Ragged]:
    """Moves `noise[i]` tokens of text i, in `spans[i]` spans, from its input to its target.

    Every layout is equally likely, so a text's first token is as likely to go as its last.
    """
    kept = texts.lengths - noise
    # The removed tokens of all texts in a row: each text's first opens a span, and some others do.
    opens_span = np.ones(noise.sum(), bool)
    opens_span[positions_in(noise) > 0] = _choose(noise - 1, spans - 1, rng)
    # Each span goes into a gap of its own, before, between or after its text's kept tokens.
    gaps = np.flatnonzero(_choose(kept + 1, spans, rng))
    kept_before_span = gaps - np.repeat(np.arange(len(texts)), spans)
    removed = np.arange(len(opens_span)) + kept_before_span[np.cumsum(opens_span) - 1]

    marks = sentinels[positions_in(spans) % len(sentinels)]
    values = texts.values.astype(np.int32)
    targets = np.insert(values[removed], np.flatnonzero(opens_span), marks)
    values[removed[opens_span]] = marks
    inputs = np.delete(values, removed[~opens_span])
    return Ragged.from_lengths(inputs, kept + spans), Ragged.from_lengths(targets, noise + spans)


def _choose(sizes: np.ndarray, counts: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A mask over groups laid end to end, with `counts[i]` of group i's `sizes[i]` items set."""
    total = int(sizes.sum())
    groups = np.repeat(np.arange(len(sizes)), sizes)
    # Sorting by group and then by a permutation shuffles within groups, and has no ties to break.
    shuffled = np.argsort(groups * total + rng.permutation(total))
    return (positions_in(sizes) < np.repeat(counts, sizes))[shuffled]
