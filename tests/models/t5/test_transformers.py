"""Exports in the real transformers. It runs where TPUFRAME_TRANSFORMERS_PYTHON names a Python."""

import io
import json
import os
import pathlib
import subprocess

import jax
import numpy as np
import pytest
import sentencepiece

from tests.models.t5.tiny_checkpoints import FAST_COMPILE, make_tensors, write_checkpoint
from tpuframe.cli import main
from tpuframe.data import load_tokenizer, read_records
from tpuframe.models.t5 import GenerationConfig, generate, load_pretrained

PYTHON = os.environ.get("TPUFRAME_TRANSFORMERS_PYTHON")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not PYTHON, reason="set TPUFRAME_TRANSFORMERS_PYTHON to a Python with torch, transformers"
    ),
]

SEARCHES = [(1, 1.0), (4, 1.0), (3, 0.3)]
LIMIT = 20
SMALL = "model.d_model=32 model.d_ff=48 model.num_heads=3 model.num_encoder_layers=1"
RUNS = {
    "scratch-bytes-untied": f"model.preset=tiny {SMALL}",
    "scratch-pieces-tied": f"model.preset=tiny {SMALL} data.tokenizer={{home}}/plain.model "
    "model.tie_embeddings=true model.feed_forward=relu model.relative_buckets=16",
    "lora-byte-fallback": "model.pretrained={home}/source lora.rank=4 lora.targets=[q,v,mlp]",
}


def train_pieces(lines, path, **options):
    model = io.BytesIO()
    ids = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines), model_writer=model, minloglevel=2, **ids, **options
    )
    path.write_bytes(model.getvalue())


@pytest.fixture(scope="module")
def trip(tmp_path_factory):
    """Trains and exports each run, and gives the folder, the texts and transformers' answers."""
    home = tmp_path_factory.mktemp("trip")
    words = " ".join(r["text"] for r in read_records("builtin:python_docs_eval", ["text"])).split()
    lines = [" ".join(words[i : i + 1 + i % 4])[:24] for i in range(0, 4000, 5)]
    texts = [*lines[:29], "The <extra_id_0> is <extra_id_99>.", "Größe ﬁ  ２ 語", "a"]
    pairs = [{"input": line, "target": " ".join(line.split()[::-1])} for line in lines]
    (home / "pairs.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    train_pieces(lines, home / "plain.model", vocab_size=200)
    write_checkpoint(home / "source", make_tensors(vocab_size=512), vocab_size=512)
    train_pieces(lines, home / "source/spiece.model", vocab_size=400, byte_fallback=True)

    shared = (
        f"data.train={home}/pairs.jsonl data.input_length=32 data.target_length=32 train.steps=40 "
        "optimizer.learning_rate=0.01 tpu.mixed_precision=false tpu.simulate=true tpu.num_cores=1 "
        "tpu.xla_optimization_level=none tpu.memory_optimization=speed"
    )
    searches = [
        {"num_beams": beams, "length_penalty": penalty, "max_new_tokens": LIMIT}
        for beams, penalty in SEARCHES
    ]
    requests = []
    for name, settings in RUNS.items():
        words = f"run_dir={home / name} {shared} {settings.format(home=home)}".split()
        assert main(["train", "finetune", *words]) == 0
        assert main(["export", str(home / name), str(home / f"{name}.out")]) == 0
        folders = {"folder": f"{home / name}.out", "resave_in": f"{home / name}.back"}
        requests.append({"texts": texts, "searches": searches, **folders})
    (home / "requests").write_text(json.dumps(requests))
    script = pathlib.Path(__file__).with_name("transformers_side.py")
    subprocess.run([PYTHON, script, home / "requests", home / "answers"], check=True, timeout=900)
    return home, texts, dict(zip(RUNS, json.loads((home / "answers").read_text()), strict=True))


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", RUNS)
def test_transformers_agrees_and_its_own_copy_comes_back(trip, name):
    home, texts, answers = trip
    theirs = answers[name]
    assert theirs["faults"] == []
    forward = jax.jit(lambda model, ids: model(ids, ids[:, :3]), compiler_options=FAST_COMPILE)
    for folder in (home / f"{name}.back", home / name):
        model, tokenizer = load_pretrained(folder), load_tokenizer(folder)
        inputs = [[*tokenizer.encode(text, sentinels=True).tolist(), 1] for text in texts]
        assert inputs == theirs["ids"]
        width = max(map(len, inputs))
        logits = forward(model, np.array([ids + [0] * (width - len(ids)) for ids in inputs]))
        np.testing.assert_allclose(logits, theirs["logits"], atol=1e-4)
    for (beams, penalty), outputs in zip(SEARCHES, theirs["outputs"], strict=True):
        config = GenerationConfig(beams=beams, length_penalty=penalty, max_new_tokens=LIMIT)
        assert generate(model, inputs, config, compiler_options=FAST_COMPILE) == outputs
