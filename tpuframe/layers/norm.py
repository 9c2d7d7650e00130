"""T5's normalisation."""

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
        return (x * jax.lax.rsqrt(mean_square + self.epsilon) * self.scale[...]).astype(self.dtype)
