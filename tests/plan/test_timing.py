"""The time and the cost that `tpuframe plan` gives where the TPU compiler is not installed."""

import json
import re

import pytest

from tpuframe.parallel import offline
from tpuframe.parallel.chips import CHIPS
from tpuframe.plan import fusion
from tpuframe.plan.counts import count
from tpuframe.plan.roofline import plain_cycles, roofline

SLICE = ["tpu.tpu_version=v5e", "tpu.pod_topology=2x2"]
FINE_TUNING = [
    *("quickstart", "data.objective=seq2seq", "data.pack=false", "data.eval=null"),
    *("data.input_length=512", "data.target_length=256", "train.global_batch_size=64"),
    *("model.num_encoder_layers=1", "model.num_decoder_layers=1", "optimizer.name=adamw"),
]
# A v5e chip does 131,333 FLOPs, and moves 546 bytes, in a cycle.
FLOPS_A_CYCLE, BYTES_A_CYCLE = 197e12 / 1.5e9, 819e9 / 1.5e9


@pytest.fixture(autouse=True)
def _no_compiler(monkeypatch):
    monkeypatch.setattr(offline, "has_tpu_compiler", lambda: False)


def program(*lines):
    return count("ENTRY %main () -> f32[] {\n" + "".join(f"  {line}\n" for line in lines) + "}\n")


@pytest.mark.parametrize(("dtype", "precision", "passes"), [("bf16", "", 1), ("f32", "highest", 6)])
def test_a_matmul_is_padded_to_the_matrix_unit(dtype, precision, passes):
    counts = program(
        f"%a = {dtype}[4096,4000] parameter(0)",
        f"%b = {dtype}[4000,2048] parameter(1)",
        f"ROOT %c = {dtype}[4096,2048] dot(%a, %b), lhs_contracting_dims={{1}}, "
        f"rhs_contracting_dims={{0}}, operand_precision={{{precision},{precision}}}",
    )
    expected = passes * 2 * 4096 * 4096 * 2048 / FLOPS_A_CYCLE
    assert plain_cycles(counts, CHIPS["v5e"])["matmul"] == pytest.approx(expected)


def test_a_norm_takes_two_passes_and_rounds_before_it_writes():
    counts = program(
        "%x = bf16[1024,1024] parameter(0)",
        "%zero = f32[] constant(0)",
        "%wide = f32[1024,1024] convert(%x)",
        "%square = f32[1024,1024] multiply(%wide, %wide)",
        "%sum = f32[1024] reduce(%square, %zero), dimensions={1}",
        "%scale = f32[1024,1024] broadcast(%sum), dimensions={0}",
        "%scaled = f32[1024,1024] divide(%wide, %scale)",
        "%y = f32[1024,1024] tanh(%scaled)",
        "ROOT %narrow = bf16[1024,1024] convert(%y)",
    )
    array, sums = 2 * 1024**2, 4 * 1024
    sizes = [each.hbm_bytes for each in fusion.passes(counts)]
    assert sizes == [array + 4 + sums, array + sums + array]
    assert roofline(counts, CHIPS["v5e"]).cycles["total"] == pytest.approx(
        sum(sizes) / BYTES_A_CYCLE, abs=2
    )


@pytest.mark.parametrize(
    ("groups", "inside", "between"),
    [
        ("{{0,1,2,3},{4,5,6,7}}", 1, 0),
        ("[1,8]<=[8]", 1, 1 / 4),
        ("[4,2]<=[2,4]T(1,0)", 0, 1),
        ("mesh['data'=4,'fsdp'=2] {'data'}", 1, 1 / 2),
        ("mesh['data'=4,'fsdp'=2] {'fsdp'}", 1, 0),
    ],
)
def test_a_collective_over_two_slices_sends_its_share_between_them(groups, inside, between):
    counts = program(
        "%x = f32[1000] parameter(0)",
        f"ROOT %sum = f32[1000] all-reduce(%x), replica_groups={groups}, to_apply=%add",
    )
    seconds = roofline(counts, CHIPS["v5e"], devices_per_slice=4).collective_seconds
    assert seconds == pytest.approx(8000 * (inside / 90e9 + between / 3.125e9))


def test_any_task_gets_its_time_and_cost(plan, linear, tmp_path):
    """A v3 chip is two devices, and is paid for once."""
    words = (linear, "tpu.tpu_version=v3", "tpu.pod_topology=2x2", "train.steps=1000000000")
    (tmp_path / "step.hlo.txt").write_text("of an earlier plan")
    text = plan(*words, "--price", "2", "--dump", tmp_path)
    report = json.loads((tmp_path / "plan.json").read_text())
    assert report["rough"] and report["cycles"] is None and report["counts"]["sorts"] == 1
    assert report["collective_bytes"] >= 2 * 4 * 8 * 16  # The kernel's gradient is summed.
    exposed = report["collectives_exposed"]
    seconds = report["compute_seconds"] + report["collective_seconds"]
    assert exposed["step_seconds"] == pytest.approx(seconds)
    assert exposed["chip_hours"] == pytest.approx(4 * 1e9 * seconds / 3600)
    assert exposed["cost"] == pytest.approx(2 * exposed["chip_hours"])
    assert text.startswith("Rough estimate.") and "jax[tpu]" in text and "25%" in text
    assert f"${exposed['cost']:,.2f}" in text
    assert "mhlo.num_partitions = 8" in (tmp_path / "step.mlir").read_text()
    assert not (tmp_path / "step.hlo.txt").exists()


@pytest.mark.parametrize("price", ["-1", "nan", "inf", "$1.20"])
def test_a_price_is_a_number_of_dollars(plan, capsys, price):
    with pytest.raises(SystemExit):
        plan("quickstart", *SLICE, f"--price={price}")
    assert "such as 1.20" in capsys.readouterr().err


@pytest.mark.slow
def test_fine_tuning_is_planned_in_the_shape_that_its_examples_are_packed_into(plan, tmp_path):
    records = (json.dumps({"input": f"{n:030}", "target": "yes"}) for n in range(640))
    (tmp_path / "pairs.jsonl").write_text("\n".join(records))
    words = (*FINE_TUNING, *SLICE, f"data.train={tmp_path}/pairs.jsonl", "train.epochs=1000000")
    report = plan(*words, "--json", "--dump", tmp_path)
    assert report["steps"] == 10_000_000 and not report["warnings"]
    usual = max(report["step_shapes"], key=lambda each: each["share"])["shape"]
    rows, inputs, _ = map(int, re.findall(r"\d+", usual))
    assert 64 * 31 <= rows * inputs <= 64 * 512 / 4
    assert f"tensor<{rows}x{inputs}xi32>" in (tmp_path / "step.mlir").read_text()
    assert report["compute_seconds_by_part"]["attention_core"] > 0
    assert 0 < report["collectives_exposed"]["mfu"] < report["collectives_hidden"]["mfu"] < 1


@pytest.mark.slow
def test_without_its_data_it_is_planned_at_the_configured_lengths(plan):
    report = plan(*FINE_TUNING, *SLICE, "data.train=nowhere.jsonl", "train.epochs=2", "--json")
    assert "nowhere.jsonl" in report["warnings"][0] and not report["step_shapes"]
    speeds = report["collectives_hidden"]
    assert speeds["tokens_per_second"] * speeds["step_seconds"] == pytest.approx(64 * (512 + 256))
    assert speeds["seconds_to_finish"] is speeds["chip_hours"] is None
