"""What one row of a training batch costs T5, by arithmetic on its shape."""

from tpuframe.models.t5.config import T5Config
from tpuframe.parallel.memory import MemoryConfig, Remat, Work

_RECOMPUTED = {"none": 0.0, "minimal": 0.04, "attention": 0.25, "full": 0.33}


def row_work(
    t5: T5Config,
    lengths: tuple[int, int],
    memory: MemoryConfig,
    tensor: int,
    element: int,
    attention: str,
) -> Work:
    """For one of `tensor` devices, with `element` bytes a value, on the path `attention`."""
    inputs, targets = lengths
    encoders, decoders = t5.num_encoder_layers, t5.num_decoder_layers
    width = t5.num_heads * t5.d_kv / tensor
    widenings = 2 if t5.feed_forward.startswith("gated-") else 1
    hidden = widenings * t5.d_ff / tensor

    def stack(layers: int, length: int, key_lengths: tuple[int, ...]) -> tuple[float, float]:
        """The bytes kept for the backward pass, and those that one layer's pass adds to them."""
        attentions = len(key_lengths)
        scores = t5.num_heads / tensor * length * sum(key_lengths) * (attention != "flash")
        outputs = attentions * length * width
        # Each sublayer's input; q, k, v and the result of each attention; the MLP's wide values.
        values = length * ((attentions + 1) * t5.d_model + hidden)
        values += 2 * outputs + 2 * sum(key_lengths) * width
        kept_by: dict[Remat, float] = {
            "none": values + scores,
            "minimal": values,
            "attention": length * t5.d_model + outputs,
            "full": length * t5.d_model,
        }
        kept = kept_by[memory.remat]
        # What was not kept is computed again, and every value has a gradient. Scores are float32.
        working = element * (2 * values - min(kept, values)) + 2 * 4 * scores
        return layers * element * kept, working

    encoder, encoder_layer = stack(encoders, inputs, (inputs,))
    decoder, decoder_layer = stack(decoders, targets, (targets, inputs))
    vocabulary = t5.vocab_size / (1 if t5.vocab_size % tensor else tensor)
    logits = 4 * -(-targets // memory.loss_chunks) * vocabulary
    # The backward pass has freed the decoder's values by the time that it reaches the encoder.
    peak = encoder + max(decoder + max(logits, decoder_layer), encoder_layer)

    passes = 1 + _RECOMPUTED[memory.remat] + 0.02 * (memory.loss_chunks > 1)
    # Every sublayer all-reduces its output going forward and its input going backward.
    all_reduced = 2 * (2 * encoders * inputs + 3 * decoders * targets) * t5.d_model
    return Work(
        activation_bytes=peak,
        layer_input_bytes=element * (encoders * inputs + decoders * targets) * t5.d_model,
        layer_parameters=t5.d_model * (8 * width + hidden + t5.d_ff / tensor),
        flops=t5.training_flops(inputs, targets) * passes / tensor,
        tensor_axis_bytes=2 * element * all_reduced * (tensor > 1),
    )
