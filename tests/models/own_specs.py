"""Specs as a user would write them."""

import jax.numpy as jnp
from flax import nnx

from tpuframe.layers import MLP, AttentionCore, AuxiliaryLoss, FlashCore, RoPE


class Gated(MLP):
    """Only the auxiliary loss can move `level`."""

    def __init__(self, config, *, rngs):
        super().__init__(config, rngs=rngs)
        self.level = nnx.Param(jnp.ones(()))
        self.norm = nnx.BatchNorm(config.d_model, momentum=0.5, rngs=rngs)
        self.drop = nnx.Dropout(0.05, rngs=rngs)
        self.penalty = AuxiliaryLoss(jnp.zeros(()))

    def __call__(self, x, dropout_key):
        self.penalty[...] = jnp.square(self.level[...])
        return self.drop(super().__call__(self.norm(x), dropout_key))


class RotaryCore(AttentionCore):
    def __call__(self, q, k, v, **options):
        q, k = (RoPE()(x, jnp.arange(x.shape[1])) for x in (q, k))
        return super().__call__(q, k, v, **options)


def gated(spec):
    return spec.with_submodule("mlp", Gated)


def rotary(spec, num_layers):
    assert num_layers == len(spec.layer_specs)
    return spec.layer_specs[0].with_submodule("self_attention.core_attention", RotaryCore)


def flash(spec):
    return spec.with_submodule("self_attention.core_attention", FlashCore)


def needs_more(depth):
    raise AssertionError


def forgets_to_return():
    pass
