import pytest

from benchmarks.embedding_tpu import CASES, Case, collective_bytes, compile_step
from tpuframe.embedding import FTRL, SGD, Adagrad, Adam, RowWiseAdagrad, TableConfig

pytestmark = [pytest.mark.slow, pytest.mark.tpu_compiler]


def test_ten_million_rows_need_little_beyond_the_table():
    compiled = compile_step(CASES["10m"])
    assert 1280e6 < compiled.memory_analysis().peak_memory_in_bytes <= 1400e6
    assert 2 * 8192 * 128 * 4 < collective_bytes(compiled) <= 12e6


@pytest.mark.parametrize(
    ("chip", "dim", "optimizer", "sharding"),
    [
        ("v5e", 56, Adam(0.1), "div"),
        ("v5e", 64, RowWiseAdagrad(0.1), "mod"),
        ("v6e", 56, SGD(0.1), "mod"),
        ("v6e", 200, FTRL(0.1), "div"),
    ],
)
def test_no_width_makes_the_compiler_copy_a_table(chip, dim, optimizer, sharding):
    table = TableConfig("items", 10_000_000, dim, optimizer=optimizer, sharding=sharding)
    assert compile_step(Case(chip, "2x4", table)).memory_analysis().temp_size_in_bytes < 30e6


def test_a_billion_rows_fit_a_pod():
    assert 4000e6 < compile_step(CASES["1b"]).memory_analysis().peak_memory_in_bytes < 4100e6


@pytest.mark.parametrize("optimizer", [Adagrad(0.1), Adam(0.1), FTRL(0.1, l1=0.1)])
def test_sparsecore_compiles_for_v6e(optimizer):
    pytest.importorskip("jax_tpu_embedding", reason="needs the sparsecore extra")
    table = TableConfig("items", 10_000_000, 128, optimizer=optimizer)
    compiled = compile_step(Case("v6e", "2x4", table, "sparsecore"))
    assert 'execution_thread="sparsecore"' in compiled.as_text()
