"""Low-rank adapters: small trained updates to frozen matrices."""

import dataclasses
from collections.abc import Iterator
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx

from tpuframe.config import PositiveFloat, PositiveInt, Problem, Section
from tpuframe.layers import Dense, LayerConfig, ModuleSpec, TransformerBlockSubmodules
from tpuframe.layers.dense import matmul, weight_matrix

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


class LoraDense(Dense):
    """`x @ (kernel + alpha / rank * lora_a @ lora_b)`, which starts equal to `x @ kernel`."""

    def __init__(
        self,
        config: LayerConfig,
        in_features: int,
        out_features: int,
        *,
        rank: int,
        alpha: float,
        logical_axes: tuple[str | None, str | None],
        kernel_init: nnx.Initializer,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(
            config,
            in_features,
            out_features,
            logical_axes=logical_axes,
            kernel_init=kernel_init,
            rngs=rngs,
        )
        self.scale = alpha / rank
        init = nnx.initializers.variance_scaling(1 / 3, "fan_in", "uniform")  # As PEFT's.
        down, up = init(rngs.params(), (in_features, rank)), jnp.zeros((rank, out_features))
        self.lora_a = weight_matrix(down, (logical_axes[0], None), config.execution)
        self.lora_b = weight_matrix(up, (None, logical_axes[1]), config.execution)

    def __call__(self, x: jax.Array) -> jax.Array:
        narrow = matmul(x, self.lora_a[...], self.execution) * self.scale
        return super().__call__(x) + matmul(narrow, self.lora_b[...], self.execution)


def with_adapters(
    block: TransformerBlockSubmodules, lora: LoraConfig
) -> TransformerBlockSubmodules:
    """A stack's spec with `LoraDense` in place of each targeted matrix."""
    adapter = ModuleSpec(LoraDense, {"rank": lora.rank, "alpha": lora.alpha})
    projections = [part for target, part in _ATTENTION_PARTS.items() if target in lora.targets]
    parts = {"self_attention": projections, "cross_attention": projections}
    parts["mlp"] = list(_MLP_PARTS) if "mlp" in lora.targets else []

    def adapted(layer: Any) -> ModuleSpec:
        for module, names in parts.items():
            for name in names if getattr(layer.submodules, module) else ():
                layer = layer.with_submodule(f"{module}.{name}", adapter)
        return layer

    return dataclasses.replace(block, layer_specs=[adapted(spec) for spec in block.layer_specs])


def is_adapter(path: tuple[Any, ...], _variable: object) -> bool:
    """An nnx filter for the weights that LoRA trains."""
    return path[-1] in FACTORS


def merged(kernel: jax.Array, lora_a: jax.Array, lora_b: jax.Array, alpha: float) -> jax.Array:
    """The plain matrix that does what `LoraDense` does."""
    update = jnp.matmul(lora_a, lora_b, precision="highest") * (alpha / lora_b.shape[0])
    return jax.device_put(kernel + update, kernel.sharding)
