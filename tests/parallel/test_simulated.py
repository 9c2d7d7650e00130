"""The order of devices in a simulated pod."""

import collections

import pytest

from tpuframe import TPUConfig
from tpuframe.parallel.chips import CHIPS
from tpuframe.parallel.mesh import simulated_grid


class Device:
    def __init__(self, number, process_index):
        self.id, self.process_index = number, process_index


def hosts_in_order(tpu, processes):
    count = tpu.devices_per_slice * tpu.num_slices
    devices = [Device(n, n * processes // count) for n in range(count)]
    grid = simulated_grid(tpu, {"data": count, "fsdp": 1, "tensor": 1}, devices)
    assert sorted(device.id for device in grid.flat) == list(range(count))
    return [device.process_index for device in grid.flat]


def test_the_hosts_of_a_v5e_4x4_interleave():
    tpu = TPUConfig(tpu_version="v5e", pod_topology="4x4", simulate=True)
    assert hosts_in_order(tpu, 4)[:8] == [0, 0, 1, 1, 1, 1, 0, 2]


@pytest.mark.parametrize("name", CHIPS)
def test_every_slice_is_ordered_and_stays_whole(name):
    for shape in CHIPS[name].small_slices[:4]:
        topology = "x".join(map(str, shape))
        tpu = TPUConfig(tpu_version=name, pod_topology=topology, num_slices=2, simulate=True)
        hosts = hosts_in_order(tpu, 2)
        assert collections.Counter(hosts[: len(hosts) // 2]) == {0: tpu.devices_per_slice}
