"""Where shards and examples live, on any mesh or none."""

import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, get_abstract_mesh
from jax.sharding import PartitionSpec as P

from tpuframe.errors import ConfigError
from tpuframe.parallel import pod


@dataclass(frozen=True)
class Placement:
    """Each device of the mesh holds one shard of every table and one block of the examples."""

    mesh: Mesh | None
    batch_size: int

    def __post_init__(self) -> None:
        if self.batch_size % self.num_hosts:
            raise ConfigError(
                f"batch_size {self.batch_size} is the global batch, so it must be a multiple "
                f"of the {self.num_hosts} hosts"
            )

    @property
    def axes(self) -> tuple[str, ...]:
        return () if self.mesh is None else tuple(self.mesh.axis_names)

    @property
    def num_shards(self) -> int:
        return 1 if self.mesh is None else self.mesh.size

    @functools.cached_property
    def _host_of_shard(self) -> np.ndarray:
        """The process of each shard. Devices that a process only compiles for count as its own."""
        if self.mesh is None:
            return np.zeros(1, int)
        processes = np.array([device.process_index for device in self.mesh.devices.flat])
        return processes if jax.process_count() > 1 else np.zeros_like(processes)

    @functools.cached_property
    def num_hosts(self) -> int:
        return len(np.unique(self._host_of_shard))

    @property
    def num_local_shards(self) -> int:
        return self.num_shards // self.num_hosts

    @functools.cached_property
    def host_examples(self) -> np.ndarray:
        """The places in the global batch of this host's examples."""
        examples = np.arange(self.batch_size)
        if self.num_hosts == 1:
            return examples
        if self.batch_size % self.num_shards == 0:
            owners = self._host_of_shard
        else:
            owners = np.unique(self._host_of_shard)
        return examples.reshape(len(owners), -1)[owners == jax.process_index()].ravel()

    @property
    def splits_examples(self) -> bool:
        """Whether activations come back split over the devices, rather than whole on each."""
        return self.num_shards > 1 and self.batch_size % self.num_shards == 0

    @property
    def split(self) -> P:
        """Splits the leading dimension over all devices."""
        return P(self.axes)

    @property
    def by_example(self) -> P:
        """How activations and their gradients lie."""
        return self.split if self.splits_examples else P()

    @property
    def on_tpu(self) -> bool:
        platform = (
            jax.default_backend() if self.mesh is None else self.mesh.devices.item(0).platform
        )
        return platform == "tpu"

    def sharding(self, spec: P) -> NamedSharding | None:
        return None if self.mesh is None else NamedSharding(self.mesh, spec)

    def shard_index(self) -> jax.Array | int:
        """The running shard, inside `per_shard`."""
        return 0 if self.mesh is None else jax.lax.axis_index(self.axes)

    def per_shard(
        self, function: Callable[..., Any], in_specs: tuple[P, ...], out_spec: P
    ) -> Callable[..., Any]:
        """Runs `function` on every device; each spec covers all the leaves of its argument."""
        run = function
        if self.mesh is not None:
            run = jax.shard_map(
                function, mesh=self.mesh, in_specs=in_specs, out_specs=out_spec, check_vma=False
            )
        return lambda *arguments: run(*map(self._reshard, arguments, in_specs))

    def _reshard(self, tree: Any, spec: P) -> Any:
        """Moves data along Explicit axes, where JAX will not do so by itself."""
        if self.mesh is None:
            return jax.reshard(tree, P()) if get_abstract_mesh().explicit_axes else tree
        explicit = self.mesh.explicit_axes
        if not explicit:
            return tree
        return jax.reshard(tree, self.sharding(P(*(explicit for _ in spec))))

    def largest_on_any_host(self, size: int) -> int:
        """Agrees on the size of a batch, which must be the same on all hosts."""
        if self.num_hosts == 1:
            return size
        if threading.current_thread() is not threading.main_thread():
            raise ConfigError(
                "hosts can agree on the size of a batch only on the main thread; to enqueue from "
                "a prefetching thread on a pod, give every TableConfig a max_ids_per_example"
            )
        return max(pod.gather(size))

    def join_hosts(self, part: np.ndarray) -> np.ndarray | jax.Array:
        """Makes one global array of every host's `part`, without communication."""
        if self.num_hosts == 1:
            return part
        sharding = self.sharding(self.split)
        assert sharding is not None
        return jax.make_array_from_process_local_data(sharding, part)
