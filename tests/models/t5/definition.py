"""T5 for one unpadded example, in float64 NumPy, written from the paper."""

import math

import numpy as np


def bucket(distance, bidirectional, buckets, max_distance):
    offset = 0
    if bidirectional:
        buckets //= 2
        offset = buckets if distance > 0 else 0
    n = abs(distance) if bidirectional else max(-distance, 0)
    exact = buckets // 2
    if n >= exact:
        share = math.log(n / exact) / math.log(max_distance / exact)
        n = min(exact + int(share * (buckets - exact) + 1e-9), buckets - 1)
    return offset + n


def logits(config, weights, input_ids, decoder_input_ids):
    w = {name: np.asarray(value, np.float64) for name, value in weights.items()}

    def norm(x, name):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6) * w[f"{name}.scale"]

    def attend(x, source, name, bias):
        q, k, v = (
            (y @ w[f"{name}.linear_{part}.kernel"]).reshape(len(y), config.num_heads, config.d_kv)
            for part, y in zip("qkv", (x, source, source), strict=True)
        )
        scores = np.exp(np.einsum("qhd,khd->qkh", q, k) + bias)
        mixed = np.einsum("qkh,khd->qhd", scores / scores.sum(1, keepdims=True), v)
        return mixed.reshape(len(x), -1) @ w[f"{name}.linear_proj.kernel"]

    def mlp(x, name):
        h = x @ w[f"{name}.linear_fc1.kernel"]
        if config.feed_forward == "relu":
            h = np.maximum(h, 0)
        else:
            h = 0.5 * h * (1 + np.tanh(math.sqrt(2 / math.pi) * (h + 0.044715 * h**3)))
            h *= x @ w[f"{name}.linear_up.kernel"]
        return h @ w[f"{name}.linear_fc2.kernel"]

    def stack(name, ids, depth, memory=None):
        x, positions = w["embedding.table"][ids], range(len(ids))
        sizes = memory is None, config.relative_buckets, config.relative_max_distance
        buckets = [[bucket(k - q, *sizes) for k in positions] for q in positions]
        bias = w[f"{name}.relative_bias"][np.array(buckets)]
        if memory is not None:
            bias[np.triu_indices(len(ids), 1)] = -np.inf
        for layer in (f"{name}.layers.{n}" for n in range(depth)):
            y = norm(x, f"{layer}.input_layernorm")
            x = x + attend(y, y, f"{layer}.self_attention", bias)
            if memory is not None:
                y = norm(x, f"{layer}.pre_cross_attn_layernorm")
                x = x + attend(y, memory, f"{layer}.cross_attention", 0)
            x = x + mlp(norm(x, f"{layer}.pre_mlp_layernorm"), f"{layer}.mlp")
        return norm(x, f"{name}.final_layernorm")

    memory = stack("encoder", input_ids, config.num_encoder_layers)
    hidden = stack("decoder", decoder_input_ids, config.num_decoder_layers, memory)
    if config.scale_decoder_outputs:
        hidden = hidden / math.sqrt(config.d_model)
    return hidden @ (w["embedding.table"].T if config.tie_embeddings else w["lm_head"])
