"""How the hosts of a pod agree on a batch before its step, which would hang if one took it alone.

Each host votes with a few integers. Only if the votes differ do the hosts tell each other why,
through the coordinator.
"""

import logging
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import jax
import numpy as np

from tpuframe.errors import UserError
from tpuframe.parallel import pod

logger = logging.getLogger(__name__)

_ENDED = "ended"
_FAILED = 0


class Offer(NamedTuple):
    """A batch that one host has read, and that can take one or more shapes."""

    fits: Sequence[bool]
    """Whether each shape would hold this host's examples. The first that suits all hosts wins."""
    batch_in: Callable[[int], Any]
    """Gives the batch, on the mesh, in the shape with this index."""
    shapes: str
    """What must be the same on all hosts."""
    position: Any
    """The iterator's state after this batch."""
    shared_rows: tuple[int, int] = (0, 0)
    """Where several hosts read the same rows: which part of the batch it is, and its checksum."""


def describe_shapes(batch: Any) -> str:
    return " ".join(f"{x.dtype}{list(x.shape)}" for x in jax.tree.leaves(batch))


def vote_on(read: Future[Offer | None]) -> list[int]:
    """Waits for the read. Returns its shapes' checksum, a bit for each that fits, and its rows."""
    if read.exception():
        return [_FAILED, 0, 0, 0]
    offer = read.result()
    checksum = zlib.crc32(_shapes_of(offer).encode()) or 1  # Never the mark of a failure.
    fitting = sum(1 << i for i, fits in enumerate(offer.fits if offer else ()) if fits)
    return [checksum, fitting, *(offer.shared_rows if offer else (0, 0))]


def agreed_shape(read: Future[Offer | None], votes: np.ndarray, is_eval: bool) -> int | None:
    """The index of the shape that all hosts take, or None if the batches end here.

    `votes` has a row from `vote_on` for every host or device. If any read failed, all hosts raise.
    """
    checksums, fitting, parts, rows = votes.T
    if checksums.min() == checksums.max() != _FAILED:
        if len(set(zip(parts, rows, strict=True))) > len(set(parts)):
            raise UserError(
                "mesh.context splits rows between hosts that have read different ones. Each host "
                "must give part `number` of `parts` of the batch, from `tpuframe.row_reader(mesh)`."
            )
        fits_all = int(np.bitwise_and.reduce(fitting))
        return next((i for i in range(fits_all.bit_length()) if fits_all >> i & 1), None)
    _explain_difference(read, is_eval)
    return None


def channel_of(is_eval: bool) -> str:
    return "eval batches" if is_eval else "batches"


def _shapes_of(offer: Offer | None) -> str:
    return offer.shapes if offer else _ENDED


def _explain_difference(read: Future[Offer | None], is_eval: bool) -> None:
    """Raises, unless it is only that the training batches of some hosts have ended."""
    channel = channel_of(is_eval)
    shapes = pod.gather(_shapes_of(pod.on_each(read.result, channel)), channel)
    if _ENDED not in shapes:
        other = next(host for host, x in enumerate(shapes) if x != shapes[0])
        raise UserError(
            f"hosts have {channel} of unequal shapes, which make {shapes[0]} on host 0 and "
            f"{shapes[other]} on host {other}; pad them alike, with zero weights."
        )
    ended = ", ".join(str(host) for host, x in enumerate(shapes) if x == _ENDED)
    problem = f"hosts have unequal numbers of {channel}: those of host {ended} ended first"
    if is_eval:
        raise UserError(f"{problem}; pad with zero weights.")
    logger.warning("%s, so all stop there", problem)
