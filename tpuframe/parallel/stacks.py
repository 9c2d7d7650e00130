"""Lets a scan reach weights that the trainer keeps stacked, though the model shows them by layer.

The trainer hands a model the slices of each stack. Where the model stacks them again, it gets the
stack itself, and the compiler never sees the slices that nothing else reads.
"""

import contextlib
import contextvars
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp


class _Slice(NamedTuple):
    value: jax.Array
    """Held, so that its id is not reused."""
    source: jax.Array
    position: int


_SLICES: contextvars.ContextVar[dict[int, _Slice]] = contextvars.ContextVar("slices")


@contextlib.contextmanager
def remembering_stacks() -> Iterator[None]:
    """Within it, `stack` undoes `unstack` at no cost."""
    token = _SLICES.set({})
    try:
        yield
    finally:
        _SLICES.reset(token)


def unstack(stacked: jax.Array) -> list[jax.Array]:
    """The slices along the first axis."""
    slices = list(jnp.unstack(stacked))
    _SLICES.get({}).update({id(x): _Slice(x, stacked, n) for n, x in enumerate(slices)})
    return slices


def stack(arrays: Sequence[jax.Array]) -> jax.Array:
    """`jnp.stack(arrays)`."""
    known = _SLICES.get({})
    if not all(id(x) in known for x in arrays):
        return jnp.stack(arrays)
    pieces = []
    slices = enumerate(known[id(x)] for x in arrays)
    for _, run in itertools.groupby(slices, lambda s: (id(s[1].source), s[1].position - s[0])):
        (_, source, first), *rest = (one for _, one in run)
        count = 1 + len(rest)
        pieces.append(source if count == len(source) else source[first : first + count])
    return pieces[0] if len(pieces) == 1 else jnp.concatenate(pieces)
