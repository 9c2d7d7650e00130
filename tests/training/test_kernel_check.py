import functools

import jax
import jax.numpy as jnp
import pytest

from tpuframe import cli, kernels
from tpuframe.doctor.machine_checks import sample_call
from tpuframe.errors import UserError
from tpuframe.kernels.flash import api
from tpuframe.kernels.recording import recording
from tpuframe.kernels.ring import api as ring_api
from tpuframe.kernels.ring.exchange import Ring
from tpuframe.parallel.mesh import arrange_mesh, one_device_mesh
from tpuframe.parallel.mesh_config import MeshConfig
from tpuframe.parallel.tpu_config import TPUConfig
from tpuframe.training import kernel_check

MESH = arrange_mesh(TPUConfig(), MeshConfig(2, 1, 2), jax.devices()[:4])


@pytest.fixture
def break_forward(monkeypatch):
    def patch(change):
        sound = api.forward

        def wrong(*arguments):
            out, *rest = sound(*arguments)
            return change(out), *rest

        monkeypatch.setattr(api, "forward", wrong)
        api._attend_on_mesh.clear_cache()

    yield patch
    api._attend_on_mesh.clear_cache()


def calls_of(length=40, heads=4, groups=2, **options):
    def attend(q, k, ids):
        given = {"q_segment_ids": ids, "kv_segment_ids": ids, "dropout_key": jax.random.key(1)}
        return [
            kernels.flash_attention(q, k, k, implementation="pallas", **given, **options)
            for _layer in range(2)
        ]

    q, k = (jax.ShapeDtypeStruct((8, length, n, 16), jnp.bfloat16) for n in (heads, groups))
    with recording() as calls:
        jax.eval_shape(attend, q, k, jax.ShapeDtypeStruct((8, length), jnp.int32))
    return calls


def test_a_sound_kernel_passes_with_every_option():
    (call,) = calls_of(window=(9, 0), soft_cap=2.0, scale=0.25, dropout_rate=0.1, causal=True)
    assert "window=(9, 0)" in kernel_check.describe(call)
    assert 0 < kernel_check.compare(call, MESH) < 0.01


@pytest.mark.slow
def test_the_check_notices_a_ring_that_turns_the_wrong_way(always_ring, monkeypatch):
    mesh = arrange_mesh(TPUConfig(), MeshConfig(1, 1, 1, context=3), jax.devices()[:3])
    x, table = (jax.ShapeDtypeStruct(s, jnp.float32) for s in [(1, 30, 1, 8), (8, 1)])
    attend = functools.partial(kernels.ring_attention, max_distance=5, implementation="pallas")
    with jax.set_mesh(mesh), recording() as calls:
        jax.eval_shape(attend, x, x, x, table)
    assert kernel_check.compare(*calls, mesh) < 1e-5

    shifted = Ring.shifted
    monkeypatch.setattr(Ring, "shifted", lambda ring, tree, by=1: shifted(ring, tree, -by))
    ring_api._attend_on_mesh.clear_cache()
    with pytest.raises(UserError, match="ring_attention.* disagrees with XLA"):
        kernel_check.compare(*calls, mesh)


@pytest.mark.slow
def test_the_comparison_adds_no_error_of_its_own():
    call = sample_call("flash_attention", jnp.float32)
    assert kernel_check.compare(call, one_device_mesh(jax.devices()[0])) < 1e-5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda out: out.at[..., 7].set(0), "disagrees with XLA on cpu: the output"),
        pytest.param(lambda out: out * jnp.nan, "by nan", marks=pytest.mark.slow),
        (lambda out: 1 / 0, "does not compile"),
    ],
)
def test_a_wrong_kernel_is_refused(break_forward, change, message):
    (call,) = calls_of()
    break_forward(change)
    with pytest.raises(UserError, match=f"(?s){message}.*model.spec=local"):
        kernel_check.compare(call, MESH)


@pytest.mark.parametrize(
    ("length", "kept"), [(512, (512, 12, 6)), (4096, (4096, 4, 2)), (32768, (5462, 2, 1))]
)
def test_long_attention_is_compared_within_memory(length, kept):
    shaped = jax.ShapeDtypeStruct
    given = {name: shaped((8, length, n, 64), jnp.bfloat16) for name, n in (("q", 12), ("k", 6))}
    small = kernel_check._within_memory(given | {"relative_bias": shaped((32, 12), jnp.float32)})
    assert (*small["q"].shape[1:3], small["k"].shape[2]) == kept
    assert small["relative_bias"].shape == (32, kept[1])


@pytest.mark.slow
def test_a_run_with_a_wrong_kernel_takes_no_step(break_forward, monkeypatch, tmp_path, capfd):
    monkeypatch.setattr(kernel_check, "_is_on_tpu", lambda mesh: True)
    break_forward(lambda out: 1.1 * out)
    words = "model.spec=flash model.num_encoder_layers=1 model.num_decoder_layers=1"
    words += " data.input_length=32 tpu.xla_optimization_level=none"
    where = "tpu.simulate=true tpu.num_cores=1 tpu.batch_size_per_core=1 data.eval=null"
    assert (
        cli.main(["train", "quickstart", *f"{words} {where}".split(), f"run_dir={tmp_path}"]) == 2
    )
    assert "model.spec=local" in capfd.readouterr().err
    assert list(tmp_path.glob("checkpoints/*")) == []
