"""Low-rank adapters: small trained updates to frozen matrices."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx

from tpuframe.config import PositiveFloat, PositiveInt, Problem, Section
from tpuframe.errors import ConfigError
from tpuframe.layers.block import TransformerBlockSubmodules
from tpuframe.layers.config import LayerConfig
from tpuframe.layers.dense import matmul, weight_matrix
from tpuframe.layers.spec import Buildable, ModuleSpec, build_module

FACTORS = ("lora_a", "lora_b")

_ATTENTION_PARTS = {"q": "linear_q", "k": "linear_k", "v": "linear_v", "o": "linear_proj"}
_MLP_PARTS = ("linear_fc1", "linear_up", "linear_fc2")


@dataclasses.dataclass(frozen=True)
class LoraConfig(Section):
    rank: PositiveInt | None = None
    """None trains every weight instead."""
    alpha: PositiveFloat = 16.0
    """An adapter's update is scaled by alpha / rank."""
    targets: tuple[Literal["q", "k", "v", "o", "mlp"], ...] = ("q", "k", "v", "o")

    def problems(self) -> Iterator[Problem]:
        if not self.targets:
            yield "targets", "is empty; name some of q, k, v, o and mlp."
        is_default = (self.alpha, self.targets) == (LoraConfig.alpha, LoraConfig.targets)
        if self.rank is None and not is_default:
            yield "rank", "is not set, so the other LoRA settings would do nothing; try 8."


@functools.cache
def _adapted_class(linear: Any) -> type:
    """A subclass that adds `x @ lora_a @ lora_b * alpha / rank`, which starts at zero."""

    def call(self: Any, x: jax.Array) -> jax.Array:
        narrow = matmul(x, self.lora_a[...], self.lora_execution) * self.lora_scale
        return linear.__call__(self, x) + matmul(narrow, self.lora_b[...], self.lora_execution)

    return type(linear)(f"Lora{linear.__name__}", (linear,), {"__call__": call})


def lora_linear(
    config: LayerConfig,
    in_features: int,
    out_features: int,
    *,
    linear: Buildable,
    lora: LoraConfig,
    **options: Any,
) -> nnx.Module:
    """Builds `linear`, which may be a user's own module, and adds an adapter to it.

    A wrapper module would rename `linear_q.kernel` to `linear_q.inner.kernel`, and checkpoints and
    exports go by those names. So the adapter's weights are set on the module itself, and its class
    is swapped for a subclass whose `__call__` adds the adapter's output.
    """
    module = build_module(linear, config, in_features, out_features, **options)
    module.__class__ = _adapted_class(module.__class__)
    rank, (rows, columns) = lora.rank or 1, options["logical_axes"]
    init = nnx.initializers.variance_scaling(1 / 3, "fan_in", "uniform")  # As PEFT's.
    down = init(options["rngs"].params(), (in_features, rank))
    module.lora_a = weight_matrix(down, (rows, None), config.execution)
    module.lora_b = weight_matrix(
        jnp.zeros((rank, out_features)), (None, columns), config.execution
    )
    module.lora_scale, module.lora_execution = lora.alpha / rank, config.execution
    return module


def with_adapters(
    block: TransformerBlockSubmodules, lora: LoraConfig
) -> TransformerBlockSubmodules:
    """A stack's spec with an adapter on each targeted linear layer, if `lora` has a rank."""
    projections = [part for target, part in _ATTENTION_PARTS.items() if target in lora.targets]
    parts = {"self_attention": projections, "cross_attention": projections}
    parts["mlp"] = list(_MLP_PARTS) if "mlp" in lora.targets else []

    def adapted(layer: Any) -> ModuleSpec:
        for module, names in parts.items():
            part = getattr(layer.submodules, module)
            for name in names if part else ():
                linear = getattr(getattr(part, "submodules", None), name, None)
                if linear is None:
                    message = f"the spec's {module} has no {name} to adapt; choose other targets."
                    raise ConfigError([("lora.targets", message)])
                adapter = ModuleSpec(lora_linear, {"linear": linear, "lora": lora})
                layer = layer.with_submodule(f"{module}.{name}", adapter)
        return layer

    layers = [adapted(spec) if lora.rank else spec for spec in block.layer_specs]
    return dataclasses.replace(block, layer_specs=layers)


def without_adapters(model: Any) -> Any:
    """A copy that shares the frozen weights, and computes as the model did before it trained."""
    base = nnx.clone(model)
    modules: list[Any] = [module for _, module in nnx.iter_modules(base)]
    for module in modules:
        if hasattr(module, "lora_scale"):
            module.__class__ = type(module).__base__
            del module.lora_a, module.lora_b
        elif hasattr(module, "lora_b"):  # What has been added to the rows of new tokens.
            module.lora_b.set_value(jnp.zeros_like(module.lora_b[...]))
    return base


def is_adapter(path: tuple[Any, ...], _variable: object) -> bool:
    """An nnx filter for the weights that LoRA trains."""
    return path[-1] in FACTORS
