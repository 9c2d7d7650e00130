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
from tpuframe.layers import weights_first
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


class Room(NamedTuple):
    """The shape of the slots."""

    search: Search
    batch: jax.ShapeDtypeStruct
    """Of the padded inputs."""
    cache_length: int


class Progress(NamedTuple):
    left: Found
    """What each queued input found in the slot that it took."""
    current: Found
    positions: jax.Array


def read_inputs(
    model: Generative, search: Search, inputs: jax.Array, segment_ids: jax.Array
) -> Inputs:
    return _placed(_prefill(model, search, search.length, inputs, segment_ids)[0])


def resized_inputs(model: Generative, room: Room, inputs: Inputs) -> Inputs:
    return _placed(jax.tree.map(_resized, inputs, _shapes(model, room)[0]))


def resized_cache(model: Generative, room: Room, cache: Cache) -> Cache:
    return _placed(jax.tree.map(_resized, cache, _shapes(model, room)[1]))


def empty_slots(model: Generative, room: Room) -> Slots:
    inputs, cache = jax.tree.map(jnp.zeros_like, _shapes(model, room))
    rows = jax.vmap(room.search.start)(jnp.full(room.batch.shape[0], -1, jnp.int32))
    return _placed(Slots(rows, inputs, cache))


def transposed_kernels(model: Any, _static: None) -> weights_first.Kernels:
    return weights_first.transposed_kernels(model)


def decode(
    model: Generative,
    room: Room,
    slots: Slots,
    kernels: weights_first.Kernels,
    queue: Inputs,
    numbers: jax.Array,
    taken: jax.Array,
    seed: jax.Array,
    limit: jax.Array,
    is_last: jax.Array,
) -> tuple[Slots, jax.Array, Progress]:
    """Steps until every queued input has a slot or, for the last queue, until all have ended.

    It stops early if an output has filled the cache. `numbers` has each queued input's index, and
    -1 after a shard's last. `taken` says how far each shard is through its queue, and comes back
    moved on. `limit` is at most the search's length.
    """
    search = room.search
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
        rows, inputs, left = whole(moved)
        return _Refilling(rows, inputs, left, taken)

    def goes_on(carry: tuple[_Refilling, Cache]) -> jax.Array:
        is_open, position = carry[0].rows.found.is_open, carry[0].rows.position
        has_work = (carry[0].taken < queued).any() | (is_last & is_open.any())
        return has_work & ~(is_open & (position >= room.cache_length)).any()

    def step(carry: tuple[_Refilling, Cache]) -> tuple[_Refilling, Cache]:
        state = jax.lax.while_loop(can_refill, refill, carry[0])
        rows, inputs = state.rows, state.inputs
        lineage = None if rows.lineage is None else rows.lineage[..., : room.cache_length]
        cursor = Cursor(jnp.where(rows.found.is_open, rows.position, 0), lineage)
        with weights_first.using(model, kernels) as same:
            logits, cache = same.decode_next(rows.last, inputs.memory, carry[1], cursor)
        if search.logits_hook:
            logits = search.logits_hook(logits, rows.ids, rows.position)
        extend = jax.vmap(search.extend, (0, 0, 0, None, None))
        rows = extend(rows, logits.astype(jnp.float32), inputs.context, seed, limit)
        return state._replace(rows=_placed(rows)), _placed(cache)

    nobody = jax.vmap(search.start)(jnp.full_like(numbers, -1)).found
    start = _Refilling(slots.rows, slots.inputs, nobody, taken)
    state, cache = jax.lax.while_loop(goes_on, step, (start, slots.cache))
    progress = for_host(Progress(state.left, state.rows.found, state.rows.position))
    return _placed(Slots(state.rows, state.inputs, cache)), _placed(state.taken), progress


class _Refilling(NamedTuple):
    rows: Row
    inputs: Inputs
    left: Found
    taken: jax.Array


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
    model: Generative, search: Search, length: int, inputs: jax.Array, segment_ids: jax.Array
) -> tuple[Inputs, Cache]:
    encoded = model.encode(inputs, segment_ids)
    memory, cache = model.prefill(encoded, segment_ids, search.config.beams, length)
    start = jnp.full((len(inputs), 1), search.start_id, jnp.int32)
    if not getattr(model, "continues_input", False):
        context = Context(start, jnp.ones(len(inputs), jnp.int32))
    elif inputs.ndim == 2:
        context = Context(inputs, segment_ids.sum(axis=1))
    else:
        context = Context(start, jnp.zeros(len(inputs), jnp.int32))
    return Inputs(memory, context), cache


def _shapes(model: Generative, room: Room) -> tuple[Inputs, Cache]:
    def on_a_copy(*batch: jax.Array) -> tuple[Inputs, Cache]:  # A part may write to its state.
        return _prefill(nnx.clone(model), room.search, room.cache_length, *batch)

    segment_ids = jax.ShapeDtypeStruct(room.batch.shape[:2], jnp.int32)
    return jax.eval_shape(on_a_copy, room.batch, segment_ids)


def _resized(x: jax.Array, wanted: jax.ShapeDtypeStruct) -> jax.Array:
    """Padded with zeros, or cut."""
    changes = [(0, new - old, 0) for old, new in zip(x.shape, wanted.shape, strict=True)]
    return jax.lax.pad(x, jnp.zeros((), x.dtype), changes)


def _placed(tree: Any) -> Any:
    """Split by rows, and keys and values by heads too."""

    def place(x: jax.Array) -> jax.Array:
        rest = ("heads", None, None) if x.ndim == 4 else (None,) * (x.ndim - 1)
        return constrain(x, "batch", *rest)

    return jax.tree.map(place, tree)
