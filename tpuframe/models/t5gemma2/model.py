"""The T5Gemma 2 network."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from tpuframe.layers import LayerConfig, TransformerBlockSubmodules, ZeroCenteredRMSNorm
from tpuframe.layers.cores import SpecName
from tpuframe.models.t5gemma.model import T5Gemma
from tpuframe.models.t5gemma.specs import gemma_stack
from tpuframe.models.t5gemma2 import vision


class Unused(nnx.Variable[jax.Array]):
    """A weight that is saved and exported, but neither read nor trained."""


class T5Gemma2(T5Gemma):
    """Built and called as `T5` is. Both stacks and the head share one table."""

    @staticmethod
    def stock_specs(
        config: Any, spec: SpecName
    ) -> tuple[TransformerBlockSubmodules, TransformerBlockSubmodules]:
        def stack(name: str) -> TransformerBlockSubmodules:
            made = gemma_stack(config, name, spec, merged=name == "decoder")
            made = made.with_submodule("self_attention.q_layernorm", ZeroCenteredRMSNorm)
            return made.with_submodule("self_attention.k_layernorm", ZeroCenteredRMSNorm)

        return stack("encoder"), stack("decoder")

    def embed(self, ids: jax.Array) -> jax.Array:
        rows, ends_image = super().embed(ids), ids == self.config.eoi_token_id
        return jnp.where(ends_image[..., None], self.eoi_embedding[...].astype(rows.dtype), rows)

    def _add_other_weights(self, sizes: LayerConfig, rngs: nnx.Rngs) -> None:
        self.eoi_embedding = nnx.Param(jnp.zeros(sizes.d_model), logical_axes=(None,))
        shapes = vision.shapes(self.config.vision, sizes.d_model)
        self.vision = nnx.Dict(
            {vision.our_name(n): Unused(jnp.zeros(x)) for n, x in shapes.items()}
        )
