"""Checkpoints: named arrays in Orbax's format, beside a manifest that vouches for every file."""

import errno
import hashlib
import json
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import orbax.checkpoint as ocp
from etils import epath
from jax.sharding import NamedSharding, PartitionSpec

from tpuframe.checkpoint.checksum import checksums, file_checksums
from tpuframe.checkpoint.write_errors import root_cause
from tpuframe.errors import RunError, UserError
from tpuframe.parallel import pod
from tpuframe.parallel.sharding import spread
from tpuframe.storage import cloud, is_remote, names_in

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
MANIFEST_FILE = "record.json"
STATE_FOLDER = "state"
# While STEP plus this suffix exists, STEP is not a checkpoint: it is being written or removed.
UNFINISHED = ".orbax-checkpoint-tmp"

Arrays = dict[str, Any]
Manifest = dict[str, Any]
Targets = Mapping[str, jax.ShapeDtypeStruct]


class Restored(NamedTuple):
    step: int
    manifest: Manifest
    arrays: Arrays
    corrupt_steps: list[int]
    """Newer checkpoints that failed their checks."""


class _Corrupt(Exception):
    pass


def saved_steps(run_dir: epath.Path) -> list[int]:
    """The steps of the finished checkpoints, oldest first."""
    names = names_in(run_dir / "checkpoints")
    return sorted(int(n) for n in names if n.isdecimal() and n + UNFINISHED not in names)


def restore(
    run_dir: epath.Path,
    choose_targets: Callable[[Manifest], Targets],
    steps: Sequence[int] | None = None,
) -> Restored | None:
    """The newest sound checkpoint among `steps` (by default, all); None if there are none at all.

    `choose_targets` sees a checkpoint's manifest, may refuse it, and names the arrays to read. One
    stored with another shape than its target's comes back as it was stored. Nothing is written.
    """
    steps = pod.gather(saved_steps(run_dir))[0] if steps is None else steps
    faults: dict[int, str] = {}
    for step in sorted(steps, reverse=True):
        folder = run_dir / "checkpoints" / str(step)
        try:
            manifest = _on_all_hosts(_read_manifest, folder)
            targets = choose_targets(manifest)
            _on_all_hosts(_check_files, folder, manifest)
            arrays = _on_all_hosts(_read_arrays, folder, manifest, targets)
            for name, checksum in checksums(as_plain_data(arrays)).items():
                if checksum != manifest["arrays"][name]["checksum"]:
                    raise _Corrupt(f"the checksum of {name} does not match")
            return Restored(step, manifest, arrays, list(faults))
        except _Corrupt as error:
            faults[step] = str(error)
            if pod.is_leader():
                logger.warning("checkpoint %s is corrupt: %s", folder, error)
    if faults:
        raise UserError(
            f"every checkpoint tried in {run_dir} is corrupt (step {', '.join(map(str, faults))}), "
            "and nothing has been changed. Restore one from a backup, or use a new run_dir."
        )
    return None


def set_aside(run_dir: epath.Path, step: int) -> None:
    """Moves a corrupt checkpoint out of the way, where nothing prunes it."""
    source = run_dir / "checkpoints" / str(step)
    target, copy = run_dir / "damaged" / str(step), 1
    while target.exists():
        target, copy = target.with_name(f"{step}.{copy}"), copy + 1
    if is_remote(run_dir):
        cloud().mv(str(source), str(target), recursive=True)
    else:
        target.parent.mkdir(exist_ok=True)
        source.rename(target)
    logger.warning("moved the corrupt checkpoint %d to %s", step, target)


def seal(manifest: Manifest) -> str:
    """The text of a manifest, with a checksum of its own."""
    manifest = json.loads(json.dumps({"format_version": FORMAT_VERSION, **manifest}))
    return json.dumps({**manifest, "sha256": _digest(manifest)})


def _on_all_hosts(read: Callable[..., Any], *arguments: Any) -> Any:
    """Corruption that one host meets in its share must turn every host to an older step."""

    def attempt() -> tuple[Any, str | None]:
        try:
            return read(*arguments), None
        except _Corrupt as error:
            return None, str(error)
        except OSError as error:
            if error.errno != errno.EIO:  # An outage is no fault of the checkpoint.
                raise
            return None, str(error)

    result, cause = pod.on_each(attempt)
    if causes := [cause for cause in pod.gather(cause) if cause]:
        raise _Corrupt(causes[0])
    return result


def _read_manifest(folder: epath.Path) -> Manifest:
    try:
        manifest = dict(json.loads((folder / MANIFEST_FILE).read_bytes()))
    except (FileNotFoundError, NotADirectoryError):
        raise _Corrupt(f"{MANIFEST_FILE} is missing") from None
    except (ValueError, TypeError):
        raise _Corrupt(f"{MANIFEST_FILE} is cut short or garbled") from None
    if manifest.pop("sha256", None) != _digest(manifest):
        raise _Corrupt(f"the checksum of {MANIFEST_FILE} does not match")
    if manifest["format_version"] > FORMAT_VERSION:
        version = manifest["format_version"]
        raise UserError(f"{folder} has format version {version}; upgrade tpuframe to read it.")
    return manifest


def _check_files(folder: epath.Path, manifest: Manifest) -> None:
    """Checks this host's share of the files, before Orbax, which trusts them, opens any."""
    share = dict(sorted(manifest["files"].items())[jax.process_index() :: jax.process_count()])
    found = file_checksums(folder, share.__contains__)
    for name, (size, crc) in share.items():
        if name not in found:
            raise _Corrupt(f"{name} is missing")
        if found[name][0] != size:
            raise _Corrupt(f"{name} has {found[name][0]} bytes, not {size}")
        if found[name][1] != crc:
            raise _Corrupt(f"the checksum of {name} does not match")


def _read_arrays(folder: epath.Path, manifest: Manifest, targets: Targets) -> Arrays:
    def as_stored(name: str, target: Any) -> ocp.ArrayRestoreArgs:
        shape, sharding = tuple(manifest["arrays"][name]["shape"]), target.sharding
        if shape != target.shape:
            spec = PartitionSpec()
            for axis in () if _is_key(target) else sharding.mesh.axis_names:
                spec = spread(spec, axis, shape, sharding.mesh)
            sharding = NamedSharding(sharding.mesh, spec)
        return ocp.ArrayRestoreArgs(sharding=sharding, global_shape=shape)

    wanted = {name: as_stored(name, target) for name, target in targets.items() if target.size}
    request = ocp.args.PyTreeRestore(wanted, restore_args=wanted, partial_restore=True)
    # The bare handler has no barrier, at which hosts would wait for one that has failed.
    try:
        arrays = ocp.PyTreeCheckpointHandler().restore(folder / STATE_FOLDER, args=request)
    except (OSError, ValueError) as error:  # Its files have passed their checks.
        raise RunError(f"{folder} cannot be read now: {root_cause(error)}") from error
    for name, target in targets.items():
        if not target.size:
            arrays[name] = jax.numpy.zeros(target.shape, target.dtype, device=target.sharding)
        elif _is_key(target):
            arrays[name] = jax.random.wrap_key_data(arrays[name])
    return dict(arrays)


def _is_key(x: Any) -> bool:
    return jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


def as_plain_data(arrays: Arrays) -> Arrays:
    return {name: jax.random.key_data(x) if _is_key(x) else x for name, x in arrays.items()}


def _digest(manifest: Manifest) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()
