"""Flash attention through the real TPU compiler. Nothing here runs."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from tpuframe.kernels import flash_attention
from tpuframe.parallel.offline import offline_devices
from tpuframe.parallel.tpu_config import TPUConfig

pytestmark = pytest.mark.tpu_compiler

CHIPS = ("v4", "v5e", "v5p", "v6e", "v7x")
ALL_KERNELS = ["flash_backward", "flash_bias", "flash_bias_backward", "flash_forward"]


@functools.cache
def mesh_of(chip, data=1, tensor=1):
    topology = "2x2x1" if chip in ("v4", "v5p", "v7x") else "2x2"
    devices = offline_devices(TPUConfig(tpu_version=chip, pod_topology=topology))
    return Mesh(np.reshape(devices[: data * tensor], (data, tensor)), ("data", "tensor"))


def lower(mesh, length, head_dim=64, heads=1, batch=1, dtype=jnp.bfloat16, wrap=None, **options):
    """Forward and backward, with a bias and segments. The mesh comes from the operands alone."""

    def struct(shape, dtype, *spec):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, P(*spec)))

    def step(x, table, ids):
        attention = functools.partial(
            flash_attention, q_segment_ids=ids, kv_segment_ids=ids, **options
        )
        out, pullback = jax.vjp(wrap(attention) if wrap else attention, x, x + 1, x + 2, table)
        return pullback(out)

    return jax.jit(step).lower(
        struct((batch, length, heads, head_dim), dtype, "data", None, "tensor"),
        struct((32, heads), jnp.float32),
        struct((batch, length), jnp.int32, "data"),
    )


def kernels(lowered):
    """The Pallas calls left after compiling."""
    calls = r"%(flash_[a-z_]+)\S* = .*tpu_custom_call"
    return sorted(re.findall(calls, lowered.compile().as_text()))


@pytest.mark.slow
@pytest.mark.parametrize("length", [114, 512, 8192])
@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.parametrize("chip", CHIPS)
def test_compiles_for_every_chip(chip, head_dim, length):
    names = kernels(lower(mesh_of(chip), length, head_dim, causal=length != 512))
    assert names[0].startswith("flash_backward") and names[-1] == "flash_forward"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("chip", "dtype", "length", "head_dim"),
    [("v4", jnp.float32, 600, 24), ("v5e", jnp.float16, 1, 3)],
)
def test_compiles_at_odd_sizes_and_in_float32(chip, dtype, length, head_dim):
    assert kernels(lower(mesh_of(chip), length, head_dim, dtype=dtype)) == ALL_KERNELS


@pytest.mark.slow
def test_a_small_vector_memory_splits_the_backward_pass():
    assert {"flash_backward_q", "flash_backward_kv"} < {*kernels(lower(mesh_of("v4"), 65536))}


@pytest.mark.slow
def test_memory_is_linear_in_the_length():
    """At this size the arrays cannot hide in VMEM, which the figure leaves out."""
    short, long = (
        lower(mesh_of("v5e"), length, heads=4, batch=16)
        .compile()
        .memory_analysis()
        .temp_size_in_bytes
        for length in (8192, 16384)
    )
    assert 0 < long <= 2.2 * short


@pytest.mark.parametrize("chip", ["v2", "v3"])
def test_auto_is_xla_on_the_oldest_chips(chip):
    assert "tpu_custom_call" not in lower(mesh_of(chip), 8).as_text()


def test_a_single_device_without_a_mesh_gets_the_compiled_kernel():
    sharding = jax.sharding.make_single_device_sharding(mesh_of("v4").devices.item())
    x = jax.ShapeDtypeStruct((1, 114, 2, 64), jnp.bfloat16, sharding=sharding)
    gradient = jax.grad(lambda x, t: flash_attention(x, x, x, t, implementation="pallas").sum(), 1)
    assert kernels(jax.jit(gradient).lower(x, np.ones((32, 2), "f"))) == ALL_KERNELS


def test_sharded_operands_stay_where_they_are():
    text = lower(mesh_of("v5e", 2, 2), 114, heads=4, batch=2).compile().as_text()
    assert "tpu_custom_call" in text
    assert not re.search(r"all-to-all|collective-permute|bf16\S* all-gather", text)


@pytest.mark.slow
def test_a_remat_policy_can_keep_the_forward_kernel_from_running_twice():
    def forward_calls(*names):
        policy = jax.checkpoint_policies.save_only_these_names(*names)
        wrap = functools.partial(jax.checkpoint, policy=policy)
        return kernels(lower(mesh_of("v5e"), 128, wrap=wrap)).count("flash_forward")

    assert (forward_calls(), forward_calls("attention_core")) == (2, 1)
