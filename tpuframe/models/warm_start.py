"""Starts a model from a trained one whose specs or embedder may differ from its own."""

import functools
import logging

from tpuframe.checkpoint.reader import Arrays, Targets
from tpuframe.errors import UserError
from tpuframe.layers import Execution
from tpuframe.layers.lora import LoraConfig
from tpuframe.models.family import Architecture, Pretrained
from tpuframe.models.registry import family_of
from tpuframe.pretrained.reader import listed
from tpuframe.training.weights import ModelLayout

logger = logging.getLogger(__name__)


def read_matching(
    source: Pretrained, config: Architecture, targets: Targets, *, trains_the_rest: bool
) -> Arrays:
    """The source's weights that have a target's name and shape."""
    theirs = source.config
    if _choices(theirs) == _choices(config):
        return source.read(targets)
    build = functools.partial(family_of(theirs).build, theirs, "local", Execution(), LoraConfig())
    stored = ModelLayout(build, next(iter(targets.values())).sharding.mesh).shapes
    shared = {n: x for n, x in targets.items() if n in stored and stored[n].shape == x.shape}
    changed = "spec" if _choices(theirs)[:2] != _choices(config)[:2] else "embedder"
    new, unused = targets.keys() - shared.keys(), stored.keys() - shared.keys()
    if getattr(config, "num_decoder_layers", 1) == 0:
        unused = {name for name in unused if not name.startswith(("decoder", "lm_head"))}
    if new and not trains_the_rest:
        raise UserError(
            f"the {changed} has weights that the trained model lacks, and they would stay random "
            f"({listed('new', new)}). Train them first, without lora.rank."
        )
    if new or unused:
        differences = "; ".join(filter(None, [listed("new", new), listed("unused", unused)]))
        logger.warning("the %s's weights differ from the trained model's; %s", changed, differences)
    weights = source.read(stored | shared)
    return {name: weights[name] for name in shared}


def _choices(config: Architecture) -> tuple[object, ...]:
    """What a run may set that decides which weights the model has."""
    decoder = getattr(config, "num_decoder_layers", None)
    return config.encoder_spec, config.decoder_spec, config.embedder, decoder
