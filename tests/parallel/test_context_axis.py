"""Where the `context` axis lies on a slice, which hosts read its rows, and when `auto` uses it."""

import dataclasses
import itertools
from concurrent.futures import Future

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec

from tpuframe import TPUConfig, create_mesh
from tpuframe.errors import ConfigError, UserError
from tpuframe.layers.positions import segment_positions
from tpuframe.parallel import readers
from tpuframe.parallel.chips import CHIPS
from tpuframe.parallel.mesh import arrange_mesh, with_standard_axes
from tpuframe.parallel.mesh_config import ALL_AXES, MeshConfig
from tpuframe.parallel.sharding import partition_spec
from tpuframe.plan.absent import AbsentDevice, absent_devices
from tpuframe.run import load_config
from tpuframe.training.agreement import Offer, agreed_shape
from tpuframe.training.prefetch import place_batch


@pytest.mark.parametrize(
    ("chip", "sides", "context", "tensor"),
    [
        ("v5e", (2, 4), 8, 1),
        ("v5e", (2, 4), 2, 2),
        ("v5e", (8, 8), 64, 1),
        ("v5e", (8, 8), 8, 2),
        ("v5e", (16, 16), 32, 8),
        ("v5e", (16, 16), 16, 4),
        ("v6e", (4, 8), 4, 1),
        ("v5p", (4, 4, 4), 64, 1),
        ("v5p", (4, 4, 4), 4, 4),
        ("v7x", (2, 2, 4), 32, 1),
    ],
)
def test_each_step_of_a_ring_crosses_one_link(chip, sides, context, tensor):
    devices = absent_devices(CHIPS[chip], int(np.prod(sides)) * CHIPS[chip].devices)
    mesh = arrange_mesh(TPUConfig(), MeshConfig(fsdp=1, tensor=tensor, context=context), devices)
    assert mesh.axis_names == ALL_AXES and set(mesh.devices.flat) == set(devices)
    wraps = sides in [(16, 16), (4, 4, 4)]

    def links(a, b):
        distances = np.abs(np.subtract(a.coords, b.coords))[: len(sides)]
        return (np.minimum(distances, sides - distances) if wraps else distances).sum()

    for ring in mesh.devices.swapaxes(2, 3).reshape(-1, context):
        assert max(links(a, b) for a, b in itertools.pairwise([*ring, ring[0]])) == 1
    for group in mesh.devices.reshape(-1, tensor):
        assert all(links(a, b) <= 2 for a, b in itertools.pairwise(group))


def test_a_ring_stays_within_its_slice():
    @dataclasses.dataclass(frozen=True)
    class InSlice(AbsentDevice):
        slice_index: int = 0

    one = absent_devices(CHIPS["v5e"], 8)
    devices = [
        InSlice(**vars(x) | {"id": x.id + 8 * n}, slice_index=n) for x in one for n in (0, 1)
    ]
    tpu = TPUConfig(tpu_version="v5e", pod_topology="2x4", num_slices=2)
    grid = arrange_mesh(tpu, MeshConfig(context=4), devices).devices
    assert [{x.slice_index for x in replica.flat} for replica in grid] == [{0}, {0}, {1}, {1}]


def test_a_mesh_has_the_axis_only_if_it_splits_something():
    assert dict(create_mesh(axes={"context": 1}).shape) == {"data": 8, "fsdp": 1, "tensor": 1}
    theirs = with_standard_axes(jax.make_mesh((4, 2), ("context", "data")))
    assert dict(theirs.shape) == {"data": 2, "fsdp": 1, "context": 4, "tensor": 1}
    assert "context" not in with_standard_axes(jax.make_mesh((1, 8), ("context", "data"))).shape


def test_weights_are_split_over_a_ring_where_it_divides_them():
    mesh = create_mesh(axes={"fsdp": 2, "context": 4})
    assert partition_spec(["embed"], [64], mesh) == PartitionSpec(("fsdp", "context"))
    assert partition_spec(["embed"], [6], mesh) == PartitionSpec("fsdp")


def test_a_device_gets_only_its_share_of_a_row():
    ids = np.arange(4 * 12, dtype=np.int32).reshape(4, 12)
    batch = {"ids": ids, "odd": ids[:, :5], "labels": ids[:, 0]}
    placed = place_batch(batch, create_mesh(axes={"context": 4}))
    shapes = {name: x.addressable_data(0).shape for name, x in placed.items()}
    assert shapes == {"ids": (2, 3), "odd": (2, 5), "labels": (2,)}
    jax.tree.map(np.testing.assert_array_equal, placed, batch)


@pytest.mark.parametrize(
    ("hosts", "expected"),
    [
        ([[0, 1, 2, 3]], [(0, 1)] * 4),
        ([[0, 0], [1, 1]], [(0, 2), (1, 2)]),
        ([[1, 3], [0, 2], [1, 3], [0, 2]], [(0, 2), (1, 2), (0, 2), (1, 2)]),
        ([[0, 0], [0, 1], [1, 1]], [(0, 1)] * 2),
    ],
)
def test_hosts_that_share_rows_read_the_same_part(hosts, expected, monkeypatch):
    """`hosts` is [data, context]."""
    flat = enumerate(np.ravel(hosts).tolist())
    devices = [AbsentDevice(i, "cpu", 1, "cpu", process_index=host) for i, host in flat]
    mesh = Mesh(np.array(devices).reshape(len(hosts), 1, -1, 1), ALL_AXES)
    for host, reader in enumerate(expected):
        monkeypatch.setattr(jax, "process_index", lambda host=host: host)
        assert readers.row_reader(mesh) == reader


def test_hosts_that_share_rows_but_read_different_ones_are_refused():
    read = Future()
    read.set_result(Offer([True], lambda _: None, "", None))
    assert agreed_shape(read, np.array([[9, 1, 0, 5], [9, 1, 0, 5], [9, 1, 1, 6]]), False) == 0
    with pytest.raises(UserError, match="row_reader"):
        agreed_shape(read, np.array([[9, 1, 0, 5], [9, 1, 0, 6]]), False)


def test_positions_in_split_rows():
    rng, length = np.random.default_rng(0), 29
    ids = np.cumsum(rng.random((64, length)) < rng.random((64, 1)) / 3, axis=1) + 1
    ids *= rng.random((64, length)) < 1.3 * rng.random((64, 1))  # Padding may lie anywhere.
    with jax.set_mesh(create_mesh(axes={"context": 8})):
        found = jax.jit(segment_positions, static_argnums=1)(ids, length)
    np.testing.assert_array_equal(found, jax.jit(segment_positions, static_argnums=1)(ids, length))


@pytest.mark.parametrize(
    ("overrides", "context"),
    [
        ("data.input_length=8192 train.global_batch_size=8", 1),
        ("data.input_length=8192 train.global_batch_size=2 mesh.tensor=1", 4),
        ("data.input_length=65536 train.global_batch_size=1", 8),
        ("data.input_length=65536 train.global_batch_size=8 train.microbatches=8", 8),
        ("data.input_length=512 train.global_batch_size=2 model.spec=fused_softmax", 1),
    ],
)
@pytest.mark.parametrize("chip", [CHIPS["v5e"], None], ids=["v5e", "cpu"])
def test_auto_splits_rows_that_are_fewer_than_the_devices(overrides, context, chip):
    assert load_config("t5_1_1_base", overrides.split()).placed(8, chip).mesh.context == context


def test_auto_splits_rows_that_are_too_long_for_the_kernels():
    overrides = "data.input_length=300000", "train.global_batch_size=4"
    assert load_config("t5_1_1_small", overrides).placed(4, CHIPS["v5p"]).mesh.context == 2


@pytest.mark.parametrize(
    ("config", "words", "message"),
    [
        ("quickstart", ["model.spec=fused_softmax"], "model.spec: fused_softmax needs whole rows"),
        ("recommender", [], "mesh.context: splits long rows of text"),
        ("quickstart", ["tpu.simulate=true", "tpu.num_cores=3"], "context=2 .* must multiply"),
    ],
)
def test_what_cannot_be_split_is_refused(config, words, message):
    with pytest.raises(ConfigError, match=message):
        load_config(config, ["mesh.context=2", *words])
