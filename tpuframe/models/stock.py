"""Tells whether a model in memory is its family's stock network, and gives that one's weights."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import jax
from flax import nnx

from tpuframe.checkpoint.reader import Arrays
from tpuframe.errors import UserError
from tpuframe.layers import Execution
from tpuframe.layers.config import LayerConfig
from tpuframe.layers.lora import FACTORS, LoraConfig
from tpuframe.models.custom_specs import PLAIN_CORES
from tpuframe.models.family import Architecture
from tpuframe.models.registry import family_names, family_of
from tpuframe.pretrained.saved_run import ROWS_SUFFIX, add_rows
from tpuframe.training.weights import named_leaves

# These change how a module trains or how fast it runs, but not what it computes.
_HARMLESS_ATTRIBUTES = ("execution", "dropout_rate", "dtype")


def text_models_in(model: nnx.Module) -> dict[str, Any]:
    """The modules of a known family, by their dotted path. That of `model` itself is empty."""
    return {
        ".".join(map(str, path)): module
        for path, module in nnx.iter_modules(model)
        if isinstance(getattr(module, "config", None), Architecture) and hasattr(module, "encode")
    }


def stock_architecture(model: Any) -> Architecture:
    """The config from which the family builds a model that computes as this one does.

    LoRA's adapters and the choice of attention kernel make no difference. Anything else raises.
    """
    found = text_models_in(model) if isinstance(model, nnx.Module) else {}
    if "" not in found:
        inside = " or ".join(f"model.{path}" for path in found)
        families = f"The families are {', '.join(family_names())}."
        remedy = f"Give its part {inside}." if found else families
        raise UserError(f"a {type(model).__name__} is no model of a known family. {remedy}")
    config = dataclasses.replace(model.config, encoder_spec=None, decoder_spec=None)
    if hasattr(model, "without_decoder") and not hasattr(model, "decoder"):
        config = dataclasses.replace(config, num_decoder_layers=0)
        if hasattr(config, "vision") and not hasattr(model, "vision"):  # It goes with the decoder.
            config = dataclasses.replace(config, vision=None)
    if part := next(_differences(model, _stock_model(config)), None):
        raise UserError(
            f"this model differs from its family's own in {part}, so no other program would "
            "compute it alike. Keep it in a run directory, and read that with load_weights."
        )
    return config


def stock_weights(model: Any, config: Architecture, fetch: Callable[[jax.Array], Any]) -> Arrays:
    """The weights of `config`'s model, with any adapters merged in, each passed through `fetch`."""
    held, weights = named_leaves(nnx.state(model)), {}
    modules: dict[str, Any] = {".".join(map(str, path)): x for path, x in nnx.iter_modules(model)}
    for name in named_leaves(nnx.state(_stock_model(config))):
        weight, (path, _, leaf) = held[name], name.rpartition(".")
        if leaf == "kernel" and hasattr(linear := modules[path], FACTORS[0]):
            factors = (held[f"{path}.{factor}"] for factor in FACTORS)
            weight += jax.numpy.matmul(*factors, precision="highest") * linear.lora_scale
        if (rows := held.get(f"{name}{ROWS_SUFFIX}.lora_b")) is not None:
            weight = add_rows(weight, model.added_ids, rows)
        weights[name] = fetch(weight)
    return weights


@functools.lru_cache(maxsize=1)
def _stock_model(config: Architecture) -> Any:
    """With shapes in place of its weights."""
    build = family_of(config).build
    return nnx.eval_shape(lambda: build(config, "local", Execution(), LoraConfig(), nnx.Rngs(0)))


def _differences(model: Any, stock: Any) -> Iterator[str]:
    """The dotted paths of the parts that are not as in `stock`."""
    modules = dict(nnx.iter_modules(model))
    for path, expected in nnx.iter_modules(stock):
        if isinstance(expected, nnx.Dict) and not len(expected):
            continue  # It holds nothing, so it may be absent.
        if path not in modules or not _is_alike(modules[path], expected):
            yield ".".join(map(str, path)) or "its class"
    ours, theirs = named_leaves(nnx.state(model)), named_leaves(nnx.state(stock))
    yield from (n for n, x in theirs.items() if n not in ours or ours[n].shape != x.shape)
    trained = named_leaves(nnx.state(model, nnx.Param))
    yield from (name for name in trained if name not in theirs and not name.endswith(FACTORS))


def _is_alike(module: Any, stock: Any) -> bool:
    """Whether a module has the stock one's methods and settings. Its children are not compared."""
    kind = type(module)
    if hasattr(module, "lora_scale") or hasattr(kind, "added_ids"):  # LoRA's own subclasses.
        kind = kind.__bases__[0]
    methods = [name for name, _ in inspect.getmembers(type(stock), inspect.isfunction)]
    is_same_class = issubclass(kind, type(stock)) and all(
        getattr(kind, name) is getattr(type(stock), name) for name in methods if name != "__init__"
    )
    return (is_same_class or {kind, type(stock)} <= set(PLAIN_CORES)) and all(
        _is_same_setting(getattr(module, name, None), value)
        for name, value in vars(stock).items()
        if not name.startswith("_") and name not in _HARMLESS_ATTRIBUTES
    )


def _is_same_setting(ours: Any, stock: Any) -> bool:
    if isinstance(stock, nnx.Module | nnx.Variable | Architecture):
        return True
    if isinstance(ours, LayerConfig) and isinstance(stock, LayerConfig):
        harmless = {name: getattr(stock, name) for name in ("execution", "dropout_rate")}
        return dataclasses.replace(ours, **harmless) == stock
    return bool(ours == stock)
