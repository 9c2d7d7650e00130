"""Compiler levels and gradient compression on a user's own model, with the real TPU compiler."""

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

from tests.run.test_tpu_step import reduced_matrix_types
from tpuframe import Loss, MemoryConfig, TPUConfig
from tpuframe.parallel.mesh import arrange_mesh
from tpuframe.parallel.mesh_config import MeshConfig
from tpuframe.parallel.offline import offline_devices
from tpuframe.parallel.sharding import batch_sharding
from tpuframe.training.program import TrainProgram

pytestmark = pytest.mark.tpu_compiler


class TwoLayers:
    def build(self, rngs):
        return nnx.Sequential(
            nnx.Linear(768, 768, rngs=rngs), nnx.relu, nnx.Linear(768, 128, rngs=rngs)
        )

    def loss(self, model, batch, key):
        return Loss(jnp.square(model(batch)).sum(), len(batch))


def compile_step(rows=8, **fields):
    tpu = TPUConfig(tpu_version="v5e", pod_topology="2x4", experimental_features=True, **fields)
    mesh = arrange_mesh(tpu, MeshConfig(), offline_devices(tpu))
    program = TrainProgram(TwoLayers(), optax.sgd(0.1), mesh, tpu, MemoryConfig())
    batch = jax.ShapeDtypeStruct((8 * rows, 768), jnp.float32, sharding=batch_sharding(mesh))
    return program.lower(batch).compile().as_text().split("\n", 1)[1]


@pytest.mark.parametrize(("compress", "kind"), [(False, "f32"), (True, "bf16")])
def test_gradient_compression_sets_the_type_of_the_sums(compress, kind):
    assert reduced_matrix_types(compile_step(gradient_compression=compress)) == {kind}


def test_each_level_is_accepted_and_the_lower_ones_change_the_program():
    levels = "none", "basic", "standard", "aggressive", "experimental"
    programs = {level: compile_step(xla_optimization_level=level) for level in levels}
    assert len({programs[level] for level in levels[:3]}) == 3
