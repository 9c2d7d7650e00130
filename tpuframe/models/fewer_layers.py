"""Makes a shallower model out of evenly spaced layers of a trained one, to distil into."""

import functools
import logging
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from tpuframe.checkpoint.reader import Arrays, Targets
from tpuframe.errors import UserError
from tpuframe.layers import Execution
from tpuframe.layers.lora import LoraConfig
from tpuframe.models.family import Architecture, Pretrained
from tpuframe.models.registry import family_of
from tpuframe.training.weights import ModelLayout

logger = logging.getLogger(__name__)

_LAYER = re.compile(r"(encoder|decoder)\.layers\.(\d+)\.")


def with_fewer_layers(source: Pretrained, shape: Mapping[str, Any]) -> Pretrained:
    """`source`, cut to the `num_encoder_layers` and `num_decoder_layers` that `shape` asks for."""
    kept = {}
    for stack in ("encoder", "decoder"):
        key = f"num_{stack}_layers"
        if 0 < shape.get(key, 0) < (depth := getattr(source.config, key, 0)):
            kept[stack] = np.linspace(0, depth - 1, shape[key]).round().astype(int).tolist()
    if not kept:
        return source
    config = source.config
    for stack, layers in kept.items():
        config = config.with_layers(stack, layers)
    return Pretrained(config, functools.partial(_read, source, kept))


def _read(source: Pretrained, kept: Mapping[str, list[int]], targets: Targets) -> Arrays:
    def source_name(name: str) -> str:
        match = _LAYER.match(name)
        if not (match and match[1] in kept):
            return name
        return f"{match[1]}.layers.{kept[match[1]][int(match[2])]}.{name[match.end() :]}"

    stored = _shapes(source.config, targets)
    wanted = {source_name(name): target for name, target in targets.items()}
    if unknown := wanted.keys() - stored.keys():
        raise UserError(
            f"the trained model has no {min(unknown)}: its layers differ in kind, so they cannot "
            "be left out. Keep its number of layers, or start the student anew."
        )
    for stack, layers in kept.items():
        logger.info("the %s starts from layers %s of the trained model", stack, layers)
    weights = source.read(stored | wanted)
    return {name: weights[source_name(name)] for name in targets}


def _shapes(config: Architecture, like: Targets) -> dict[str, Any]:
    build = functools.partial(family_of(config).build, config, "local", Execution(), LoraConfig())
    return ModelLayout(build, next(iter(like.values())).sharding.mesh).shapes
