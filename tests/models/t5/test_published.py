"""Published models against figures from transformers, which published.json holds."""

import functools
import json
import pathlib

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from tpuframe.data import load_tokenizer
from tpuframe.func import global_norm
from tpuframe.layers import Execution
from tpuframe.models.t5 import GenerationConfig, generate, load_pretrained
from tpuframe.tasks.text.task import TextTask

pytestmark = [pytest.mark.slow, pytest.mark.hub]

PUBLISHED = json.loads(pathlib.Path(__file__).with_name("published.json").read_text())
QUICK_COMPILE = {"xla_backend_optimization_level": 1}


@pytest.fixture(scope="module", params=["google-t5/t5-small", "google/flan-t5-small"])
def name(request):
    try:
        for file in ("config.json", "spiece.model", "model.safetensors"):
            huggingface_hub.hf_hub_download(request.param, file)
    except Exception as error:
        pytest.skip(f"the hub is out of reach: {type(error).__name__}")
    return request.param


@pytest.fixture(scope="module")
def model(name):
    return load_pretrained(name)


def padded(ids, length):
    return np.pad(ids, (0, length - len(ids)))[None]


def test_token_ids(name):
    tokenizer = load_tokenizer(name)
    for case in PUBLISHED[name]:
        for side in ("input", "target"):
            assert [*tokenizer.encode(case[side], sentinels=True), 1] == case[f"{side}_ids"]


@pytest.mark.parametrize(
    "spec",
    [
        pytest.param("local", marks=pytest.mark.exhaustive),
        pytest.param("fused_softmax", marks=pytest.mark.exhaustive),
        "flash",
    ],
)
def test_loss_logits_and_gradients(name, model, spec):
    # Scanned layers compile several times faster.
    task = TextTask(model.config, spec, Execution(scan_layers=True))
    graph = nnx.graphdef(nnx.eval_shape(lambda: task.build(nnx.Rngs(0))))

    def loss(state, inputs, targets):
        logits = nnx.merge(graph, state)(inputs, jnp.pad(targets[:, :-1], [(0, 0), (1, 0)]))
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, targets)
        return losses.mean(where=targets != 0), logits[0, jnp.arange(16), targets[0]]

    @functools.partial(jax.jit, compiler_options=QUICK_COMPILE)
    def figures(*arguments):
        results, grads = jax.value_and_grad(loss, has_aux=True)(*arguments)
        tables = (grads[stack]["relative_bias"] for stack in ("encoder", "decoder"))
        return *results, [global_norm(part) for part in (grads, *tables)]

    for case in PUBLISHED[name]:
        ids = padded(case["input_ids"], 232), padded(case["target_ids"], 16)
        mean_loss, logits, norms = figures(nnx.state(model), *ids)
        assert mean_loss == pytest.approx(case["mean_loss"], abs=1e-3)
        expected = case["target_logits"]
        np.testing.assert_allclose(logits[: len(expected)], expected, atol=1e-3, rtol=0)
        keys = "grad_norm", "encoder_bias_grad_norm", "decoder_bias_grad_norm"
        np.testing.assert_allclose(norms, [case[key] for key in keys], rtol=1e-3)


@pytest.mark.parametrize(
    ("beams", "key"),
    [pytest.param(1, "greedy_ids", marks=pytest.mark.exhaustive), (4, "beam4_ids")],
)
def test_generated_ids(name, model, beams, key):
    inputs = [case["input_ids"] for case in PUBLISHED[name]]
    config = GenerationConfig(beams=beams, max_new_tokens=32)
    found = generate(model, inputs, config, compiler_options=QUICK_COMPILE)
    assert found == [case[key] for case in PUBLISHED[name]]
