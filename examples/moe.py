"""A T5 whose MLPs are mixtures of experts. It is a spec, so the commands work as for any T5.

From the checkout:
    tpuframe train examples/moe.yaml
    tpuframe generate runs/moe --text "The <extra_id_0> statement"
Add `tpu.simulate=true tpu.num_cores=8 mesh.tensor=4` to give each device one expert.
"""

import jax
import jax.numpy as jnp
from flax import nnx

from tpuframe.layers import (
    AttentionContext,
    AuxiliaryLoss,
    LayerConfig,
    ModuleSpec,
    TransformerBlockSubmodules,
    constrain,
)


class MixtureOfExperts(nnx.Module):
    """Each token's output mixes its `top_k` experts.

    Every expert reads every token, so none is dropped and none moves between devices. That suits
    about one expert a device; many more need a dispatch, such as `jax.lax.ragged_dot`.
    """

    def __init__(
        self, config: LayerConfig, *, experts: int, top_k: int, balance: float, rngs: nnx.Rngs
    ) -> None:
        self.top_k, self.balance, self.dtype = top_k, balance, config.execution.dtype
        self.router = nnx.Linear(config.d_model, experts, use_bias=False, rngs=rngs)
        initialise = nnx.initializers.lecun_normal(batch_axis=0)
        up = initialise(rngs.params(), (experts, config.d_model, config.d_ff))
        down = initialise(rngs.params(), (experts, config.d_ff, config.d_model))
        self.up = nnx.Param(up, logical_axes=("expert", "embed", None))
        self.down = nnx.Param(down, logical_axes=("expert", None, "embed"))
        self.imbalance = AuxiliaryLoss(jnp.zeros(()))

    def __call__(
        self, x: jax.Array, dropout_key: jax.Array | None, context: AttentionContext
    ) -> jax.Array:
        probabilities = jax.nn.softmax(self.router(x.astype(jnp.float32)))
        experts = probabilities.shape[-1]
        chosen = jax.nn.one_hot(jax.lax.top_k(probabilities, self.top_k)[1], experts).sum(-2)

        if context.segment_ids is not None:  # There are none in a step of generation.
            # Switch Transformer's loss: `balance` for an even load, and more as it grows uneven.
            is_real = (context.segment_ids != 0)[..., None]
            tokens = jnp.maximum(is_real.sum(), 1)
            load = chosen.sum((0, 1), where=is_real) / (tokens * self.top_k)
            preference = probabilities.sum((0, 1), where=is_real) / tokens
            self.imbalance[...] = self.balance * experts * (load * preference).sum()

        hidden = jnp.einsum("bld,edf->blef", x, self.up[...].astype(self.dtype))
        hidden = constrain(jax.nn.gelu(hidden), "batch", None, "expert", None)
        hidden *= (chosen * probabilities).astype(self.dtype)[..., None]
        return jnp.einsum("blef,efd->bld", hidden, self.down[...].astype(self.dtype))


def with_experts(spec: TransformerBlockSubmodules) -> TransformerBlockSubmodules:
    params = {"experts": 4, "top_k": 2, "balance": 0.01}
    return spec.with_submodule("mlp", ModuleSpec(MixtureOfExperts, params=params))
