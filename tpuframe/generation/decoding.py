"""The settings of generation, and what it asks of a model."""

import dataclasses
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, NamedTuple, Protocol, Self

import jax
import numpy as np
from pydantic import Field

from tpuframe.config import NonNegativeFloat, PositiveInt, Problem, Section
from tpuframe.generation.trie import Trie
from tpuframe.layers.kv_cache import Cursor

logger = logging.getLogger(__name__)

Memory = Any
"""A pytree of what decoding reads but never changes, such as cross attention's keys and values.

Each array has a row for each input. Adding or removing padding at its end must change no result."""
Cache = Any
"""A pytree of what decoding writes, such as self attention's keys and values.

Each array has a row for each hypothesis, and the rows of one input are adjacent.
Between steps, `kv_cache.resized` may change their length."""
LogitsHook = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]
"""`hook(logits, ids, positions)` returns new logits, [batch, hypotheses, vocabulary].

`ids`, [batch, hypotheses, length], holds the output so far, and `positions`, [batch], its length.
"""
Scalar = Any
"""A NumPy number on the host, and an array of no dimensions inside a compiled function."""

_Length = Annotated[int, Field(gt=0, le=2**16, description="a whole number from 1 to 65536")]
_Exponent = Annotated[float, Field(ge=-10, le=10, description="a number from -10 to 10")]
_Share = Annotated[float, Field(gt=0, le=1, description="a number above 0, up to 1")]
_Penalty = Annotated[float, Field(ge=0.01, le=100, description="a number from 0.01 to 100")]
_Count = Annotated[int, Field(ge=0, le=2**16, description="a whole number from 0 to 65536")]
_SAMPLING_KEYS = ("temperature", "top_k", "top_p")


class TokenIds(NamedTuple):
    """The special ids: padding, end of sequence, and the decoder's first input. These are T5's."""

    pad: int = 0
    eos: int = 1
    start: int = 0


class Generative(Protocol):
    """An `nnx.Module` whose `config` has `vocab_size` and `token_ids`.

    One whose output goes on from a prompt sets `continues_input`, so that penalties count it. A
    config's `stop_token_ids`, if it has them, end an output as EOS does.
    """

    config: Any

    def encode(self, inputs: jax.Array, segment_ids: jax.Array, /) -> jax.Array:
        """From ids or embeddings to [rows, length, width]. Segment 0 is padding."""
        ...

    def prefill(
        self, encoded: jax.Array, segment_ids: jax.Array, hypotheses: int, length: int, /
    ) -> tuple[Memory, Cache]:
        """The memory of each input, and an empty cache for `length` ids of each hypothesis."""
        ...

    def decode_next(
        self, ids: jax.Array, memory: Memory, cache: Cache, cursor: Cursor, /
    ) -> tuple[jax.Array, Cache]:
        """From the last ids, [batch, hypotheses], to float32[batch, hypotheses, vocabulary]."""
        ...


def stop_ids(model: Generative) -> tuple[int, ...]:
    return model.config.token_ids.eos, *getattr(model.config, "stop_token_ids", ())


@dataclasses.dataclass(frozen=True, kw_only=True)
class GenerationConfig(Section):
    """Greedy by default. Setting `temperature`, `top_k` or `top_p` samples instead."""

    max_new_tokens: _Length | None = None
    beams: PositiveInt = 1
    length_penalty: _Exponent = 1.0
    """A finished beam scores its log-probability divided by its length to this power."""
    temperature: NonNegativeFloat | None = None
    top_k: PositiveInt | None = None
    top_p: _Share | None = None
    repetition_penalty: _Penalty = 1.0
    no_repeat_ngram_size: _Count = 0
    min_new_tokens: _Count = 0

    @property
    def samples(self) -> bool:
        return self.temperature != 0 and any((self.temperature, self.top_k, self.top_p))

    def with_defaults(self, settings: Mapping[str, Any], source: str | None = None) -> Self:
        """Fills the keys that were not given from `settings`, such as a pretrained model's own.

        If sampling was asked for, their beams are ignored, and the other way round.
        """
        taken = {key: x for key, x in settings.items() if key not in self.given_keys}
        dropped = ("beams",) if self.samples else _SAMPLING_KEYS if self.beams > 1 else ()
        taken = {key: x for key, x in taken.items() if key not in dropped}
        merged = dataclasses.replace(self, **taken)
        changed = [f"{key}={x}" for key, x in taken.items() if x != getattr(self, key)]
        if changed and source:
            logger.info("generation settings from %s: %s", source, ", ".join(changed))
        return merged

    def problems(self) -> Iterator[Problem]:
        if self.samples and self.beams > 1:
            yield "beams", "cannot be used with temperature, top_k or top_p; drop one or the other."


class SearchValues(NamedTuple):
    """The settings that a compiled search reads as scalars, so that a new value compiles nothing.

    None leaves a setting's arithmetic out of the program. JAX compiles once for each pattern of
    Nones, since they are part of the argument's structure.
    """

    seed: Scalar
    max_new_tokens: Scalar
    """At most the search's length."""
    temperature: Scalar | None = None
    """None for a search that never samples."""
    top_p: Scalar | None = None
    length_penalty: Scalar | None = None
    repetition_penalty: Scalar | None = None
    no_repeat_ngram_size: Scalar | None = None
    min_new_tokens: Scalar | None = None
    samples: Scalar | None = None
    """Chooses between sampling and greedy search, in a program that can do both."""
    trie: Trie | None = None
    """The only outputs that are allowed. It is whole on every device."""

    @classmethod
    def of(cls, config: GenerationConfig, seed: int, limit: int, *, general: bool = False) -> Self:
        """Only the settings in use or, if `general`, all that another call could turn on."""

        def unless_neutral(value: Scalar, neutral: int) -> Scalar | None:
            return value if general or value != neutral else None

        values = cls(
            np.uint32(seed),
            np.int32(limit),
            length_penalty=unless_neutral(np.float32(config.length_penalty), 1),
            repetition_penalty=unless_neutral(np.float32(config.repetition_penalty), 1),
            no_repeat_ngram_size=unless_neutral(np.int32(config.no_repeat_ngram_size), 0),
            min_new_tokens=unless_neutral(np.int32(config.min_new_tokens), 0),
        )
        if config.beams > 1 or not (config.samples or general):
            return values
        return values._replace(
            temperature=np.float32(config.temperature or 1),
            top_p=unless_neutral(np.float32(config.top_p or 1), 1),
            samples=np.bool_(config.samples) if general else None,
        )

    @property
    def has_penalties(self) -> bool:
        penalties = self.repetition_penalty, self.no_repeat_ngram_size, self.min_new_tokens
        return any(x is not None for x in penalties)
