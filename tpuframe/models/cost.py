"""What one row of a training batch costs an encoder-decoder, by arithmetic on its shape."""

from typing import Any

from tpuframe.layers import LayerConfig
from tpuframe.parallel.memory import Lookup, MemoryConfig, Remat, RingWork, Work
from tpuframe.parallel.mesh_config import GATHERED_LENGTH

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
    sliding_layers: tuple[int, int] = (0, 0),
) -> Work:
    """For one of `tensor` devices, with `element` bytes a value, on the path `attention`.

    Each pair holds the encoder's value and then the decoder's.
    """
    inputs, targets = lengths
    encoders, decoders = model.num_encoder_layers, model.num_decoder_layers

    def widths(size: LayerConfig) -> tuple[float, float, float]:
        """Of the queries, the keys, and the MLP's wide values."""
        width = size.num_heads * size.d_kv / tensor
        kv_width = (size.num_kv_heads or size.num_heads) * size.d_kv / tensor
        widenings = 2 if size.feed_forward.startswith("gated-") else 1
        return width, kv_width, widenings * size.d_ff / tensor

    def residual_shards(length: int) -> int:
        return 1 if length % tensor else tensor

    def stack(
        size: LayerConfig, layers: int, length: int, key_lengths: tuple[int, ...], has_scores: bool
    ) -> tuple[float, float]:
        """The bytes kept for the backward pass, and those that one layer's pass adds to them."""
        attentions, (width, kv_width, hidden) = len(key_lengths), widths(size)
        scores = size.num_heads / tensor * length * sum(key_lengths) * has_scores
        stream = length * size.d_model / residual_shards(length)
        outputs = attentions * length * width
        # Each norm's input; q, k, v and the result of each attention; the MLP's wide values.
        values = (attentions + 1) * norms_a_part * stream + length * hidden
        values += 2 * outputs + 2 * sum(key_lengths) * kv_width
        kept_by: dict[Remat, float] = {
            "none": values + scores,
            "minimal": values,
            "attention": stream + outputs,
            "full": stream,
        }
        kept = kept_by[memory.remat]
        # What was not kept is computed again, and every value has a gradient. Scores are float32.
        working = element * (2 * values - min(kept, values)) + 2 * 4 * scores
        # A projection's input is gathered, and its result is whole until it is scattered.
        working += 2 * element * (length * size.d_model - stream)
        return layers * element * kept, working

    def kept_and_peak(has_scores: bool) -> tuple[float, float]:
        encoder, encoder_layer = stack(sizes[0], encoders, inputs, (inputs,), has_scores)
        decoder, decoder_layer = stack(sizes[1], decoders, targets, (targets, inputs), has_scores)
        # The backward pass has freed the decoder's values by the time that it reaches the encoder.
        return encoder + decoder, encoder + max(decoder + decoder_layer, encoder_layer)

    def ring(size: LayerConfig, layers: int, queries: int, keys: int, causal: bool) -> RingWork:
        if min(queries, keys) <= GATHERED_LENGTH:
            return RingWork()
        width, kv_width, _ = widths(size)
        # Keys and values travel, and in the backward pass their float32 gradients with them.
        forward, backward = 2 * element * kv_width, 2 * (element + 4) * kv_width
        if causal:  # So do the queries and their results, but all for half of a turn.
            forward, backward = (
                forward + (element + 4) * width,
                backward + (3 * element + 4) * width,
            )
        turns = layers / (1 + causal)
        sent = turns * keys * (forward * (1 + (memory.remat == "full")) + backward)
        buffers = 2 * keys * backward + 4 * queries * width
        return RingWork(sent, turns * 12 * queries * keys * width, buffers)

    def parameters(size: LayerConfig, attentions: int) -> float:
        width, kv_width, hidden = widths(size)
        return size.d_model * (2 * attentions * (width + kv_width) + hidden + size.d_ff / tensor)

    kept, peak = kept_and_peak(has_scores=attention != "flash")
    sent, ring_flops, buffers = zip(
        ring(sizes[0], encoders - sliding_layers[0], inputs, inputs, causal=False),
        ring(sizes[1], decoders - sliding_layers[1], targets, targets, causal=True),
        ring(sizes[1], decoders, targets, inputs, causal=False),
        strict=True,
    )
    vocabulary = model.vocab_size / (1 if model.vocab_size % tensor else tensor)
    tables = [vocabulary * size.d_model for size in sizes]
    reads = [(inputs, tables[0]), (targets, tables[1])]
    if not has_decoder_table:
        reads = [(inputs + targets, tables[0])]

    passes = 1 + _RECOMPUTED[memory.remat]
    streams = encoders * inputs * sizes[0].d_model, decoders * targets * sizes[1].d_model

    def all_reduces(size: LayerConfig, attentions: int, length: int) -> float:
        """How often the tensor axis adds up an array as large as a layer's input."""
        sublayers = attentions + 1
        # Remat runs a sublayer again unless nothing in the layer's backward pass reads its output.
        again = (sublayers - (norms_a_part == 1)) * (memory.remat in ("attention", "full"))
        # Going backward, each projection of the input adds its own gradient: q, k, v, the cross
        # attention's q, and the MLP's one or two.
        projections = 3 + (attentions - 1) + 1 + size.feed_forward.startswith("gated-")
        if residual_shards(length) == 1:
            return sublayers + again + projections
        # A split stream is gathered before a sublayer and scattered after it, and each of those is
        # half of an all-reduce. The backward pass gathers the gradient, and the input again.
        gathers = sublayers * (2 + (memory.remat != "none"))
        return (gathers + sublayers + again + projections) / 2

    all_reduced = all_reduces(sizes[0], 1, inputs) * streams[0]
    all_reduced += all_reduces(sizes[1], 2, targets) * streams[1]
    # Every decoder layer also projects the encoder's output to keys and values.
    share = 1 if residual_shards(inputs) == 1 else 1 / 2
    all_reduced += 2 * share * decoders * inputs * sizes[0].d_model
    for size, length in zip(sizes, lengths, strict=True):
        # A stack's lookup is added up. A split stream is also exchanged three times at its ends.
        all_reduced += (1 if residual_shards(length) == 1 else 2.5) * length * size.d_model
    return Work(
        activation_bytes=peak,
        layer_input_bytes=element * sum(streams),
        layer_parameters=max(parameters(sizes[0], 1), parameters(sizes[1], 2)),
        flops=model.training_flops(inputs, targets) * passes / tensor,
        tensor_axis_bytes=2 * element * all_reduced * (tensor > 1),
        kept_bytes=kept,
        logit_bytes=4 * targets * vocabulary,
        head_parameters=tables[1],
        lookups=tuple(Lookup(tokens, model.vocab_size, table) for tokens, table in reads),
        score_bytes=peak - kept_and_peak(has_scores=False)[1],
        ring=RingWork(sum(sent), sum(ring_flops), max(buffers)),
    )
