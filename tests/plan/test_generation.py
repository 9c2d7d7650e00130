"""`tpuframe plan --generate`."""

import json

import jax
import pytest

from tpuframe import generate
from tpuframe.errors import UserError
from tpuframe.generation import decode_loop
from tpuframe.generation.batching import Runner
from tpuframe.generation.lowering import lower_decode
from tpuframe.plan import generation
from tpuframe.run import load_config

SLICE = ["tpu.tpu_version=v5e", "tpu.pod_topology=2x2"]
SHALLOW = ["model.num_encoder_layers=1", "model.num_decoder_layers=1"]


def test_it_gives_the_time_and_cost_of_a_token_and_dumps_the_loop(plan, tmp_path):
    options = "--generate", "--price=2", f"--dump={tmp_path}", "--json"
    sizes = "mesh.tensor=4", "train.global_batch_size=16", "generate.max_new_tokens=50"
    report = plan("t5_1_1_base", *SLICE, *SHALLOW, *sizes, *options)
    assert report["fits"] and report["rough"] and report["mesh"]["tensor"] == 4
    # Keys and values, in bfloat16, for 16 rows of 3 of the 12 heads.
    assert report["hbm_bytes"]["self_attention_cache"] == 2 * 2 * 16 * 3 * 64 * 64
    # The embedding, two attentions and the MLP each sum the stream, which counts twice.
    assert report["collective_bytes_by_kind"]["all-reduce"] == 4 * 2 * (16 * 768 * 2)

    speeds = report["collectives_exposed"]
    seconds = report["compute_seconds"] + report["collective_seconds"]
    assert speeds["tokens_per_second"] == pytest.approx(16 / seconds)
    assert speeds["cost_per_million_tokens"] == pytest.approx(2 * 4 * seconds / 16 * 1e6 / 3600)
    assert "Cost a million, at $2.00 a chip-hour" in generation.as_text(report)
    assert json.loads((tmp_path / "plan.json").read_text()) == report
    assert "stablehlo.while" in (tmp_path / "decode.mlir").read_text()


def test_a_cache_that_does_not_fit_gets_advice_and_no_time(plan):
    overrides = *SLICE, *SHALLOW, "train.global_batch_size=65536"
    report = plan("t5_1_1_base", *overrides, "--generate", "--json")
    assert not report["fits"] and report["compute_seconds"] is None
    assert "Lower train.global_batch_size" in generation.as_text(report)


def test_the_planned_loop_is_the_one_that_generate_runs(monkeypatch):
    config = load_config("quickstart", [*SHALLOW, "mesh.fsdp=2", "train.global_batch_size=4"])
    inputs = config.decode_inputs(jax.devices()[:2])
    ran = []

    def call(runner, function, static, *arguments, donated=None):
        with jax.set_mesh(runner.mesh):
            placed = jax.tree.map(runner._placed, arguments)
            traced = runner.trace(function, static, *placed, donated=donated)
        if function is decode_loop.decode:
            ran.append(str(traced.jaxpr))
            raise InterruptedError
        return traced.out_info

    planned = []
    trace = Runner.trace
    with monkeypatch.context() as patch:
        patch.setattr(
            Runner, "trace", lambda *a, **k: planned.append(trace(*a, **k)) or planned[-1]
        )
        lower_decode(inputs)
    monkeypatch.setattr(Runner, "__call__", call)
    with pytest.raises(InterruptedError):
        generate(inputs.model, [[5] * inputs.input_length] * 4, inputs.config, batch_size=4)
    assert ran == [str(planned[-1].jaxpr)]


def test_a_task_without_text_is_refused():
    with pytest.raises(UserError, match="generates no text"):
        generation.plan_generation(load_config("recommender", SLICE))
