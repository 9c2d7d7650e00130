"""Where a run stands in its batches, and how a resume gets back there."""

import base64
import hashlib
import json
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from tpuframe.errors import UserError
from tpuframe.parallel import pod
from tpuframe.training.prefetch import Prefetcher

logger = logging.getLogger(__name__)


class DataPosition:
    """Each iterable that the trainer is given is a pass, such as one epoch of a user's loop.

    A pass is recognised by a digest of its first batch.

    After a resume, an iterator with `get_state` and `set_state` is put back where its pass stood,
    or is left out if a later pass had begun. A plain iterable is read past what has been used.
    """

    def __init__(self, saved: Mapping[str, Any] | None = None, steps_done: int = 0) -> None:
        self._passes: list[dict[str, Any]] = []
        if saved and "passes" in saved:
            self._passes = list(saved["passes"])
        elif saved:  # Version 1 knew only the first.
            first = saved["first_batch"] and _joined(saved["first_batch"])
            self._passes = [{"after_step": 0, "first_batch": first}]
        self.has_ended = bool(saved and saved.get("has_ended"))
        """Whether the last pass has no batch left."""
        self._saved_states = saved and saved["states"]
        self._steps_done = steps_done
        self._is_catching_up = bool(saved)
        self._passes_seen = self._to_skip = 0
        self._is_new_pass = False
        self._own_state: list[Any] = []
        """This host's iterator state after the last step; empty for a plain iterable."""
        self._aligned: Prefetcher | None = None

    def can_seek(self, prefetcher: Prefetcher) -> bool:
        """Whether `align` only has to call `set_state`, which a later call can undo."""
        is_one_pass = len(self._passes) == 1 and not self.has_ended
        return is_one_pass and prefetcher.is_stateful and bool(self._saved_states)

    def align(self, prefetcher: Prefetcher) -> None:
        """Moves a prefetcher past what the run has trained on. A second call does nothing."""
        if prefetcher is not self._aligned:
            self._skip_used_batches(prefetcher)
            self._aligned = prefetcher

    def _skip_used_batches(self, prefetcher: Prefetcher) -> None:
        self._is_new_pass = True
        if not self._is_catching_up:
            return
        if self.can_seek(prefetcher):
            self._seek(prefetcher)
            return
        found = self._find_pass(_first_batch(prefetcher))
        if not (prefetcher.is_stateful and self._saved_states):
            self._read_past(prefetcher, found)
        elif found is not None and self._passes_seen < len(self._passes):
            logger.info("the run has finished with these batches, its pass %d", found + 1)
            prefetcher.end()
        elif found is not None or not self.has_ended:
            self._seek(prefetcher)
        else:
            self._go_on_afresh()

    def advance(self, prefetcher: Prefetcher, step: int) -> None:
        """Notes that `step` has used the batch last taken."""
        if self._is_new_pass:
            self._passes.append({"after_step": step - 1, "first_batch": _first_batch(prefetcher)})
        self._is_new_pass = self.has_ended = False
        self._own_state = [prefetcher.position] if prefetcher.is_stateful else []

    def to_manifest(self) -> dict[str, Any]:
        states = pod.gather(_encode(*self._own_state)) if self._own_state else None
        return {"states": states, "passes": list(self._passes), "has_ended": self.has_ended}

    def _find_pass(self, first: str) -> int | None:
        for index in range(self._passes_seen, len(self._passes)):
            known = self._passes[index]["first_batch"]
            # Other hosts read other rows, which leaves only the order of the passes to go by.
            if known in (None, first) or known.partition(":")[0] != first.partition(":")[0]:
                self._passes_seen = index + 1
                return index
        return None

    def _seek(self, prefetcher: Prefetcher) -> None:
        states = [_decode(state) for state in self._saved_states or ()]
        pod.on_each(lambda: prefetcher.seek(states))
        self._is_catching_up = self._is_new_pass = False

    def _read_past(self, prefetcher: Prefetcher, found: int | None) -> None:
        if found is not None:
            self._to_skip = self._steps_done - self._passes[found]["after_step"]
        if not self._to_skip:
            self._go_on_afresh()
            return
        logger.info("reading past the %d batches already trained on", self._to_skip)
        self._to_skip -= min(pod.gather(pod.on_each(lambda: prefetcher.skip(self._to_skip))))
        if self._to_skip:
            prefetcher.end()
        else:
            self._is_catching_up = self._is_new_pass = False

    def _go_on_afresh(self) -> None:
        logger.info("these batches do not start as the run's did, so none is skipped")
        self._is_catching_up = False


def _first_batch(prefetcher: Prefetcher) -> str:
    return _joined(pod.gather(pod.on_each(prefetcher.first_digest)))


def _joined(digests: Sequence[str]) -> str:
    return f"{len(digests)}:{hashlib.sha256(''.join(digests).encode()).hexdigest()[:16]}"


def _encode(state: Any) -> dict[str, Any]:
    if isinstance(state, bytes):  # As Grain's DataLoader gives it.
        return {"base64": base64.b64encode(state).decode()}
    try:
        return {"json": json.loads(json.dumps(state, default=lambda array: array.tolist()))}
    except AttributeError:
        raise UserError("the batches' get_state() must return bytes or JSON-able values.") from None


def _decode(state: dict[str, Any]) -> Any:
    return base64.b64decode(state["base64"]) if "base64" in state else state["json"]
