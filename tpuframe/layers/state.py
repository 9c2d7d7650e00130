"""What a part writes during a call, brought out of the transformation that it ran in."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

Changes = dict[tuple[Any, ...], Any]
"""The variables that a call made or changed, by path."""


class AuxiliaryLoss(nnx.Intermediate[Any]):
    """A scalar that a part sets when it is called, and that training adds to the mean loss."""


def take_auxiliary_loss(model: nnx.Module) -> jax.Array:
    """The sum of the model's `AuxiliaryLoss` variables, which it clears for the next call."""
    total = jnp.zeros((), jnp.float32)
    for _, node in nnx.iter_graph(model):
        if isinstance(node, AuxiliaryLoss):
            held = node.get_value()
            total += sum(jnp.sum(x, dtype=jnp.float32) for x in jax.tree.leaves(held))
            # `sow` appends to a tuple.
            node.set_value(() if isinstance(held, tuple) else jax.tree.map(jnp.zeros_like, held))
    return total


def call_on_copy(
    function: Callable[..., Any], graph: nnx.GraphDef[Any], state: nnx.State, *arguments: Any
) -> tuple[Any, Changes]:
    """`function(module, *arguments)` as a pure function, for `jax.checkpoint` or a scan."""
    module = nnx.merge(graph, state, copy=True)
    before = {path: jax.tree.flatten(x) for path, x in nnx.to_flat_state(nnx.state(module))}
    result = function(module, *arguments)

    def is_changed(path: tuple[Any, ...], variable: Any) -> bool:
        if path not in before:
            return True
        now: Any = jax.tree.flatten(variable)
        (new, structure), (old, was) = now, before[path]
        return structure != was or any(a is not b for a, b in zip(new, old, strict=True))

    after = nnx.to_flat_state(nnx.state(module))
    return result, {path: x for path, x in after if is_changed(path, x)}


def write_back(module: nnx.Module, changes: Changes) -> None:
    """Unlike `nnx.update`, this also takes variables that the call created."""
    for (*path, name), new in changes.items():
        owner: Any = module
        for key in path:
            owner = _child(owner, key)
        if isinstance(old := _child(owner, name), nnx.Variable):
            old.set_raw_value(new.get_raw_value())
        elif isinstance(name, int) or isinstance(owner, Mapping):
            owner[name] = new  # type: ignore[index]
        else:
            setattr(owner, name, nnx.data(new))


def _child(node: Any, key: Any) -> Any:
    if isinstance(key, int):
        return node[key]
    return node.get(key) if isinstance(node, Mapping) else getattr(node, key, None)
