"""The rows of the embedding and the head that `data.added_tokens` brings, in any family."""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from tpuframe.pretrained.saved_run import ROWS_SUFFIX, add_rows


class _Rows(nnx.Module):
    """An adapter whose first factor is fixed: it picks the rows of some ids."""

    def __init__(self, shape: Sequence[int]) -> None:
        self.lora_b = nnx.Param(jnp.zeros(shape, jnp.float32))


def vocab_axis(variable: Any) -> int | None:
    axes = getattr(variable, "logical_axes", None) or ()
    return axes.index("vocab") if "vocab" in axes else None


def grown(table: jax.Array, axis: int, new: range, size: int, seed: int) -> jax.Array:
    """With `size` rows. Those of the `new` ids are drawn to resemble the ones before them.

    Copies of the mean row would stay hard to tell apart for many steps. They suit spare rows,
    which must take no probability.
    """
    rows = jnp.moveaxis(table, axis, 0)
    known, width = rows[: new.start], rows.shape[1]
    drawn = known.mean(0) + known.std(0) * jax.random.normal(
        jax.random.key(seed), (len(new), width)
    )
    spare = jnp.broadcast_to(known.mean(0), (size - max(len(rows), new.stop), width))
    return jnp.moveaxis(jnp.concatenate([known, drawn, rows[new.stop :], spare]), 0, axis)


def with_trainable_rows(model: Any, ids: Sequence[int]) -> Any:
    """Lets LoRA train the rows of `ids`, while the other rows of each table stay frozen.

    Each table with a vocabulary axis gets a small trainable array beside it, to be added to those
    rows. A family may read its tables anywhere, so no single layer can do the adding. Instead the
    model's class is swapped for a subclass, in which every public method first adds the rows and
    then calls the original method. The model's weights keep their names.
    """
    paths = []
    for path, variable in list(_tables(model)):
        owner, shape = functools.reduce(getattr, path[:-1], model), list(variable.shape)
        shape[vocab_axis(variable) or 0] = len(ids)
        setattr(owner, path[-1] + ROWS_SUFFIX, _Rows(shape))
        paths.append(path)
    plain: Any = type(model)
    model.__class__ = _mixed_class(plain, tuple(paths), tuple(ids))
    return model


def _tables(model: Any) -> Iterator[tuple[Any, Any]]:
    for path, variable in nnx.to_flat_state(nnx.state(model, nnx.Param)):
        if vocab_axis(variable) is not None:
            yield path, variable


@functools.cache
def _mixed_class(plain: Any, paths: tuple[tuple[str, ...], ...], ids: tuple[int, ...]) -> type:
    """A subclass of `plain` whose public methods run on a copy with the trained rows added."""

    def added(module: Any, path: Sequence[str], kind: type) -> Any:
        """A copy of `module`, of class `kind`, in which the table at `path` has its rows added."""
        other: Any = object.__new__(kind)  # A shallow copy, so that all else stays shared.
        vars(other).update(vars(module))
        part = getattr(module, path[0])
        if len(path) > 1:
            vars(other)[path[0]] = added(part, path[1:], type(part))
        else:
            rows = getattr(module, path[0] + ROWS_SUFFIX).lora_b[...]
            vars(other)[path[0]] = part.replace(add_rows(part[...], ids, rows))
        return other

    def forwarded(name: str) -> Callable[..., Any]:
        def method(model: Any, *args: Any, **kwargs: Any) -> Any:
            for path in paths:
                model = added(model, path, plain)
            return getattr(model, name)(*args, **kwargs)

        return method

    functions = {name for name, _ in inspect.getmembers(plain, inspect.isfunction)}
    own = functions - set(dir(nnx.Module))
    methods = {name: forwarded(name) for name in own if name == "__call__" or name[0] != "_"}
    return type(plain)(plain.__name__, (plain,), methods | {"added_ids": ids})
