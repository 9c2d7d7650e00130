"""Scanning over layers, so that the compiled step does not grow with the model's depth.

Every layer owns its weights, but `jax.lax.scan` needs them stacked along a first axis. The three
parts of this file bridge the two forms:

1. `run_layers` finds the layers that repeat, stacks their weights and scans over them.
2. `StackedWeights` lets the trainer keep those weights stacked between steps, so that a step need
   not copy them. Inside the step, it hands the model one slice for each layer.
3. `unstack` and `stack` cancel out, so the scan of (1) reads the very arrays of (2).
"""

import collections
import contextlib
import contextvars
import functools
import itertools
import logging
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec

from tpuframe.layers.config import AttentionContext, Execution
from tpuframe.layers.state import Changes, call_on_copy, write_back

logger = logging.getLogger(__name__)

Tree = TypeVar("Tree")
Leaf = TypeVar("Leaf")
NamedArrays = dict[str, jax.Array]

# The `checkpoint_name`s that each remat setting saves for the backward pass.
_SAVED = {"minimal": ("dense", "attention_core"), "attention": ("attention_core",), "full": ()}

_PureLayer = Callable[
    [nnx.State, jax.Array, AttentionContext, jax.Array | None], tuple[jax.Array, Changes]
]
"""From a layer's state, input, context and dropout key to its output and the state it changed."""


# 1. Running the layers.


class _ScanGroup(NamedTuple):
    """Consecutive layers that one scan runs: a pattern of `period` layers, `repeats` times.

    T5's pattern is one layer. Six layers that alternate sliding and full attention have a period
    of 2, and 3 repeats. A group with one repeat is a single layer, which runs without a scan.
    """

    start: int
    period: int
    repeats: int

    @property
    def stop(self) -> int:
        return self.start + self.period * self.repeats

    def stacked_together(self) -> list[range]:
        """The layers at each place in the pattern: [0, 2, 4] and [1, 3, 5] in the example."""
        return [range(self.start + i, self.stop, self.period) for i in range(self.period)]


def scanned_layers(layers: Sequence[nnx.Module]) -> list[list[nnx.Module]]:
    """Each list of layers whose weights `run_layers` stacks together when it scans."""
    groups = [x for x in _scan_groups(layers, _layer_kinds(layers)) if x.repeats > 1]
    return [[layers[i] for i in indices] for x in groups for indices in x.stacked_together()]


def run_layers(
    layers: Sequence[nnx.Module],
    execution: Execution,
    x: jax.Array,
    context: AttentionContext,
    dropout_keys: Sequence[jax.Array | None],
    every_output: bool,
) -> list[jax.Array]:
    """Applies the layers to x, [batch, length, d_model], with the scan and remat of `execution`.

    The list starts with x and ends with the last layer's output. With `every_output`, it has each
    layer's output. State that a layer changes, such as an auxiliary loss, is written back to it.
    """
    outputs = [x]
    if execution.remat == "none" and not execution.scan_layers:
        for layer, key in zip(layers, dropout_keys, strict=True):
            outputs.append(layer(outputs[-1], context, key))
        return outputs

    tokens = sum(y.shape[0] * y.shape[1] for y in (x, context.memory) if y is not None)
    kinds = _layer_kinds(layers)
    graphs = {kind: nnx.graphdef(layers[kind]) for kind in set(kinds)}

    @functools.cache  # JAX then traces one function for all the layers of a kind.
    def pure_layer(kind: int, is_scanned: bool) -> _PureLayer:
        def call(state: nnx.State, *arguments: object) -> tuple[jax.Array, Changes]:
            return call_on_copy(lambda layer: layer(*arguments), graphs[kind], state)

        if execution.remat == "none":
            return call
        if tokens <= execution.remat_above_tokens:
            return jax.jit(call)
        policy = jax.checkpoint_policies.save_only_these_names(*_SAVED[execution.remat])
        return jax.checkpoint(call, policy=policy, prevent_cse=not is_scanned)

    def run_one(i: int, x: jax.Array) -> list[jax.Array]:
        x, changes = pure_layer(kinds[i], False)(nnx.state(layers[i]), x, context, dropout_keys[i])
        write_back(layers[i], changes)
        return [x]

    def run_scan(group: _ScanGroup, x: jax.Array) -> list[jax.Array]:
        def body(
            x: jax.Array, pattern: list[tuple[nnx.State, jax.Array | None]]
        ) -> tuple[jax.Array, list[tuple[jax.Array | None, Changes]]]:
            results = []
            for i, (state, key) in enumerate(pattern, group.start):
                x, changes = pure_layer(kinds[i], True)(state, x, context, key)
                results.append((x if every_output else None, changes))
            return x, results

        def stacked_inputs(indices: range) -> tuple[nnx.State, jax.Array | None]:
            per_layer = [(nnx.state(layers[i]), dropout_keys[i]) for i in indices]
            return jax.tree.map(lambda *arrays: stack(arrays), *per_layer)

        places = group.stacked_together()
        x, results = jax.lax.scan(body, x, list(map(stacked_inputs, places)), length=group.repeats)
        layer_outputs = {}
        for indices, stacked_result in zip(places, results, strict=True):
            leaves, structure = jax.tree.flatten(stacked_result)
            for i, *slices in zip(indices, *map(unstack, leaves), strict=True):
                layer_outputs[i], changes = jax.tree.unflatten(structure, slices)
                write_back(layers[i], changes)
        return [layer_outputs[i] for i in sorted(layer_outputs)] if every_output else [x]

    one_by_one = [_ScanGroup(i, 1, 1) for i in range(len(layers))]
    for group in _scan_groups(layers, kinds) if execution.scan_layers else one_by_one:
        x = outputs[-1]
        outputs += run_scan(group, x) if group.repeats > 1 else run_one(group.start, x)
    return outputs


def _layer_kinds(layers: Sequence[nnx.Module]) -> list[int]:
    """For each layer, the index of the first layer that has the same structure and shapes."""
    structures = [
        (graph, [(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(state)])
        for graph, state in map(nnx.split, layers)
    ]
    return [structures.index(structure) for structure in structures]


def _scan_groups(layers: Sequence[nnx.Module], kinds: list[int]) -> list[_ScanGroup]:
    """Splits the layers into groups, each time taking the repeat that covers the most layers."""
    if _share_state(layers):
        _warn_of_shared_state()
        kinds = list(range(len(kinds)))
    groups: list[_ScanGroup] = []
    while (start := groups[-1].stop if groups else 0) < len(kinds):
        rest, best = kinds[start:], _ScanGroup(start, 1, 1)
        for period in range(1, len(rest) // 2 + 1):
            repeats = 1
            while rest[repeats * period : (repeats + 1) * period] == rest[:period]:
                repeats += 1
            if repeats > 1 and start + period * repeats > best.stop:
                best = _ScanGroup(start, period, repeats)
        groups.append(best)
    return groups


def _share_state(layers: Sequence[nnx.Module]) -> bool:
    """Whether one layer may write a variable that the next reads. A scan would give each a copy."""
    owners = collections.Counter(
        id(node)
        for layer in layers
        for _, node in nnx.iter_graph(layer)
        if isinstance(node, nnx.Variable) and not isinstance(node, nnx.Param)
    )
    return max(owners.values(), default=1) > 1


@functools.cache
def _warn_of_shared_state() -> None:
    logger.warning(
        "these layers share state, such as one nnx.Rngs, so they run one by one in spite of "
        "scan_layers; give each its own, as with `self.rngs = rngs.fork()`"
    )


# 2. Keeping the weights stacked between steps.


class StackedWeights:
    """Converts dicts of named arrays between one entry for each layer and one for each stack.

    A stack has the layers as its first axis, and is named after its first member: the stack of
    `layers.0.kernel` to `layers.11.kernel` is `layers.0.kernel+11`.

    Args:
        names: The dotted name of every array of the model.
        scanned: The result of `scanned_layers`, with each layer given by its dotted name.
        kind: From an array's name to what the members of a stack must have in common, such as
            their shape and sharding. None keeps that array out of any stack.
    """

    def __init__(
        self,
        names: Iterable[str],
        scanned: Sequence[Sequence[str]],
        kind: Callable[[str], Hashable | None],
    ) -> None:
        self.members: dict[str, list[str]] = {}
        """The names of the arrays in each stack."""
        names = list(names)
        unstacked = set(names)

        def kind_if_unstacked(name: str) -> Hashable | None:
            return kind(name) if name in unstacked else None

        for layers in scanned:
            if len(set(layers)) < len(layers):  # One layer, applied several times.
                continue
            first = f"{layers[0]}."
            for weight in [x.removeprefix(first) for x in names if x.startswith(first)]:
                groups = itertools.groupby([f"{x}.{weight}" for x in layers], kind_if_unstacked)
                for members in [list(group) for shared, group in groups if shared is not None]:
                    if len(members) > 1:
                        self.members[f"{members[0]}+{len(members) - 1}"] = members
                        unstacked -= set(members)
        self._stack_of = {x: name for name, members in self.members.items() for x in members}

    def names(self, per_layer: Sequence[str]) -> list[str]:
        """The given names, with each stack's name in place of its members' names."""
        return list(dict.fromkeys(self._stack_of.get(name, name) for name in per_layer))

    def first(self, name: str) -> str:
        """The name of a stack's first member. Any other name is returned as it is."""
        return self.members.get(name, [name])[0]

    def sliced(self, arrays: NamedArrays) -> NamedArrays:
        """Inside a compiled step: the arrays with each stack replaced by its members."""
        arrays = dict(arrays)
        self._split(arrays, unstack)
        return arrays

    def joined(self, arrays: NamedArrays) -> NamedArrays:
        """Inside a compiled step: the inverse of `sliced`."""
        arrays = dict(arrays)
        self._join(arrays, stack)
        return arrays

    def described(self, abstract: Tree) -> Tree:
        """A tree of `ShapeDtypeStruct`s, as `stack_in_place` would leave a tree of arrays."""
        tree = jax.tree.map(lambda x: x, abstract)  # Copies the dicts, which `_join` edits.
        for arrays in self._dicts_by_weight(tree):
            self._join(arrays, _stacked_shape)
        return tree

    def stack_in_place(self, state: object) -> None:
        """Stacks the weights in `state`, and whatever the optimizer holds for each of them.

        Each stack is finished before the next begins, so the state is never in memory twice.
        """

        def join(members: list[jax.Array]) -> jax.Array:
            return jax.block_until_ready(_stacker(_with_layer_axis(members[0].sharding))(members))

        for arrays in self._dicts_by_weight(state):
            self._join(arrays, join)

    def unstack_in_place(self, state: object) -> None:
        """The inverse of `stack_in_place`."""

        def split(stacked: jax.Array) -> Sequence[jax.Array]:
            return jax.block_until_ready(_unstacker(_without_layer_axis(stacked.sharding))(stacked))

        for arrays in self._dicts_by_weight(state):
            self._split(arrays, split)

    def _dicts_by_weight(self, tree: object) -> Iterator[dict[str, Any]]:
        """The dicts in `tree` whose keys are weights' names, such as the weights or a moment."""
        if isinstance(tree, dict) and any(x in self.members or x in self._stack_of for x in tree):
            yield tree
        elif self.members and isinstance(tree, dict | tuple | list):
            for branch in tree.values() if isinstance(tree, dict) else tree:
                yield from self._dicts_by_weight(branch)

    def _join(self, arrays: dict[str, Leaf], join: Callable[[list[Leaf]], Leaf]) -> None:
        for name, members in self.members.items():
            if members[0] in arrays:
                arrays[name] = join([arrays[member] for member in members])
                for member in members:
                    del arrays[member]

    def _split(self, arrays: dict[str, Leaf], split: Callable[[Leaf], Sequence[Leaf]]) -> None:
        for name, members in self.members.items():
            if name in arrays:
                arrays.update(zip(members, split(arrays[name]), strict=True))
                del arrays[name]


def _with_layer_axis(sharding: jax.sharding.Sharding | None) -> NamedSharding:
    assert isinstance(sharding, NamedSharding)
    return NamedSharding(sharding.mesh, PartitionSpec(None, *sharding.spec))


def _without_layer_axis(sharding: jax.sharding.Sharding) -> NamedSharding:
    assert isinstance(sharding, NamedSharding)
    return NamedSharding(sharding.mesh, PartitionSpec(*tuple(sharding.spec)[1:]))


def _stacked_shape(members: list[jax.ShapeDtypeStruct]) -> jax.ShapeDtypeStruct:
    one, sharding = members[0], _with_layer_axis(members[0].sharding)
    return jax.ShapeDtypeStruct((len(members), *one.shape), one.dtype, sharding=sharding)


@functools.lru_cache(maxsize=128)
def _stacker(sharding: NamedSharding) -> Callable[[list[jax.Array]], jax.Array]:
    return jax.jit(jnp.stack, out_shardings=sharding)


@functools.lru_cache(maxsize=128)
def _unstacker(sharding: NamedSharding) -> Callable[[jax.Array], Sequence[jax.Array]]:
    return jax.jit(jnp.unstack, out_shardings=sharding)


# 3. Stacking what was just unstacked, without a copy.
#
# Between the trainer's `unstack` and the scan's `stack` lies the user's own code, which passes
# nothing along but the arrays. So `unstack` notes where each slice came from, and `stack` looks its
# arguments up in those notes. Arrays are not hashable, so the notes are keyed by `id()`. An array
# that was changed on the way is a new object, has no note, and is stacked by an ordinary copy.


class _Slice(NamedTuple):
    """A note that `value` is `source[position]`."""

    value: jax.Array
    """Keeping it alive prevents Python from giving its `id()` to another array."""
    source: jax.Array
    position: int


_SLICES: contextvars.ContextVar[dict[int, _Slice]] = contextvars.ContextVar("slices")


@contextlib.contextmanager
def remembering_stacks() -> Iterator[None]:
    """Keeps `unstack`'s notes while one function is traced. Outside it, `stack` always copies."""
    token = _SLICES.set({})
    try:
        yield
    finally:
        _SLICES.reset(token)


def unstack(stacked: jax.Array) -> list[jax.Array]:
    """`jnp.unstack(stacked)`. Slices that only `stack` reads are dead code to the compiler."""
    slices = list(jnp.unstack(stacked))
    _SLICES.get({}).update({id(x): _Slice(x, stacked, n) for n, x in enumerate(slices)})
    return slices


def stack(arrays: Sequence[jax.Array]) -> jax.Array:
    """`jnp.stack(arrays)`, read from the original arrays if all of them came from `unstack`."""
    notes = _SLICES.get({})
    if not all(id(x) in notes for x in arrays):
        return jnp.stack(arrays)

    def source_and_offset(i: int) -> tuple[int, int]:
        """This is equal for consecutive slices of one source."""
        note = notes[id(arrays[i])]
        return id(note.source), note.position - i

    pieces = []
    for _, consecutive in itertools.groupby(range(len(arrays)), source_and_offset):
        indices = list(consecutive)
        (_, source, first), count = notes[id(arrays[indices[0]])], len(indices)
        pieces.append(source if count == len(source) else source[first : first + count])
    return pieces[0] if len(pieces) == 1 else jnp.concatenate(pieces)
