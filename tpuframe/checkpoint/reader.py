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
from tpuframe.storage import cloud, copy_files, is_remote, names_in, write_atomically

logger = logging.getLogger(__name__)

FORMAT_VERSION = 2
MANIFEST_FILE = "record.json"
STATE_FOLDER = "state"
DAMAGED_FOLDER = "damaged"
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


def manifest_of(run_dir: epath.Path, step: int) -> Manifest | None:
    """A checkpoint's manifest, if that is sound. No other file is checked."""
    try:
        return _read_manifest(run_dir / "checkpoints" / str(step))
    except _Corrupt:
        return None


def checked_manifest(run_dir: epath.Path, step: int) -> Manifest:
    """A checkpoint's manifest, once all of its files have been checked. It needs no device."""
    folder = run_dir / "checkpoints" / str(step)
    try:
        manifest = _read_manifest(folder)
        _check_share(folder, manifest["files"])
    except _Corrupt as error:
        raise UserError(f"checkpoint {folder} is corrupt: {error}. Choose another.") from None
    return manifest


def newest_manifest(run_dir: epath.Path) -> Manifest | None:
    """The newest sound manifest, as this host sees the folder."""
    manifests = (manifest_of(run_dir, step) for step in reversed(saved_steps(run_dir)))
    return next(filter(None, manifests), None)


def steps_to_try(run_dir: epath.Path, which: int | str) -> list[int] | None:
    """For `restore`, from a step, `best` or `latest`. Only `latest` may fall back to another."""
    if which == "latest":
        return None
    saved = saved_steps(run_dir)
    if which == "best":
        newest = newest_manifest(run_dir)
        if newest is None or not newest["best"]:
            raise UserError(f"{run_dir} kept no best checkpoint; train with train.keep_best.")
        which = newest["best"]["step"]
    if which not in saved:
        kept = ", ".join(map(str, saved)) or "none"
        raise UserError(f"{run_dir} has no checkpoint of step {which}; it has {kept}.")
    return [int(which)]


def restore(
    run_dir: epath.Path,
    choose_targets: Callable[[Manifest], Targets],
    steps: Sequence[int] | None = None,
    *,
    create_frozen: Callable[[], Arrays] | None = None,
) -> Restored | None:
    """The newest sound checkpoint among `steps` (by default, all); None if there are none at all.

    `choose_targets` sees a checkpoint's manifest, may refuse it, and names the arrays to read. One
    stored with another shape than its target's comes back as it was stored. Nothing is written.
    `create_frozen` gives the first weights again, in case the one copy of the frozen ones is lost.
    """

    def listed() -> list[int]:
        return pod.gather(saved_steps(run_dir) if pod.is_leader() else None)[0]

    faults: list[int] = []
    untried = listed() if steps is None else sorted(steps)
    while untried:
        folder = run_dir / "checkpoints" / str(step := untried.pop())
        try:
            manifest = _on_all_hosts(_read_manifest, folder)
            arrays = _read_checked(folder, manifest, choose_targets(manifest), create_frozen)
            return Restored(step, manifest, arrays, faults)
        except (_Corrupt, RunError, FileNotFoundError) as error:
            if step not in (now := listed()):  # A live run has pruned it.
                if steps is not None:
                    raise UserError(f"{folder} was pruned while it was read.") from None
                untried = [step for step in now if step not in faults]
                continue
            if not isinstance(error, _Corrupt):
                raise
            faults.append(step)
            if pod.is_leader():
                logger.warning("checkpoint %s is corrupt: %s", folder, error)
    if faults:
        raise UserError(
            f"every checkpoint tried in {run_dir} is corrupt (step {', '.join(map(str, faults))}), "
            "and nothing has been changed. Restore one from a backup, or use a new run_dir."
        )
    return None


def _read_checked(
    folder: epath.Path,
    manifest: Manifest,
    targets: Targets,
    create_frozen: Callable[[], Arrays] | None,
) -> Arrays:
    frozen = manifest.get("frozen") or {"arrays": {}}
    shared = {name: x for name, x in targets.items() if name in frozen["arrays"]}
    arrays = {}
    if shared:
        try:
            home = folder.parent.parent / frozen["folder"]
            arrays = _read_folder(home, frozen["files"], manifest, shared)
        except _Corrupt as error:
            cause = f"in {frozen['folder']}, {error}"
            if create_frozen is None:
                raise _Corrupt(cause) from None
            arrays = _created_again(create_frozen, manifest, shared, cause)
    own = {name: x for name, x in targets.items() if name not in shared}
    return arrays | (_read_folder(folder, manifest["files"], manifest, own) if own else {})


def _read_folder(
    folder: epath.Path, files: Manifest, manifest: Manifest, targets: Targets
) -> Arrays:
    _on_all_hosts(_check_files, folder, files)
    return _verified(_on_all_hosts(_read_arrays, folder, manifest, targets), manifest)


def _verified(arrays: Arrays, manifest: Manifest) -> Arrays:
    for name, checksum in checksums(as_plain_data(arrays)).items():
        if checksum != manifest["arrays"][name]["checksum"]:
            raise _Corrupt(f"the checksum of {name} does not match")
    return arrays


def _created_again(
    create: Callable[[], Arrays], manifest: Manifest, targets: Targets, cause: str
) -> Arrays:
    try:
        arrays = _verified({name: x for name, x in create().items() if name in targets}, manifest)
    except (_Corrupt, UserError) as error:
        raise _Corrupt(f"{cause}, and their source no longer gives them ({error})") from None
    logger.warning("the frozen weights are corrupt (%s), so they come from their source", cause)
    manifest["frozen"] = None  # The next save stores them anew.
    return arrays


def set_aside(run_dir: epath.Path, step: int) -> None:
    """Moves a corrupt checkpoint out of the way, where nothing prunes it."""
    target, copy = run_dir / DAMAGED_FOLDER / str(step), 1
    while target.exists():
        target, copy = target.with_name(f"{step}.{copy}"), copy + 1
    move_checkpoint(run_dir, step, target)
    logger.warning("moved the corrupt checkpoint %d to %s", step, target)


def move_checkpoint(run_dir: epath.Path, step: int, target: epath.Path) -> None:
    """At every moment, the run has either all of the checkpoint or none of it."""
    source = run_dir / "checkpoints" / str(step)
    if is_remote(run_dir):
        copy_files(source, target)
        marker = source.with_name(f"{step}{UNFINISHED}")
        write_atomically(marker, b"")
        for name in cloud().find(str(source)):
            cloud().rm_file(name)
        marker.unlink(missing_ok=True)
    else:
        target.parent.mkdir(parents=True, exist_ok=True)
        source.rename(target)


def stored_shape(target: Any) -> tuple[int, ...]:
    """A random key is stored as its data."""
    return (jax.eval_shape(jax.random.key_data, target) if _is_key(target) else target).shape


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
        content = (folder / MANIFEST_FILE).read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        raise _Corrupt(f"{MANIFEST_FILE} is missing") from None
    try:
        manifest = dict(json.loads(content))
    except (ValueError, TypeError):
        raise _Corrupt(f"{MANIFEST_FILE} is cut short or garbled") from None
    if manifest.pop("sha256", None) != _digest(manifest):
        raise _Corrupt(f"the checksum of {MANIFEST_FILE} does not match")
    if manifest["format_version"] > FORMAT_VERSION:
        version = manifest["format_version"]
        raise UserError(f"{folder} has format version {version}; upgrade tpuframe to read it.")
    return manifest


def _check_files(folder: epath.Path, files: Manifest) -> None:
    """Checks this host's share of the files, before Orbax, which trusts them, opens any."""
    _check_share(folder, dict(sorted(files.items())[jax.process_index() :: jax.process_count()]))


def _check_share(folder: epath.Path, share: Manifest) -> None:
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
