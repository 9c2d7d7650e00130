"""Runs this file as two processes of two devices each, and compares them with one process."""

import concurrent.futures
import os
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest
from flax import nnx
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from tpuframe.embedding import Adagrad, ShardedEmbedding, TableConfig, bags_from_lists, routing
from tpuframe.errors import ConfigError


def train(devices, batch_size, examples, **table_options):
    table = TableConfig("t", 97, 4, optimizer=Adagrad(0.1), init_stddev=0, **table_options)
    mesh = Mesh(np.array(devices), ("x",))
    layer = ShardedEmbedding([table], batch_size, mesh, rngs=nnx.Rngs(0))
    rng = np.random.default_rng(0)
    layer.set_tables({"t": rng.normal(size=(97, 4))})
    for _ in range(2):
        # The first example is so long that its host alone would choose a larger size.
        bags = [rng.integers(97, size=size) for size in [1500, *range(batch_size - 1)]]
        inputs = bags_from_lists([bags[example] for example in examples])
        batch = layer.enqueue(*zip(inputs, strict=True), combiners=["sqrtn"])
        activations = layer(batch)
        layer.apply_gradients(batch, activations)
    activations = multihost_utils.process_allgather(activations["t"], tiled=True)
    return np.append(activations, layer.get_tables()["t"]), layer


def run_host(host, address, out):
    jax.distributed.initialize(
        address, 2, host, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    alternating = np.array(jax.devices())[[0, 2, 1, 3]]
    even, free = train(alternating, 8, np.array([0, 1, 4, 5]) + 2 * host)
    routing.moves_fewer_bytes, routing.slots_for = (lambda *_: True), (lambda *_: 5)
    routed, _ = train(alternating, 8, np.array([0, 1, 4, 5]) + 2 * host, max_ids_per_example=400)
    uneven, fixed = train(jax.devices(), 6, np.arange(3) + 3 * host, max_ids_per_example=600)
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        thread.submit(fixed.enqueue, [[0]], [[0]]).result()
        with pytest.raises(ConfigError, match="max_ids_per_example"):
            thread.submit(free.enqueue, [[0]], [[0]]).result()
    np.savez(f"{out}/{host}.npz", even=even, routed=routed, uneven=uneven)


@pytest.mark.exhaustive
def test_two_processes_match_one(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = {**os.environ, "JAX_NUM_CPU_DEVICES": "2"}
    hosts = [
        subprocess.Popen([sys.executable, "-P", __file__, host, address, tmp_path], env=environment)
        for host in "01"
    ]
    try:
        assert [host.wait(timeout=300) for host in hosts] == [0, 0]
    finally:
        for host in hosts:
            host.kill()
    for name, size in {"even": 8, "routed": 8, "uneven": 6}.items():
        expected, _ = train(jax.devices()[:4], size, range(size))
        for host in "01":
            np.testing.assert_allclose(np.load(tmp_path / f"{host}.npz")[name], expected, atol=2e-5)


if __name__ == "__main__":
    run_host(int(sys.argv[1]), *sys.argv[2:])
