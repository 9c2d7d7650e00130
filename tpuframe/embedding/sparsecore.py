"""The SparseCore backend, through jax-tpu-embedding. It has been compiled but never executed.

That library's preprocessing aborts the process when a partition overflows, and checks no input. So
it gets only checked entries, with combiners already applied, and limits counted from those entries.
Its kernels run our own optimizer code, on tables stored just as the XLA backend stores them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.sharding import PartitionSpec as P
from jax_tpu_embedding.sparsecore.lib.core.primitives import (
    sparse_dense_matmul_csr,
    sparse_dense_matmul_optimizer_grad,
)
from jax_tpu_embedding.sparsecore.lib.nn import embedding, embedding_spec
from jax_tpu_embedding.sparsecore.utils.utils import NUM_SC_PER_DEVICE_MAP

from tpuframe.embedding.backend import Stack, TableBackend
from tpuframe.embedding.entries import Entries
from tpuframe.embedding.optimizers import Arrays
from tpuframe.errors import ConfigError, UserError

LANES = 8

lookup_kernel = sparse_dense_matmul_csr.tpu_sparse_dense_matmul_csr_primitive
update_kernel = sparse_dense_matmul_optimizer_grad.tpu_sparse_dense_matmul_optimizer_grad_primitive


class Partitions(struct.PyTreeNode):
    """Each SparseCore's entries, grouped by the SparseCore that owns their rows."""

    ends: Any
    rows: Any
    samples: Any
    gains: Any
    limit: int = struct.field(pytree_node=False)


@dataclass(frozen=True)
class SparseCoreBackend(TableBackend):
    def __post_init__(self) -> None:
        if problem := self._problem():
            raise ConfigError(f"table {self.table.name!r} cannot use SparseCore: {problem}")

    @classmethod
    def stacks(cls, backends: Sequence[TableBackend]) -> tuple[Stack, ...]:
        return tuple(_OneTable((each,)) for each in backends)

    def _problem(self) -> str | None:
        table, placement = self.table, self.placement
        if self._device_kind not in NUM_SC_PER_DEVICE_MAP:
            return f"it needs a mesh of v5p, v6e or v7x chips, not {self._device_kind}"
        if table.dim % LANES:
            return f"dim must be a multiple of {LANES}, not {table.dim}"
        if any(slot.width != table.dim for slot in table.optimizer.slots(table.dim)):
            return f"{type(table.optimizer).__name__} needs the xla backend"
        if placement.batch_size % self._num_cores:
            return f"batch_size must be a multiple of the mesh's {self._num_cores} SparseCores"
        return None

    @property
    def _device_kind(self) -> str:
        mesh = self.placement.mesh
        return "no mesh" if mesh is None else mesh.devices.flat[0].device_kind

    @property
    def _cores_per_device(self) -> int:
        return NUM_SC_PER_DEVICE_MAP[self._device_kind]

    @property
    def _num_cores(self) -> int:
        return self._cores_per_device * self.placement.num_shards

    @property
    def _num_samples(self) -> int:
        return self.placement.batch_size * self.table.num_features

    def pack(self, entries: Entries) -> Partitions:
        if entries.traced:
            raise UserError("the sparsecore backend sorts ids on the host, so enqueue outside jit")
        placement, num_cores = self.placement, self._num_cores
        rows_per_core = self.layout.rows_per_shard // self._cores_per_device
        owners, rows = np.divmod(self.layout.positions(entries.ids), rows_per_core)
        senders = entries.samples // (self._num_samples // num_cores)
        largest = int(np.bincount(senders * num_cores + owners, minlength=1).max())
        limit = self.fixed_capacity(entries) or self.agreed_capacity(largest)

        # The library gives id i to core i % num_cores, so renumber the ids to suit our layout.
        ids = (rows * num_cores + owners).astype(np.int32)
        order = np.argsort(entries.samples, kind="stable")
        sizes = np.bincount(entries.samples, minlength=self._num_samples // placement.num_hosts)
        inputs, _ = embedding.preprocess_sparse_dense_matmul_input(
            [_ragged(ids[order], sizes)],
            [_ragged(entries.gains[order], sizes)],
            [self._feature_spec(limit)],
            local_device_count=placement.num_local_shards,
            global_device_count=placement.num_shards,
            num_sc_per_device=self._cores_per_device,
        )
        arrays = (by_table[self.table.name] for by_table in inputs.sparse_dense_matmul_input)
        ends, rows, samples, gains = map(placement.join_hosts, arrays)
        return Partitions(ends, rows, samples, gains, limit)

    def _feature_spec(self, limit: int) -> embedding_spec.FeatureSpec:
        """All features of the table as one, for preprocessing, which reads only the sizes."""
        table = embedding_spec.TableSpec(
            name=self.table.name,
            vocabulary_size=self.layout.rows_per_shard * self.placement.num_shards,
            embedding_dim=self.table.dim,
            initializer=jax.nn.initializers.zeros,
            optimizer=embedding_spec.SGDOptimizerSpec(),
            combiner="sum",
            max_ids_per_partition=limit,
            max_unique_ids_per_partition=limit,
            suggested_coo_buffer_size_per_device=embedding.compute_theoretical_max_coo_buffer_size(
                limit, self.placement.num_shards, self._cores_per_device
            ),
        )
        feature = embedding_spec.FeatureSpec(
            name=self.table.name,
            table_spec=table,
            input_shape=(self._num_samples, 1),
            output_shape=(self._num_samples, self.table.dim),
        )
        embedding.prepare_feature_specs_for_training(
            [feature], self.placement.num_shards, self._cores_per_device
        )
        return feature

    def lookup(self, rows: jax.Array, packed: Partitions) -> jax.Array:
        placement = self.placement

        def lookup_shard(rows: jax.Array, packed: Partitions) -> jax.Array:
            activations = lookup_kernel.bind(
                *_operands(packed),
                rows.reshape(-1, self.table.dim),
                device_batch_size=self._num_samples // placement.num_shards,
                max_ids_per_partition=packed.limit,
                max_unique_ids_per_partition=packed.limit,
            )
            return activations.reshape(-1, *self.activation_shape[1:])

        in_specs = (placement.split, placement.split)
        return placement.per_shard(lookup_shard, in_specs, placement.split)(rows, packed)

    def update(
        self,
        state: Arrays,
        packed: Partitions,
        gradients: jax.Array,
        coefficients: Arrays,
        enabled: jax.Array,
    ) -> Arrays:
        placement = self.placement
        optimizer = self._lower_optimizer(len(state), len(coefficients))

        def update_shard(
            state: Arrays, packed: Partitions, gradients: jax.Array, coefficients: Arrays
        ) -> Arrays:
            updated = update_kernel.bind(
                *_operands(packed),
                gradients.reshape(-1, self.table.dim),
                *coefficients,
                *(array.reshape(-1, self.table.dim) for array in state),
                num_hyperparameters=len(coefficients),
                stablehlo=optimizer,
                max_ids_per_partition=packed.limit,
                max_unique_ids_per_partition=packed.limit,
                computation_name=f"update_{self.table.name}",
            )
            return tuple(array.reshape(state[0].shape) for array in updated)

        # Empty partitions touch no row.
        packed = packed.replace(ends=jnp.where(enabled, packed.ends, 0))
        in_specs = (placement.split, placement.split, placement.split, P())
        run = placement.per_shard(update_shard, in_specs, placement.split)
        return run(state, packed, gradients, coefficients)

    def _lower_optimizer(self, num_arrays: int, num_coefficients: int) -> str:
        """The update of one row, in the form that the kernel calls."""

        def update_row(gradient: jax.Array, *operands: jax.Array) -> Arrays:
            state, coefficients = operands[:num_arrays], operands[num_arrays:]
            return self.table.optimizer.update(gradient, state, coefficients)

        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
            return embedding_spec.CustomOptimizerSpec.lower_to_stablehlo(
                update_row, self.table.dim, num_arrays - 1, num_coefficients
            )


@dataclass(frozen=True)
class _OneTable(Stack):
    members: tuple[Any]

    def pack(self, parts: Sequence[Entries]) -> Partitions:
        return self.members[0].pack(*parts)

    def lookup(self, tables: Arrays, packed: Partitions) -> Arrays:
        return (self.members[0].lookup(*tables, packed),)

    def update(
        self,
        states: Sequence[Arrays],
        packed: Partitions,
        gradients: Arrays,
        step: jax.Array,
        enabled: jax.Array,
    ) -> list[Arrays]:
        coefficients = self.members[0].table.optimizer.coefficients(step)
        return [self.members[0].update(*states, packed, *gradients, coefficients, enabled)]


def _operands(packed: Partitions) -> Arrays:
    num_minibatches = jnp.ones((), jnp.int32)
    return packed.ends, packed.rows, packed.samples, packed.gains, num_minibatches


def _ragged(values: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """An object array with one array of values a sample."""
    return np.fromiter(np.split(values, np.cumsum(sizes)[:-1]), object, len(sizes))
