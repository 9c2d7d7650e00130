"""What a checkpoint holds besides arrays, and how a run picks up from one."""

import base64
import dataclasses
import json
import logging
import math
from collections.abc import Mapping
from typing import Any

import jax
from etils import epath

from tpuframe.checkpoint import reader
from tpuframe.checkpoint.run_directory import refuse_changes
from tpuframe.errors import UserError, suggestion
from tpuframe.parallel import pod
from tpuframe.training.prefetch import Prefetcher
from tpuframe.training.program import State, TrainProgram
from tpuframe.training.weights import named_leaves

logger = logging.getLogger(__name__)


def restore_state(
    program: TrainProgram, run_dir: epath.Path, identity: Mapping[str, Any]
) -> tuple[State, reader.Restored] | None:
    """The newest sound state in `run_dir`, on the program's mesh."""
    targets = named_leaves(program.abstract_state)
    relayouts = {
        f"model.{name}": variable.relayout
        for name, variable in program.layout.variables.items()
        if hasattr(variable, "relayout")
    }

    def choose_targets(manifest: reader.Manifest) -> reader.Targets:
        refuse_changes(run_dir, manifest["identity"], identity)
        saved = {name: tuple(facts["shape"]) for name, facts in manifest["arrays"].items()}
        now = {name: _data_shape(target) for name, target in targets.items()}
        differing = [
            name
            for name in saved | now
            if saved.get(name) != now.get(name) and not (name in relayouts and name in saved)
        ][:5]
        refuse_changes(
            run_dir, *({n: str(side.get(n, "absent")) for n in differing} for side in (saved, now))
        )
        return targets

    restored = reader.restore(run_dir, choose_targets)
    if restored is None:
        return None
    arrays = restored.arrays
    for name, target in targets.items():
        if arrays[name].shape != target.shape:
            arrays[name] = jax.device_put(relayouts[name](arrays[name], target), target.sharding)
    structure = jax.tree.structure(program.abstract_state)
    state = jax.tree.unflatten(structure, [arrays[name] for name in targets])
    return state, restored._replace(arrays={})


def _data_shape(target: jax.ShapeDtypeStruct) -> tuple[int, ...]:
    is_key = jax.dtypes.issubdtype(target.dtype, jax.dtypes.prng_key)
    return (jax.eval_shape(jax.random.key_data, target) if is_key else target).shape


class DataPosition:
    """Where the run stands in its batches.

    An iterator with `get_state` and `set_state` is put back there. A plain iterable is known by
    its first batch: if that is the one the run began with, the batches already used are read past.
    """

    def __init__(self, saved: Mapping[str, Any] | None = None, steps_done: int = 0) -> None:
        self._saved = saved
        self._steps_done = steps_done
        self._first_digests = saved["first_batch"] if saved else None
        self._to_skip = 0

    def align(self, prefetcher: Prefetcher) -> None:
        """Moves a new prefetcher past whatever the run has already trained on."""
        saved, self._saved = self._saved, None
        if saved and prefetcher.is_stateful and saved["states"]:
            prefetcher.seek([_decode(state) for state in saved["states"]])
        elif saved:
            began_with, digests = saved["first_batch"], pod.gather(prefetcher.first_digest())
            if began_with is None or len(began_with) != len(digests) or began_with == digests:
                logger.info("reading past the %d batches already trained on", self._steps_done)
                self._to_skip = self._steps_done
            else:
                logger.info("these batches do not start as the run's did, so none is skipped")
        elif self._first_digests is None and not prefetcher.is_stateful:
            self._first_digests = pod.gather(prefetcher.first_digest())
        self._to_skip -= prefetcher.skip(self._to_skip)

    def to_manifest(self, prefetcher: Prefetcher) -> dict[str, Any]:
        states = pod.gather(_encode(prefetcher.position)) if prefetcher.is_stateful else None
        return {"states": states, "first_batch": self._first_digests}


def _encode(state: Any) -> dict[str, Any]:
    if isinstance(state, bytes):  # As Grain's DataLoader gives it.
        return {"base64": base64.b64encode(state).decode()}
    try:
        return {"json": json.loads(json.dumps(state, default=lambda array: array.tolist()))}
    except AttributeError:
        raise UserError("the batches' get_state() must return bytes or JSON-able values.") from None


def _decode(state: dict[str, Any]) -> Any:
    return base64.b64decode(state["base64"]) if "base64" in state else state["json"]


@dataclasses.dataclass(frozen=True)
class Best:
    """The step at which an eval metric was best."""

    metric: str
    value: float
    step: int


def best_after(
    best: Best | None, wanted: str, step: int, metrics: Mapping[str, float]
) -> Best | None:
    """`best`, or this step if its metric is better: lower for a loss, otherwise higher."""
    metric = f"eval_{wanted.removeprefix('eval_')}"
    if metric not in metrics:
        known = f"the metrics are {', '.join(metrics)}.{suggestion(metric, metrics)}"
        raise UserError(f"train.keep_best: evaluation gives no {metric}; {known}")
    value, sign = metrics[metric], -1 if "loss" in metric else 1
    is_better = best is None or best.metric != metric or sign * value > sign * best.value
    return Best(metric, value, step) if is_better and math.isfinite(value) else best
