"""What the families share: an encoder and a decoder between an embedding and a head."""

from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from tpuframe.errors import UserError
from tpuframe.layers import ModuleSpec, TransformerBlock, TransformerBlockSubmodules, decoding
from tpuframe.layers.dropout import split_key
from tpuframe.layers.embed import check_inputs
from tpuframe.layers.kv_cache import Cursor
from tpuframe.layers.layer import LayerCache
from tpuframe.layers.state import call_on_copy, write_back
from tpuframe.parallel.sharding import length_shards, whole_lengths

StackSpec = TransformerBlockSubmodules | ModuleSpec


class EncoderDecoder(nnx.Module):
    """Wherever it takes [batch, length] ids, it also takes their [batch, length, d_model] vectors.

    A subclass makes `config`, `embedding`, `encoder` and, unless it is only an encoder, `decoder`.
    """

    config: Any
    embedding: Any
    encoder: TransformerBlock
    decoder: TransformerBlock

    def __call__(
        self,
        input_ids: ArrayLike,
        decoder_input_ids: ArrayLike,
        input_segment_ids: ArrayLike | None = None,
        decoder_segment_ids: ArrayLike | None = None,
        dropout_key: jax.Array | None = None,
        *,
        return_hidden_states: bool = False,
    ) -> Any:
        """Float32 logits, [batch, target length, vocabulary]. Dropout is on when there is a key.

        Segment 0 is padding. Without segment ids, the pad id is padding in the encoder only.
        `return_hidden_states` adds the encoder's and the decoder's list of them.
        """
        inputs = input_ids, decoder_input_ids, input_segment_ids, decoder_segment_ids
        arrays: list[Any] = [None if x is None else jnp.asarray(x) for x in inputs]

        def forward(model: Self, *arguments: Any) -> Any:
            if not return_hidden_states:
                return model.logits(model.hidden_states(*arguments))
            encoder, decoder = model.hidden_states(*arguments, every_layer=True)
            return model.logits(decoder[-1]), encoder, decoder

        if not jax.sharding.get_abstract_mesh().explicit_axes:
            return forward(self, *arrays, dropout_key)
        # On an Explicit mesh, let the compiler place everything between the ids and the logits.
        rows = PartitionSpec(*tuple(jax.typeof(arrays[1]).sharding.spec)[:1])
        graph, state = nnx.split(self)
        placed = jax.sharding.auto_axes(
            lambda *arguments: call_on_copy(forward, graph, *arguments),
            out_sharding=(rows, PartitionSpec()),
        )
        results, changes = placed(state, *arrays, dropout_key)
        write_back(self, changes)
        return results

    def hidden_states(
        self,
        input_ids: jax.Array,
        decoder_input_ids: jax.Array,
        input_segment_ids: jax.Array | None = None,
        decoder_segment_ids: jax.Array | None = None,
        dropout_key: jax.Array | None = None,
        *,
        example_ids: jax.Array | None = None,
        every_layer: bool = False,
    ) -> Any:
        """The decoder's output, [batch, target length, d_model], or both stacks' hidden states."""
        decoder = self._decoder
        input_segment_ids = self._input_segments(input_ids, input_segment_ids)
        width = decoder.config.d_model
        check_inputs("decoder_input_ids", decoder_input_ids, decoder_segment_ids, width)
        if len(input_ids) != len(decoder_input_ids):
            rows = f"{len(input_ids)} and {len(decoder_input_ids)}"
            raise ValueError(f"input_ids and decoder_input_ids need equally many rows, got {rows}.")
        encoder_key, decoder_key = split_key(dropout_key, 2)
        inputs, targets = self._embed_both(input_ids, decoder_input_ids)
        options: dict[str, Any] = {"example_ids": example_ids, "return_hidden_states": every_layer}
        with jax.named_scope("encoder"):
            encoded = self.encoder(inputs, input_segment_ids, dropout_key=encoder_key, **options)
        memory = encoded[0] if every_layer else encoded
        with jax.named_scope("decoder"):
            decoded = decoder(
                targets, decoder_segment_ids, memory, input_segment_ids, decoder_key, **options
            )
        return (encoded[1], decoded[1]) if every_layer else decoded

    def embed(self, ids: jax.Array) -> jax.Array:
        """The vectors that the encoder reads for these ids."""
        return self.embedding(ids)

    def embed_targets(self, ids: jax.Array) -> jax.Array:
        """The vectors that the decoder reads for these ids."""
        return self.embed(ids)

    def logits(self, hidden: jax.Array) -> jax.Array:
        """Float32 scores over the vocabulary for [batch, length, d_model] decoder outputs."""
        raise NotImplementedError

    def encode(
        self,
        input_ids: ArrayLike,
        input_segment_ids: ArrayLike | None = None,
        dropout_key: jax.Array | None = None,
        *,
        return_hidden_states: bool = False,
        example_ids: jax.Array | None = None,
    ) -> Any:
        """The encoder's output, [batch, input length, d_model], and if asked its hidden states."""
        inputs = jnp.asarray(input_ids)
        given = None if input_segment_ids is None else jnp.asarray(input_segment_ids)
        segment_ids = self._input_segments(inputs, given)
        x = inputs if inputs.ndim == 3 else self.embed(inputs)
        options: dict[str, Any] = {
            "example_ids": example_ids,
            "return_hidden_states": return_hidden_states,
        }
        with jax.named_scope("encoder"):
            return self.encoder(x, segment_ids, dropout_key=dropout_key, **options)

    def decode(
        self,
        encoded: jax.Array,
        input_segment_ids: jax.Array,
        decoder_input_ids: jax.Array,
        decoder_segment_ids: jax.Array,
        dropout_key: jax.Array | None = None,
        *,
        example_ids: jax.Array | None = None,
    ) -> jax.Array:
        """The decoder's output, [batch, target length, d_model], for what `encode` returned."""
        x = self.embed_targets(decoder_input_ids)
        with jax.named_scope("decoder"):
            return self._decoder(
                x,
                decoder_segment_ids,
                encoded,
                input_segment_ids,
                dropout_key,
                example_ids=example_ids,
            )

    def without_decoder(self) -> Self:
        """A copy that holds only what `encode` reads, under the same names."""
        copy = nnx.clone(self)
        for name in vars(copy).keys() & {"decoder", "decoder_embedding", "lm_head", "vision"}:
            delattr(copy, name)
        return copy

    def prefill(
        self, encoded: jax.Array, segment_ids: jax.Array, hypotheses: int, length: int
    ) -> tuple[Any, Any]:
        """What decoding reads of each input, and an empty KV cache for its hypotheses."""
        return decoding.prefill(self._decoder, encoded, segment_ids, hypotheses, length)

    @whole_lengths()
    def decode_next(
        self, ids: jax.Array, memory: Any, cache: Any, cursor: Cursor
    ) -> tuple[jax.Array, Any]:
        """Logits for what follows `ids`, [batch, hypotheses], and the cache with them in it."""
        x = self.embed_targets(ids)
        hidden, cache = decoding.decode_next(self._decoder, x, memory, cache, cursor)
        return self.logits(hidden), cache

    @whole_lengths()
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
        x = self.embed_targets(ids)
        hidden, cache = self._decoder.decode(x, input_segment_ids, cache, position)
        return self.logits(hidden), cache

    @property
    def _decoder(self) -> TransformerBlock:
        if not hasattr(self, "decoder"):
            raise UserError(
                "this model is only an encoder, so it gives no logits and no text; use "
                "`tpuframe embed` or its `encode`, or a model with a decoder."
            )
        return self.decoder

    def _input_segments(self, inputs: jax.Array, given: jax.Array | None) -> jax.Array | None:
        check_inputs("input_ids", inputs, given, self.encoder.config.d_model)
        if given is not None or inputs.ndim == 3:
            return given
        return (inputs != self.config.token_ids.pad).astype(jnp.int32)

    def _embed_both(self, inputs: jax.Array, targets: jax.Array) -> Sequence[jax.Array]:
        shares_table = inputs.ndim == targets.ndim == 2 and not hasattr(self, "decoder_embedding")
        if shares_table and length_shards() == 1:  # Joining split rows would move their tokens.
            # One lookup for both stacks gives the table one gradient to sum over devices.
            embedded = self.embed(jnp.concatenate([inputs, targets], axis=1))
            return jnp.split(embedded, [inputs.shape[1]], axis=1)
        return (
            inputs if inputs.ndim == 3 else self.embed(inputs),
            targets if targets.ndim == 3 else self.embed_targets(targets),
        )


def whole_stack(
    spec: StackSpec | None, default: TransformerBlockSubmodules, stack: str
) -> TransformerBlockSubmodules:
    """A layer's spec takes the place of each layer of `default`."""
    num_layers = len(default.layer_specs)
    if spec is None:
        return default
    if isinstance(spec, ModuleSpec):
        return TransformerBlockSubmodules(
            [spec] * num_layers, default.layer_norm, default.shared_bias
        )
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


def check_reads_memory(decoder: TransformerBlock) -> None:
    if not any(getattr(layer, "reads_memory", True) for layer in decoder.layers):
        raise UserError("decoder_spec has no cross attention; is it an encoder's spec?")
