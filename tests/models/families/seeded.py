"""Small models of the newer families, as config.json describes them, and their seeded weights.

Both tpuframe's tests and transformers_side.py import it, so it needs only NumPy.
"""

import numpy as np

VOCAB = 48
NEW_TOKENS = 12
_RANDOM = np.random.default_rng(0)
# Longer than every window. Id 40 is T5Gemma 2's end of image.
INPUTS = [[*_RANDOM.integers(3, 40, n).tolist(), 40, 1] for n in (19, 7)]
TARGETS = [[*_RANDOM.integers(3, 40, n).tolist(), 1] for n in (11, 6)]


def _stack(types, **changes):
    return {
        "vocab_size": VOCAB,
        "hidden_size": 16,
        "intermediate_size": 24,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "query_pre_attn_scalar": 6,
        "sliding_window": 4,
        "num_hidden_layers": len(types),
        "layer_types": [{"s": "sliding_attention", "f": "full_attention"}[x] for x in types],
    } | changes


_ROPES = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
    "full_attention": {"rope_type": "linear", "rope_theta": 300.0, "factor": 2.0},
}
_TOWER = dict.fromkeys(("hidden_size", "intermediate_size", "image_size"), 4)
_TOWER |= {"patch_size": 2, "num_hidden_layers": 1, "num_attention_heads": 1}

CONFIGS = {
    "umt5": {
        "model_type": "umt5",
        **{"vocab_size": VOCAB, "d_model": 16, "d_ff": 24, "d_kv": 8, "num_heads": 2},
        **{"num_layers": 2, "num_decoder_layers": 2, "relative_attention_max_distance": 20},
        **{"tie_word_embeddings": False, "eos_token_id": 2},
    },
    "t5gemma": {
        "model_type": "t5gemma",
        "encoder": _stack(
            "sf",
            hidden_size=24,
            num_attention_heads=2,
            sliding_window=3,
            attn_logit_softcapping=3.0,
        ),
        "decoder": _stack(
            "sfsf", attn_logit_softcapping=2.0, final_logit_softcapping=5.0, rope_theta=100.0
        ),
    },
    "t5gemma2": {
        "model_type": "t5gemma2",
        "encoder": {
            "text_config": _stack("sf", num_key_value_heads=1, rope_parameters=_ROPES),
            "vision_config": _TOWER,
            "mm_tokens_per_image": 1,
            "eoi_token_index": 40,
        },
        "decoder": _stack("sf", sliding_window=5, rope_parameters=_ROPES),
        "image_token_index": 47,
    },
}


def weight(name, shape):
    """Norm scales are far from 1, and a table is small enough not to repeat its input."""
    deviation = 0.1 if "embed_tokens.weight" in name else 0.35
    return np.random.default_rng(list(name.encode())).normal(0, deviation, shape).astype(np.float32)
