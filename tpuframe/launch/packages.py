"""The packages that a TPU VM installs, as far as this machine's own can tell."""

import importlib.metadata
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from tpuframe.errors import UserError

_WORKER = {"sys_platform": "linux", "platform_system": "Linux", "platform_machine": "x86_64"}


class Needed(NamedTuple):
    """What some requirements need on a worker, to any depth. tpuframe itself is left out."""

    installed: dict[str, importlib.metadata.Distribution]
    absent: set[str]
    """Those that this machine lacks, such as libtpu on a Mac. What they need in turn is unknown."""


def needed_by(requirements: Iterable[str]) -> Needed:
    found = Needed({}, set())
    seen: set[tuple[str, str]] = set()
    pending = []
    for text in requirements:
        try:
            pending.append(Requirement(text))
        except InvalidRequirement:  # A path or a URL, which does not say what it brings.
            found.absent.add(text)
    while pending:
        wanted = pending.pop()
        name = canonicalize_name(wanted.name)
        try:
            distribution = found.installed[name] = importlib.metadata.distribution(name)
        except importlib.metadata.PackageNotFoundError:
            found.absent.add(name)
            continue
        for extra in ("", *wanted.extras):
            if (name, extra) not in seen:
                seen.add((name, extra))
                needs = map(Requirement, distribution.requires or ())
                worker = _WORKER | {"extra": extra}
                pending += [r for r in needs if r.marker is None or r.marker.evaluate(worker)]
    found.installed.pop("tpuframe", None)
    return found


def pinned(root: str, others: Sequence[str]) -> list[str]:
    """Pins all that `root` needs to the versions installed here, and adds the `others`.

    A slice made next month then runs the same libraries. What is absent here is left to the bounds
    of whatever needs it.
    """
    installed = needed_by([root]).installed
    pins = {name: found.version.partition("+")[0] for name, found in sorted(installed.items())}
    for text in others:
        try:
            other = Requirement(text)
        except InvalidRequirement:
            continue
        version = pins.get(canonicalize_name(other.name))
        if version and not other.marker and not other.specifier.contains(version, True):
            raise UserError(
                f"--requirement {text}: the hosts get this machine's {other.name} {version}, so "
                "they could install nothing. Install the version that you want here."
            )
    return [*(f"{name}=={version}" for name, version in pins.items()), *others]
