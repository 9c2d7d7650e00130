"""How a host joins its pod."""

import types

import jax
import pytest

from tpuframe import TPUConfig
from tpuframe.parallel import pod


@pytest.mark.parametrize(
    ("chips", "given", "expected"), [(4, "", 300), (0, "", 15), (4, "900", 900)]
)
def test_the_heartbeat_limit_suits_the_devices(monkeypatch, chips, given, expected):
    asked, alone = {}, types.SimpleNamespace(num_processes=1)
    private = types.SimpleNamespace(
        has_started=lambda: False, runtime=lambda: alone, bind_cpu_collectives=lambda host: None
    )
    monkeypatch.setattr(jax.distributed, "initialize", lambda **options: asked.update(options))
    monkeypatch.setattr(pod, "_private_jax", lambda: private)
    monkeypatch.setattr(pod, "attached_tpu_chips", lambda: chips)
    monkeypatch.setenv(pod.HEARTBEAT_SECONDS, given)
    pod.start(TPUConfig(enable_pod_coordination=True))
    assert asked["heartbeat_timeout_seconds"] == expected
