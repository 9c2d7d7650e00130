"""The compiled decoder: a batch of slots, each refilled from a queue as soon as its input ends.

Each shard of the batch has its own part of the queue, so no input moves between devices.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from tpuframe.generation.batching import for_host
from tpuframe.generation.decoding import Cache, Generative, Memory
from tpuframe.generation.search import Context, Found, Row, Search
from tpuframe.layers.kv_cache import Cursor
from tpuframe.parallel.sharding import batch_shards, constrain


class Inputs(NamedTuple):
    """A batch of inputs, ready to be decoded."""

    memory: Memory
    context: Context


class Slots(NamedTuple):
    rows: Row
    inputs: Inputs
    cache: Cache


def read_inputs(
    model: Generative, search: Search, inputs: jax.Array, segment_ids: jax.Array
) -> Inputs:
    return _placed(_prefill(model, search, inputs, segment_ids)[0])


def resized(model: Generative, static: tuple[Search, Any], inputs: Inputs) -> Inputs:
    """Pads or cuts inputs to what a batch of another shape would give."""

    def fit(x: jax.Array, wanted: jax.ShapeDtypeStruct) -> jax.Array:
        changes = [(0, new - old, 0) for old, new in zip(x.shape, wanted.shape, strict=True)]
        return jax.lax.pad(x, jnp.zeros((), x.dtype), changes)

    return _placed(jax.tree.map(fit, inputs, _shapes(model, *static)[0]))


def empty_slots(model: Generative, static: tuple[Search, Any]) -> Slots:
    search, batch = static
    inputs, cache = jax.tree.map(jnp.zeros_like, _shapes(model, search, batch))
    rows = jax.vmap(search.start)(jnp.full(batch.shape[0], -1, jnp.int32))
    return _placed(Slots(rows, inputs, cache))


def decode(
    model: Generative,
    search: Search,
    slots: Slots,
    queue: Inputs,
    numbers: jax.Array,
    seed: jax.Array,
    limit: jax.Array,
    is_last: jax.Array,
) -> tuple[Slots, tuple[Found, Found]]:
    """Steps until every queued input has a slot or, for the last queue, until all have ended.

    `numbers` has each queued input's index, and -1 after a shard's last. `limit` is at most the
    search's length. Also returns what each queued input found in its slot, and the slots' state.
    """
    shards = batch_shards(jax.sharding.get_abstract_mesh())

    def by_shard(tree: Any) -> Any:
        return jax.tree.map(lambda x: x.reshape(shards, -1, *x.shape[1:]), tree)

    def whole(tree: Any) -> Any:
        return _placed(jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), tree))

    queued = by_shard(numbers >= 0).sum(axis=1)

    def can_refill(state: _Refilling) -> jax.Array:
        return ((state.taken < queued) & ~by_shard(state.rows.found.is_open).all(axis=1)).any()

    def refill(state: _Refilling) -> _Refilling:
        arguments = *by_shard((state[:3], queue, numbers)), state.taken
        moved, taken = jax.vmap(lambda *one: _refill_one(search, *one))(*arguments)
        return _Refilling(*whole(moved), taken)

    def goes_on(carry: tuple[_Refilling, Cache]) -> jax.Array:
        return (carry[0].taken < queued).any() | (is_last & carry[0].rows.found.is_open.any())

    def step(carry: tuple[_Refilling, Cache]) -> tuple[_Refilling, Cache]:
        state = jax.lax.while_loop(can_refill, refill, carry[0])
        rows, inputs = state.rows, state.inputs
        # A slot that has ended still takes the step, where it must cost no more than a new one.
        cursor = Cursor(jnp.where(rows.found.is_open, rows.position, 0), rows.lineage)
        logits, cache = model.decode_next(rows.last, inputs.memory, carry[1], cursor)
        if search.logits_hook:
            logits = search.logits_hook(logits, rows.ids, rows.position)
        extend = jax.vmap(search.extend, (0, 0, 0, None, None))
        rows = extend(rows, logits.astype(jnp.float32), inputs.context, seed, limit)
        return state._replace(rows=_placed(rows)), _placed(cache)

    nobody = jax.vmap(search.start)(jnp.full_like(numbers, -1)).found
    start = _Refilling(slots.rows, slots.inputs, nobody, jnp.zeros_like(queued))
    state, cache = jax.lax.while_loop(goes_on, step, (start, slots.cache))
    return _placed(Slots(state.rows, state.inputs, cache)), for_host((state.left, state.rows.found))


class _Refilling(NamedTuple):
    rows: Row
    inputs: Inputs
    left: Found
    """What each queued input found in its slot."""
    taken: jax.Array
    """How far each shard is through its queue."""


def _refill_one(
    search: Search,
    state: tuple[Row, Inputs, Found],
    queue: Inputs,
    numbers: jax.Array,
    taken: jax.Array,
) -> tuple[tuple[Row, Inputs, Found], jax.Array]:
    """Moves a shard's next input into its first free slot, if it has both."""
    rows, inputs, left = state
    slot, nowhere = rows.found.is_open.argmin(), len(numbers)
    moves = ~rows.found.is_open[slot] & (taken < (numbers >= 0).sum())

    def take(tree: Any, index: jax.Array) -> Any:
        return jax.tree.map(lambda x: x.at[index].get(mode="clip"), tree)

    def put(tree: Any, index: jax.Array, new: Any) -> Any:
        index = jnp.where(moves, index, nowhere)
        return jax.tree.map(lambda x, row: x.at[index].set(row, mode="drop"), tree, new)

    return (
        put(rows, slot, search.start(take(numbers, taken))),
        put(inputs, slot, take(queue, taken)),
        put(left, taken, take(rows.found, slot)),
    ), taken + moves


def _prefill(
    model: Generative, search: Search, inputs: jax.Array, segment_ids: jax.Array
) -> tuple[Inputs, Cache]:
    encoded = model.encode(inputs, segment_ids)
    memory, cache = model.prefill(encoded, segment_ids, search.config.beams, search.length)
    start = jnp.full((len(inputs), 1), search.start_id, jnp.int32)
    if not getattr(model, "continues_input", False):
        context = Context(start, jnp.ones(len(inputs), jnp.int32))
    elif inputs.ndim == 2:
        context = Context(inputs, segment_ids.sum(axis=1))
    else:
        context = Context(start, jnp.zeros(len(inputs), jnp.int32))
    return Inputs(memory, context), cache


def _shapes(model: Generative, search: Search, batch: jax.ShapeDtypeStruct) -> tuple[Inputs, Cache]:
    segment_ids = jax.ShapeDtypeStruct(batch.shape[:2], jnp.int32)
    # On a copy, since a part may write to its state.
    return jax.eval_shape(lambda *x: _prefill(nnx.clone(model), search, *x), batch, segment_ids)


def _placed(tree: Any) -> Any:
    """Split by rows, and keys and values by heads too."""

    def place(x: jax.Array) -> jax.Array:
        rest = ("heads", None, None) if x.ndim == 4 else (None,) * (x.ndim - 1)
        return constrain(x, "batch", *rest)

    return jax.tree.map(place, tree)
