"""Tokenizers, adapters and bfloat16 in the real libraries, if a Python that has them is named."""

import json
import os
import pathlib
import subprocess

import jax
import numpy as np
import pytest

from tests.data.test_tokenizer_forms import PIECES, SENTINELS, export, framed, texts, write
from tests.models.t5.tiny_checkpoints import FAST_COMPILE, make_tensors, write_checkpoint
from tests.pretrained.support import CASES, QUICK, read_json, tpuframe
from tests.pretrained.test_model_files import TINY_GEMMA
from tpuframe.data import load_tokenizer
from tpuframe.data.tokenizers import with_added_tokens
from tpuframe.models.loading import load_pretrained

PYTHON = os.environ.get("TPUFRAME_TRANSFORMERS_PYTHON")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not PYTHON, reason="set TPUFRAME_TRANSFORMERS_PYTHON to a Python with PEFT"),
]

TEXTS = ["{river}<sep> stone", "if river:\n    small stone", *texts(40, 6, ["{", "<sep>"])]
MARKED = ["river <extra_id_0> stone", "river<extra_id_0> stone", *texts(20, 7, SENTINELS)]


def ask(folder, requests):
    (folder / "requests").write_text(json.dumps(requests, default=str))
    script = pathlib.Path(__file__).with_name("peer_side.py")
    subprocess.run(
        [PYTHON, script, folder / "requests", folder / "answers"], check=True, timeout=900
    )
    return read_json(folder / "answers")


def test_transformers_gives_the_ids_of_each_vocabulary(tmp_path):
    sources = [write(name, tmp_path / name) for name in (*PIECES, "byte-level", "bytes")]
    plain = list(map(load_tokenizer, [*sources, *sorted(CASES.glob("*/*.model"))]))
    ours = plain + [with_added_tokens(tokenizer, ["{", "<sep>", "\n"]) for tokenizer in plain]
    requests = {}
    for number, tokenizer in enumerate(ours):
        (folder := tmp_path / str(number)).mkdir()
        samples = TEXTS + MARKED
        requests[number] = {
            "folder": export(tokenizer, folder),
            "texts": samples,
            "has_model": False,
        }
    for tokenizer, theirs in zip(ours, ask(tmp_path, requests).values(), strict=True):
        assert theirs["ids"] == [framed(tokenizer, text) for text in TEXTS + MARKED]


def test_transformers_and_peft_give_the_logits_of_a_run_with_added_tokens(tmp_path):
    bases = {"tied": CASES / "no-sentinels/model"}
    bases["untied"] = write_checkpoint(tmp_path / "base", make_tensors())
    (tmp_path / "pairs.jsonl").write_text(json.dumps({"input": TEXTS[0], "target": TEXTS[0]}))
    requests = {}
    for name, base in bases.items():
        run, words = tmp_path / name, [f"model.pretrained={base}", "lora.targets=[q,o,mlp]"]
        words += [f"run_dir={run}", f"data.train={tmp_path}/pairs.jsonl", "train.steps=3", *QUICK]
        words += ['data.added_tokens=["{", "<sep>"]', "lora.rank=2", "optimizer.learning_rate=0.02"]
        tpuframe("train", "finetune", *words, "data.input_length=32", "data.target_length=32")
        forms = {"whole": [], "adapter": ["--adapter"], "bfloat16": ["--dtype", "bfloat16"]}
        for form, flags in forms.items():
            tpuframe("export", run, f"{run}.{form}", *flags)
            requests[f"{name}.{form}"] = {"folder": f"{run}.{form}", "texts": TEXTS[:1]}
        rows = read_json(tmp_path / f"{name}.whole/config.json")["vocab_size"]
        requests[f"{name}.adapter"] |= {"base": base, "rows": rows}
    forward = jax.jit(lambda model, ids: model(ids, ids), compiler_options=FAST_COMPILE)
    for key, theirs in ask(tmp_path, requests).items():
        run, is_rounded = tmp_path / key.partition(".")[0], key.endswith("bfloat16")
        assert theirs["ids"] == [framed(load_tokenizer(run), TEXTS[0])]
        assert theirs["dtype"] == ("torch.bfloat16" if is_rounded else "torch.float32")
        ours = forward(load_pretrained(run), np.array(theirs["ids"]))
        np.testing.assert_allclose(
            theirs["logits"], ours, atol=0.5 if is_rounded else 1e-4, err_msg=key
        )


@pytest.mark.exhaustive
def test_transformers_loads_each_family_with_byte_tokens_and_agrees_in_training_mode(tmp_path):
    models = {"untied tables": CASES / "adapter-t5-saved-embedding/adapter"}
    for preset in ("umt5-small", "t5gemma-s-s", "t5gemma-2-270m-270m"):
        models[preset] = tmp_path / preset
        words = *TINY_GEMMA, f"model.preset={preset}", f"run_dir={models[preset]}", "train.steps=1"
        words += ("model.vocab_size=384", "model.dropout_rate=0", "model.d_kv=8")
        tpuframe("train", "finetune", *words)
    requests = {}
    for name, model in models.items():
        tpuframe("export", model, tmp_path / f"{name}.out")
        requests[name] = {"folder": tmp_path / f"{name}.out", "texts": TEXTS[:2], "trains": True}
    for name, theirs in ask(tmp_path, requests).items():
        assert theirs["ids"] == [framed(load_tokenizer("bytes"), text) for text in TEXTS[:2]]
        assert theirs["texts"] == TEXTS[:2]
        model, ids = load_pretrained(models[name]), np.array(theirs["ids"][:1])
        shifted = np.insert(ids[:, :-1], 0, model.config.decoder_start_token_id, axis=1)
        ours = jax.jit(type(model).__call__, compiler_options=FAST_COMPILE)(model, ids, shifted)
        np.testing.assert_allclose(theirs["logits"], ours, atol=1e-4, err_msg=name)
