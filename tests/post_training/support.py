"""A tiny student, a teacher and eight records, in the working directory of a test module."""

import json
import pathlib

import numpy as np

from tests.models.t5.tiny_checkpoints import make_tensors, write_checkpoint
from tests.pretrained.support import tpuframe
from tpuframe import load_weights

RECORDS = [
    {
        "input": f"word {n}" + "!" * (n % 3),
        "target": "yes"[: 1 + n % 3] * (1 + n % 2),
        "rejected": "no" * (1 + n % 4 % 3),
        "wanted": 2 + n,
    }
    for n in range(8)
]
LEARNING_RATE = 0.005
COMMON = f"""model.pretrained=student data.train=data.jsonl data.input_length=16
    data.target_length=8 train.global_batch_size=8 train.log_every=1 optimizer.name=optax:sgd
    optimizer.learning_rate={LEARNING_RATE} optimizer.clip_norm=null eval.samples=0
    tpu.xla_optimization_level=none tpu.simulate=true tpu.mixed_precision=false
    tpu.memory_optimization=speed"""
METHODS = {
    "distill": """distill.teacher=teacher distill.temperature=2 distill.weight=0.75
        model.dropout_rate=0""",
    "dpo": "data.chosen_field=target dpo.beta=0.3 dpo.sft_weight=0.2",
    "grpo": """grpo.reward=tests.post_training.rewards:near_wanted_length grpo.group_size=3
        grpo.kl_weight=0.5 grpo.temperature=0.8""",
}
ONE = "tpu.num_cores=1"
SEVERAL = "tpu.num_cores=8 mesh.data=2 mesh.fsdp=2 mesh.tensor=2 train.microbatches=2"


def write_files(folder):
    student = make_tensors()
    student["lm_head.weight"][1] *= 4  # So that some samples end early.
    write_checkpoint(folder / "student", student)
    write_checkpoint(folder / "teacher", make_tensors(seed=1))
    write_records(folder / "data.jsonl", RECORDS)


def write_records(path, records):
    pathlib.Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))


def words(method, *settings):
    return [method, *" ".join([COMMON, METHODS[method], *settings]).split()]


def train(method, run_dir, *settings, status=0):
    """Its stderr."""
    return tpuframe("train", *words(method, f"run_dir={run_dir}", *settings), status=status)[1]


def logged(run_dir, name):
    lines = map(json.loads, pathlib.Path(run_dir, "metrics.jsonl").read_text().splitlines())
    return [line[name] for line in lines if name in line]


def assert_same_weights(run_dir, other, tolerance=0):
    ours, theirs = load_weights(run_dir), load_weights(other)
    assert ours.keys() == theirs.keys()
    for name in ours:
        np.testing.assert_allclose(ours[name], theirs[name], rtol=0, atol=tolerance, err_msg=name)
