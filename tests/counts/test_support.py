"""A program that gets worse fails with a message that says what grew."""

import pytest

from tests.counts.support import check_counts
from tpuframe.plan.counts import count


def program(*lines):
    body = "\n  ".join(lines)
    return count(
        f"HloModule m\n\nENTRY %main {{\n  %x = f32[8,8]{{1,0}} parameter(0)\n  {body}\n}}\n"
    )


def test_growth_fails_and_is_named_and_a_saving_passes(tmp_path, monkeypatch):
    file = tmp_path / "test_it.py"
    matmul = "%y = f32[8,8]{1,0} dot(%x, %x), lhs_contracting_dims={1}, rhs_contracting_dims={0}"
    root = "ROOT %z = f32[8,8]{1,0} negate(%x)"
    monkeypatch.delenv("RECORD_COUNTS", raising=False)
    with pytest.raises(AssertionError, match=r"test_it\.json has no counts for 'step'"):
        check_counts(file, "step", program(matmul, root))
    with monkeypatch.context() as recording:
        recording.setenv("RECORD_COUNTS", "1")
        check_counts(file, "step", program(matmul, root))

    check_counts(file, "step", program(root))
    worse = program(matmul, matmul.replace("%y", "%w"), "ROOT %z = f32[8,8]{1,0} sort(%x)")
    with pytest.raises(AssertionError) as failure:
        check_counts(file, "step", worse)
    assert "f32 matmul FLOPs grew from 1,024 to 2,048" in str(failure.value)
    assert "sorts grew from 0 to 1" in str(failure.value)
    assert "largest array" not in str(failure.value)
