"""The sharded embedding layer."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from jax.typing import ArrayLike

from tpuframe.embedding import variables
from tpuframe.embedding.backend import Stack, TableBackend
from tpuframe.embedding.batch import BatchBuilder, PerTable, SparseBatch, parse_mode
from tpuframe.embedding.optimizers import Arrays
from tpuframe.embedding.placement import Placement
from tpuframe.embedding.table import TableConfig, is_count
from tpuframe.embedding.variables import ShardedRows, UpdateCount
from tpuframe.embedding.xla import XlaBackend
from tpuframe.errors import ConfigError, UserError


class ShardedEmbedding(nnx.Module):
    """Embedding tables whose rows are spread over every device of a mesh.

    Args:
        tables: The tables, in the order in which `enqueue` takes their inputs.
        batch_size: Examples in the global batch.
        mesh: Any mesh, or None to keep the tables whole.
        mode: The mode of batches that do not override it.
        backend: "xla" runs anywhere. "sparsecore" needs a v5p, v6e or v7x mesh.
        experimental_features: Must be true to use "sparsecore".
        rngs: Its `params` stream seeds the tables.
    """

    def __init__(
        self,
        tables: Sequence[TableConfig],
        batch_size: int,
        mesh: Mesh | None = None,
        *,
        mode: str = "training",
        backend: Literal["xla", "sparsecore"] = "xla",
        experimental_features: bool = False,
        rngs: nnx.Rngs,
    ) -> None:
        _check_tables(tables)
        if not is_count(batch_size):
            raise ConfigError(f"batch_size must be a positive integer, not {batch_size!r}")
        placement = Placement(mesh, int(batch_size))
        backend_type = _backend_type(backend, experimental_features)
        self.mode = parse_mode("mode", mode)
        self._builder = BatchBuilder(tuple(backend_type(t, placement) for t in tables), placement)
        self.step = UpdateCount(_initial_count(placement))
        created = {
            each.table.name: variables.create_variables(each, rngs.params())
            for each in self._builder.backends
        }
        self.tables = nnx.data({name: table for name, (table, _) in created.items()})
        self.slots = nnx.data({name: slots for name, (_, slots) in created.items() if slots})

    def enqueue(
        self,
        sample_indices: PerTable,
        embedding_indices: PerTable,
        aggregation_weights: PerTable = None,
        mode_override: str = "unspecified",
        combiners: Sequence[str] | None = None,
        device_ordinal: int | None = None,
    ) -> SparseBatch:
        """Checks and packs this host's ids. It changes nothing, and reads no table.

        Args:
            sample_indices: For each table, `example * num_features + feature` for every id, in
                any order. Examples are numbered from this host's first. None, for one table
                or for all, means one id for each sample.
            embedding_indices: For each table, the ids.
            aggregation_weights: For each table, a weight for every id. None means 1.
            mode_override: "training" (or "train"), "inference", "backward_pass_only", or
                "unspecified" for the layer's mode.
            combiners: For each table, "sum" (the default), "mean" or "sqrtn".
            device_ordinal: Enqueues only that local device's examples, numbered from its
                first, and leaves the other bags empty. `EmbeddingQueue` joins such parts.

        Raises:
            ValueError: An input is invalid. The message names the table and the position.
        """
        mode = parse_mode("mode_override", mode_override, unspecified=self.mode)
        part = self._builder.check(
            sample_indices, embedding_indices, aggregation_weights, mode, combiners, device_ordinal
        )
        return self._builder.build([part])

    def __call__(self, batch: SparseBatch) -> dict[str, jax.Array]:
        """Returns each table's activations, [batch, features, dim]."""
        self._check_batch(batch)
        if batch.mode == "backward_pass_only":
            raise UserError(
                "a backward_pass_only batch has no activations; pass it to apply_gradients, "
                "or enqueue it with mode_override='training'"
            )
        rows = {name: table.get_value() for name, table in self.tables.items()}
        return _lookup(self._builder.stacks, rows, batch.packed)

    def apply_gradients(
        self, batch: SparseBatch, gradients: Mapping[str, ArrayLike], enabled: ArrayLike = True
    ) -> None:
        """Runs each table's optimizer on the rows that `batch` touches, in place.

        The old arrays are donated, so references to them become invalid.

        Args:
            batch: The batch that gave the activations.
            gradients: For each table, the gradient with respect to its activations.
            enabled: When false, nothing changes. It may be a traced value.
        """
        self._check_batch(batch)
        if batch.mode == "inference":
            raise UserError(
                "an inference batch allows no update; enqueue it with mode_override='training'"
            )
        backends = self._builder.backends
        shapes = {each.table.name: each.activation_shape for each in backends}
        gradients = _checked_arrays("gradients", gradients, shapes)
        if missing := [name for name in shapes if name not in gradients]:
            raise UserError(f"gradients has no entry for table {missing[0]!r}")
        held = {each.table.name: self._variables_of(each.table) for each in backends}
        state = {name: tuple(v.get_value() for v in group) for name, group in held.items()}
        state, step = _update(
            self._builder.stacks, state, self.step.get_value(), batch.packed, gradients, enabled
        )
        self.step.set_value(step)
        for name, group in held.items():
            for variable, value in zip(group, state[name], strict=True):
                variable.set_value(value)

    def get_tables(self) -> dict[str, np.ndarray]:
        """Copies every table to the host as [vocabulary, dim]. On a pod, all hosts must call it."""
        return {
            each.table.name: variables.fetch_rows(each, self.tables[each.table.name].get_value())
            for each in self._builder.backends
        }

    def set_tables(self, tables: Mapping[str, ArrayLike]) -> None:
        """Replaces some or all tables with [vocabulary, dim] values; optimizer state stays."""
        backends = {each.table.name: each for each in self._builder.backends}
        shapes = {name: (b.table.vocabulary_size, b.table.dim) for name, b in backends.items()}
        for name, rows in _checked_arrays("tables", tables, shapes).items():
            self.tables[name].set_value(variables.store_rows(backends[name], np.asarray(rows)))

    def grow(self, vocabulary_sizes: Mapping[str, int], *, rngs: nnx.Rngs) -> None:
        """Adds rows at the end of some tables, in place. On a pod, all hosts must call it.

        The old ids keep their rows and their optimizer state, and the new ones start as in a new
        table. Rows move between devices a block at a time, so no table is gathered anywhere.
        Batches that were enqueued before must be enqueued again.

        Args:
            vocabulary_sizes: The new number of rows for each table that grows, by name.
            rngs: Its `params` stream seeds the new rows.
        """
        backends = {each.table.name: each for each in self._builder.backends}
        grown = {}
        for name, size in vocabulary_sizes.items():
            if name not in backends:
                raise UserError(f"there is no table {name!r} to grow, only {list(backends)}")
            old = backends[name].table
            new = dataclasses.replace(old, vocabulary_size=size)
            if size < old.vocabulary_size:
                raise UserError(
                    f"table {name!r} has {old.vocabulary_size:,} rows, so it cannot grow to "
                    f"{size:,}; give its new size, not the number of rows to add"
                )
            if size > old.vocabulary_size:
                grown[name] = dataclasses.replace(backends[name], table=new)
        for name, backend in sorted(grown.items()):
            table, slots = variables.create_variables(backend, rngs.params())
            variables.carry_rows(self.tables[name], table)
            for slot_name, slot in slots.items():
                variables.carry_rows(self.slots[name][slot_name], slot)
            self.tables[name] = table
            if slots:
                self.slots[name] = slots
            backends[name] = backend
            self._builder = BatchBuilder(tuple(backends.values()), backend.placement)

    def _variables_of(self, table: TableConfig) -> list[ShardedRows]:
        slots = (self.slots[table.name][slot.name] for slot in table.optimizer.slots(table.dim))
        return [self.tables[table.name], *slots]

    def _check_batch(self, batch: SparseBatch) -> None:
        if not isinstance(batch, SparseBatch):
            raise UserError(f"expected the result of enqueue, not a {type(batch).__name__}")
        if batch.made_for != self._builder.signature:
            raise UserError(
                "this batch was enqueued by a layer with other tables, another batch_size or "
                "another number of devices; enqueue it with this layer"
            )


def _check_tables(tables: Sequence[TableConfig]) -> None:
    is_list = isinstance(tables, Sequence) and all(isinstance(t, TableConfig) for t in tables)
    if not is_list or not tables:
        raise ConfigError(f"tables must be a list of one or more TableConfig, not {tables!r}")
    names = [table.name for table in tables]
    for name in names:
        if names.count(name) > 1:
            raise ConfigError(
                f"two tables are named {name!r}; rename one, or share a table with num_features"
            )


def _backend_type(name: str, experimental_features: bool) -> type[TableBackend]:
    if name == "xla":
        return XlaBackend
    if name != "sparsecore":
        raise ConfigError(f"backend must be 'xla' or 'sparsecore', not {name!r}")
    if not experimental_features:
        raise ConfigError(
            "the sparsecore backend has been compiled but never run on a TPU; "
            "set experimental_features to use it"
        )
    try:
        from tpuframe.embedding.sparsecore import SparseCoreBackend
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"the sparsecore backend needs {error.name}: install 'tpuframe[sparsecore]', "
            "on Linux x86-64 with Python 3.12 or later"
        ) from error
    return SparseCoreBackend


def _checked_arrays(
    what: str, arrays: Mapping[str, ArrayLike], shapes: Mapping[str, tuple[int, ...]]
) -> dict[str, Any]:
    if not isinstance(arrays, Mapping):
        raise UserError(f"{what} must be a dict by table name, not a {type(arrays).__name__}")
    checked = {}
    for name, values in arrays.items():
        if name not in shapes:
            raise UserError(f"{what}: there is no table {name!r}, only {list(shapes)}")
        checked[name] = values if isinstance(values, jax.Array) else np.asarray(values, np.float32)
        if checked[name].shape != shapes[name]:
            raise UserError(
                f"{what}[{name!r}] must have shape {shapes[name]}, not {checked[name].shape}"
            )
    return checked


@functools.partial(jax.jit, static_argnums=0)
def _initial_count(placement: Placement) -> jax.Array:
    """A zero on every device, as `_update` returns it, so the second update does not recompile."""
    return placement.per_shard(lambda: jnp.zeros((), jnp.int32), (), P())()


@functools.partial(jax.jit, static_argnums=0)
def _lookup(
    stacks: tuple[Stack, ...], rows: dict[str, jax.Array], packed: dict[str, Any]
) -> dict[str, jax.Array]:
    activations: dict[str, jax.Array] = {}
    for stack in stacks:
        found = stack.lookup(tuple(rows[name] for name in stack.names), packed[stack.names[0]])
        activations.update(zip(stack.names, found, strict=True))
    return activations


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def _update(
    stacks: tuple[Stack, ...],
    state: dict[str, Arrays],
    step: jax.Array,
    packed: dict[str, Any],
    gradients: dict[str, jax.Array],
    enabled: jax.Array,
) -> tuple[dict[str, Arrays], jax.Array]:
    enabled = jnp.asarray(enabled, bool)
    updated: dict[str, Arrays] = {}
    for stack in stacks:
        states = [state[name] for name in stack.names]
        own = tuple(gradients[name].astype(jnp.float32) for name in stack.names)
        states = stack.update(states, packed[stack.names[0]], own, step, enabled)
        updated.update(zip(stack.names, states, strict=True))
    return updated, step + enabled
