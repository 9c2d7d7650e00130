"""A family from outside tpuframe: each output token sees the mean input and the token before."""

import dataclasses

import jax.numpy as jnp
from flax import nnx

from tpuframe.models.family import Architecture, Family


@dataclasses.dataclass(frozen=True, kw_only=True)
class ToyConfig(Architecture):
    presets = {"toy-small": {"vocab_size": 384, "width": 8}}  # noqa: RUF012

    width: int

    @property
    def num_parameters(self):
        return 3 * self.vocab_size * self.width

    def training_flops(self, input_length, target_length):
        return 6 * target_length * self.width * self.vocab_size


class Toy(nnx.Module):
    def __init__(self, config, spec, execution, lora, rngs):
        self.config = config
        self.inputs = nnx.Embed(config.vocab_size, config.width, rngs=rngs)
        self.outputs = nnx.Embed(config.vocab_size, config.width, rngs=rngs)
        self.head = nnx.Linear(config.width, config.vocab_size, use_bias=False, rngs=rngs)

    def summary(self, input_ids, input_segment_ids, segment_ids):
        same = segment_ids[:, :, None] == input_segment_ids[:, None, :]
        return same @ self.inputs(input_ids) / jnp.maximum(same.sum(-1, keepdims=True), 1)

    def hidden_states(self, input_ids, ids, input_segment_ids, segment_ids, dropout_key, **_):
        return jnp.tanh(self.summary(input_ids, input_segment_ids, segment_ids) + self.outputs(ids))

    def logits(self, hidden):
        return self.head(hidden)

    def encode(self, input_ids, segment_ids):
        return self.inputs(input_ids)

    def prefill(self, encoded, segment_ids, hypotheses, length):
        real = (segment_ids != 0)[..., None]
        total = jnp.where(real, encoded, 0).sum(1, keepdims=True)
        return total / jnp.maximum(real.sum(1, keepdims=True), 1), ()

    def decode_next(self, ids, memory, cache, cursor):
        return self.logits(jnp.tanh(memory + self.outputs(ids))), cache


FAMILY = Family(ToyConfig, Toy)
