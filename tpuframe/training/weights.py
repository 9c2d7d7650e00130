"""A model as a flat dict of named arrays, which `jax.jit` passes far faster than a module."""

import contextlib
import contextvars
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import Mesh, NamedSharding

from tpuframe.checkpoint.reader import Arrays
from tpuframe.errors import UserError, suggestion
from tpuframe.parallel.sharding import LogicalAxes, partition_spec
from tpuframe.training.creation import Creation, copied

Build = Callable[[nnx.Rngs], nnx.Module]
Read = Callable[[Arrays], Arrays]
"""Gives an array for each name, placed as its `ShapeDtypeStruct` is."""


class _Deferred(NamedTuple):
    """Stored weights that a build has asked for."""

    read: Read
    shapes: Arrays
    source: str
    """The name of the model that holds them."""


# The layout that is tracing a user's `Task.build`. `load_pretrained` is called from inside that
# function, with no argument that leads to the trainer, and finds it here.
_BUILDING: contextvars.ContextVar["ModelLayout | None"] = contextvars.ContextVar(
    "building", default=None
)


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


def part_of_build(build: Build, read: Read, source: str) -> Any | None:
    """Inside `Task.build`, the model with stand-ins for the arrays of `read`; elsewhere None.

    The stand-ins are traced zeros, each marked with `checkpoint_name`, which does nothing but leave
    a label in the jaxpr. `ModelLayout.create` finds the labels and puts the stored arrays there. So
    they are read only if the run starts from step 0, and then straight to their shards.
    """
    outer = _BUILDING.get()
    if outer is None:
        return None
    layout = ModelLayout(build, outer.mesh)
    label = _label(len(outer.deferred))
    outer.deferred.append(_Deferred(read, layout.shapes, source))
    zeros = {name: jnp.zeros(x.shape, x.dtype) for name, x in layout.shapes.items()}
    return layout.merge({name: checkpoint_name(x, label + name) for name, x in zeros.items()})


class ModelLayout:
    """The names, shapes and shardings of a model's variables, found without creating them."""

    def __init__(self, build: Build, mesh: Mesh) -> None:
        self.mesh = mesh
        self.deferred: list[_Deferred] = []
        self.scanned: list[list[str]] = []
        """For each scan in the model, the path of each of its layers."""

        def trace(seed: jax.Array) -> nnx.State:
            model = build(nnx.Rngs(jax.random.wrap_key_data(seed)))
            if not isinstance(model, nnx.Module):
                raise UserError(
                    f"Task.build must return an nnx.Module, not a {type(model).__name__}. Wrap a "
                    "Linen module as nnx.bridge.ToNNX(module, rngs=rngs).lazy_init(example)."
                )
            self.scanned = _scanned_layers(model)
            self._graph, state = nnx.split(model)
            return state

        with contextlib.ExitStack() as stack:
            if _BUILDING.get() is None:
                stack.enter_context(jax.set_mesh(mesh))
            stack.callback(_BUILDING.reset, _BUILDING.set(self))
            seed = jax.eval_shape(lambda: jax.random.key_data(jax.random.key(0)))
            self._traced, state = jax.make_jaxpr(trace, return_shape=True)(seed)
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

    def create(self, key: jax.Array, targets: Arrays) -> Arrays:
        """Freshly initialised arrays for the names in `targets`, born with their shardings."""
        jaxpr = self._traced.jaxpr
        stored: Arrays = {}
        for number, (read, shapes, _) in enumerate(self.deferred):
            stored |= {_label(number) + name: x for name, x in read(shapes).items()}
        values = {jaxpr.invars[0]: jax.random.key_data(key)}
        for equation in jaxpr.eqns:  # Replace the stand-ins that `part_of_build` labelled.
            if equation.primitive.name == "name" and equation.params["name"] in stored:
                values[equation.outvars[0]] = stored.pop(equation.params["name"])
        if stored:
            raise UserError("call load_pretrained in Task.build itself, not under jit or vmap.")
        outputs = dict(zip(self.shapes, jaxpr.outvars, strict=True))
        with jax.set_mesh(self.mesh):
            wanted = [outputs[name] for name in targets]
            arrays = Creation(self._traced, values).make(wanted, list(targets.values()))
        return dict(zip(targets, arrays, strict=True))

    def _place(self, name: str, shape: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        try:
            spec = partition_spec(_logical_axes(self.variables[name]), shape.shape, self.mesh)
        except UserError as error:
            raise UserError(f"{name}: {error}") from None
        return jax.ShapeDtypeStruct(
            shape.shape, shape.dtype, sharding=NamedSharding(self.mesh, spec)
        )


def adopted(given: Any, targets: Arrays) -> Arrays:
    """Copies of what `Task.initial_weights` gave, checked against the model and put in place."""
    if not isinstance(given, Mapping):
        kind = type(given).__name__
        raise UserError(f"initial_weights must return a dict of arrays by dotted name, not {kind}.")
    problems = [problem for name, x in given.items() if (problem := _misfit(name, x, targets))]
    if problems:
        more = f"\n  and {len(problems) - 10} more" if problems[10:] else ""
        listed = "".join(f"\n  {problem}" for problem in problems[:10])
        raise UserError(f"initial_weights does not fit the model:{listed}{more}")
    return {name: copied(array, targets[name]) for name, array in given.items()}


def _misfit(name: Any, array: Any, targets: Arrays) -> str | None:
    if name not in targets:
        hint = suggestion(str(name), targets) or f" Names look like {next(iter(targets), '')!r}."
        return f"the model has no {name!r}.{hint}"
    if isinstance(array, nnx.Variable | jax.ShapeDtypeStruct | Mapping) or array is None:
        return f"{name} must be an array, not a {type(array).__name__}."
    array, target = array if isinstance(array, jax.Array) else np.asarray(array), targets[name]
    if array.shape != target.shape:
        return f"{name} has shape {array.shape}, but the model's has {target.shape}."
    kinds = jnp.floating, jnp.integer
    is_alike = any(all(jnp.issubdtype(x.dtype, kind) for x in (array, target)) for kind in kinds)
    if array.dtype != target.dtype and not is_alike:
        return f"{name} is {array.dtype}, but the model's is {target.dtype}."
    return None


def _label(number: int) -> str:
    return f"stored weights {number}: "


def _scanned_layers(model: nnx.Module) -> list[list[str]]:
    modules = list(nnx.iter_modules(model))
    paths = {id(module): ".".join(map(str, path)) for path, module in modules}
    runs = [run for _, module in modules for run in getattr(module, "scanned_layers", list)()]
    return [[paths[id(layer)] for layer in run] for run in runs]


def _logical_axes(variable: Any) -> LogicalAxes | None:
    """Our own metadata, or what `nnx.with_partitioning` leaves."""
    return getattr(variable, "logical_axes", None) or getattr(variable, "out_sharding", None)
