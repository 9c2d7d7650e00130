"""`tpuframe plan` where the TPU compiler is not installed."""

import runpy
from pathlib import Path

import pytest

from tpuframe.models.t5.config import T5Config
from tpuframe.parallel import offline
from tpuframe.parallel.chips import CHIPS, GIB
from tpuframe.plan import workflow
from tpuframe.run import load_config
from tpuframe.run.fit import least_hbm_bytes
from tpuframe.tasks.arithmetic import ROUGH_ERROR, setting_of, transient_bytes
from tpuframe.tasks.text.config import TextRunConfig

CASES = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/train_step.py"))["CASES"]
# Compiled at 5e62533, with jax 0.12.1 and libtpu 0.0.53.3.
COMPILED_GIB = {"A": 3.14, "B": 3.13, "C": 2.78, "D": 1.48, "D-long": 4.88, "E": 3.16}
COMPILED_GIB |= {"XXL-v5e": 3.79, "XXL-v5p": 16.26}
SLICE = ["tpu.tpu_version=v5e", "tpu.pod_topology=2x2"]


@pytest.fixture(autouse=True)
def _no_compiler(monkeypatch):
    monkeypatch.setattr(offline, "has_tpu_compiler", lambda: False)
    # These tests are about memory. Counting a step takes long, and test_timing.py covers it.
    monkeypatch.setattr(workflow, "with_time", lambda plan: plan)


@pytest.mark.parametrize("case", CASES)
def test_the_peak_is_within_the_stated_error_of_the_compilers(plan, case):
    name, *overrides = CASES[case].arguments.split()
    report, compiled = plan(name, *overrides, "--json"), COMPILED_GIB[case] * GIB
    assert report["rough"] and report["fits"] and not report["peak_is_lower_bound"]
    assert 0.98 <= report["peak_hbm_bytes"] / compiled <= 1 + ROUGH_ERROR
    assert 0 < least_hbm_bytes(load_config(name, overrides)) < compiled


def test_it_is_marked_as_rough_and_its_parts_add_up(plan):
    text = plan("quickstart", *SLICE)
    assert text.startswith("Rough estimate. Fits on v5e 2x2") and "jax[tpu]" in text
    report = plan("quickstart", *SLICE, "--json")
    assert sum(report["hbm_bytes"].values()) == report["peak_hbm_bytes"]


def test_advice_and_fit_give_settings_that_fit(plan):
    words = ("quickstart", *SLICE, "tpu.batch_size_per_core=65536")
    report = plan(*words, "--json")
    assert not report["fits"] and "train.microbatches=" in report["advice"][0]
    found = plan(*words, "--fit", "--json")
    again = plan(*words, *found["overrides"], "--json")
    assert again["fits"] and again["peak_hbm_bytes"] == found["peak_hbm_bytes"]


def test_lora_has_optimizer_state_for_its_adapters_alone(plan, monkeypatch):
    source = type("Source", (), {"config": T5Config.preset("tiny"), "guessed": ()})
    monkeypatch.setattr(TextRunConfig, "open_pretrained", lambda self: source)
    words = ("quickstart", *SLICE, "model.pretrained=tiny", "optimizer.name=adamw", "lora.rank=2")
    sizes = plan(*words, "--json")["hbm_bytes"]
    adapters = 4 * 6 * 4 * 2 * (64 + 64)
    assert sizes["weights"] == 4 * source.config.num_parameters + adapters
    assert sizes["optimizer"] == pytest.approx(2 * adapters, abs=64)


def test_a_custom_task_gets_its_state_and_is_told_what_is_missing(plan, linear):
    words = (linear, *SLICE, "optimizer.name=adamw")
    text = plan(*words, "--fit")
    assert "May fit" in text and "activations not counted" in text
    report = plan(*words, f"task_args.width={2**30}", "--json")
    assert not report["fits"] and report["peak_is_lower_bound"]
    assert report["peak_hbm_bytes"] == pytest.approx(36 * GIB)
    assert "optimizer.name=adafactor" in " ".join(report["advice"])


def test_tables_are_counted_as_they_are_sharded(plan):
    field = "data.sparse_fields=[{fields: user, hashed: true, vocabulary_size: 2000000000}]"
    words = ("recommender", *SLICE, field, "model.embedding_dim=16")
    report = plan(*words, "model.embedding_optimizer=adam", "--json")
    table = 2e9 * 16 * 4 / 4
    assert report["hbm_bytes"]["weights"] == pytest.approx(table, rel=1e-3)
    assert report["hbm_bytes"]["optimizer"] == pytest.approx(2 * table, rel=1e-3)
    assert "model.embedding_optimizer=sgd" in report["advice"][0]


def test_the_lower_bound_rules_out_what_plainly_cannot_fit():
    words = [*SLICE, "model.preset=t5-1.1-xxl", "optimizer.name=adamw"]
    assert least_hbm_bytes(load_config("t5_1_1_base", words)) > 16 * GIB
    assert least_hbm_bytes(load_config("quickstart", [])) == 0


def test_whole_table_buffers_are_counted():
    """With tiny layers and a few tokens, the peak is that of the head or of the embedding."""

    def tables_held(*overrides):
        words = [*SLICE, "model.vocab_size=1048576", "tpu.batch_size_per_core=1", *overrides]
        words += ["tpu.memory_optimization=custom", "memory.loss_chunks=1000"]
        config = load_config("quickstart", [*words, "tpu.mixed_precision=true"])
        config = config.placed(4, CHIPS["v5e"])
        setting = setting_of(config)
        work = config.row_work(setting.memory, setting.sizes["tensor"], CHIPS["v5e"])
        return transient_bytes(config, setting, work, 0, 0) / (4 * 2**20 * 64)

    assert tables_held("mesh.data=4") == pytest.approx(1, abs=0.05)
    assert tables_held("mesh.fsdp=4") == pytest.approx(1.5, abs=0.05)
    assert tables_held("mesh.tensor=4") == pytest.approx(0.25, abs=0.05)
