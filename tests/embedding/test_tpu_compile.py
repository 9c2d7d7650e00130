import pytest

from benchmarks.embedding_tpu import CASES, Case, collective_bytes, compile_step
from tpuframe.embedding import FTRL, SGD, Adagrad, Adam, TableConfig

pytestmark = [pytest.mark.slow, pytest.mark.tpu_compiler]


def test_ten_million_rows_need_little_beyond_the_table():
    compiled = compile_step(CASES["10m"])
    assert 1280e6 < compiled.memory_analysis().peak_memory_in_bytes <= 1400e6
    assert 2 * 8192 * 128 * 4 < collective_bytes(compiled) <= 12e6


def test_a_billion_rows_fit_a_pod():
    assert 4000e6 < compile_step(CASES["1b"]).memory_analysis().peak_memory_in_bytes < 4100e6


@pytest.mark.parametrize("optimizer", [SGD(0.1), Adagrad(0.1), Adam(0.1), FTRL(0.1, l1=0.1)])
def test_sparsecore_compiles_for_v6e(optimizer):
    pytest.importorskip("jax_tpu_embedding", reason="needs the sparsecore extra")
    table = TableConfig("items", 10_000_000, 128, optimizer=optimizer)
    compiled = compile_step(Case("v6e", "2x4", table, "sparsecore"))
    assert 'execution_thread="sparsecore"' in compiled.as_text()
