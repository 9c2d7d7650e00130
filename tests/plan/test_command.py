import json
import re

import pytest

SLICE = ["tpu.tpu_version=v5e", "tpu.pod_topology=2x2"]
SMALL = [
    *("model.num_encoder_layers=1", "model.num_decoder_layers=1", "model.num_heads=2"),
    *("data.objective=seq2seq", "data.input_length=16", "data.target_length=16"),
    *("data.train=nowhere.tsv", "data.eval=null", "data.tokenizer=nowhere.model"),
    *("tpu.batch_size_per_core=1", "tpu.mixed_precision=true", "optimizer.name=adamw"),
]


def compiles(test):
    return pytest.mark.slow(pytest.mark.tpu_compiler(test))


def test_a_slice_must_be_named(plan):
    assert "tpu.tpu_version=v5e" in plan("quickstart", status=2)


def test_what_cannot_work_is_refused_before_compiling(plan, tmp_path):
    (tmp_path / "file").touch()
    assert "--dump" in plan("quickstart", *SLICE, "--dump", tmp_path / "file", status=2)
    assert "tpu.enable_xla" in plan("quickstart", *SLICE, "tpu.enable_xla=false", status=2)
    assert "no TPU" in plan("quickstart", *SLICE, "--measure", status=2)
    assert "JAX finds none" in plan("quickstart", "--measure", status=2)
    assert "--dump" in plan("quickstart", *SLICE, "--dump", "/proc/self", status=2)


@compiles
def test_the_estimate_can_be_recomputed_from_the_dump(plan, tmp_path):
    text = plan("quickstart", *SLICE, *SMALL, "--dump", tmp_path)
    for words in ("Fits on v5e 2x2", "data=4", "flash", "Estimates", "MFU", "attention_core"):
        assert words in text
    report = json.loads((tmp_path / "plan.json").read_text())
    cycles, program = report["cycles"], (tmp_path / "step.hlo.txt").read_text()
    assert report["fits"] and not report["warnings"]
    assert sum(report["hbm_bytes"].values()) == report["peak_hbm_bytes"]
    assert cycles["total"] == cycles["xla"] + cycles["kernels"] + cycles["unestimated"]
    assert sum(report["cycles_by_part"].values()) == cycles["total"]
    assert report["cycles_by_part"].get("other", 0) < 0.1 * cycles["total"]

    assert " while(" not in program
    assert cycles["xla"] == sum(map(int, re.findall(r'"estimated_cycles":"(\d+)"', program)))
    kernel_cycles = calls = 0
    for path in tmp_path.glob("kernel-*.schedule.txt"):
        facts = {key: int(n) for key, n in re.findall(r"(?m)^(.+): +(\d+)$", path.read_text())}
        compute = facts["total scheduled bundles"] * facts["steps"]
        kernel_cycles += facts["runs"] * max(compute, facts["hbm_bytes"] / 546)
        calls += facts["runs"]
    assert calls == program.count('custom_call_target="tpu_custom_call"')
    assert cycles["kernels"] == pytest.approx(kernel_cycles, rel=0.01)


@compiles
def test_a_step_that_the_compiler_refuses_gets_its_shortfall(plan, linear):
    words = (linear, *SLICE, "task_args.width=1048576", "tpu.batch_size_per_core=4096")
    report = plan(*words, "--json")
    assert (report["fits"], report["cycles"]) == (False, None)
    assert report["peak_hbm_bytes"] >= 4096 * 1048576 * 4
    assert report["hbm_shortfall_bytes"] == report["peak_hbm_bytes"] - report["hbm_capacity_bytes"]
    assert "train.microbatches=" in report["advice"][0]


@compiles
def test_weights_that_exceed_the_chip_need_no_compile(plan, linear, tmp_path):
    (tmp_path / "step.hlo.txt").write_text("of an earlier plan")
    text = plan(
        linear, *SLICE, f"task_args.width={2**30}", "optimizer.name=adamw", "--dump", tmp_path
    )
    assert "Does not fit on v5e 2x2: it needs at least 27.00 GiB" in text
    assert "optimizer.name=adafactor" in text
    assert not (tmp_path / "step.hlo.txt").exists()


@compiles
def test_tables_that_exceed_the_chip_get_advice_that_applies(plan):
    field = "data.sparse_fields=[{fields: user, hashed: true, vocabulary_size: 2000000000}]"
    words = ("recommender", *SLICE, field, "model.embedding_dim=16")
    report = plan(*words, "model.embedding_optimizer=adam", "--json")
    table = 2e9 * 16 * 4 / 4
    expected = {"weights": table, "optimizer": 2 * table, "activations": 0}
    assert report["hbm_bytes"] == pytest.approx(expected, rel=1e-3)
    assert "model.embedding_optimizer=sgd" in report["advice"][0]
    assert "mesh." not in " ".join(report["advice"])
    assert plan(*words, "--fit").startswith("No setting that was tried fits.")


@compiles
def test_fit_prints_overrides_that_give_its_plan(plan, linear):
    found = plan(linear, *SLICE, "train.microbatches=4", "--fit", "--json")
    assert found["microbatches"] == 1
    assert found["collectives_exposed"]["step_seconds"] == min(
        tried["step_seconds"] for tried in found["tried"]
    )
    again = plan(linear, *SLICE, "train.microbatches=4", *found["overrides"], "--json")
    assert again["cycles"] == found["cycles"]


@compiles
def test_measure_times_the_step_beside_the_estimate(plan, linear):
    text = plan(linear, *SLICE, "tpu.simulate=true", "--measure")
    assert "Estimates, not timings" in text
    assert re.search(r"Measured on cpu: [\d.]+ ms a step, .* nothing about a TPU", text)
