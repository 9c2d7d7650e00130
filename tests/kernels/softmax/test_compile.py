import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding

from tests.kernels.softmax.reference import NAMES, forward
from tpuframe import kernels
from tpuframe.parallel.chips import CHIPS, format_topology
from tpuframe.parallel.offline import offline_devices
from tpuframe.parallel.tpu_config import TPUConfig

pytestmark = [pytest.mark.slow, pytest.mark.tpu_compiler]
DTYPES = (jnp.float32, jnp.bfloat16, jnp.float16)


def batch_sharding(generation):
    topology = format_topology(CHIPS[generation].slice_of(4))
    devices = offline_devices(TPUConfig(tpu_version=generation, pod_topology=topology))
    return NamedSharding(Mesh(np.array(devices), ("data",)), jax.P("data"))


def compile_softmaxes(generation, cases):
    """Compiles each (kind, keys, dtype), forward and backward, on scores sharded over a slice."""
    sharding = batch_sharding(generation)

    def run(arguments):
        results = []
        for (kind, *_), (x, mask) in zip(cases, arguments, strict=True):
            y, vjp = jax.vjp(lambda x, kind=kind, mask=mask: forward(kind, x, mask, -0.5), x)
            results.append((y, vjp(x)))
        return results

    arguments = []
    for kind, keys, dtype in cases:
        shape = (sharding.num_devices, 1, keys if kind == "triangular" else 75, keys)
        arguments.append([jax.ShapeDtypeStruct(shape, t, sharding=sharding) for t in (dtype, bool)])
    return jax.jit(run).lower(arguments).compile().as_text().count('"tpu_custom_call"')


@pytest.mark.parametrize("generation", CHIPS)
def test_every_generation_compiles_every_softmax(generation):
    # Dtypes rotate, so that the generations together meet every dtype at every length.
    dtypes = itertools.islice(itertools.cycle(DTYPES), list(CHIPS).index(generation), None)
    cases = [(kind, keys, next(dtypes)) for keys in (114, 512, 16_384) for kind in NAMES]
    assert compile_softmaxes(generation, cases) == 2 * len(cases)


def test_rows_longer_than_a_block_compile():
    assert compile_softmaxes("v5e", [("masked", 40_000, jnp.bfloat16)]) == 4


@pytest.mark.parametrize(
    ("shape", "dtype", "is_kernel"),
    [
        ((4, 512, 512), jnp.bfloat16, True),
        ((64, 1000), jnp.float32, True),
        ((4, 512, 512), jnp.float16, False),
        ((4, 114, 114), jnp.bfloat16, False),
        ((4, 1, 512), jnp.bfloat16, False),
    ],
)
def test_auto_takes_the_kernel_on_a_tpu_where_it_wins(shape, dtype, is_kernel):
    softmax = jax.jit(kernels.scaled_softmax)
    on_tpu = jax.ShapeDtypeStruct(shape, dtype, sharding=batch_sharding("v5e"))
    assert ("tpu_custom_call" in softmax.lower(on_tpu).as_text()) == is_kernel
    assert "pallas_call" not in str(softmax.trace(jax.ShapeDtypeStruct(shape, dtype)).jaxpr)
