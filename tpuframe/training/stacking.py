"""Keeps like weights of scanned layers in one array, so that a step does not grow with depth."""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import NamedSharding, PartitionSpec

from tpuframe.parallel.stacks import stack, unstack
from tpuframe.training.weights import Arrays, ModelLayout


class Stacks:
    """Which arrays are stacked. A stack has a name of its own, and its layers as its first axis.

    `kind` says what the members of a stack must agree on, or gives None for an array to leave be.
    """

    def __init__(self, layout: ModelLayout, kind: Callable[[str], Hashable | None]) -> None:
        self.members: dict[str, list[str]] = {}
        free = set(layout.shapes)

        def kind_if_free(name: str) -> Hashable | None:
            return kind(name) if name in free else None

        for layers in layout.scanned:
            if len(set(layers)) < len(layers):  # One layer, applied several times.
                continue
            first = f"{layers[0]}."
            for part in [x.removeprefix(first) for x in layout.shapes if x.startswith(first)]:
                names = [f"{layer}.{part}" for layer in layers]
                runs = itertools.groupby(names, kind_if_free)
                for members in [list(run) for alike, run in runs if alike is not None]:
                    if len(members) > 1:
                        self.members[f"{members[0]}+{len(members) - 1}"] = members
                        free -= set(members)
        self._stack_of = {x: name for name, members in self.members.items() for x in members}

    def names(self, per_layer: Sequence[str]) -> list[str]:
        """Those names, with each stack's in place of its members'."""
        return list(dict.fromkeys(self._stack_of.get(name, name) for name in per_layer))

    def first(self, name: str) -> str:
        """An array of the model that is like the layers of `name`."""
        return self.members.get(name, [name])[0]

    def sliced(self, arrays: Arrays) -> Arrays:
        """By layer, inside a compiled program."""
        arrays = dict(arrays)
        self._split(arrays, unstack)
        return arrays

    def joined(self, arrays: Arrays) -> Arrays:
        """Undoes `sliced`."""
        arrays = dict(arrays)
        self._join(arrays, stack)
        return arrays

    def described(self, abstract: Any) -> Any:
        """A tree of `ShapeDtypeStruct`s as `stack_in_place` would leave it."""
        tree = jax.tree.map(lambda x: x, abstract)
        for arrays in self._tables(tree):
            self._join(arrays, lambda xs: _stacked_shape(xs[0], len(xs)))
        return tree

    def stack_in_place(self, state: Any) -> None:
        """One stack at a time, so that the state is never in memory twice."""
        for arrays in self._tables(state):
            self._join(arrays, lambda xs: _done(_stacker(_with_layers(xs[0].sharding))(xs)))

    def unstack_in_place(self, state: Any) -> None:
        for arrays in self._tables(state):
            self._split(arrays, lambda x: _done(_unstacker(_without_layers(x.sharding))(x)))

    def _tables(self, tree: Any) -> Iterator[Arrays]:
        """The dicts in `tree` that hold something for each weight."""
        if isinstance(tree, dict) and any(x in self.members or x in self._stack_of for x in tree):
            yield tree
        elif self.members and isinstance(tree, dict | tuple | list):
            for branch in tree.values() if isinstance(tree, dict) else tree:
                yield from self._tables(branch)

    def _join(self, arrays: Arrays, join: Callable[[list[Any]], Any]) -> None:
        for name, members in self.members.items():
            if members[0] in arrays:
                arrays[name] = join([arrays[member] for member in members])
                for member in members:
                    del arrays[member]

    def _split(self, arrays: Arrays, split: Callable[[Any], Sequence[Any]]) -> None:
        for name, members in self.members.items():
            if name in arrays:
                arrays.update(zip(members, split(arrays[name]), strict=True))
                del arrays[name]


def layer_by_layer(
    inner: optax.GradientTransformation, depths: Mapping[str, int]
) -> optax.GradientTransformation:
    """`inner`, which must treat each weight apart, applied to each layer of the named stacks."""

    def is_table(x: Any) -> bool:
        return isinstance(x, dict)

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        results = []
        for depth in sorted({depths.get(name, 0) for name in updates}):
            names = [name for name in updates if depths.get(name, 0) == depth]
            part = jax.tree.map(
                lambda x, names=names: {name: x[name] for name in names} if is_table(x) else x,
                (updates, state, params),
                is_leaf=is_table,
            )
            axes = jax.tree.map(lambda x: 0 if is_table(x) else None, part, is_leaf=is_table)
            apply = jax.vmap(inner.update, axes, axes[:2]) if depth else inner.update
            results.append(apply(*part))
        return jax.tree.map(
            lambda *xs: {k: v for x in xs for k, v in x.items()} if is_table(xs[0]) else xs[0],
            *results,
            is_leaf=is_table,
        )

    return optax.GradientTransformation(inner.init, update) if depths else inner


def _with_layers(sharding: Any) -> NamedSharding:
    return NamedSharding(sharding.mesh, PartitionSpec(None, *sharding.spec))


def _without_layers(sharding: Any) -> NamedSharding:
    return NamedSharding(sharding.mesh, PartitionSpec(*tuple(sharding.spec)[1:]))


def _stacked_shape(one: jax.ShapeDtypeStruct, count: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((count, *one.shape), one.dtype, sharding=_with_layers(one.sharding))


def _done(arrays: Any) -> Any:
    return jax.block_until_ready(arrays)  # Until then, their sources cannot be freed.


@functools.lru_cache(maxsize=128)
def _stacker(sharding: NamedSharding) -> Callable[[list[jax.Array]], jax.Array]:
    return jax.jit(jnp.stack, out_shardings=sharding)


@functools.lru_cache(maxsize=128)
def _unstacker(sharding: NamedSharding) -> Callable[[jax.Array], Sequence[jax.Array]]:
    return jax.jit(jnp.unstack, out_shardings=sharding)
