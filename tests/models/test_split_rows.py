"""Every family computes the same with its rows split over devices as on one device."""

import functools

import jax
import numpy as np
import pytest
from flax import nnx

from tests.kernels.attention_reference import random_segments
from tpuframe import TPUConfig, generate
from tpuframe.generation import scoring
from tpuframe.generation.decoding import GenerationConfig
from tpuframe.generation.placement import place_for_generation
from tpuframe.layers import Execution
from tpuframe.layers.lora import LoraConfig
from tpuframe.models.config import ModelConfig
from tpuframe.parallel.mesh import arrange_mesh
from tpuframe.parallel.mesh_config import MeshConfig
from tpuframe.tasks.text.task import TextTask
from tpuframe.training.prefetch import place_batch
from tpuframe.training.weights import ModelLayout

pytestmark = pytest.mark.slow

FAST = {"xla_backend_optimization_level": 0}
SMALL = {"d_model": 16, "d_ff": 16, "d_kv": 4, "num_heads": 2, "vocab_size": 32}
SMALL |= {"num_encoder_layers": 2, "num_decoder_layers": 2, "dropout_rate": 0.1}
BIAS = {"relative_buckets": 8, "relative_max_distance": 6}
GEMMA = {"num_kv_heads": 1, "sliding_window": 5, "attention_dropout_rate": 0.1}
GEMMA |= {"layer_types": ["sliding", "full"]}
FAMILIES = {
    "t5": {"preset": "tiny", **BIAS},
    "umt5": {"preset": "umt5-small", **BIAS},
    "t5gemma": {"preset": "t5gemma-s-s", **GEMMA},
    "t5gemma2": {"preset": "t5gemma-2-270m-270m", **GEMMA, "eoi_token_id": 31},
}


def mesh_of(data=1, fsdp=1, tensor=1, context=1):
    devices = jax.devices()[: data * fsdp * tensor * context]
    return arrange_mesh(TPUConfig(), MeshConfig(data, fsdp, tensor, context=context), devices)


def task_of(family, **options):
    return TextTask(ModelConfig.from_mapping(SMALL | FAMILIES[family]).architecture(), **options)


def model_on(mesh, task):
    layout, rng = ModelLayout(task.build, mesh), np.random.default_rng(0)
    weights = {
        name: jax.device_put(rng.normal(0, 0.4, x.shape).astype(x.dtype), x.sharding)
        for name, x in layout.shapes.items()
    }
    return layout.merge(weights)


def loss_and_gradients(mesh, task):
    rng = np.random.default_rng(1)
    inputs, targets = random_segments(rng, 2, 40), random_segments(rng, 2, 22)
    batch = {"input_segment_ids": inputs, "decoder_segment_ids": targets}
    for name, like in (
        ("input_ids", inputs),
        ("decoder_input_ids", targets),
        ("target_ids", targets),
    ):
        batch[name] = rng.integers(2, 32, like.shape, np.int32)
    graph, state = nnx.split(model_on(mesh, task))

    def mean_loss(state, batch):
        total, weight, _ = task.loss(nnx.merge(graph, state), batch, jax.random.key(3))
        return total / weight

    with jax.set_mesh(mesh):
        differentiate = jax.jit(jax.value_and_grad(mean_loss), compiler_options=FAST)
        return jax.device_get(jax.tree.leaves(differentiate(state, place_batch(batch, mesh))))


@functools.cache
def on_one_device(family, rank):
    return loss_and_gradients(mesh_of(), task_of(family, lora=LoraConfig(rank=rank)))


FRUGAL = {"execution": Execution(remat="attention", scan_layers=True), "loss_chunks": 3}
SETTINGS = {
    "2 beside tensor and data": ({"context": 2, "tensor": 2, "data": 2}, FRUGAL),
    "3 beside fsdp": ({"context": 3, "fsdp": 2}, {"loss_chunks": 2}),
    "4": ({"context": 4}, {"execution": Execution(remat="minimal")}),
}
IN_EVERY_RUN = [("t5", "2 beside tensor and data")]


@pytest.mark.parametrize(
    ("family", "setting", "spec", "rank"),
    [
        *((*pair, "local", None) for pair in IN_EVERY_RUN),
        *(
            pytest.param(family, setting, "local", None, marks=pytest.mark.exhaustive)
            for family in FAMILIES
            for setting in SETTINGS
            if (family, setting) not in IN_EVERY_RUN
        ),
        pytest.param("t5", "2 beside tensor and data", "flash", 2, marks=pytest.mark.exhaustive),
    ],
)
def test_the_loss_and_all_gradients_with_dropout(family, setting, spec, rank, always_ring):
    axes, options = SETTINGS[setting]
    task = task_of(family, spec=spec, lora=LoraConfig(rank=rank), **options)
    found = loss_and_gradients(mesh_of(**axes), task)
    for got, want in zip(found, on_one_device(family, rank), strict=True):
        np.testing.assert_allclose(got, want, atol=2e-5 * max(1, np.abs(want).max()))


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["t5", "t5gemma2"])
def test_generation_scores_and_embeddings(family, always_ring):
    rng = np.random.default_rng(2)
    inputs = [rng.integers(2, 32, n) for n in (70, 9, 33)]

    def results(mesh):
        model = place_for_generation(model_on(mesh, task_of(family)))
        assert all(x.is_fully_replicated for x in jax.tree.leaves(nnx.state(model)))
        config = GenerationConfig(beams=2, max_new_tokens=5)
        return (
            generate(model, inputs, config, batch_size=2, compiler_options=FAST),
            scoring.target_log_probs(model, [(x, x[:7]) for x in inputs], 4, FAST),
            scoring.embeddings(model, inputs, "mean", 4, FAST),
        )

    (outputs, *numbers), (expected, *expected_numbers) = map(
        results, (mesh_of(data=2, context=3), mesh_of())
    )
    assert outputs == expected
    for got, want in zip(numbers, expected_numbers, strict=True):
        np.testing.assert_allclose(got, want, atol=1e-4)
