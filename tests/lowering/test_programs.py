"""A sharded train step and decode loop, lowered for each generation."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec

from tests.generation.support import one_batch
from tests.lowering.digests import train_step
from tests.lowering.support import (
    FLASH_GENERATIONS,
    FLASH_KERNELS,
    GENERATIONS,
    kernel_names,
    lower,
    tpu_mesh,
)
from tpuframe.layers import Execution
from tpuframe.models.t5 import T5, GenerationConfig, T5Config

SEARCHES = {"greedy": {}, "beams": {"beams": 2}, "sampled": {"top_k": 8, "top_p": 0.9}}


@pytest.mark.parametrize("generation", GENERATIONS)
def test_the_train_step_lowers_with_the_attention_that_suits_the_chip(generation):
    step = train_step(generation)
    has_flash = generation in FLASH_GENERATIONS
    assert step.attention == ("flash" if has_flash else "local")
    assert kernel_names(step.lowered) == (FLASH_KERNELS if has_flash else set())
    assert "mhlo.num_partitions = 8" in step.lowered.as_text()


@pytest.mark.parametrize(
    ("generation", "search"),
    [*((generation, "greedy") for generation in GENERATIONS), ("v5e", "beams"), ("v5e", "sampled")],
)
def test_the_decode_loop_lowers(generation, search):
    mesh = tpu_mesh(generation, data=2, tensor=2)
    config = T5Config.preset(
        "tiny", d_kv=64, num_heads=2, num_encoder_layers=1, num_decoder_layers=1
    )

    def build():
        return T5(config, execution=Execution(dtype=jnp.bfloat16), rngs=nnx.Rngs(0))

    with jax.sharding.use_abstract_mesh(mesh):
        model = jax.eval_shape(build)
    rows = NamedSharding(mesh, PartitionSpec("data"))
    ids = jax.ShapeDtypeStruct((4, 32), jnp.int32, sharding=rows)
    lowered = lower(mesh, one_batch(GenerationConfig(**SEARCHES[search])), model, ids)

    encoder = {"flash_bias", "flash_forward"} if generation in FLASH_GENERATIONS else set()
    assert kernel_names(lowered) == encoder
    text = lowered.as_text()
    assert "stablehlo.while" in text and "mhlo.num_partitions = 4" in text
