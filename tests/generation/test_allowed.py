"""Constrained generation: the trie, and searches that keep to it."""

import json
import os
import subprocess

import jax
import numpy as np
import pytest

from tests.models.t5.tiny_checkpoints import byte_ids, reference_loss, write_checkpoint
from tests.tasks.text.test_fine_tuning import ONE_DEVICE, TENSORS, tpuframe
from tpuframe import load_pretrained, pipeline
from tpuframe.data.ragged import Ragged
from tpuframe.generation.decoding import GenerationConfig
from tpuframe.generation.inference import generate
from tpuframe.generation.trie import Trie, masked

PYTHON = os.environ.get("TPUFRAME_TRANSFORMERS_PYTHON")
EXACT = (*ONE_DEVICE, "tpu.mixed_precision=false")

IN_TRANSFORMERS = """
import json, sys, torch, transformers
folder, inputs, allowed, settings = json.load(sys.stdin)
model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
def next_ids(_, ids):
    start = ids.tolist()[1:]
    found = {x[len(start)] for x in allowed if x[: len(start)] == start and len(x) > len(start)}
    return sorted(found) or [0]
def output(ids, options):
    options |= {"max_new_tokens": 6, "use_cache": False, "prefix_allowed_tokens_fn": next_ids}
    found = model.generate(torch.tensor([ids]), **options)
    return found[0, 1:].tolist()
print(json.dumps([[output(ids, options) for ids in inputs] for options in settings]))
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    ids = {"decoder_start_token_id": 0, "pad_token_id": 0, "eos_token_id": 1}
    return write_checkpoint(tmp_path_factory.mktemp("model"), TENSORS, **ids)


def random_outputs(rng, count, ids):
    return [[*rng.choice(ids, rng.integers(1, 6)).tolist(), 1] for _ in range(count)]


@pytest.mark.parametrize(("count", "vocab_size"), [(1, 5), (40, 32), (300, 33), (4000, 70)])
def test_a_walk_through_the_trie_meets_exactly_the_ids_that_may_follow(count, vocab_size):
    outputs = random_outputs(np.random.default_rng(count), count, np.arange(2, vocab_size))
    following = {}
    for output in outputs:
        for length, token in enumerate(output):
            following.setdefault(tuple(output[:length]), set()).add(token)

    @jax.jit
    def walk(trie, padded):
        def step(node, token):
            mask = trie.mask(node)
            return trie.child(node, mask, token), masked(np.zeros(vocab_size, "f"), mask) == 0

        return jax.vmap(lambda ids: jax.lax.scan(step, 0, ids)[1])(padded)

    padded = np.array([x + [0] * (7 - len(x)) for x in outputs], np.int32)
    ragged = Ragged.from_lengths(np.concatenate(outputs), list(map(len, outputs)))
    found = np.asarray(walk(Trie.of(ragged, vocab_size), padded))
    for output, masks in zip(outputs, found, strict=True):
        for length in range(len(output) + 1):
            assert set(np.flatnonzero(masks[length])) == following.get(
                tuple(output[:length]), set()
            )


@pytest.mark.slow
@pytest.mark.skipif(not PYTHON, reason="set TPUFRAME_TRANSFORMERS_PYTHON")
def test_greedy_and_beam_search_equal_transformers(folder):
    rng, model = np.random.default_rng(0), load_pretrained(folder)
    # The root has many children, and some outputs share long beginnings.
    allowed = random_outputs(rng, 60, np.arange(3, 200)) + random_outputs(rng, 80, [7, 8, 9])
    inputs = random_outputs(rng, 12, np.arange(3, 200))
    settings = [(1, 1.0), (4, 1.0), (4, 0.0), (4, 2.0)]
    found = [
        generate(model, inputs, GenerationConfig(beams=n, length_penalty=x), allowed=allowed)
        for n, x in settings
    ]
    options = [{"num_beams": n, "length_penalty": x} for n, x in settings]
    request = json.dumps([str(folder), inputs, allowed, options])
    done = subprocess.run(
        [PYTHON, "-c", IN_TRANSFORMERS], input=request, capture_output=True, text=True, check=True
    )
    assert found == json.loads(done.stdout.splitlines()[-1])
    assert found[0] != found[1] != found[2]


@pytest.mark.slow
def test_the_command_writes_only_the_files_lines(folder, tmp_path):
    lines = ["yes", "yes, it is", "café"]
    (tmp_path / "allowed").write_bytes("\r\n".join([*lines, "", "yes"]).encode("utf-8-sig"))
    command = "generate", folder, "--text=ab", "--allowed", tmp_path / "allowed"
    devices = "tpu.simulate=true", "tpu.num_cores=2", "tpu.mixed_precision=false"
    found = json.loads(tpuframe(*command, "--beams=4", "--n-best=4", *devices)[0])
    # With more beams than texts, the search is exhaustive.
    scores = {
        x: -reference_loss(TENSORS, byte_ids("ab"), byte_ids(x)) / len(byte_ids(x)) for x in lines
    }
    assert found["outputs"] == sorted(lines, key=scores.get, reverse=True)
    assert found["scores"] == pytest.approx(sorted(scores.values(), reverse=True), abs=1e-4)

    sampled = tpuframe(*command, *["--text=ab"] * 30, "--temperature=50", *EXACT)[0]
    assert set(sampled.splitlines()) == set(lines)


def test_a_pipeline_gives_one_of_each_calls_own_texts(folder):
    model = pipeline(folder, overrides=EXACT)
    assert [model("ab", allowed=[x]) for x in ("red", "tan")] == ["red", "tan"]


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        (
            "--max-new-tokens=3",
            "generate.max_new_tokens: is 3, but the longest allowed output has 4",
        ),
        ("--min-new-tokens=9", "generate.min_new_tokens: could rule out every allowed output"),
    ],
)
def test_settings_that_could_leave_the_list_are_refused(folder, tmp_path, flag, message):
    (tmp_path / "allowed.txt").write_text("yes\nno\n")
    command = "generate", folder, "--text=ab", "--allowed", tmp_path / "allowed.txt"
    assert message in tpuframe(*command, flag, *EXACT, status=2)[1]
