"""The stacks of a run: its family's own, or those that a config's `*_spec` keys name."""

import dataclasses
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from flax import nnx

from tpuframe.config.imports import import_named
from tpuframe.errors import ConfigError, UserError
from tpuframe.layers import Execution, ModuleSpec, TransformerBlockSubmodules
from tpuframe.layers.cores import AttentionCore, FlashCore, FusedSoftmaxCore, SpecName
from tpuframe.layers.lora import LoraConfig, with_adapters
from tpuframe.models.encoder_decoder import whole_stack
from tpuframe.models.family import Architecture, Family

_STACKS = ("encoder", "decoder")
PLAIN_CORES = (AttentionCore, FlashCore, FusedSoftmaxCore)


def builder(model: Any) -> Callable[[Any, SpecName, Execution, LoraConfig, nnx.Rngs], Any]:
    """`Family.build` for a class that takes two specs, as `T5` does, and has `stock_specs`."""

    def build(
        config: Any, spec: SpecName, execution: Execution, lora: LoraConfig, rngs: nnx.Rngs
    ) -> Any:
        stock = dict(zip(_STACKS, model.stock_specs(config, spec), strict=True))
        stacks = [with_adapters(_named(config, name, stock[name]), lora) for name in _STACKS]
        return model(config, *stacks, execution=execution, rngs=rngs)

    return build


def check_exportable(family: Family, config: Architecture) -> None:
    """Refuses a user's spec that transformers would not compute."""
    if family.stock_specs is None:
        return
    for name, own in zip(_STACKS, family.stock_specs(config, "local"), strict=True):
        if parts := list(_differences(_named(config, name, own), own, name)):
            more = f" and {len(parts) - 1} more" if len(parts) > 1 else ""
            raise UserError(
                f"transformers could not load this model: model.{name}_spec changes "
                f"{parts[0]}{more}. Use the run directory itself, with tpuframe's commands or "
                "tpuframe.load_pretrained."
            )


def _named(
    config: Any, stack: str, stock: TransformerBlockSubmodules
) -> TransformerBlockSubmodules:
    key, path = f"model.{stack}_spec", getattr(config, f"{stack}_spec")
    if path is None:
        return stock
    made = import_named(key, path)
    if callable(made):
        offered = {"spec": stock, "config": config, "num_layers": len(stock.layer_specs)}
        signature = inspect.signature(made)
        given = {name: offered[name] for name in offered.keys() & signature.parameters}
        try:
            signature.bind(**given)
        except TypeError as error:
            remedy = "It may take any of spec, config and num_layers, by those names."
            raise ConfigError([(key, f"{path}: {error}. {remedy}")]) from None
        made = made(**given)
    if made is None:
        raise ConfigError([(key, f"{path} returned nothing; return the spec.")])
    try:
        return whole_stack(made, stock, stack)
    except (TypeError, ValueError) as error:
        raise ConfigError([(key, f"{path}: {error}")]) from None


def _differences(ours: Any, stock: Any, path: str) -> Iterator[str]:
    if ours == stock or (ours in PLAIN_CORES and stock in PLAIN_CORES):
        return
    if isinstance(ours, ModuleSpec) and isinstance(stock, ModuleSpec):
        if (ours.module, dict(ours.params)) == (stock.module, dict(stock.params)):
            yield from _differences(ours.submodules, stock.submodules, path)
            return
    elif isinstance(ours, list | tuple):
        for i, pair in enumerate(zip(ours, stock, strict=True)):
            yield from _differences(*pair, f"{path}.{i}")
        return
    elif dataclasses.is_dataclass(ours) and type(ours) is type(stock):
        for name, part in vars(ours).items():
            shown = "layers" if name == "layer_specs" else name
            yield from _differences(part, getattr(stock, name), f"{path}.{shown}")
        return
    yield path
