"""Starts a model from a trained one whose specs may differ from its own."""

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
    if (theirs.encoder_spec, theirs.decoder_spec) == (config.encoder_spec, config.decoder_spec):
        return source.read(targets)
    build = functools.partial(family_of(theirs).build, theirs, "local", Execution(), LoraConfig())
    stored = ModelLayout(build, next(iter(targets.values())).sharding.mesh).shapes
    shared = {n: x for n, x in targets.items() if n in stored and stored[n].shape == x.shape}
    new, unused = targets.keys() - shared.keys(), stored.keys() - shared.keys()
    if new and not trains_the_rest:
        raise UserError(
            f"the spec has weights that the trained model lacks, and they would stay random "
            f"({listed('new', new)}). Train them first, without lora.rank."
        )
    if new or unused:
        differences = "; ".join(filter(None, [listed("new", new), listed("unused", unused)]))
        logger.warning("the spec's weights differ from the trained model's; %s", differences)
    weights = source.read(stored | shared)
    return {name: weights[name] for name in shared}
