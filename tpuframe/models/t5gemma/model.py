"""The T5Gemma network."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from tpuframe.layers import (
    Embed,
    Execution,
    LayerConfig,
    TransformerBlock,
    TransformerBlockSubmodules,
)
from tpuframe.layers.cores import SpecName
from tpuframe.layers.dense import matmul, weight_matrix
from tpuframe.layers.pooling import projections
from tpuframe.models.encoder_decoder import (
    EncoderDecoder,
    StackSpec,
    check_reads_memory,
    whole_stack,
)
from tpuframe.models.t5gemma.specs import gemma_stack
from tpuframe.parallel.sharding import constrain


class T5Gemma(EncoderDecoder):
    """Built and called as `T5` is. Each stack has a table, and may have a width, of its own."""

    def __init__(
        self,
        config: Any,
        encoder_spec: StackSpec | None = None,
        decoder_spec: StackSpec | None = None,
        *,
        execution: Execution | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.config = config
        self.execution = execution or Execution()
        stock = self.stock_specs(config, "local" if encoder_spec and decoder_spec else "auto")
        sizes = config.layer_config("encoder", self.execution)
        self.embedding = self._table(sizes, rngs)
        encoder = whole_stack(encoder_spec, stock[0], "encoder")
        self.encoder = TransformerBlock(sizes, submodules=encoder, rngs=rngs)
        if config.embedder:
            self.projections = projections(config.embedder, sizes.d_model, rngs)
        if config.num_decoder_layers:
            sizes = config.layer_config("decoder", self.execution)
            decoder = whole_stack(decoder_spec, stock[1], "decoder")
            self.decoder = TransformerBlock(sizes, submodules=decoder, rngs=rngs)
            check_reads_memory(self.decoder)
        self._add_other_weights(sizes, rngs)

    @staticmethod
    def stock_specs(
        config: Any, spec: SpecName
    ) -> tuple[TransformerBlockSubmodules, TransformerBlockSubmodules]:
        caps = [config.stack(name).attention_soft_cap or None for name in ("encoder", "decoder")]
        return (
            gemma_stack(config, "encoder", spec, soft_cap=caps[0]),
            gemma_stack(config, "decoder", spec, soft_cap=caps[1], cross_attention=True),
        )

    def embed(self, ids: jax.Array) -> jax.Array:
        return _scaled(self.embedding(ids))

    def embed_targets(self, ids: jax.Array) -> jax.Array:
        if hasattr(self, "decoder_embedding"):
            return _scaled(self.decoder_embedding(ids))
        return self.embed(ids)

    @jax.named_scope("logits_and_loss")
    def logits(self, hidden: jax.Array) -> jax.Array:
        tied = not hasattr(self, "lm_head")
        kernel = getattr(self, "decoder_embedding", self.embedding).table if tied else self.lm_head
        logits = matmul(hidden, kernel[...], self.execution, jnp.float32, transposed=tied)
        if cap := self.config.logit_soft_cap:
            logits = cap * jnp.tanh(logits / cap)
        return constrain(logits, "batch", "length", "vocab")

    def _table(self, sizes: LayerConfig, rngs: nnx.Rngs) -> Embed:
        return Embed(sizes, self.config.vocab_size, stddev=sizes.d_model**-0.5, rngs=rngs)

    def _add_other_weights(self, sizes: LayerConfig, rngs: nnx.Rngs) -> None:
        if not self.config.num_decoder_layers:
            return
        self.decoder_embedding = self._table(sizes, rngs)
        if not self.config.tie_embeddings:
            shape = sizes.d_model, self.config.vocab_size
            values = nnx.initializers.lecun_normal()(rngs.params(), shape, jnp.float32)
            self.lm_head = weight_matrix(values, ("embed", "vocab"), self.execution)


def _scaled(rows: jax.Array) -> jax.Array:
    return (rows.astype(jnp.float32) * rows.shape[-1] ** 0.5).astype(rows.dtype)
