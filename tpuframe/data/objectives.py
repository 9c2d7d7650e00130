"""Turns tokenised documents into input and target sequences."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tpuframe.data.denoisers import Denoiser
from tpuframe.data.pairs import input_head
from tpuframe.data.ragged import Ragged, positions_in
from tpuframe.data.tokenizers import Tokenizer
from tpuframe.errors import ConfigError


@dataclass(frozen=True)
class Examples:
    """Inputs and targets that fit their rows, each in its tokenizer's frame."""

    inputs: Ragged
    targets: Ragged
    truncated: int = 0

    def __len__(self) -> int:
        return len(self.inputs)

    @classmethod
    def concatenate(cls, parts: Sequence["Examples"]) -> "Examples":
        return cls(
            Ragged.concatenate([part.inputs for part in parts]),
            Ragged.concatenate([part.targets for part in parts]),
            sum(part.truncated for part in parts),
        )

    @property
    def lengths(self) -> np.ndarray:
        """[examples, 2]"""
        return np.stack([self.inputs.lengths, self.targets.lengths], axis=1)

    def take(self, indices: np.ndarray) -> "Examples":
        return Examples(self.inputs.take(indices), self.targets.take(indices), self.truncated)


class ExampleMaker:
    """Applies one denoiser at given lengths."""

    def __init__(
        self, denoiser: Denoiser, prefix: str, tokenizer: Tokenizer, lengths: tuple[int, int]
    ) -> None:
        self.denoiser = denoiser
        self.lengths = input_length, target_length = lengths
        self.prefix = denoiser.tag + prefix
        self.start_id = tokenizer.start_id
        head = input_head(tokenizer, self.prefix)
        self._input_frame = head, tokenizer.input_end
        self._target_frame = tokenizer.target_start, (tokenizer.eos_id,)
        # Both rooms include one position for EOS, as a denoiser counts.
        room = input_length - len(head) - len(tokenizer.input_end) + 1
        target_room = target_length - len(tokenizer.target_start)
        if room < 2:
            raise ConfigError(
                f"data.prefix: {self.prefix!r} takes {len(head)} tokens and leaves no "
                f"room in {input_length}. Shorten it or raise data.input_length"
            )
        if misfit := denoiser.misfit(room, target_length, tokenizer.num_sentinels):
            raise ConfigError("data.{}: {}".format(*misfit))
        while denoiser.kind == "spans" and room > 2 and denoiser.target_length(room) > target_room:
            room -= 1
        if target_room < (denoiser.target_length(room) if denoiser.kind == "spans" else 2):
            raise ConfigError(f"data.target_length: {target_length} leaves no room; raise it")
        #: The longest input and target of a pair that stay whole.
        self.limits = room - 1, target_room - 1
        #: Documents are split into pieces of this many tokens.
        self.text_length = denoiser.text_length(room)
        if denoiser.kind == "spans":
            self._noise = np.array([denoiser.noise(n) for n in range(self.text_length + 1)])
            self._sentinels = np.array(
                [tokenizer.sentinel_id(n) for n in range(tokenizer.num_sentinels)], np.int32
            )

    def __call__(self, fields: tuple[Ragged, ...], rng: np.random.Generator) -> Examples:
        truncated = 0
        if self.denoiser.kind == "pairs":
            truncated = int(overlong(fields, self.limits).sum())
            inputs, targets = map(Ragged.truncate, fields, self.limits)
        elif self.denoiser.kind == "prefix":
            inputs, targets = split_prefixes(fields[0].split(self.text_length), self.limits[1], rng)
        else:
            texts = fields[0].split(self.text_length)
            noise, spans = self._noise[texts.lengths].T
            inputs, targets = corrupt_spans(texts, noise, spans, self._sentinels, rng)
        return Examples(
            inputs.wrap(*self._input_frame), targets.wrap(*self._target_frame), truncated
        )


def overlong(pairs: tuple[Ragged, ...], limits: tuple[int, int]) -> np.ndarray:
    """Which pairs have an input or a target over its limit."""
    return (pairs[0].lengths > limits[0]) | (pairs[1].lengths > limits[1])


def split_prefixes(
    texts: Ragged, longest_target: int, rng: np.random.Generator
) -> tuple[Ragged, Ragged]:
    """Cuts each text at a random place into a beginning and its continuation."""
    tails = rng.integers(1, np.clip(texts.lengths - 1, 1, longest_target), endpoint=True)
    heads = texts.lengths - tails
    return (
        Ragged.from_slices(texts.values, texts.starts, heads),
        Ragged.from_slices(texts.values, texts.starts + heads, tails),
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

    marks = sentinels[positions_in(spans)]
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
