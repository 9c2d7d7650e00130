import jax
import numpy as np
import pytest
from scipy import special

from tpuframe.layers.loss import token_losses
from tpuframe.layers.loss_chunks import map_tokens

RANDOM = np.random.default_rng(0)
LOGITS = RANDOM.normal(1, 3, (3, 10, 7)).astype(np.float32)
TARGETS, WEIGHTS = RANDOM.integers(7, size=(3, 10)), RANDOM.integers(2, size=(3, 10)) * 1.0


@pytest.mark.parametrize(
    ("z_loss", "smoothing", "chunks"), [(0, 0, 1), (0.1, 0, 4), (0.1, 0.2, 64)]
)
def test_the_loss_and_its_gradient_match_the_definition(z_loss, smoothing, chunks):
    x = LOGITS.astype(np.float64)
    log_z, hard = special.logsumexp(x, axis=-1), np.eye(7)[TARGETS]
    soft = hard * (1 - smoothing) + (1 - hard) * smoothing / 6
    p = special.softmax(x, axis=-1)
    objective = special.rel_entr(soft, p).sum(-1) + z_loss * log_z**2
    gradient = (p - soft + 2 * z_loss * log_z[..., None] * p) * WEIGHTS[..., None]

    def sums(logits):
        losses = map_tokens(lambda *a: token_losses(*a, z_loss, smoothing), chunks, logits, TARGETS)
        return tuple((each * WEIGHTS).sum() for each in losses)

    (total, plain), found = jax.jit(jax.value_and_grad(sums, has_aux=True))(LOGITS)
    assert total == pytest.approx((objective * WEIGHTS).sum(), rel=1e-5)
    assert plain == pytest.approx(-(hard * np.log(p) * WEIGHTS[..., None]).sum(), rel=1e-5)
    np.testing.assert_allclose(found, gradient, atol=1e-5)
