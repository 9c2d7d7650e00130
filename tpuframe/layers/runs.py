"""Runs a stack's layers: one by one or as scans, with or without remat, keeping their state."""

import collections
import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from flax import nnx

from tpuframe.layers.config import Execution
from tpuframe.layers.context import AttentionContext
from tpuframe.layers.state import Changes, call_on_copy, write_back
from tpuframe.parallel.stacks import stack, unstack

logger = logging.getLogger(__name__)

# The `checkpoint_name`s that each remat setting keeps for the backward pass.
_KEPT = {"minimal": ("dense", "attention_core"), "attention": ("attention_core",), "full": ()}

_PureLayer = Callable[[nnx.State, jax.Array, AttentionContext, Any], tuple[jax.Array, Changes]]


class _Run(NamedTuple):
    """A pattern of `period` layers, such as sliding then full attention, that repeats."""

    start: int
    period: int
    repeats: int

    @property
    def stop(self) -> int:
        return self.start + self.period * self.repeats

    def columns(self) -> list[range]:
        """For each place in the pattern, the layers that fill it."""
        return [range(self.start + i, self.stop, self.period) for i in range(self.period)]


def scanned_layers(layers: Sequence[nnx.Module]) -> list[list[nnx.Module]]:
    """The groups of layers whose weights a scan stacks."""
    runs = [run for run in _runs(layers, _kinds(layers)) if run.repeats > 1]
    return [[layers[i] for i in column] for run in runs for column in run.columns()]


def run_layers(
    layers: Sequence[Any],
    execution: Execution,
    x: jax.Array,
    context: AttentionContext,
    keys: Sequence[jax.Array | None],
    every_output: bool,
) -> list[jax.Array]:
    """The input and the last layer's output or, with `every_output`, the others between them."""
    outputs = [x]
    if execution.remat == "none" and not execution.scan_layers:
        for layer, key in zip(layers, keys, strict=True):
            outputs.append(layer(outputs[-1], context, key))
        return outputs

    kinds = _kinds(layers)
    graphs = {kind: nnx.graphdef(layers[kind]) for kind in set(kinds)}

    @functools.cache  # JAX traces a function once, however many layers it serves.
    def pure(kind: int, is_scanned: bool) -> _PureLayer:
        def call(state: nnx.State, *arguments: Any) -> tuple[jax.Array, Changes]:
            return call_on_copy(lambda layer: layer(*arguments), graphs[kind], state)

        if execution.remat == "none":
            return call
        policy = jax.checkpoint_policies.save_only_these_names(*_KEPT[execution.remat])
        return jax.checkpoint(call, policy=policy, prevent_cse=not is_scanned)

    def run_one(i: int, x: jax.Array) -> list[jax.Array]:
        x, changes = pure(kinds[i], False)(nnx.state(layers[i]), x, context, keys[i])
        write_back(layers[i], changes)
        return [x]

    def run_scan(run: _Run, x: jax.Array) -> list[jax.Array]:
        def body(x: jax.Array, pattern: Any) -> tuple[jax.Array, Any]:
            results = []
            for i, (state, key) in enumerate(pattern, run.start):
                x, changes = pure(kinds[i], True)(state, x, context, key)
                results.append((x if every_output else None, changes))
            return x, results

        columns = run.columns()
        inputs = [[(nnx.state(layers[i]), keys[i]) for i in column] for column in columns]
        stacked = [jax.tree.map(lambda *arrays: stack(arrays), *column) for column in inputs]
        x, results = jax.lax.scan(body, x, stacked, length=run.repeats)
        found = {}
        for column, result in zip(columns, results, strict=True):
            leaves, structure = jax.tree.flatten(result)
            for i, *slices in zip(column, *map(unstack, leaves), strict=True):
                found[i], changes = jax.tree.unflatten(structure, slices)
                write_back(layers[i], changes)
        return [found[i] for i in sorted(found)] if every_output else [x]

    alone = [_Run(i, 1, 1) for i in range(len(layers))]
    for run in _runs(layers, kinds) if execution.scan_layers else alone:
        x = outputs[-1]
        outputs += run_scan(run, x) if run.repeats > 1 else run_one(run.start, x)
    return outputs


def _kinds(layers: Sequence[nnx.Module]) -> list[int]:
    """For each layer, the first that has its structure and shapes."""
    structures = [
        (graph, [(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(state)])
        for graph, state in map(nnx.split, layers)
    ]
    return [structures.index(structure) for structure in structures]


def _runs(layers: Sequence[nnx.Module], kinds: list[int]) -> list[_Run]:
    """Covers the layers with the longest repeats."""
    if _share_state(layers):
        _warn_of_shared_state()
        kinds = list(range(len(kinds)))
    runs: list[_Run] = []
    while (start := runs[-1].stop if runs else 0) < len(kinds):
        rest, best = kinds[start:], _Run(start, 1, 1)
        for period in range(1, len(rest) // 2 + 1):
            repeats = 1
            while rest[repeats * period : (repeats + 1) * period] == rest[:period]:
                repeats += 1
            if repeats > 1 and start + period * repeats > best.stop:
                best = _Run(start, period, repeats)
        runs.append(best)
    return runs


def _share_state(layers: Sequence[nnx.Module]) -> bool:
    """Whether one layer may write what the next reads, which stacked copies would hide."""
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
