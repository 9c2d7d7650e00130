"""T5's kernels lower to the Mosaic of their source as last compiled, at 5e62533."""

import jax
import jax.numpy as jnp
import pytest

from tests.lowering.digests import CASES, digests, recorded, train_step
from tests.lowering.support import lower, tpu_mesh
from tpuframe.kernels import flash_attention

RECORD = "python -m tests.lowering.digests"


@pytest.mark.parametrize("case", CASES)
def test_the_kernels_are_as_last_compiled(case):
    assert jax.__version__ in recorded(), (
        f"There are no kernel digests for JAX {jax.__version__}. On a commit that passes this test "
        f"with JAX {' or '.join(recorded())}, record them with: {RECORD}"
    )
    assert digests(train_step(case).lowered) == recorded()[jax.__version__][case], (
        "T5's kernels no longer lower to the Mosaic that was last compiled. Undo the change, or "
        "verify it where libtpu is installed with `pytest -m tpu_compiler`, bring the estimates "
        f"in docs/ up to date, and run `{RECORD}` with each JAX in tests/lowering/digests.json."
    )


def test_a_digest_follows_the_kernel_and_not_where_it_is_called_from():
    x, mesh = jax.ShapeDtypeStruct((1, 128, 1, 64), jnp.bfloat16), tpu_mesh("v5e")

    def digest_from(path, scale):
        code = compile(f"lambda x: attend(x, x, x, scale={scale})", path, "eval")
        return digests(lower(mesh, eval(code, {"attend": flash_attention}), x))

    # The first two are one kernel, traced twice because the scales differ only in float64.
    here, there = digest_from("here.py", 0.5), digest_from("there.py", 0.5 + 1e-12)
    assert here == there != digest_from("here.py", 0.25)
