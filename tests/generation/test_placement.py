"""Where the weights lie during generation, and the sizes that a TPU compiles."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from tests.models.t5.tiny_checkpoints import make_tensors, write_checkpoint
from tpuframe import create_mesh, load_pretrained
from tpuframe.generation.batching import ShapeBuckets
from tpuframe.generation.placement import place_for_generation
from tpuframe.generation.search import Search
from tpuframe.layers import Execution
from tpuframe.models.t5 import T5Config
from tpuframe.parallel.chips import CHIPS
from tpuframe.parallel.sharding import bytes_per_device
from tpuframe.plan.absent import slice_mesh
from tpuframe.tasks.text.task import TextTask
from tpuframe.training.weights import ModelLayout

BFLOAT16 = Execution(dtype=jnp.bfloat16)


@pytest.fixture(scope="module")
def shallow():
    """Makes the shapes of a model with 4 heads on a v5e slice."""

    def make(**sizes):
        config = T5Config.preset("t5-1.1-base", num_heads=4, **one_layer)
        layout = ModelLayout(
            TextTask(config, "local", BFLOAT16).build, slice_mesh(CHIPS["v5e"], **sizes)
        )
        return layout.merge(layout.shapes)

    one_layer = {"num_encoder_layers": 1, "num_decoder_layers": 1}
    return make


def mesh_sizes(model):
    shape = model.embedding.table.get_value().sharding.mesh.shape
    return shape["data"], shape["fsdp"], shape["tensor"]


def test_weights_are_whole_if_they_fit_and_otherwise_split_by_heads(shallow):
    model = shallow(fsdp=16)
    whole = bytes_per_device(nnx.state(place_for_generation(model)))
    assert whole == pytest.approx(2 * model.config.num_parameters, rel=1e-3)

    def sizes(free_copies, **options):
        hbm_bytes = bytes_per_device(nnx.state(model)) + round(free_copies * whole)
        chip = dataclasses.replace(CHIPS["v5e"], hbm_bytes=hbm_bytes)
        return mesh_sizes(place_for_generation(model, chip=chip, **options))

    assert sizes(2.05) == (16, 1, 1)
    assert sizes(2.05, beside=nnx.state(model)) == (4, 1, 4)
    assert sizes(1.9) == (4, 1, 4)
    assert sizes(0.3) == (2, 1, 8)
    assert sizes(0.01) == (1, 1, 16)


def test_a_tensor_axis_stays_unless_it_is_given_up(shallow):
    model = shallow(data=2, fsdp=2, tensor=2)
    placed = place_for_generation(model)
    assert mesh_sizes(placed) == (4, 1, 2) and place_for_generation(placed) is placed
    assert mesh_sizes(place_for_generation(model, keeps_tensor=False)) == (8, 1, 1)


def test_weights_move_between_devices_and_the_originals_stay(tmp_path, capfd):
    folder = write_checkpoint(tmp_path, make_tensors(seed=0))
    model = load_pretrained(folder, mesh=create_mesh(axes={"fsdp": 8}), execution=BFLOAT16)
    too_small = dataclasses.replace(CHIPS["v5e"], hbm_bytes=1)
    with jax.transfer_guard_host_to_device("disallow_explicit"):
        placed = place_for_generation(model, chip=too_small)
    assert mesh_sizes(placed) == (2, 1, 4) and mesh_sizes(model) == (1, 8, 1)
    assert "rematerialization" not in capfd.readouterr().err
    table = np.asarray(model.embedding.table[...])
    np.testing.assert_array_equal(placed.embedding.table[...], table.astype(jnp.bfloat16))
    assert table.dtype == placed.decoder.relative_bias[...].dtype == np.float32


@pytest.mark.parametrize(("is_long_job", "expected"), [(False, {1024}), (True, {128, 512, 1024})])
def test_a_tpu_compiles_for_few_sizes(is_long_job, expected):
    search = Search(256, start_id=0, stop_ids=(1,), beams=4)
    buckets = ShapeBuckets(search, longest_input=900, is_long_job=is_long_job, is_tpu=True)
    lengths = range(1, 901)
    assert all(buckets.encoder_length(n) == buckets.memory_length(n) >= n for n in lengths)
    assert set(map(buckets.memory_length, lengths)) == expected
    assert {buckets.cache_length(n, 128) for n in range(256)} == {256}


def test_a_cpu_pads_no_further_than_a_long_job_needs():
    search = Search(256, start_id=0, stop_ids=(1,))
    for longest in range(1, 700, 7):
        buckets = ShapeBuckets(search, longest, is_long_job=True, is_tpu=False, is_one_cpu=True)
        for length in map(buckets.encoder_length, range(1, longest + 1)):
            assert length <= buckets.memory_length(length) <= 1.25 * longest + 1
    caches = [buckets.cache_length(longest_output, 16) for longest_output in (0, 8, 9, 31, 32)]
    assert caches == [16, 16, 32, 32, 64]
