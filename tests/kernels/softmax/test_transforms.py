import contextlib
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

from tests.kernels.softmax.reference import expected_backward, expected_forward, forward

rng = np.random.default_rng(0)
X, GRADS = rng.normal(size=(2, 4, 2, 5, 7)).astype("f")
MASK = rng.random((4, 1, 5, 7)) < 0.3
both_implementations = pytest.mark.parametrize("implementation", ["pallas", "xla"])


def expected_scale_grad(scale, step=1e-6):
    above, below = (expected_forward("masked", X, MASK, scale + d) for d in (step, -step))
    return ((above - below) * GRADS).sum() / (2 * step)


@both_implementations
def test_a_traced_scale_has_its_gradient(implementation):
    def loss(scale):
        return (forward("masked", X, MASK, scale, implementation) * GRADS).sum()

    scales = np.array([0.7, 0.0, -1.5])
    actual = jax.jit(jax.vmap(jax.grad(loss)))(scales)
    np.testing.assert_allclose(actual, [expected_scale_grad(s) for s in scales], rtol=1e-4)


@both_implementations
def test_the_gradient_saves_the_output_alone(implementation):
    def pullback(x):
        return jax.vjp(lambda x: forward("masked", x, MASK, 0.5, implementation), x)[1]

    saved = jax.tree.leaves(jax.eval_shape(pullback, X.astype(jnp.bfloat16)))
    assert [(x.shape, x.dtype) for x in saved if x.size > 1] == [(X.shape, jnp.bfloat16)]


@both_implementations
def test_second_derivatives(implementation):
    def hessian(softmax):
        return jax.jit(jax.hessian(lambda x: (softmax(x) ** 2 * GRADS[0, 0]).sum()))(X[0, 0])

    actual = hessian(lambda x: forward("plain", x, None, -0.5, implementation))
    np.testing.assert_allclose(actual, hessian(lambda x: jax.nn.softmax(-0.5 * x)), atol=1e-6)


def test_vmap_keeps_the_causal_diagonal():
    actual = jax.jit(jax.vmap(lambda x: forward("aligned", x, None, 2.0), 1, 1))(X)
    np.testing.assert_allclose(actual, expected_forward("aligned", X, None, 2.0), rtol=1e-5)


@pytest.mark.parametrize(
    ("axis_type", "ambient", "spec", "implementation"),
    [
        (AxisType.Auto, True, jax.P("data", "tensor"), "pallas"),
        (AxisType.Auto, False, jax.P("data"), "pallas"),
        (AxisType.Explicit, True, jax.P("data", "tensor"), "pallas"),
        (AxisType.Explicit, True, jax.P("data", "tensor"), "xla"),
    ],
)
def test_sharded_scores_stay_sharded(axis_type, ambient, spec, implementation):
    mesh = jax.make_mesh((4, 2), ("data", "tensor"), (axis_type,) * 2)
    x, grads = jax.device_put((X, GRADS), NamedSharding(mesh, spec))

    @jax.jit
    def run(x, grads):
        y, vjp = jax.vjp(lambda x, s: forward("masked", x, MASK, s, implementation), x, 0.7)
        return y, *vjp(grads)

    with jax.set_mesh(mesh) if ambient else contextlib.nullcontext():
        y, x_grad, scale_grad = run(x, grads)
    assert y.sharding.shard_shape(y.shape)[0] == 1
    np.testing.assert_allclose(y, expected_forward("masked", X, MASK, 0.7), rtol=1e-5)
    np.testing.assert_allclose(x_grad, expected_backward(GRADS, y, 0.7), atol=1e-6)
    np.testing.assert_allclose(scale_grad, expected_scale_grad(0.7), rtol=1e-4)


@pytest.mark.slow
def test_the_plain_jax_modules_do_not_import_pallas():
    code = (
        "import sys, tpuframe.func, tpuframe.kernels.attention, tpuframe.kernels.dispatch;"
        "print('jax.experimental.pallas' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
