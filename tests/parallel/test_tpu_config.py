import os
import subprocess
import sys
from types import SimpleNamespace

import jax
import pytest

from tpuframe import TPUConfig, create_mesh
from tpuframe.errors import ConfigError, RunError
from tpuframe.parallel import devices, pod


@pytest.mark.parametrize(
    ("name", "version", "topology", "device_count", "hosts"),
    [
        ("v2-8", "v2", (2, 2), 8, 1),
        ("v3-32", "v3", (4, 4), 32, 4),
        ("v4-32", "v4", (2, 2, 4), 16, 4),
        ("v5litepod-8", "v5e", (2, 4), 8, 1),
        ("v5litepod-16", "v5e", (4, 4), 16, 4),
        ("v5p-256", "v5p", (4, 4, 8), 128, 32),
        ("v5p-1024", "v5p", (8, 8, 8), 512, 128),
        ("v6e-256", "v6e", (16, 16), 256, 64),
        ("tpu7x-8", "v7x", (2, 2, 1), 8, 1),
    ],
)
def test_accelerator_types(name, version, topology, device_count, hosts):
    tpu = TPUConfig.from_accelerator_type(name)
    assert (tpu.tpu_version, tpu.topology, tpu.accelerator_type) == (version, topology, name)
    assert (tpu.devices_per_slice, tpu.hosts_per_slice) == (device_count, hosts)
    assert tpu.enable_pod_coordination == (hosts > 1)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tpu_version": "v4", "num_cores": 16, "pod_topology": "2x2x4"}, "has 32 cores"),
        ({"tpu_version": "v5e", "pod_topology": "4x4x4"}, "v5e has no 4x4x4 slice"),
        ({"tpu_version": "v4", "num_cores": 9}, "no v4 slice has 9 cores"),
        ({"tpu_version": "v5e", "num_cores": 16, "pod_topology": "single"}, "4 hosts"),
        ({"pod_topology": "4x4"}, "tpu.tpu_version"),
        ({"pod_topology": "big"}, "a shape in chips"),
        ({"xla_optimization_level": "experimental"}, "experimental_features"),
    ],
)
def test_fields_are_checked_against_each_other(fields, message):
    with pytest.raises(ConfigError, match=message):
        TPUConfig(**fields)


def fake_v5e(columns, rows, slices=1):
    return [
        SimpleNamespace(
            platform="tpu",
            device_kind="TPU v5 lite",
            coords=(x, y, 0),
            slice_index=s,
            process_index=s,
        )
        for s in range(slices)
        for x in range(columns)
        for y in range(rows)
    ]


@pytest.mark.parametrize(
    ("fields", "found", "message"),
    [
        ({"tpu_version": "v4"}, (2, 4), "tpu.tpu_version: is v4, but JAX found TPU v5 lite"),
        ({"num_cores": 16}, (2, 4), "asks for 16 cores a slice, but JAX found 8"),
        ({"tpu_version": "v5e", "pod_topology": "4x4"}, (2, 8), "JAX found 2x8"),
        ({}, (2, 2, 2), "tpu.num_slices: is 1, but JAX found 2"),
    ],
)
def test_fields_are_checked_against_the_devices_found(fields, found, message):
    devices.check_devices(TPUConfig(tpu_version="v5e", pod_topology="2x4"), fake_v5e(4, 2))
    with pytest.raises(ConfigError, match=message):
        devices.check_devices(TPUConfig(**fields), fake_v5e(*found))


def test_a_tpu_that_is_not_there_is_an_error_unless_simulated(monkeypatch):
    monkeypatch.setattr(pod, "attached_tpu_chips", lambda: 0)
    with pytest.raises(ConfigError, match="no TPU; set tpu.simulate=true"):
        create_mesh(TPUConfig(tpu_version="v4", num_cores=8))
    assert create_mesh(TPUConfig(tpu_version="v4", num_cores=8, simulate=True)).size == 4


def test_a_busy_tpu_does_not_become_a_cpu_run(monkeypatch):
    def busy(platform=None):
        if platform == "tpu":
            raise RuntimeError("The TPU is already in use by process 7")
        return jax.local_devices()

    fake_jax = SimpleNamespace(devices=busy, config=SimpleNamespace(jax_platforms=None))
    monkeypatch.setattr(pod, "attached_tpu_chips", lambda: 4)
    monkeypatch.setattr(devices, "jax", fake_jax)
    with pytest.raises(RunError, match="already in use by process 7"):
        devices.find_devices(TPUConfig())


def test_a_fresh_process_simulates_any_slice():
    program = (
        "from tpuframe import TPUConfig, create_mesh;"
        "tpu = TPUConfig(tpu_version='v5e', pod_topology='4x4', num_slices=2, simulate=True);"
        "print(*create_mesh(tpu, {'fsdp': 4}).shape.values())"
    )
    environment = {k: v for k, v in os.environ.items() if k != "JAX_NUM_CPU_DEVICES"}
    output = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert output.split() == ["8", "4", "1"]
