"""Lets a run of an earlier release resume where only a correction has changed its records."""

import logging
from collections.abc import Mapping
from typing import Any

from etils import epath

from tpuframe.checkpoint import reader
from tpuframe.checkpoint.run_directory import Corrected
from tpuframe.errors import first_few
from tpuframe.tasks.config import RunConfig

logger = logging.getLogger(__name__)

# The corrections came with this key, so a config that lacks it was written before them.
_KEY_OF_CORRECTED_RELEASES = "subset"


def allow_corrections(
    identity: Mapping[str, Any], run_dir: epath.Path, held: RunConfig | None, config: RunConfig
) -> dict[str, Any]:
    """`identity`, with any fingerprints of data that may differ from the checkpoint's marked so.

    `held` is the config with which the checkpoint was made.
    """
    data = getattr(held, "data", None)
    if held is None or data is None or _KEY_OF_CORRECTED_RELEASES in data.given_keys:
        return dict(identity)
    saved = (reader.newest_manifest(run_dir) or {}).get("identity", {})
    changed = [
        name
        for name, value in identity.items()
        if name.startswith("data.train") and saved.get(name, value) != value
    ]
    # The config may have had to change, as when it now names one of several subsets.
    causes = changed and (set(config.corrections()) or set(held.corrections()))
    if not causes:
        return dict(identity)
    logger.warning(
        "this version of tpuframe reads the run's data differently, and the run resumes on the "
        "corrected records. Its earlier steps used the old ones, which may include held-out data. "
        "%s",
        first_few(causes),
    )
    return dict(identity) | {name: Corrected(identity[name]) for name in changed}
