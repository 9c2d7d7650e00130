"""Each option of PEFT and of config.json gives the real library's logits, or is refused by name."""

import json
import os
import pathlib
import subprocess

import jax
import numpy as np
import pytest

from tests.models.t5.tiny_checkpoints import FAST_COMPILE
from tests.pretrained.support import read_json
from tpuframe.errors import UserError
from tpuframe.models.loading import load_pretrained

PYTHON = os.environ.get("TPUFRAME_TRANSFORMERS_PYTHON")
pytestmark = [
    pytest.mark.exhaustive,
    pytest.mark.skipif(not PYTHON, reason="set TPUFRAME_TRANSFORMERS_PYTHON to a Python with PEFT"),
]
IDS = {"input_ids": [[9, 20, 17, 38, 5, 11, 30, 1]], "decoder_input_ids": [[2, 44, 3, 7, 21]]}
TIE = {"ensure_weight_tying": True}


def lora(family, targets=(), saved=None, rows=None, merged=False, **options):
    query = "q_proj" if "gemma" in family else "q"
    targets = targets if isinstance(targets, str) else [query, *targets]
    options |= {"target_modules": targets, "modules_to_save": saved}
    return {"family": family, "lora": options, "rows": rows, "merged": merged}


def config(family, **changes):
    return {"family": family, "config": {k.replace("__", "."): x for k, x in changes.items()}}


SAME = {
    "t5 all linear": lora("t5", "all-linear", use_rslora=True, fan_in_fan_out=True, bias="all"),
    "t5 patterns": lora("t5", ["wo"], rank_pattern={"wo": 4}, alpha_pattern={"^decoder.*q": 7}),
    "t5 lora on shared": lora("t5", ["shared"]),
    "t5 lora on embeddings": lora("t5", ["embed_tokens"]),
    "t5 lora on head": lora("t5", ["lm_head"]),
    "t5 lora on position bias": lora("t5", ["relative_attention_bias"]),
    "t5 saved shared": lora("t5", saved=["shared"]),
    "t5 saved head": lora("t5", saved=["lm_head"]),
    "t5 saved embeddings": lora("t5", saved=["embed_tokens"]),
    "t5 saved encoder table": lora("t5", saved=["encoder.embed_tokens"]),
    "t5 saved norms": lora("t5", saved=["layer_norm", "final_layer_norm", "DenseReluDense"]),
    "t5 resized": lora("t5", rows=56),
    "t5 resized, saved head": lora("t5", saved=["lm_head"], rows=56),
    "t5 resized, saved shared": lora("t5", saved=["shared", "lm_head"], rows=56),
    "t5 resized, lora on head": lora("t5", ["lm_head"], rows=56),
    "t5 merged": lora("t5", saved=["embed_tokens", "lm_head"], merged=True),
    "t5 merged encoder table": lora("t5", saved=["encoder.embed_tokens"], merged=True),
    **{f"t5 {x}": lora("t5", init_lora_weights=x) for x in ("orthogonal", "mica", "nora")},
    "flan lora on tables": lora("flan", ["embed_tokens", "lm_head"]),
    "flan saved shared": lora("flan", saved=["shared", "lm_head"]),
    "mt5 saved embeddings": lora("mt5", saved=["embed_tokens"]),
    "umt5 saved embeddings": lora("umt5", saved=["embed_tokens"]),
    "t5gemma lora on embeddings": lora("t5gemma", ["embed_tokens"]),
    "t5gemma lora on head": lora("t5gemma", ["out_proj"]),
    "t5gemma saved embeddings": lora("t5gemma", saved=["embed_tokens"]),
    "t5gemma saved head": lora("t5gemma", saved=["lm_head"]),
    "t5gemma tied lora": lora("t5gemma", ["embed_tokens"], **TIE),
    "t5gemma tied copies": lora("t5gemma", saved=["embed_tokens"], **TIE),
    "t5gemma some layers": lora("t5gemma", layers_to_transform=[1], layers_pattern="layers"),
    "t5gemma merged": lora("t5gemma", saved=["embed_tokens"], merged=True),
    "t5gemma2 all linear": lora("t5gemma2", "all-linear", alpha_pattern={"text_model.*_proj": 7}),
    "t5 config": config(
        "t5", layer_norm_epsilon=0.1, relative_attention_max_distance=20, is_decoder=True
    ),
    "t5 called untied": config("t5", scale_decoder_outputs=False),
    "flan silu": config("flan", dense_act_fn="silu", scale_decoder_outputs=True),
    "mt5 never scales": config("mt5", scale_decoder_outputs=True),
    "t5gemma config": config(
        "t5gemma",
        encoder__query_pre_attn_scalar=3,
        encoder__attn_logit_softcapping=0.5,
        decoder__final_logit_softcapping=None,
        decoder__rms_norm_eps=0.1,
        decoder__hidden_activation="relu",
        decoder__rope_parameters={"rope_type": "linear", "factor": 3.0, "rope_theta": 50.0},
    ),
    "t5gemma2 config": config(
        "t5gemma2",
        encoder__text_config__use_bidirectional_attention=True,
        decoder__final_logit_softcapping=2.0,
        decoder__attn_logit_softcapping=0.5,
    ),
}
REFUSED = {
    "use_dora": lora("t5", use_dora=True),
    "lora_bias": lora("t5", lora_bias=True),
    "init_lora_weights=olora": lora("t5", init_lora_weights="olora"),
    "velora_config": lora("t5", velora_config={"num_groups": 2}),
    "trainable_token_indices": lora("t5", trainable_token_indices=[3]),
    "target_modules or modules_to_save": lora("t5gemma2", ["embed_tokens"]),
    "ensure_weight_tying": lora("t5", ["embed_tokens", "lm_head"], **TIE),
    "is_causal": config("t5gemma", decoder__is_causal=False),
    "dense_act_fn": config("flan", dense_act_fn="gelu"),
}
forward = jax.jit(lambda model, *ids: model(*ids), compiler_options=FAST_COMPILE)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("variants")
    refused = {f"refused-{n}": variant for n, variant in enumerate(REFUSED.values())}
    (home / "variants.json").write_text(json.dumps({"ids": IDS, "variants": SAME | refused}))
    script = pathlib.Path(__file__).with_name("peer_variants.py")
    subprocess.run([PYTHON, script, home], check=True, timeout=900)
    return home


@pytest.mark.parametrize("name", SAME)
def test_a_variant_gives_the_logits_of_the_library_that_wrote_it(home, name):
    theirs = read_json(home / "logits.json")[name]
    assert not isinstance(theirs, str), theirs
    ours = forward(load_pretrained(home / name), *map(np.array, IDS.values()))
    np.testing.assert_allclose(ours, theirs, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("number", "feature"), list(enumerate(REFUSED)))
def test_any_other_variant_is_refused_by_name(home, number, feature):
    with pytest.raises(UserError, match=feature):
        load_pretrained(home / f"refused-{number}")
