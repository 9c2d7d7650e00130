"""The T5 network."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from tpuframe.generation.decoding import Cache, Step
from tpuframe.layers import Execution, ModuleSpec, TransformerBlock, TransformerBlockSubmodules
from tpuframe.layers.dense import matmul, weight_matrix
from tpuframe.layers.dropout import split_key
from tpuframe.layers.embed import Embed
from tpuframe.layers.layer import LayerCache
from tpuframe.models.t5.config import T5Config
from tpuframe.models.t5.specs import block_specs
from tpuframe.parallel.sharding import constrain

StackSpec = TransformerBlockSubmodules | ModuleSpec


class T5(nnx.Module):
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
        depths = config.num_encoder_layers, config.num_decoder_layers
        if encoder_spec is None or decoder_spec is None:
            fastest = block_specs("auto", *depths)
            encoder_spec, decoder_spec = encoder_spec or fastest[0], decoder_spec or fastest[1]
        encoder = _whole_stack(encoder_spec, depths[0], "encoder")
        decoder = _whole_stack(decoder_spec, depths[1], "decoder")

        self.embedding = Embed(layer_config, config.vocab_size, rngs=rngs)
        self.encoder = TransformerBlock(layer_config, submodules=encoder, rngs=rngs)
        self.decoder = TransformerBlock(layer_config, submodules=decoder, rngs=rngs)
        if all(getattr(layer, "cross_attention", True) is None for layer in self.decoder.layers):
            raise ValueError("decoder_spec has no cross attention; is it an encoder's spec?")
        if not config.tie_embeddings:
            shape = config.d_model, config.vocab_size
            values = nnx.initializers.lecun_normal()(rngs.params(), shape, jnp.float32)
            self.lm_head = weight_matrix(values, ("embed", "vocab"), self.execution)

    def __call__(
        self,
        input_ids: ArrayLike,
        decoder_input_ids: ArrayLike,
        input_segment_ids: ArrayLike | None = None,
        decoder_segment_ids: ArrayLike | None = None,
        dropout_key: jax.Array | None = None,
    ) -> jax.Array:
        """Float32 logits, [batch, target length, vocabulary]. Dropout is on when there is a key.

        Segment 0 is padding. Without segment ids, id 0 is padding in the encoder only.
        """
        inputs = input_ids, decoder_input_ids, input_segment_ids, decoder_segment_ids
        arrays = [None if x is None else jnp.asarray(x) for x in inputs]

        def forward(model: T5, *arguments: jax.Array) -> jax.Array:
            return model.logits(model.hidden_states(*arguments))

        if not jax.sharding.get_abstract_mesh().explicit_axes:
            return forward(self, *arrays, dropout_key)  # type: ignore[arg-type]
        # On an Explicit mesh, let the compiler place everything between the ids and the logits.
        rows = PartitionSpec(*tuple(jax.typeof(arrays[1]).sharding.spec)[:1])
        return jax.sharding.auto_axes(forward, out_sharding=rows)(self, *arrays, dropout_key)

    def hidden_states(
        self,
        input_ids: jax.Array,
        decoder_input_ids: jax.Array,
        input_segment_ids: jax.Array | None = None,
        decoder_segment_ids: jax.Array | None = None,
        dropout_key: jax.Array | None = None,
    ) -> jax.Array:
        """The decoder's output, [batch, target length, d_model]."""
        _check_ids("input_ids", input_ids, input_segment_ids)
        _check_ids("decoder_input_ids", decoder_input_ids, decoder_segment_ids)
        if len(input_ids) != len(decoder_input_ids):
            rows = f"{len(input_ids)} and {len(decoder_input_ids)}"
            raise ValueError(f"input_ids and decoder_input_ids need equally many rows, got {rows}.")
        if input_segment_ids is None:
            input_segment_ids = (input_ids != 0).astype(jnp.int32)
        encoder_key, decoder_key = split_key(dropout_key, 2)
        # One lookup for both stacks gives the table one gradient to sum over devices.
        embedded = self.embedding(jnp.concatenate([input_ids, decoder_input_ids], axis=1))
        inputs, targets = jnp.split(embedded, [input_ids.shape[1]], axis=1)
        with jax.named_scope("encoder"):
            memory = self.encoder(inputs, input_segment_ids, dropout_key=encoder_key)
        with jax.named_scope("decoder"):
            return self.decoder(
                targets, decoder_segment_ids, memory, input_segment_ids, decoder_key
            )

    @jax.named_scope("logits_and_loss")
    def logits(self, hidden: jax.Array) -> jax.Array:
        """Float32 scores over the vocabulary for [batch, length, d_model] decoder outputs."""
        if self.config.scale_decoder_outputs:
            hidden *= self.config.d_model**-0.5
        tied = self.config.tie_embeddings
        kernel = self.embedding.table if tied else self.lm_head
        logits = matmul(hidden, kernel[...], self.execution, jnp.float32, transposed=tied)
        return constrain(logits, "batch", None, "vocab")

    def encode(self, input_ids: jax.Array, input_segment_ids: jax.Array | None = None) -> jax.Array:
        """The encoder's output, [batch, input length, d_model]."""
        _check_ids("input_ids", input_ids, input_segment_ids)
        if input_segment_ids is None:
            input_segment_ids = (input_ids != 0).astype(jnp.int32)
        return self.encoder(self.embedding(input_ids), input_segment_ids)

    def start_decoding(
        self, input_ids: jax.Array, segment_ids: jax.Array, hypotheses: int, length: int
    ) -> tuple[Step, Cache]:
        """Encodes the inputs. Only self attention's KV cache changes from step to step."""
        first = self.decoder.start_cache(self.encode(input_ids, segment_ids), hypotheses, length)

        def step(ids: jax.Array, own: Cache, position: jax.Array) -> tuple[jax.Array, Cache]:
            own = jax.tree.map(lambda x: constrain(x, "batch", "heads", None, None), own)
            cache = [c._replace(self_attention=x) for c, x in zip(first, own, strict=True)]
            logits, cache = self.decode_step(ids, segment_ids, cache, position)
            return logits, [layer.self_attention for layer in cache]

        return step, [layer.self_attention for layer in first]

    def decode_step(
        self,
        ids: jax.Array,
        input_segment_ids: jax.Array,
        cache: Sequence[LayerCache],
        position: jax.Array,
    ) -> tuple[jax.Array, list[LayerCache]]:
        """Logits for what follows `ids`, [batch, hypotheses], which stand at `position`.

        The first cache comes from `decoder.start_cache(encode(...), hypotheses, length)`.
        """
        hidden, cache = self.decoder.decode(self.embedding(ids), input_segment_ids, cache, position)
        return self.logits(hidden), cache


def _whole_stack(spec: StackSpec, num_layers: int, stack: str) -> TransformerBlockSubmodules:
    if isinstance(spec, ModuleSpec):
        return TransformerBlockSubmodules([spec] * num_layers)
    if not isinstance(spec, TransformerBlockSubmodules):
        raise TypeError(
            f"{stack}_spec must be a ModuleSpec or TransformerBlockSubmodules(layer_specs), "
            f"not a {type(spec).__name__}."
        )
    if len(spec.layer_specs) != num_layers:
        raise ValueError(
            f"{stack}_spec has {len(spec.layer_specs)} layers, but the config's "
            f"num_{stack}_layers is {num_layers}; make them agree."
        )
    return spec


def _check_ids(name: str, ids: jax.Array, segment_ids: jax.Array | None) -> None:
    if ids.ndim != 2 or not jnp.issubdtype(ids.dtype, jnp.integer):
        raise ValueError(f"{name} must be [batch, length] integers, got {ids.dtype}{ids.shape}.")
    if segment_ids is not None and segment_ids.shape != ids.shape:
        raise ValueError(f"{name} is {ids.shape}, but its segment ids are {segment_ids.shape}.")
