"""What a run needs of its machine or pod. On a pod, every host runs each check."""

import contextlib
import importlib.metadata
import inspect
import platform
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike
from packaging.requirements import Requirement

from tpuframe import kernels
from tpuframe.checkpoint import reader
from tpuframe.checkpoint.sharing import require_shared
from tpuframe.checkpoint.writer import CheckpointWriter
from tpuframe.errors import RunError
from tpuframe.kernels.recording import KernelCall
from tpuframe.parallel import pod
from tpuframe.storage import is_remote, to_path, write_atomically

_SHOWN = ("tpuframe", "jax", "jaxlib", "libtpu", "flax", "optax", "orbax-checkpoint", "numpy")

KERNELS = (
    "flash_attention",
    "scaled_softmax",
    "scaled_masked_softmax",
    "scaled_upper_triang_masked_softmax",
    "scaled_aligned_causal_masked_softmax",
)


def check_versions() -> str:
    found = ", ".join(f"{name} {_version(name) or 'absent'}" for name in _SHOWN)
    summary = f"Python {platform.python_version()} on {platform.platform(terse=True)}; {found}"
    needs = map(Requirement, importlib.metadata.requires("tpuframe") or ())
    misfits = [
        f"{need} is needed, and {version or 'none'} is installed"
        for need in needs
        if need.marker is None or need.marker.evaluate({"extra": ""})
        if not (version := _version(need.name)) or not need.specifier.contains(version, True)
    ]
    if misfits:
        raise RunError(f"{summary}. {'; '.join(misfits)}.")
    return summary


def check_devices(devices: Sequence[jax.Device]) -> str:
    versions = pod.gather([_version(name) for name in _SHOWN])
    if others := [str(host) for host, own in enumerate(versions) if own != versions[0]]:
        raise RunError(f"host {', '.join(others)} has other versions than host 0.")
    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    memory = f", {limit / 2**30:.1f} GiB each" if limit else ""
    return f"{len(devices)} x {devices[0].device_kind} on {jax.process_count()} host(s){memory}"


def sample_call(name: str, dtype: DTypeLike) -> KernelCall:
    """A call of a kernel as T5 makes it, at a length that leaves a block part full."""
    shaped = jax.ShapeDtypeStruct
    given: dict[str, Any] = {"x": shaped((1, 2, 136, 136), dtype)}
    if name == "scaled_masked_softmax":
        given["mask"] = shaped((1, 1, 136, 136), bool)
    if name == "flash_attention":
        given = dict.fromkeys("qkv", shaped((1, 200, 2, 64), dtype))
        given |= dict.fromkeys(("q_segment_ids", "kv_segment_ids"), shaped((1, 200), jnp.int32))
        given |= {"relative_bias": shaped((32, 2), jnp.float32), "causal": True}
    return KernelCall(inspect.unwrap(getattr(kernels, name)), given | {"implementation": "pallas"})


def check_collectives(mesh: Mesh) -> str:
    """Sums and gathers a number from each device."""

    def exchange(own: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jax.lax.psum(own, mesh.axis_names), jax.lax.all_gather(
            own, mesh.axis_names, tiled=True
        )

    numbers = np.arange(1, mesh.size + 1, dtype=np.int32)
    spread = _spread(numbers, mesh)
    whole, split = PartitionSpec(), PartitionSpec(mesh.axis_names)
    on_all = jax.shard_map(exchange, mesh=mesh, in_specs=split, out_specs=whole, check_vma=False)
    total, gathered = jax.jit(on_all)(spread)
    for result, wanted in ((total, numbers.sum(keepdims=True)), (gathered, numbers)):
        _require_equal(result, wanted, "a collective gave a wrong result")
    return f"all-reduce and all-gather over {mesh.size} device(s)"


@contextlib.contextmanager
def scratch_folder(run_dir: str) -> Iterator[epath.Path]:
    """A new folder on the storage that holds `run_dir`, of which nothing is left."""
    parent = to_path(run_dir)
    while not is_remote(parent) and not parent.exists():
        parent = parent.parent
    folder = to_path(pod.gather(str(parent / f".tpuframe-doctor-{uuid.uuid4().hex[:8]}"))[0])
    try:
        yield folder
    finally:
        with contextlib.suppress(Exception):  # A check has reported what is wrong with it.
            if pod.is_leader() or not is_remote(folder):
                folder.rmtree(missing_ok=True)


def check_storage(folder: epath.Path) -> str:
    """Each host writes a file and reads it back, and all see host 0's."""

    def write_and_read() -> None:
        if not is_remote(folder):
            folder.mkdir(parents=True, exist_ok=True)
        file = folder / f"host-{jax.process_index()}"
        write_atomically(file, file.name)
        if file.read_text() != file.name:
            raise RunError(f"{file} did not read back as it was written.")

    pod.on_each(write_and_read)
    require_shared(folder)
    return f"{jax.process_count()} host(s) write and read {folder.parent}"


def check_checkpoint(folder: epath.Path, mesh: Mesh) -> str:
    """Saves an array that every device has a share of, and restores it."""
    values = np.random.default_rng(0).standard_normal((mesh.size, 1024), np.float32)
    array = _spread(values, mesh)
    with contextlib.closing(CheckpointWriter(folder, 1)) as writer:
        writer.save(1, {"sample": array}, {}, None)
    target = jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=array.sharding)
    restored = reader.restore(folder, lambda _: {"sample": target})
    if restored is None:
        raise RunError("the checkpoint that was saved is not listed.")
    _require_equal(restored.arrays["sample"], values, "the restored array is not the saved one")
    return f"saved and restored over {mesh.size} device(s)"


def _spread(values: np.ndarray, mesh: Mesh) -> jax.Array:
    sharding = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
    return jax.make_array_from_callback(values.shape, sharding, values.__getitem__)


def _require_equal(array: jax.Array, wanted: np.ndarray, fault: str) -> None:
    shards = array.addressable_shards
    wrong = [str(s.device) for s in shards if not np.array_equal(s.data, wanted[s.index])]
    if wrong := [device for devices in pod.gather(wrong) for device in devices]:
        raise RunError(f"{fault} on {', '.join(wrong[:8])}.")


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None
