"""T5's and Gemma's normalisation."""

import jax
import jax.numpy as jnp
from flax import nnx

from tpuframe.layers.config import LayerConfig


class RMSNorm(nnx.Module):
    """Scales by the root mean square, found in float32. No mean is removed and no bias added."""

    def __init__(self, config: LayerConfig, *, rngs: nnx.Rngs | None = None) -> None:
        self.epsilon = config.norm_epsilon
        self.dtype = config.execution.dtype
        self.scale = nnx.Param(jnp.ones(config.d_model, jnp.float32), logical_axes=(None,))

    @jax.named_scope("norm")
    def __call__(self, x: jax.Array) -> jax.Array:
        x = x.astype(jnp.float32)
        mean_square = jnp.mean(jnp.square(x), axis=-1, keepdims=True)
        return (x * jax.lax.rsqrt(mean_square + self.epsilon) * self._gain()).astype(self.dtype)

    def _gain(self) -> jax.Array:
        return self.scale[...]


class ZeroCenteredRMSNorm(RMSNorm):
    """Multiplies by `1 + scale`, so that weight decay draws the gain to 1."""

    def __init__(self, config: LayerConfig, *, rngs: nnx.Rngs | None = None) -> None:
        super().__init__(config)
        self.scale = nnx.Param(jnp.zeros(config.d_model, jnp.float32), logical_axes=(None,))

    def _gain(self) -> jax.Array:
        return 1 + self.scale[...]
