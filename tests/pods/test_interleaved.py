"""A pod whose hosts interleave in the mesh, as on a real slice, evaluates as one process does."""

import json

import pytest

from tests.pods.test_host_counts import CONFIG, records

pytestmark = pytest.mark.slow

# Eight devices, whose four hosts stand in the order 0 0 1 1 3 3 2 2.
SLICE = "tpu.tpu_version=v5e", "tpu.pod_topology=2x4"
COMMON = "train.steps=1", "train.global_batch_size=8"


def t5(folder):
    (folder / "train.jsonl").write_text(records(30))
    (folder / "eval.jsonl").write_text(records(13))
    (folder / "t5.yaml").write_text(CONFIG)
    return folder / "t5.yaml", "model.dropout_rate=0", "data.pack=false", "eval.samples=13"


def recommender(folder):
    for name, count in (("train", 40), ("eval", 13)):
        rows = ({"user": n % 7, "item": n % 5, "label": n * n % 3 % 2} for n in range(count))
        (folder / f"{name}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    (folder / "clicks.yaml").write_text(
        """
task: recommender
tpu: {xla_optimization_level: none, mixed_precision: false}
model: {embedding_dim: 4, top_mlp: [4]}
data: {sparse_fields: [user, item]}
optimizer: {name: adamw, schedule: constant, warmup_steps: 0}
"""
    )
    return (folder / "clicks.yaml",)


@pytest.mark.exhaustive
@pytest.mark.parametrize("task", [t5, recommender])
def test_interleaved_hosts_give_the_counts_and_metrics_of_one(processes, tmp_path, task):
    config, *words = task(tmp_path)
    words += [*COMMON, *(f"data.{x}={tmp_path}/{x}.jsonl" for x in ("train", "eval"))]
    processes.start("train", config, f"run_dir={tmp_path}/one", *words).ends_with(0)
    pod = f"run_dir={tmp_path}/pod", "--max-restarts=0", *SLICE
    processes.launch(config, 4, *pod, *words).ends_with(0)

    one, four = (
        json.loads((tmp_path / name / "metrics.jsonl").read_text().splitlines()[-1])
        for name in ("one", "pod")
    )
    assert "eval_loss" in one and four == pytest.approx(one, abs=1e-5)
    if task is t5:
        one, four = ((tmp_path / name / "samples/1.jsonl").read_text() for name in ("one", "pod"))
        assert four == one and one.count("\n") == 13
