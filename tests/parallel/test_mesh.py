import itertools

import jax
import pytest
from jax.sharding import AxisType, PartitionSpec

from tpuframe import TPUConfig, create_mesh
from tpuframe.errors import ConfigError, UserError
from tpuframe.parallel.mesh import arrange_mesh, with_standard_axes
from tpuframe.parallel.mesh_config import MeshConfig
from tpuframe.parallel.offline import offline_devices
from tpuframe.parallel.sharding import logical_axis_rules, partition_spec, spread
from tpuframe.run import load_config

XXL = "model.preset=t5-1.1-xxl tpu.memory_optimization=memory"


@pytest.mark.parametrize(
    ("axes", "shape"),
    [(None, (8, 1, 1)), ({"tensor": 2}, (4, 1, 2)), ({"data": 2}, (2, 4, 1))],
)
def test_spare_devices_go_to_data_then_fsdp(axes, shape):
    mesh = create_mesh(TPUConfig(), axes)
    assert (mesh.devices.shape, mesh.axis_types) == (shape, (AxisType.Auto,) * 3)


@pytest.mark.parametrize(
    ("overrides", "shape", "batch"),
    [
        ("v5e 8 model.preset=t5-1.1-base", (8, 1, 1), 128),
        ("v5e 8 model.preset=t5-1.1-large", (8, 1, 1), 128),
        ("v5e 8 model.preset=t5-1.1-base tpu.memory_optimization=speed", (8, 1, 1), 128),
        ("v5e 8 model.preset=t5-1.1-large mesh.fsdp=2", (4, 2, 1), 128),
        # A v5p chip holds XXL's bfloat16 weights whole, which saves gathering them for each pass.
        (f"v5p 2048 {XXL} tpu.batch_size_per_core=8", (1024, 1, 1), 16384),
        # With two rows a chip, activations are cheaper to send than weights.
        (f"v5p 2048 {XXL} train.global_batch_size=2048", (256, 1, 4), 2048),
        # No side of a weight divides by 192, so the data axis alone would not split the state.
        (f"v5p 384 {XXL} tpu.batch_size_per_core=8", (12, 16, 1), 3072),
        # Where no mesh fits, the state takes at most a quarter of HBM if it can.
        ("v5e 256 model.preset=t5-1.1-xxl", (8, 32, 1), 4096),
        ("v5e 16 model.preset=t5-1.1-xxl tpu.num_slices=2", (2, 16, 1), 512),
        ("v5e 8 model.preset=t5-1.1-base train.global_batch_size=2", (2, 1, 4), 2),
    ],
)
def test_auto_axes_follow_the_slice_its_memory_and_the_model(overrides, shape, batch):
    version, cores, *rest = overrides.split()
    named = [f"tpu.tpu_version={version}", f"tpu.num_cores={cores}", "tpu.simulate=true"]
    config = load_config("t5_1_1_base", named + rest)
    tpu = config.tpu
    placed = config.placed(tpu.devices_per_slice * tpu.num_slices, tpu.chip)
    assert (placed.mesh, placed.train.global_batch_size) == (MeshConfig(*shape, context=1), batch)


def test_only_data_may_cross_slices():
    tpu = TPUConfig(tpu_version="v5e", num_cores=4, num_slices=2, simulate=True)
    with pytest.raises(ConfigError, match="only data may cross the 2 slices"):
        create_mesh(tpu, {"fsdp": 8})


@pytest.mark.tpu_compiler
def test_the_mesh_follows_the_links_and_keeps_weights_within_a_slice():
    tpu = TPUConfig(tpu_version="v5e", pod_topology="4x4", num_slices=2)
    grid = arrange_mesh(tpu, MeshConfig(fsdp=4, tensor=4), offline_devices(tpu)).devices
    assert [{d.slice_index for d in replica.flat} for replica in grid] == [{0}, {1}]
    for row in grid.reshape(-1, 4):
        for a, b in itertools.pairwise(row):
            assert sum(abs(x - y) for x, y in zip(a.coords, b.coords, strict=True)) == 1


def test_a_users_explicit_mesh_keeps_its_devices():
    mesh = with_standard_axes(theirs := jax.make_mesh((2, 4), ("tensor", "data")))
    assert dict(mesh.shape) == {"data": 4, "fsdp": 1, "tensor": 2}
    assert (mesh.devices[:, 0, :] == theirs.devices.T).all()


def test_one_rule_splits_the_length():
    mesh, axes, shape = create_mesh(axes={"tensor": 2}), ("batch", "length", None), (8, 6, 4)
    assert partition_spec(axes, shape, mesh)[1] is None
    with logical_axis_rules({"length": "tensor"}, mesh):
        assert partition_spec(axes, shape, mesh)[1] == "tensor"
    theirs = with_standard_axes(jax.make_mesh((4, 2), ("data", "length")))
    assert partition_spec(axes, shape, theirs)[1] == "length"


def test_logical_axes():
    mesh = create_mesh(axes={"data": 2, "fsdp": 2, "tensor": 2})
    spec = partition_spec(("mlp", "embed"), (128, 64), mesh)
    assert spec == PartitionSpec("tensor", "fsdp")
    assert spread(spec, "data", (128, 64), mesh) == PartitionSpec(("tensor", "data"), "fsdp")
    assert partition_spec(("vocab", "embed"), (101, 64), mesh) == PartitionSpec(None, "fsdp")
    assert partition_spec(None, (101, 64), mesh) == PartitionSpec(None, "fsdp")
    with pytest.raises(UserError, match="Did you mean 'embed'"), logical_axis_rules({}, mesh):
        partition_spec(("embd",), (4,), mesh)
