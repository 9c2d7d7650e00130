"""Creates a model's initial weights, with the values that `jax.jit(build)(key)` would give them.

That one program would hold a copy of the random number generator for every weight, and take as
long to compile as the training step. Running `build` without `jit` would instead make each weight
whole on one device. So this file cuts the traced `build`, a jaxpr, into one small program for each
weight:

1. From each weight, walk back through the jaxpr's equations as far as the random keys that it uses.
   Those equations are the weight's `_Recipe`, such as "draw a normal [512, 2048], then scale it".
2. Compute all those keys eagerly, which is cheap.
3. Run each recipe on its keys under `jax.jit`, which creates the weight already sharded. The same
   weight in another layer has an equal recipe, so it reuses the compiled program.

An "atom" is JAX's word for an operand in a jaxpr: a variable, or a literal.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Literal, Primitive


@dataclasses.dataclass(frozen=True)
class _Scalar:
    """A constant in a recipe. It is compared by type and bytes, since arrays are not hashable."""

    identity: tuple[Any, bytes]
    value: Any = dataclasses.field(compare=False)


class _Operation(NamedTuple):
    """One equation of a jaxpr, with its variables replaced by numbers."""

    primitive: Primitive
    params: tuple[tuple[str, Any], ...]
    operands: tuple[int | _Scalar, ...]
    """An int indexes a list of the recipe's inputs, followed by the results so far."""


class _Recipe(NamedTuple):
    """A part of a jaxpr, in a form that is hashable and equal wherever the same steps recur."""

    operations: tuple[_Operation, ...]
    results: tuple[int | _Scalar, ...]


class Creation:
    """Computes chosen variables of a jaxpr.

    `values` holds its inputs. It may also replace any other variable, as with pretrained weights,
    and then the equations that lead to that variable are never run.
    """

    def __init__(self, traced: ClosedJaxpr, values: Mapping[Any, Any]) -> None:
        self._equations = traced.jaxpr.eqns
        self._equation_of = {x: n for n, eqn in enumerate(self._equations) for x in eqn.outvars}
        self._values = dict(zip(traced.jaxpr.constvars, traced.consts, strict=True)) | dict(values)

    def make(self, outputs: Sequence[Any], targets: Sequence[Any]) -> list[jax.Array]:
        """Those variables of the jaxpr as new arrays, each born with its target's sharding."""
        plans = [self._recipe([output], stop_at_keys=True) for output in outputs]
        keys = list({x: None for _, inputs in plans for x in inputs if not self._is_known(x)})
        recipe, inputs = self._recipe(keys, stop_at_keys=False)
        self._values.update(zip(keys, _run(recipe, *map(self._value, inputs)), strict=True))
        arrays = []
        for (recipe, inputs), target in zip(plans, targets, strict=True):
            values = [self._value(x) for x in inputs]
            if values and not recipe.operations:
                arrays.append(copied(values[0], target))
            else:
                arrays += _compiled(recipe, target.sharding)(*values)
        return arrays

    def _is_known(self, atom: Any) -> bool:
        return isinstance(atom, Literal) or atom in self._values

    def _value(self, atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else self._values[atom]

    def _recipe(self, outputs: Iterable[Any], stop_at_keys: bool) -> tuple[_Recipe, list[Any]]:
        """The recipe that computes `outputs`, and the atoms that it takes as inputs."""
        inputs: dict[int, Any] = {}
        needed: set[int] = set()
        pending = list(outputs)
        while pending:
            atom = pending.pop()
            if _is_scalar_literal(atom):
                continue
            if self._is_known(atom) or (stop_at_keys and _is_key(atom.aval)):
                inputs[id(atom)] = atom
            elif self._equation_of[atom] not in needed:
                needed.add(self._equation_of[atom])
                pending += self._equations[self._equation_of[atom]].invars
        equations = [self._equations[n] for n in sorted(needed)]
        atoms = [*inputs.values(), *(x for eqn in equations for x in eqn.outvars)]
        places = {id(atom): place for place, atom in enumerate(atoms)}

        def refer(atom: Any) -> int | _Scalar:
            if _is_scalar_literal(atom):
                return _Scalar((atom.aval, np.asarray(atom.val).tobytes()), atom.val)
            return places[id(atom)]

        operations = tuple(
            _Operation(eqn.primitive, tuple(eqn.params.items()), tuple(map(refer, eqn.invars)))
            for eqn in equations
        )
        return _Recipe(operations, tuple(map(refer, outputs))), list(inputs.values())


def copied(array: Any, target: jax.ShapeDtypeStruct) -> jax.Array:
    """A copy with the target's type and sharding, which is safe to donate to a step."""
    sharding: Any = target.sharding
    if _is_key(array):
        if getattr(array.sharding, "device_set", None) != sharding.device_set:
            data = np.asarray(jax.random.key_data(array))
            return _placed_key(data, jax.random.key_impl(array), sharding)
    elif not isinstance(array, jax.Array) or array.sharding.device_set != sharding.device_set:
        host = np.asarray(array)
        return jax.make_array_from_callback(
            target.shape, sharding, lambda index: np.array(host[index], target.dtype)
        )
    array = jax.device_put(array, sharding, may_alias=False)
    return array if array.dtype == target.dtype else array.astype(target.dtype)


def _placed_key(data: np.ndarray, kind: Any, sharding: Any) -> jax.Array:
    wrap = functools.partial(jax.random.wrap_key_data, impl=kind)
    return jax.jit(wrap, out_shardings=sharding)(data)


@functools.lru_cache(maxsize=512)
def _compiled(recipe: _Recipe, sharding: Any) -> Callable[..., list[jax.Array]]:
    def create(*inputs: Any) -> list[jax.Array]:
        return _run(recipe, *inputs)

    return jax.jit(create, out_shardings=sharding)


def _run(recipe: _Recipe, *inputs: Any) -> list[Any]:
    """Applies each operation in turn, as `jax.core.eval_jaxpr` does for a whole jaxpr."""
    values = list(inputs)

    def read(operands: Iterable[int | _Scalar]) -> list[Any]:
        return [x.value if isinstance(x, _Scalar) else values[x] for x in operands]

    for primitive, params, operands in recipe.operations:
        made = primitive.bind(*read(operands), **primitive.get_bind_params(dict(params)))
        values += made if primitive.multiple_results else [made]
    return read(recipe.results)


def _is_key(x: Any) -> bool:
    return hasattr(x, "dtype") and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


def _is_scalar_literal(atom: Any) -> bool:
    return isinstance(atom, Literal) and not np.shape(atom.val) and not _is_key(atom.aval)
