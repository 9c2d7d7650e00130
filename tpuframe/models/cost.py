"""What one row of a training batch costs an encoder-decoder, by arithmetic on its shape."""

from typing import Any

from tpuframe.layers import LayerConfig
from tpuframe.parallel.memory import Lookup, MemoryConfig, Remat, Work

_RECOMPUTED = {"none": 0.0, "minimal": 0.04, "attention": 0.25, "full": 0.33}


def encoder_decoder_work(
    model: Any,
    sizes: tuple[LayerConfig, LayerConfig],
    lengths: tuple[int, int],
    memory: MemoryConfig,
    tensor: int,
    element: int,
    attention: str,
    norms_a_part: int = 1,
    has_decoder_table: bool = False,
) -> Work:
    """For one of `tensor` devices, with `element` bytes a value, on the path `attention`."""
    inputs, targets = lengths
    encoders, decoders = model.num_encoder_layers, model.num_decoder_layers

    def widths(size: LayerConfig) -> tuple[float, float, float]:
        """Of the queries, the keys, and the MLP's wide values."""
        width = size.num_heads * size.d_kv / tensor
        kv_width = (size.num_kv_heads or size.num_heads) * size.d_kv / tensor
        widenings = 2 if size.feed_forward.startswith("gated-") else 1
        return width, kv_width, widenings * size.d_ff / tensor

    def stack(
        size: LayerConfig, layers: int, length: int, key_lengths: tuple[int, ...]
    ) -> tuple[float, float]:
        """The bytes kept for the backward pass, and those that one layer's pass adds to them."""
        attentions, (width, kv_width, hidden) = len(key_lengths), widths(size)
        scores = size.num_heads / tensor * length * sum(key_lengths) * (attention != "flash")
        outputs = attentions * length * width
        # Each norm's input; q, k, v and the result of each attention; the MLP's wide values.
        values = length * ((attentions + 1) * norms_a_part * size.d_model + hidden)
        values += 2 * outputs + 2 * sum(key_lengths) * kv_width
        kept_by: dict[Remat, float] = {
            "none": values + scores,
            "minimal": values,
            "attention": length * size.d_model + outputs,
            "full": length * size.d_model,
        }
        kept = kept_by[memory.remat]
        # What was not kept is computed again, and every value has a gradient. Scores are float32.
        working = element * (2 * values - min(kept, values)) + 2 * 4 * scores
        return layers * element * kept, working

    def parameters(size: LayerConfig, attentions: int) -> float:
        width, kv_width, hidden = widths(size)
        return size.d_model * (2 * attentions * (width + kv_width) + hidden + size.d_ff / tensor)

    encoder, encoder_layer = stack(sizes[0], encoders, inputs, (inputs,))
    decoder, decoder_layer = stack(sizes[1], decoders, targets, (targets, inputs))
    vocabulary = model.vocab_size / (1 if model.vocab_size % tensor else tensor)
    tables = [vocabulary * size.d_model for size in sizes]
    reads = [(inputs, tables[0]), (targets, tables[1])]
    if not has_decoder_table:
        reads = [(inputs + targets, tables[0])]
    # The backward pass has freed the decoder's values by the time that it reaches the encoder.
    peak = encoder + max(decoder + decoder_layer, encoder_layer)

    passes = 1 + _RECOMPUTED[memory.remat]
    streams = encoders * inputs * sizes[0].d_model, decoders * targets * sizes[1].d_model

    def all_reduces(size: LayerConfig, attentions: int) -> int:
        """How often the tensor axis adds up an array as large as a layer's input."""
        sublayers = attentions + 1
        # Remat runs a sublayer again unless nothing in the layer's backward pass reads its output.
        again = (sublayers - (norms_a_part == 1)) * (memory.remat in ("attention", "full"))
        # Going backward, each projection of the input adds its own gradient: q, k, v, the cross
        # attention's q, and the MLP's one or two.
        projections = 3 + (attentions - 1) + 1 + size.feed_forward.startswith("gated-")
        return sublayers + again + projections

    all_reduced = all_reduces(sizes[0], 1) * streams[0] + all_reduces(sizes[1], 2) * streams[1]
    # Every decoder layer also projects the encoder's output to keys and values.
    all_reduced += 2 * decoders * inputs * sizes[0].d_model
    return Work(
        activation_bytes=peak,
        layer_input_bytes=element * sum(streams),
        layer_parameters=max(parameters(sizes[0], 1), parameters(sizes[1], 2)),
        flops=model.training_flops(inputs, targets) * passes / tensor,
        tensor_axis_bytes=2 * element * all_reduced * (tensor > 1),
        kept_bytes=encoder + decoder,
        logit_bytes=4 * targets * vocabulary,
        head_parameters=tables[1],
        lookups=tuple(Lookup(tokens, model.vocab_size, table) for tokens, table in reads),
    )
