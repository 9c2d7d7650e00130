"""What the chunked loss and the embedding send between devices, counted for a v5e slice."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec

from tests.lowering.support import lower_step
from tpuframe.layers import Embed, LayerConfig
from tpuframe.models.t5.config import T5Config
from tpuframe.parallel.chips import CHIPS
from tpuframe.plan.absent import lower_for_tpu, slice_mesh
from tpuframe.plan.counts import count
from tpuframe.tasks.text.config import TextRunConfig

SHALLOW = """model.num_encoder_layers=1 model.num_decoder_layers=1 model.vocab_size=8192
    model.spec=local model.dropout_rate=0 tpu.batch_size_per_core=2 tpu.mixed_precision=true
    tpu.memory_optimization=custom memory.remat=none"""


def assert_chunks_cost_no_traffic(overrides):
    whole, chunked = (
        count(lower_step("v5e", f"{SHALLOW} {overrides} memory.loss_chunks={chunks}").lowered)
        for chunks in (0, 8)
    )
    assert chunked.collective_bytes < 1.02 * whole.collective_bytes
    # Chunks compute their logits twice, which shows that the setting took effect.
    assert sum(chunked.flops.values()) > sum(whole.flops.values())


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "overrides",
    [
        "mesh.data=8 tpu.gradient_compression=true",
        "mesh.fsdp=2 mesh.tensor=2 model.tie_embeddings=true train.microbatches=2",
    ],
)
def test_chunks_add_under_two_percent_to_the_collectives(overrides):
    assert_chunks_cost_no_traffic(overrides)


@pytest.mark.slow
def test_a_frozen_head_is_gathered_once_and_gets_no_gradient(monkeypatch):
    shape = {"num_encoder_layers": 1, "num_decoder_layers": 1, "vocab_size": 8192}
    source = type("Source", (), {"config": T5Config.preset("tiny", **shape), "guessed": ()})
    monkeypatch.setattr(TextRunConfig, "open_pretrained", lambda self: source)
    assert_chunks_cost_no_traffic("mesh.fsdp=8 model.pretrained=tiny lora.rank=2")


def test_no_device_builds_a_whole_table_for_a_few_tokens():
    mesh, vocab_size, width = slice_mesh(CHIPS["v5e"], fsdp=8), 8192, 64
    embed = nnx.eval_shape(lambda: Embed(LayerConfig(width, 8, 8, 1), vocab_size, rngs=nnx.Rngs(0)))
    columns, rows = (NamedSharding(mesh, PartitionSpec(*x)) for x in ([None, "fsdp"], ["fsdp"]))
    embed = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=columns), embed)
    ids = jax.ShapeDtypeStruct((8, 16), jnp.int32, sharding=rows)
    gradient = jax.grad(lambda embed, ids: jnp.square(embed(ids)).sum())
    counts = count(lower_for_tpu(mesh, jax.jit(gradient, out_shardings=columns), embed, ids))
    table_bytes = 4 * vocab_size * width
    assert counts.largest_arrays(1)[0].bytes == table_bytes / 8
    assert counts.collective_bytes < table_bytes / 100
