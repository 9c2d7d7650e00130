"""What `train` would refuse in a config's model and data, and whether it fits its slice."""

import functools
import logging
from collections.abc import Collection

from jax.sharding import Mesh

from tpuframe.checkpoint.reader import saved_steps
from tpuframe.data import DataConfig
from tpuframe.data.corpus.prepared import is_prepared
from tpuframe.data.pairs import fields_of
from tpuframe.data.records.reader import read_fields
from tpuframe.errors import ConfigError, UserError
from tpuframe.parallel.chips import Chip
from tpuframe.plan.rough import rough_plan
from tpuframe.plan.text import hbm_size
from tpuframe.pretrained.saved_run import find_run
from tpuframe.pretrained.sources import open_files
from tpuframe.pretrained.tensors import find_tensors, refusal
from tpuframe.run import RunConfig
from tpuframe.run.fit import least_hbm_bytes
from tpuframe.run.length import with_length
from tpuframe.storage import to_path
from tpuframe.tasks.arithmetic import ROUGH_ERROR
from tpuframe.tasks.resolution import Reading, resolve

logger = logging.getLogger(__name__)

PRETRAINED = "model.pretrained"

_WEIGHTS = (".safetensors", ".msgpack", ".bin")
_SPLITS = {"data.train": "train", "data.eval": "eval"}
# An estimate refuses a run only from this far beyond its known error.
_PLAINLY = 1 + 2.5 * ROUGH_ERROR


def check_weights(name: str) -> None:
    """Reads the headers of a folder's weight files, or the names of a hub model's."""
    if find_run(name):
        return
    files = open_files(name)
    if files.folder is not None:
        find_tensors(files)
    elif (names := files.names()) and not any(name.endswith(_WEIGHTS) for name in names):
        raise refusal(files, f"it has no weights in a {' or '.join(_WEIGHTS)} file.")


def check_model(config: RunConfig, hidden: Collection[str] = ()) -> RunConfig:
    """The config with the shape of its model written out. The `hidden` keys are not read."""
    read = resolve(config, Reading.MODEL)
    for named in config.named_paths():
        if not (named.is_model and named.value) or named.key in hidden:
            continue
        if named.key != PRETRAINED or not _has_checkpoint(config):
            try:
                check_weights(named.value)
            except UserError as error:
                raise ConfigError([(named.key, str(error))]) from None
    return read


def check_data(config: RunConfig, mesh: Mesh) -> None:
    """Opens the data of a fully resolved config as `train` does, and takes no batch."""
    context = config.context(mesh, config.train.global_batch_size or 0)
    config = with_length(config, None, functools.partial(config.steps_per_epoch, context))
    job = config.job(context)
    getattr(job.batches, "close", lambda: None)()


def check_first_records(config: RunConfig, key: str, hidden: Collection[str]) -> None:
    """Reads a record of each source of text, which needs neither the model nor the tokenizer."""
    data = getattr(config, "data", None)
    if not isinstance(data, DataConfig) or key not in _SPLITS:
        raise LookupError("this task opens its data only as a whole")
    for source in data.sources(getattr(data, _SPLITS[key]), _SPLITS[key]):
        if paths := [path for path in source.paths if path not in hidden and not is_prepared(path)]:
            fields = fields_of(source.converter.fields, source.templates, source.unnest)
            next(read_fields(paths, fields, data, None, source.split))


def check_fit(config: RunConfig, devices: int, chip: Chip) -> str:
    """Raises if the run plainly cannot fit, and otherwise says what it needs."""
    capacity = chip.hbm_bytes_per_device
    need, is_bound = least_hbm_bytes(config), True
    if need <= capacity:
        memory = rough_plan(config, devices, chip).memory
        is_bound = memory.is_lower_bound or not memory.state_fits
        need = memory.peak if memory.state_fits else memory.weights + memory.optimizer
    size = f"{'at least' if is_bound else 'roughly'} {hbm_size(need)}"
    summary = f"each of {devices} {chip.name} devices needs {size} of its {hbm_size(capacity)}"
    remedy = "`tpuframe plan CONFIG --fit` searches for settings that do; or take a larger slice"
    if need > capacity * (1 if is_bound else _PLAINLY):
        raise UserError(f"the run does not fit in HBM: {summary}. {remedy}.")
    if need > capacity:
        logger.warning("the run may not fit in HBM: %s. %s", summary, remedy)
    return summary


def _has_checkpoint(config: RunConfig) -> bool:
    return bool(saved_steps(to_path(config.run_dir)))
