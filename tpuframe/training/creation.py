"""Runs a traced initialisation one array at a time, so that like arrays share a compiled program.

Compiled whole, it would repeat the random number generator for every weight, and take as long as
the step. Weights of a kind differ only in their key, which is therefore made an argument.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Literal, Primitive


@dataclasses.dataclass(frozen=True)
class _Scalar:
    identity: tuple[Any, bytes]
    value: Any = dataclasses.field(compare=False)


class _Operation(NamedTuple):
    primitive: Primitive
    params: tuple[tuple[str, Any], ...]
    operands: tuple[int | _Scalar, ...]
    """A number is a place among the arguments and the results so far."""


class _Recipe(NamedTuple):
    operations: tuple[_Operation, ...]
    results: tuple[int | _Scalar, ...]


class Creation:
    """The arrays that a jaxpr makes, given the values of its inputs and of any other variables."""

    def __init__(self, traced: Any, values: Mapping[Any, Any]) -> None:
        self._equations = traced.jaxpr.eqns
        self._maker = {x: n for n, eqn in enumerate(self._equations) for x in eqn.outvars}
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
        """The operations behind `outputs`, in a form that is equal for like arrays, and inputs."""
        inputs: dict[int, Any] = {}
        needed: set[int] = set()
        pending = list(outputs)
        while pending:
            atom = pending.pop()
            if _is_scalar_literal(atom):
                continue
            if self._is_known(atom) or (stop_at_keys and _is_key(atom.aval)):
                inputs[id(atom)] = atom
            elif self._maker[atom] not in needed:
                needed.add(self._maker[atom])
                pending += self._equations[self._maker[atom]].invars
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
    """An array of our own, which a step may use up, with the target's type and sharding."""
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
