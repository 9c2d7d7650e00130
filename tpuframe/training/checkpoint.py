"""Checkpoints: named arrays in Orbax's format, beside a record that vouches for every file."""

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

from tpuframe.errors import RunError, UserError
from tpuframe.parallel import pod
from tpuframe.parallel.sharding import spread
from tpuframe.storage import cloud, is_remote, names_in
from tpuframe.training.checksum import checksums, file_checksums
from tpuframe.training.weights import Arrays
from tpuframe.training.write_errors import root_cause

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
RECORD_FILE = "record.json"
STATE_FOLDER = "state"
# While STEP plus this suffix exists, STEP is not a checkpoint: it is being written or removed.
UNFINISHED = ".orbax-checkpoint-tmp"

Record = dict[str, Any]
Targets = Mapping[str, jax.ShapeDtypeStruct]


class Restored(NamedTuple):
    step: int
    record: Record
    arrays: Arrays
    damaged_steps: list[int]
    """Newer checkpoints that failed their checks."""


class _Damaged(Exception):
    pass


def saved_steps(run_dir: epath.Path) -> list[int]:
    """The steps of the finished checkpoints, oldest first."""
    names = names_in(run_dir / "checkpoints")
    return sorted(int(n) for n in names if n.isdecimal() and n + UNFINISHED not in names)


def restore(
    run_dir: epath.Path,
    choose_targets: Callable[[Record], Targets],
    steps: Sequence[int] | None = None,
) -> Restored | None:
    """The newest sound checkpoint among `steps` (by default, all); None if there are none at all.

    `choose_targets` sees a checkpoint's record, may refuse it, and names the arrays to read. One
    stored with another shape than its target's comes back as it was stored. Nothing is written.
    """
    steps = pod.gather(saved_steps(run_dir))[0] if steps is None else steps
    damage: dict[int, str] = {}
    for step in sorted(steps, reverse=True):
        folder = run_dir / "checkpoints" / str(step)
        try:
            record = _on_all_hosts(_read_record, folder)
            targets = choose_targets(record)
            _on_all_hosts(_check_files, folder, record)
            arrays = _on_all_hosts(_read_arrays, folder, record, targets)
            for name, checksum in checksums(as_plain_data(arrays)).items():
                if checksum != record["arrays"][name]["checksum"]:
                    raise _Damaged(f"the checksum of {name} does not match")
            return Restored(step, record, arrays, list(damage))
        except _Damaged as error:
            damage[step] = str(error)
            if pod.is_leader():
                logger.warning("checkpoint %s is damaged: %s", folder, error)
    if damage:
        raise UserError(
            f"every checkpoint tried in {run_dir} is damaged (step {', '.join(map(str, damage))}), "
            "and nothing has been changed. Restore one from a backup, or use a new run_dir."
        )
    return None


def set_aside(run_dir: epath.Path, step: int) -> None:
    """Moves a damaged checkpoint out of the way, where nothing prunes it."""
    source = run_dir / "checkpoints" / str(step)
    target, copy = run_dir / "damaged" / str(step), 1
    while target.exists():
        target, copy = target.with_name(f"{step}.{copy}"), copy + 1
    if is_remote(run_dir):
        cloud().mv(str(source), str(target), recursive=True)
    else:
        target.parent.mkdir(exist_ok=True)
        source.rename(target)
    logger.warning("moved the damaged checkpoint %d to %s", step, target)


def seal(record: Record) -> str:
    """The text of a record, with a checksum of its own."""
    record = json.loads(json.dumps({"format_version": FORMAT_VERSION, **record}))
    return json.dumps({**record, "sha256": _digest(record)})


def _on_all_hosts(read: Callable[..., Any], *arguments: Any) -> Any:
    """Damage that one host meets in its share must turn every host to an older step."""

    def attempt() -> tuple[Any, str | None]:
        try:
            return read(*arguments), None
        except _Damaged as error:
            return None, str(error)
        except OSError as error:
            if error.errno != errno.EIO:  # An outage is no fault of the checkpoint.
                raise
            return None, str(error)

    result, cause = pod.on_each(attempt)
    if causes := [cause for cause in pod.gather(cause) if cause]:
        raise _Damaged(causes[0])
    return result


def _read_record(folder: epath.Path) -> Record:
    try:
        record = dict(json.loads((folder / RECORD_FILE).read_bytes()))
    except (FileNotFoundError, NotADirectoryError):
        raise _Damaged(f"{RECORD_FILE} is missing") from None
    except (ValueError, TypeError):
        raise _Damaged(f"{RECORD_FILE} is cut short or garbled") from None
    if record.pop("sha256", None) != _digest(record):
        raise _Damaged(f"the checksum of {RECORD_FILE} does not match")
    if record["format_version"] > FORMAT_VERSION:
        version = record["format_version"]
        raise UserError(f"{folder} has format version {version}; upgrade tpuframe to read it.")
    return record


def _check_files(folder: epath.Path, record: Record) -> None:
    """Checks this host's share of the files, before Orbax, which trusts them, opens any."""
    share = dict(sorted(record["files"].items())[jax.process_index() :: jax.process_count()])
    found = file_checksums(folder, share.__contains__)
    for name, (size, crc) in share.items():
        if name not in found:
            raise _Damaged(f"{name} is missing")
        if found[name][0] != size:
            raise _Damaged(f"{name} has {found[name][0]} bytes, not {size}")
        if found[name][1] != crc:
            raise _Damaged(f"the checksum of {name} does not match")


def _read_arrays(folder: epath.Path, record: Record, targets: Targets) -> Arrays:
    def as_stored(name: str, target: Any) -> ocp.ArrayRestoreArgs:
        shape, sharding = tuple(record["arrays"][name]["shape"]), target.sharding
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


def _digest(record: Record) -> str:
    return hashlib.sha256(json.dumps(record, sort_keys=True).encode()).hexdigest()
