"""Checkpoints: named arrays in Orbax's format, beside a record that vouches for them."""

import dataclasses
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
from tpuframe.training.checksum import checksums
from tpuframe.training.weights import Arrays

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1

Record = dict[str, Any]
Targets = Mapping[str, jax.ShapeDtypeStruct]

# These say that the storage is out of reach, which is no fault of the checkpoint.
_OUTAGES = ("UNAVAILABLE", "DEADLINE_EXCEEDED", "PERMISSION_DENIED", "UNAUTHENTICATED")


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
    folder = run_dir / "checkpoints"
    entries = folder.iterdir() if folder.exists() else ()
    finished = (e for e in entries if e.name.isdecimal() and ocp.utils.is_checkpoint_finalized(e))
    return sorted(int(entry.name) for entry in finished)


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
            arrays = _on_all_hosts(_read_arrays, folder, record, choose_targets(record))
            for name, checksum in checksums(_as_plain_data(arrays)).items():
                if checksum != record["arrays"][name]["checksum"]:
                    raise _Damaged(f"the checksum of {name} does not match")
            return Restored(step, record, arrays, list(damage))
        except _Damaged as error:
            damage[step] = str(error)
            logger.warning("checkpoint %s is damaged: %s", folder, error)
    if damage:
        raise UserError(
            f"every checkpoint tried in {run_dir} is damaged (step {', '.join(map(str, damage))}), "
            "and nothing has been changed. Restore one from a backup, or use a new run_dir."
        )
    return None


def set_aside(run_dir: epath.Path, step: int) -> None:
    """Moves a damaged checkpoint out of the way, where nothing prunes it."""
    (run_dir / "damaged").mkdir(exist_ok=True)
    target, copy = run_dir / "damaged" / str(step), 1
    while target.exists():
        target, copy = target.with_name(f"{step}.{copy}"), copy + 1
    (run_dir / "checkpoints" / str(step)).rename(target)
    logger.warning("moved the damaged checkpoint %d to %s", step, target)


class CheckpointWriter:
    """Saves in the background. An old checkpoint goes only once a newer one is complete."""

    def __init__(self, run_dir: epath.Path, keep: int) -> None:
        self._folder = run_dir / "checkpoints"
        self._policy = _LatestAndBest(keep)
        options = ocp.CheckpointManagerOptions(
            preservation_policy=self._policy, cleanup_tmp_directories=True
        )
        self._manager = ocp.CheckpointManager(self._folder, options=options)

    def save(self, step: int, arrays: Arrays, notes: Record, best_step: int | None) -> None:
        """Returns once `arrays` are copied off the devices. `notes` join the record."""
        plain = _as_plain_data(arrays)
        sums = checksums(plain)
        described = {
            name: {"shape": x.shape, "dtype": x.dtype.name, "checksum": sums[name]}
            for name, x in plain.items()
        }
        record = {"format_version": FORMAT_VERSION, "step": step, "arrays": described, **notes}
        record = json.loads(json.dumps(record))
        self._policy.best_step = best_step
        items = ocp.args.Composite(
            state=ocp.args.PyTreeSave({name: x for name, x in plain.items() if x.size}),
            record=ocp.args.JsonSave({**record, "sha256": _digest(record)}),
        )
        if not self._guarded(lambda: self._manager.save(step, args=items, force=True)):
            raise RunError(f"{self._folder} refused step {step}; is another run writing there?")

    def check(self) -> None:
        """Raises if a save in the background has failed."""
        self._guarded(self._manager.check_for_errors)

    def close(self) -> None:
        """Waits for the last save."""
        self._guarded(self._manager.close)

    def _guarded(self, operation: Callable[[], Any]) -> Any:
        try:
            return operation()
        except (OSError, ValueError) as error:
            raise RunError(
                f"a checkpoint could not be written to {self._folder}: {_first_line(error)}\n"
                "Earlier checkpoints are intact. If the disk is full, free some space; then run "
                "the same command to resume."
            ) from error


@dataclasses.dataclass
class _LatestAndBest:
    """An Orbax preservation policy."""

    keep: int
    best_step: int | None = None

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
        kept = [*sorted(c.step for c in checkpoints)[-self.keep :], self.best_step]
        return [checkpoint.step in kept for checkpoint in checkpoints]


def _on_all_hosts(read: Callable[..., Any], *arguments: Any) -> Any:
    """Damage that one host meets in its share must turn every host to an older step."""
    result = cause = None
    try:
        result = read(*arguments)
    except (UserError, MemoryError, PermissionError, jax.errors.JaxRuntimeError):
        raise
    except Exception as error:  # Orbax and TensorStore report a bad file in many ways.
        if any(outage in str(error) for outage in _OUTAGES):
            raise RunError(f"{arguments[0]} cannot be read now: {_first_line(error)}") from error
        cause = _first_line(error)
    if causes := [cause for cause in pod.gather(cause) if cause]:
        raise _Damaged(causes[0])
    return result


def _read_record(folder: epath.Path) -> Record:
    record = json.loads((folder / "record" / "metadata").read_bytes())
    if record.pop("sha256") != _digest(record):
        raise _Damaged("its record does not match its own checksum")
    if record["format_version"] > FORMAT_VERSION:
        version = record["format_version"]
        raise UserError(f"{folder} has format version {version}; upgrade tpuframe to read it.")
    return record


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
    arrays = ocp.PyTreeCheckpointHandler().restore(folder / "state", args=request)
    for name, target in targets.items():
        if not target.size:
            arrays[name] = jax.numpy.zeros(target.shape, target.dtype, device=target.sharding)
        elif not isinstance(arrays[name], jax.Array):
            raise _Damaged(f"{name} is missing")
        elif _is_key(target):
            arrays[name] = jax.random.wrap_key_data(arrays[name])
    return dict(arrays)


def _is_key(x: Any) -> bool:
    return jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


def _as_plain_data(arrays: Arrays) -> Arrays:
    return {name: jax.random.key_data(x) if _is_key(x) else x for name, x in arrays.items()}


def _digest(record: Record) -> str:
    return hashlib.sha256(json.dumps(record, sort_keys=True).encode()).hexdigest()


def _first_line(error: BaseException) -> str:
    """The root cause, without the source locations that TensorStore appends."""
    while error.__cause__ is not None:
        error = error.__cause__
    return str(error).split("\n")[0].split(" [")[0][:400] or type(error).__name__
