"""Tiny Hugging Face checkpoints, and T5 in float64 NumPy straight from their tensors."""

import json

import numpy as np
import safetensors.numpy

# Heads x d_kv differs from d_model, and the stacks differ in depth.
CONFIG = {
    "model_type": "t5",
    "vocab_size": 384,
    "d_model": 16,
    "d_ff": 24,
    "d_kv": 6,
    "num_heads": 2,
    "num_layers": 1,
    "num_decoder_layers": 2,
    "dropout_rate": 0.1,
    "feed_forward_proj": "gated-gelu",
    "tie_word_embeddings": False,
    "tokenizer_class": "ByT5Tokenizer",
}
FAST_COMPILE = {"xla_backend_optimization_level": 0}
BIAS = "{}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"


def make_tensors(gated=True, head=True, seed=0, vocab_size=384):
    rng = np.random.default_rng(seed)
    model, ff, inner = CONFIG["d_model"], CONFIG["d_ff"], CONFIG["num_heads"] * CONFIG["d_kv"]
    attention = {**dict.fromkeys("qkv", (inner, model)), "o": (model, inner)}
    mlp = {**dict.fromkeys(["wi_0", "wi_1"] if gated else ["wi"], (ff, model)), "wo": (model, ff)}
    tensors = {"shared.weight": rng.normal(size=(vocab_size, model))}
    for stack, depth, parts in [
        ("encoder", 1, {"SelfAttention": attention, "DenseReluDense": mlp}),
        (
            "decoder",
            2,
            {"SelfAttention": attention, "EncDecAttention": attention, "DenseReluDense": mlp},
        ),
    ]:
        tensors[BIAS.format(stack)] = rng.normal(size=(32, CONFIG["num_heads"]))
        tensors[f"{stack}.final_layer_norm.weight"] = rng.uniform(0.5, 1.5, model)
        for block in range(depth):
            for index, (part, shapes) in enumerate(parts.items()):
                prefix = f"{stack}.block.{block}.layer.{index}"
                tensors[f"{prefix}.layer_norm.weight"] = rng.uniform(0.5, 1.5, model)
                for name, shape in shapes.items():
                    tensors[f"{prefix}.{part}.{name}.weight"] = rng.normal(0, 0.25, shape)
    if head:
        tensors["lm_head.weight"] = rng.normal(0, 0.5, (vocab_size, model))
    return {name: tensor.astype(np.float32) for name, tensor in tensors.items()}


def write_checkpoint(folder, tensors, **changes):
    """A change to None removes that key from config.json."""
    folder.mkdir(parents=True, exist_ok=True)
    config = {key: value for key, value in (CONFIG | changes).items() if value is not None}
    (folder / "config.json").write_text(json.dumps(config))
    if tensors:
        safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    return folder


def reference_logits(tensors, inputs, decoder_inputs, scaled=False):
    """[target length, vocabulary] for one unpadded example."""
    w = {name.removesuffix(".weight"): x.astype(np.float64) for name, x in tensors.items()}

    def norm(x, name):
        return x / np.sqrt(np.mean(x**2, -1, keepdims=True) + 1e-6) * w[name]

    def attend(x, source, name, bias):
        q, k, v = (
            (y @ w[f"{name}.{part}"].T).reshape(len(y), CONFIG["num_heads"], -1)
            for y, part in zip((x, source, source), "qkv", strict=True)
        )
        weights = np.exp(log_softmax(np.einsum("qhd,khd->hqk", q, k) + bias))
        return np.einsum("hqk,khd->qhd", weights, v).reshape(len(x), -1) @ w[f"{name}.o"].T

    def feed_forward(x, name):
        if f"{name}.wi" in w:
            return np.maximum(x @ w[f"{name}.wi"].T, 0) @ w[f"{name}.wo"].T
        gate = x @ w[f"{name}.wi_0"].T
        gate *= (1 + np.tanh(np.sqrt(2 / np.pi) * (gate + 0.044715 * gate**3))) / 2
        return gate * (x @ w[f"{name}.wi_1"].T) @ w[f"{name}.wo"].T

    def run(stack, ids, depth, memory=None):
        x = w["shared"][np.asarray(ids)]
        bias = _position_bias(tensors[BIAS.format(stack)], len(ids), causal=memory is not None)
        for block in range(depth):
            at = f"{stack}.block.{block}.layer"
            y = norm(x, f"{at}.0.layer_norm")
            x = x + attend(y, y, f"{at}.0.SelfAttention", bias)
            if memory is not None:
                x = x + attend(norm(x, f"{at}.1.layer_norm"), memory, f"{at}.1.EncDecAttention", 0)
            at += ".1" if memory is None else ".2"
            x = x + feed_forward(norm(x, f"{at}.layer_norm"), f"{at}.DenseReluDense")
        return norm(x, f"{stack}.final_layer_norm")

    hidden = run("decoder", decoder_inputs, 2, run("encoder", inputs, 1))
    return hidden * (CONFIG["d_model"] ** -0.5 if scaled else 1) @ w.get("lm_head", w["shared"]).T


def reference_loss(tensors, inputs, targets):
    """Summed over the target's tokens."""
    log_probs = log_softmax(reference_logits(tensors, inputs, [0, *targets[:-1]]))
    return -log_probs[np.arange(len(targets)), targets].sum()


def reference_greedy(tensors, inputs, limit):
    ids = []
    while len(ids) < limit and 1 not in ids:
        ids.append(int(reference_logits(tensors, inputs, [0, *ids])[-1].argmax()))
    return ids


def byte_ids(text):
    return [byte + 3 for byte in text.encode()] + [1]


def log_softmax(x):
    x = x - x.max(-1, keepdims=True)
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


def _position_bias(table, length, causal):
    offset = np.arange(length) - np.arange(length)[:, None]
    buckets = 32 if causal else 16
    distance, exact = np.abs(offset), buckets // 2
    far = np.log2(np.maximum(distance, 1) / exact) / np.log2(128 / exact) * (buckets - exact)
    index = np.where(distance < exact, distance, np.minimum(exact + far.astype(int), buckets - 1))
    if causal:
        return np.where(offset > 0, -np.inf, table.T[:, index])
    return table.T[:, index + buckets * (offset > 0)]
