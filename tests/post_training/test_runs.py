"""Whole runs: what they log, and how they stop, resume, evaluate and export."""

import json
import math
import pathlib
import shutil

import pytest

from tests.post_training import rewards
from tests.post_training.support import (
    METHODS,
    ONE,
    RECORDS,
    SEVERAL,
    assert_same_weights,
    logged,
    train,
    words,
    write_records,
)
from tests.pretrained.support import evaluate, tpuframe

EVALUATED = "data.eval=data.jsonl eval.metrics=chrf generate.max_new_tokens=8"
SMALL = """model.pretrained=null model.vocab_size=384 model.d_model=16 model.d_ff=16 model.d_kv=4
    model.num_heads=2 model.num_encoder_layers=1 model.num_decoder_layers=2"""


@pytest.mark.slow
def test_a_failing_reward_leaves_a_checkpoint_from_which_the_run_goes_on(monkeypatch):
    settings = ONE, "train.steps=4 eval.samples=2 grpo.kl_weight=0"
    assert "a group of samples at step 1" in train("grpo", "unbroken", *settings)
    groups = pathlib.Path("unbroken/samples/train-1.jsonl").read_text().splitlines()
    assert [len(json.loads(line)["rewards"]) for line in groups] == [3, 3]

    calls, reward = [], rewards.near_wanted_length

    def fails_in_step_three(outputs, records):
        calls.append(None)
        return (reward if len(calls) < 3 else rewards.raises_for_five)(outputs, records)

    with monkeypatch.context() as patch:
        patch.setattr(rewards, "near_wanted_length", fails_in_step_three)
        errors = train("grpo", "broken", *settings, status=2)
    assert "data.jsonl, line 4: the reward" in errors and "saved step 2" in errors
    train("grpo", "broken", *settings)
    assert_same_weights("broken", "unbroken")
    assert logged("broken", "reward") == logged("unbroken", "reward")


@pytest.mark.exhaustive
@pytest.mark.parametrize("lora", ["", "lora.rank=2"])
@pytest.mark.parametrize("method", METHODS)
def test_a_run_evaluates_and_resumes_without_its_sources(method, lora):
    name = f"{method}{lora[:4]}"
    for model in ("student", "teacher"):
        shutil.copytree(model, f"{name}-{model}")
    sources = f"model.pretrained={name}-student"
    sources += f" distill.teacher={name}-teacher" * (method == "distill")
    train(method, name, ONE, EVALUATED, lora, sources, "train.steps=2")
    for model in ("student", "teacher"):
        shutil.rmtree(f"{name}-{model}")
    train(method, name, ONE, EVALUATED, lora, sources, "train.steps=4")

    found = evaluate(name, "data.jsonl", "generate.max_new_tokens=8")
    own = {"distill": "kl", "dpo": "margin", "grpo": "reward"}[method]
    for key in ("loss", "chrf", own):
        assert found[key] == pytest.approx(logged(name, f"eval_{key}")[-1], abs=1e-4)
    assert found[own] != 0
    if method == "dpo":
        assert logged(name, "loss")[0] == pytest.approx(math.log(2), abs=1e-6)
        assert logged(name, "eval_accuracy")[-1] > 0.8
    if method == "grpo":
        assert logged(name, "kl")[0] == pytest.approx(0, abs=1e-6) and logged(name, "kl")[-1] > 0
    tpuframe("export", name, f"{name}.export", *["--adapter"] * bool(lora))


@pytest.mark.exhaustive
def test_on_policy_steps_are_the_same_on_any_mesh_and_after_a_resume():
    settings = "distill.on_policy=0.5 tpu.memory_optimization=memory"
    train("distill", "own-one", ONE, settings, "train.steps=4")
    for steps in (1, 4):
        train("distill", "own-several", SEVERAL, settings, f"train.steps={steps}")
    assert_same_weights("own-one", "own-several", tolerance=1e-5)
    # A student finds its own samples far likelier than targets that it has not learned.
    labelled, sampled, *_ = logged("own-one", "cross_entropy")
    assert sampled < labelled - 2


@pytest.mark.exhaustive
def test_a_new_student_learns_span_corruption_in_packed_rows():
    write_records("text.jsonl", [{"text": x["input"] * 3} for x in RECORDS])
    settings = "data.objective=span_corruption data.train=text.jsonl data.pack=true train.steps=8"
    train("distill", "spans", ONE, SMALL, "model.preset=tiny optimizer.name=adamw", settings)
    assert logged("spans", "kl")[-1] < logged("spans", "kl")[0]


@pytest.mark.exhaustive
@pytest.mark.parametrize("preset", ["umt5-small", "t5gemma-s-s", "t5gemma-2-270m-270m"])
def test_other_families(preset):
    family = f"{SMALL} model.preset={preset} model.dropout_rate=0 train.steps=3"
    mesh = "tpu.num_cores=4 mesh.fsdp=2 mesh.tensor=2"
    train("dpo", preset, ONE, family)
    assert logged(preset, "loss")[0] == pytest.approx(math.log(2)) and logged(preset, "margin")[-1]
    train("grpo", f"{preset}-grpo", mesh, f"model.pretrained={preset} train.steps=2")
    assert logged(f"{preset}-grpo", "kl")[0] == pytest.approx(0, abs=1e-6)
    student = f"model.pretrained={preset} model.num_decoder_layers=1 distill.teacher={preset}"
    train("distill", f"{preset}-student", ONE, student, "distill.weight=1 train.steps=3")
    assert 0 < logged(f"{preset}-student", "kl")[-1] < logged(f"{preset}-student", "kl")[0]
    tpuframe("export", f"{preset}-student", f"{preset}.export")


@pytest.mark.exhaustive
@pytest.mark.parametrize("method", METHODS)
def test_a_run_is_planned(method):
    slice_ = "tpu.tpu_version=v5e tpu.pod_topology=2x2 model.spec=local"
    plan = json.loads(tpuframe("plan", *words(method, slice_), "--json")[0])
    assert plan["fits"] and plan["collective_bytes"] > 0
    assert any("sampling" in warning for warning in plan["warnings"]) == (method == "grpo")
