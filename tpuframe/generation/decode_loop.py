"""The compiled decoding loop, with continuous batching.

The loop holds a batch of slots. Each decodes one input, and takes the next from a queue of encoded
inputs as soon as its output ends. Each shard of the batch has its own part of the queue, so no
input moves between devices.

`batching.Runner` compiles the functions that take a model and then one static argument. `decode` is
the loop itself.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx

from tpuframe.generation.batching import for_host
from tpuframe.generation.decoding import Cache, Generative, Memory, Scalar, SearchValues
from tpuframe.generation.search import FinishedBeams, Prefix, Search, SearchState
from tpuframe.layers import kv_cache, weights_first
from tpuframe.layers.kv_cache import Cursor
from tpuframe.parallel.sharding import batch_shards, constrain, partition_spec

Tree = TypeVar("Tree")


class DecodeShapes(NamedTuple):
    """The static sizes of the loop. Each new one is compiled."""

    search: Search
    inputs: jax.ShapeDtypeStruct
    """A padded batch: ids, [rows, length], or embeddings, [rows, length, d_model]."""
    cache_length: int


class EncodedInputs(NamedTuple):
    """What decoding reads of a batch of inputs. Every array has a row for each input."""

    memory: Memory
    """Usually each layer's cross-attention keys and values, and the input's segment ids."""
    prefix: Prefix


class Queue(NamedTuple):
    """A batch of inputs that wait for slots."""

    inputs: EncodedInputs
    input_indices: jax.Array
    """int32[rows]: which input each row holds, and -1 after the last of a shard."""
    taken: jax.Array
    """int32[shards]: how many of its inputs each shard has moved into slots."""


class Slots(NamedTuple):
    """The state of the loop, which stays on the devices from one queue to the next."""

    searches: SearchState
    """Each array has a first axis of `rows`, one for each slot."""
    inputs: EncodedInputs
    cache: Cache
    step: jax.Array
    """int32[]: the steps taken so far."""


class RunTimeValues(NamedTuple):
    """Scalars that may change without a new compile."""

    search: SearchValues
    is_last_queue: Scalar
    """bool[]: whether no more inputs follow, so that the loop should finish every output."""


class Progress(NamedTuple):
    """What the host reads after each run of the loop."""

    replaced: FinishedBeams
    """For each queued input, the finished result that it displaced from its slot."""
    current: FinishedBeams
    """For each slot, its result so far."""
    positions: jax.Array
    """int32[rows]: how many ids each slot has generated."""


def encode(
    model: Generative, search: Search, inputs: jax.Array, segment_ids: jax.Array
) -> EncodedInputs:
    """Runs the encoder on a padded batch of ids, [rows, length], or of embeddings."""
    return _sharded(_prefill(model, search, search.length, inputs, segment_ids)[0])


def empty_slots(model: Generative, shapes: DecodeShapes) -> Slots:
    """Slots that are all free, as the input index -1 says."""
    inputs, cache = jax.tree.map(jnp.zeros_like, _array_shapes(model, shapes))
    searches = jax.vmap(shapes.search.start)(jnp.full(shapes.inputs.shape[0], -1, jnp.int32))
    return _sharded(Slots(searches, inputs, cache, jnp.zeros((), jnp.int32)))


def resized_inputs(model: Generative, shapes: DecodeShapes, inputs: EncodedInputs) -> EncodedInputs:
    return _sharded(jax.tree.map(kv_cache.padded_or_cut, inputs, _array_shapes(model, shapes)[0]))


def resized_cache(model: Generative, shapes: DecodeShapes, cache: Cache, step: jax.Array) -> Cache:
    return _sharded(kv_cache.resized(cache, _array_shapes(model, shapes)[1], step))


def transposed_kernels(model: nnx.Module, _static: None) -> weights_first.Kernels:
    return weights_first.transposed_kernels(model)


def decode(
    model: Generative,
    shapes: DecodeShapes,
    slots: Slots,
    queue: Queue,
    values: RunTimeValues,
    kernels: weights_first.Kernels,
) -> tuple[Slots, jax.Array, Progress]:
    """Steps until every queued input has a slot or, for the last queue, until all have ended.

    It stops early if an output has filled the cache. The second result is the new `queue.taken`.
    `kernels` are transposed weight matrices, which only a single CPU device uses; else it is empty.
    """
    search = shapes.search
    queued = (queue.input_indices >= 0).reshape(len(queue.taken), -1).sum(axis=1)  # [shards]

    def should_continue(loop: _LoopState) -> jax.Array:
        searches = loop.refill_state.searches
        is_active = searches.finished.is_active
        has_work = (loop.refill_state.taken < queued).any() | (
            values.is_last_queue & is_active.any()
        )
        return has_work & ~(is_active & (searches.position >= shapes.cache_length)).any()

    def step(loop: _LoopState) -> _LoopState:
        """Fills free slots, computes every slot's logits, and extends every search by one id."""
        refill_state = _refilled(search, loop.refill_state, queue)
        searches, inputs = refill_state.searches, refill_state.inputs
        beam_indices = searches.beam_indices
        cursor = Cursor(
            jnp.where(searches.finished.is_active, searches.position, 0),
            loop.step,
            None if beam_indices is None else beam_indices[..., -shapes.cache_length :],
        )
        with weights_first.using(model, kernels) as step_model:
            logits, cache = step_model.decode_next(
                searches.last_ids, inputs.memory, loop.cache, cursor
            )
        if search.logits_hook:
            logits = search.logits_hook(logits, searches.ids, searches.position)
        searches = jax.vmap(search.extend, in_axes=(0, 0, 0, None))(
            searches, logits.astype(jnp.float32), inputs.prefix, values.search
        )
        return _sharded(_LoopState(refill_state._replace(searches=searches), cache, loop.step + 1))

    no_results = jax.vmap(search.start)(jnp.full_like(queue.input_indices, -1)).finished
    start = _RefillState(slots.searches, slots.inputs, no_results, queue.taken)
    end = jax.lax.while_loop(should_continue, step, _LoopState(start, slots.cache, slots.step))
    searches, inputs, replaced, taken = end.refill_state
    progress = for_host(Progress(replaced, searches.finished, searches.position))
    return _sharded(Slots(searches, inputs, end.cache, end.step)), _sharded(taken), progress


class _RefillState(NamedTuple):
    """All that changes when an input takes a slot.

    The cache is not cleared. The new input's position is 0, which masks out what is already there.
    """

    searches: SearchState
    inputs: EncodedInputs
    replaced: FinishedBeams
    taken: jax.Array


class _LoopState(NamedTuple):
    refill_state: _RefillState
    cache: Cache
    step: jax.Array


def _refilled(search: Search, refill_state: _RefillState, queue: Queue) -> _RefillState:
    """Each shard fills its free slots by itself, so this needs no collective and no scatter."""
    refill, mesh = functools.partial(_refill_shard, search), jax.sharding.get_abstract_mesh()
    if batch_shards(mesh) == 1:
        return refill(refill_state, queue)
    specs = with_logical_axes(
        lambda x, axes: partition_spec(axes, x.shape, mesh), (refill_state, queue)
    )
    on_each_shard = jax.shard_map(refill, in_specs=specs, out_specs=specs[0], check_vma=False)
    return on_each_shard(refill_state, queue)


def _refill_shard(search: Search, refill_state: _RefillState, queue: Queue) -> _RefillState:
    def row(tree: Tree, index: jax.Array) -> Tree:
        return jax.tree.map(lambda x: jax.lax.dynamic_index_in_dim(x, index, keepdims=False), tree)

    def with_row(tree: Tree, index: jax.Array, new: Tree) -> Tree:
        put = functools.partial(jax.lax.dynamic_update_index_in_dim, index=index, axis=0)
        return jax.tree.map(put, tree, new)

    def can_move(now: _RefillState) -> jax.Array:
        has_input = now.taken[0] < (queue.input_indices >= 0).sum()
        return has_input & ~now.searches.finished.is_active.all()

    def move_one(now: _RefillState) -> _RefillState:
        """Moves the next queued input to the first free slot, whose result goes to `replaced`."""
        slot, source = now.searches.finished.is_active.argmin(), now.taken[0]
        return _RefillState(
            with_row(now.searches, slot, search.start(row(queue.input_indices, source))),
            with_row(now.inputs, slot, row(queue.inputs, source)),
            with_row(now.replaced, source, row(now.searches.finished, slot)),
            now.taken + 1,
        )

    return jax.lax.while_loop(can_move, move_one, refill_state)


def _prefill(
    model: Generative, search: Search, length: int, inputs: jax.Array, segment_ids: jax.Array
) -> tuple[EncodedInputs, Cache]:
    encoded = model.encode(inputs, segment_ids)
    memory, cache = model.prefill(encoded, segment_ids, search.beams, length)
    start = jnp.full((len(inputs), 1), search.start_id, jnp.int32)
    if not getattr(model, "continues_input", False):
        prefix = Prefix(start, jnp.ones(len(inputs), jnp.int32))
    elif inputs.ndim == 2:
        prefix = Prefix(inputs, segment_ids.sum(axis=1))
    else:  # A prompt of embeddings has no ids to count.
        prefix = Prefix(start, jnp.zeros(len(inputs), jnp.int32))
    return EncodedInputs(memory, prefix), cache


def _array_shapes(model: Generative, shapes: DecodeShapes) -> tuple[EncodedInputs, Cache]:
    """The `ShapeDtypeStruct`s of what the slots hold. Nothing is computed."""

    def on_a_copy(*batch: jax.Array) -> tuple[EncodedInputs, Cache]:
        copy = nnx.clone(model)  # A module may write to its own state when called.
        return _prefill(copy, shapes.search, shapes.cache_length, *batch)

    segment_ids = jax.ShapeDtypeStruct(shapes.inputs.shape[:2], jnp.int32)
    return jax.eval_shape(on_a_copy, shapes.inputs, segment_ids)


def with_logical_axes(function: Callable[[Any, Sequence[str | None]], Any], tree: Tree) -> Tree:
    """Maps `function(array, logical_axes)` over some of the loop's state.

    All arrays are split by rows, and keys and values by heads too. Those of the inputs are also
    split by length, so each device attends to its own part and only the results are added up.
    """

    def on_part(part: Any) -> Any:
        of_keys = "batch", "heads", "length" if isinstance(part, EncodedInputs) else None, None
        return jax.tree.map(
            lambda x: function(
                x, of_keys if x.ndim == 4 else ("batch", *[None] * x.ndim)[: x.ndim]
            ),
            part,
        )

    return jax.tree.map(on_part, tree, is_leaf=lambda x: isinstance(x, EncodedInputs))


def _sharded(tree: Tree) -> Tree:
    return with_logical_axes(lambda x, axes: constrain(x, *axes), tree)
