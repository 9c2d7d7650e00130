"""A model as a flat dict of named arrays, which `jax.jit` passes far faster than a module."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
from flax import nnx
from jax.sharding import Mesh, NamedSharding

from tpuframe.checkpoint.reader import Arrays
from tpuframe.errors import UserError
from tpuframe.parallel.sharding import LogicalAxes, partition_spec


def named_leaves(tree: Any) -> Arrays:
    """The leaves of a pytree under dotted names, in flattening order."""
    named = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        is_variable = path and path[-1] == jax.tree_util.GetAttrKey("value")
        name = jax.tree_util.keystr(path[:-1] if is_variable else path, simple=True, separator=".")
        if name in named:
            raise UserError(f"two arrays are both named {name!r}; rename one.")
        named[name] = leaf
    return named


class ModelLayout:
    """The names, shapes and shardings of a model's variables, found without creating them."""

    def __init__(self, build: Callable[[nnx.Rngs], nnx.Module], mesh: Mesh) -> None:
        self.mesh = mesh
        self._build = build

        def trace() -> nnx.State:
            model = build(nnx.Rngs(0))
            if not isinstance(model, nnx.Module):
                raise UserError(
                    f"Task.build must return an nnx.Module, not a {type(model).__name__}. Wrap a "
                    "Linen module as nnx.bridge.ToNNX(module, rngs=rngs).lazy_init(example)."
                )
            self._graph, state = nnx.split(model)
            return state

        with jax.set_mesh(mesh):
            state = jax.eval_shape(trace)
        self._structure = jax.tree.structure(state)
        shapes = named_leaves(state)
        owners = [pair for pair in nnx.to_flat_state(state) for _ in jax.tree.leaves(pair[1])]
        self.paths = {name: path for name, (path, _) in zip(shapes, owners, strict=True)}
        self.variables = {name: owner for name, (_, owner) in zip(shapes, owners, strict=True)}
        self.shapes = {name: self._place(name, shape) for name, shape in shapes.items()}
        """A `ShapeDtypeStruct` for each name, with the sharding that the model computes on."""

    def merge(self, arrays: Mapping[str, Any]) -> Any:
        """The model, holding these arrays."""
        state = jax.tree.unflatten(self._structure, [arrays[name] for name in self.shapes])
        return nnx.merge(self._graph, state)

    def arrays(self, model: nnx.Module) -> Arrays:
        """The arrays that `model` holds now, less any that a call has sown into it."""
        held = named_leaves(nnx.state(model))
        return {name: held[name] for name in self.shapes}

    def create(self, key: jax.Array) -> Arrays:
        """Freshly initialised arrays. Call it under `jit` with `out_shardings`."""
        return self.arrays(self._build(nnx.Rngs(key)))

    def _place(self, name: str, shape: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        try:
            spec = partition_spec(_logical_axes(self.variables[name]), shape.shape, self.mesh)
        except UserError as error:
            raise UserError(f"{name}: {error}") from None
        return jax.ShapeDtypeStruct(
            shape.shape, shape.dtype, sharding=NamedSharding(self.mesh, spec)
        )


def _logical_axes(variable: Any) -> LogicalAxes | None:
    """Our own metadata, or what `nnx.with_partitioning` leaves."""
    return getattr(variable, "logical_axes", None) or getattr(variable, "out_sharding", None)
