"""The feed-forward part of a layer."""

import dataclasses
import functools
from collections.abc import Callable

import jax
from flax import nnx

from tpuframe.layers import residual
from tpuframe.layers.config import AttentionContext, LayerConfig
from tpuframe.layers.dense import Dense
from tpuframe.layers.dropout import dropout
from tpuframe.layers.spec import Buildable, build_module
from tpuframe.parallel.sharding import constrain

_ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "relu": jax.nn.relu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gated-gelu": functools.partial(jax.nn.gelu, approximate=True),
    "gated-relu": jax.nn.relu,
    "gated-silu": jax.nn.silu,
}


@dataclasses.dataclass(frozen=True)
class MLPSubmodules:
    linear_fc1: Buildable = Dense
    linear_up: Buildable = Dense
    """Multiplies the activation of `linear_fc1`; built for the gated forms only."""
    linear_fc2: Buildable = Dense


class MLP(nnx.Module):
    """`fc2(activation(fc1(x)) * up(x))`, without `up` when the feed-forward form has no gate."""

    def __init__(
        self, config: LayerConfig, *, submodules: MLPSubmodules | None = None, rngs: nnx.Rngs
    ) -> None:
        parts = submodules or MLPSubmodules()
        self.config = config
        build = functools.partial(
            build_module, kernel_init=nnx.initializers.lecun_normal(), rngs=rngs
        )
        widen = (config, config.d_model, config.d_ff)
        self.linear_fc1 = build(parts.linear_fc1, *widen, logical_axes=("embed", "mlp"))
        self.linear_up = (
            build(parts.linear_up, *widen, logical_axes=("embed", "mlp"))
            if config.feed_forward.startswith("gated-")
            else None
        )
        self.linear_fc2 = build(
            parts.linear_fc2, config, config.d_ff, config.d_model, logical_axes=("mlp", "embed")
        )

    @jax.named_scope("mlp")
    def __call__(
        self,
        x: jax.Array,
        dropout_key: jax.Array | None = None,
        context: AttentionContext | None = None,
    ) -> jax.Array:
        x = residual.gathered(x)
        hidden = _ACTIVATIONS[self.config.feed_forward](self.linear_fc1(residual.for_projection(x)))
        if self.linear_up is not None:
            hidden *= self.linear_up(residual.for_projection(x))
        hidden = dropout(hidden, self.config.dropout_rate, dropout_key, context)
        return self.linear_fc2(constrain(hidden, "batch", "length", "mlp"))
