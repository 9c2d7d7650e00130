"""`pipeline` against the commands, and what it compiles."""

import json
import os
import pathlib
import subprocess
import sys

import jax
import numpy as np
import pytest

from tests.use.support import BASE, MACHINE, RECORDS, tpuframe
from tpuframe import pipeline
from tpuframe.data import load_tokenizer
from tpuframe.errors import UserError

EMBEDDER = pathlib.Path(__file__).parents[1] / "embedders/cases/sentence-transformers/dense"
FORMAT = ("data.prefix=small yellow: ", "data.input_template=under {input}", *MACHINE)


@pytest.fixture(scope="module")
def model():
    return pipeline(BASE, overrides=FORMAT)


def test_only_the_first_call_compiles(model, caplog):
    longest = " ".join(["river"] * 64)
    assert len(load_tokenizer(BASE).encode(longest)) == 64
    whole = model("stone", min_new_tokens=40, max_new_tokens=200)
    with jax.log_compiles():
        model(longest), model(""), model({"input": "garden"})
        sampled = [model("stone", temperature=t, top_p=p) for t, p in [(3, None), (9, 0.99)]]
        assert model("stone", temperature=9, top_p=0.99, seed=1) not in sampled
        assert model("stone", temperature=9, top_p=1e-6) == model("stone")
        model("stone", repetition_penalty=2, no_repeat_ngram_size=2)
        short = model("stone", min_new_tokens=40, max_new_tokens=3)
        assert "Compiling" not in caplog.text
        jax.jit(lambda: 1)()
        assert "Compiling" in caplog.text  # So a compile would have been seen.
    assert sampled[0] != sampled[1]
    assert whole.startswith(short) and len(short) < len(whole)


def test_a_sampled_text_is_the_commands(model):
    flags = "--temperature", "3", "--top-p", "0.9", "--seed", "5", "--max-new-tokens", "200"
    printed, _ = tpuframe("generate", BASE, "--text", "stone", *flags, *FORMAT)
    assert printed == model("stone", temperature=3, top_p=0.9, seed=5, max_new_tokens=200) + "\n"


@pytest.mark.slow
def test_scores_and_vectors_are_the_commands_and_compile_once(model, tmp_path, caplog):
    records = RECORDS[:2]
    texts, targets = ([x[name] for x in records] for name in ("input", "target"))
    (file := tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, records)))
    printed, _ = tpuframe("score", BASE, file, *FORMAT)
    expected = [json.loads(line)["log_prob"] for line in printed.splitlines()]
    assert model.score(texts, targets) == model.score(records) == pytest.approx(expected, rel=1e-5)

    tpuframe("embed", BASE, file, "--out", out := tmp_path / "out.jsonl", *FORMAT)
    expected = [json.loads(line)["embedding"] for line in out.read_text().splitlines()]
    np.testing.assert_allclose(model.embed(iter(texts)), expected, atol=1e-5)

    caplog.clear()
    with jax.log_compiles():
        longer = ["river " * 64, "stone"]
        model.score(longer, longer), model.embed(longer)
    assert "Compiling" not in caplog.text


@pytest.mark.slow
def test_an_embedder_gives_its_own_vectors_and_compiles_once(caplog):
    model = pipeline(EMBEDDER, overrides=MACHINE)
    assert np.linalg.norm(model.embed("a")) == pytest.approx(1, abs=1e-5)
    with jax.log_compiles():
        model.embed("a" * 64)
    assert "Compiling" not in caplog.text


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model(["a", None]), r"inputs\[1\] is None; give a text"),
        (lambda model: model(3), r"inputs\[0\] is 3; give a text"),
        (lambda model: model({"inpt": "a"}), "no field 'input'"),
        (lambda model: model("a", num_beams=2), "num_beams: unknown key"),
        (lambda model: model("a", beams=2, top_p=0.5), "cannot be used with"),
        (lambda model: model("a", seed=-1), "seed: expected"),
        (lambda model: model.score(["a", "b"], "c"), "2 inputs and 1 targets"),
        (lambda model: model.score("a"), "has no target"),
        (lambda model: model.embed("a", pool="max"), "pool"),
    ],
)
def test_a_bad_call_is_explained(model, call, message):
    with pytest.raises(UserError, match=message):
        call(model)


def test_no_inputs_give_no_outputs(model):
    assert model([]) == model.score([], []) == []


@pytest.mark.slow
def test_a_second_command_compiles_nothing_and_a_spoilt_program_is_replaced(tmp_path):
    unset = ("JAX_COMPILATION_CACHE_DIR", "JAX_PERSISTENT_CACHE", "JAX_NUM_CPU_DEVICES")
    env = {name: x for name, x in os.environ.items() if not name.startswith(unset)}
    env |= {"XDG_CACHE_HOME": str(tmp_path), "JAX_EXPLAIN_CACHE_MISSES": "1"}

    def compiled(*words):
        command = [sys.executable, "-m", "tpuframe", "generate", BASE, *words, *MACHINE]
        done = subprocess.run(command, env=env, capture_output=True, text=True, check=True)
        return done.stderr.count("PERSISTENT COMPILATION CACHE MISS")

    assert compiled("--text", "river") > 2
    (entry,) = tmp_path.glob("tpuframe/compiled/jit_empty_slots*-cache")
    entry.write_bytes(entry.read_bytes()[:100])
    assert compiled("--text", "stone " * 50, "--temperature", "0.5") == 1
    assert entry.stat().st_size > 100
