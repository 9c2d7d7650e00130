"""The T5 network."""

import jax
import jax.numpy as jnp
from flax import nnx

from tpuframe.layers import Embed, Execution, TransformerBlock, TransformerBlockSubmodules
from tpuframe.layers.cores import SpecName
from tpuframe.layers.dense import matmul, weight_matrix
from tpuframe.layers.pooling import projections
from tpuframe.models.encoder_decoder import (
    EncoderDecoder,
    StackSpec,
    check_reads_memory,
    whole_stack,
)
from tpuframe.models.t5.config import T5Config
from tpuframe.models.t5.specs import block_specs
from tpuframe.parallel.sharding import constrain


class T5(EncoderDecoder):
    """An encoder and a decoder over one embedding table.

    A spec is a whole stack's, or one layer's to repeat. Left out, it is the fastest for the device.
    """

    def __init__(
        self,
        config: T5Config,
        encoder_spec: StackSpec | None = None,
        decoder_spec: StackSpec | None = None,
        *,
        execution: Execution | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.config = config
        self.execution = execution or Execution()
        layer_config = config.layer_config(self.execution)
        stock = self.stock_specs(config, "local" if encoder_spec and decoder_spec else "auto")
        encoder = whole_stack(encoder_spec, stock[0], "encoder")
        decoder = whole_stack(decoder_spec, stock[1], "decoder")

        self.embedding = Embed(layer_config, config.vocab_size, rngs=rngs)
        self.encoder = TransformerBlock(layer_config, submodules=encoder, rngs=rngs)
        if config.embedder:
            self.projections = projections(config.embedder, config.d_model, rngs)
        if not config.num_decoder_layers:
            return
        self.decoder = TransformerBlock(layer_config, submodules=decoder, rngs=rngs)
        check_reads_memory(self.decoder)
        if not config.tie_embeddings:
            shape = config.d_model, config.vocab_size
            values = nnx.initializers.lecun_normal()(rngs.params(), shape, jnp.float32)
            self.lm_head = weight_matrix(values, ("embed", "vocab"), self.execution)
        if config.separate_decoder_embedding:
            self.decoder_embedding = Embed(layer_config, config.vocab_size, rngs=rngs)

    def embed_targets(self, ids: jax.Array) -> jax.Array:
        return (
            self.decoder_embedding(ids) if hasattr(self, "decoder_embedding") else self.embed(ids)
        )

    @staticmethod
    def stock_specs(
        config: T5Config, spec: SpecName
    ) -> tuple[TransformerBlockSubmodules, TransformerBlockSubmodules]:
        return block_specs(spec, config.num_encoder_layers, config.num_decoder_layers)

    @jax.named_scope("logits_and_loss")
    def logits(self, hidden: jax.Array) -> jax.Array:
        if self.config.scale_decoder_outputs:
            hidden *= self.config.d_model**-0.5
        tied = self.config.tie_embeddings
        kernel = self.embedding.table if tied else self.lm_head
        logits = matmul(hidden, kernel[...], self.execution, jnp.float32, transposed=tied)
        return constrain(logits, "batch", "length", "vocab")
