"""Run on each host of a pod: trains on three kinds of batches, and counts coordinator barriers."""

import json
import pathlib
import sys

import numpy as np
import optax
from flax import nnx

from tpuframe import Loss, TPUConfig, TrainConfig, Trainer, create_mesh, data
from tpuframe.data.shapes import FREE_COMPILES
from tpuframe.parallel import pod, private_jax
from tpuframe.tasks.text.batches import repacked, tiling_on

STEPS, ROWS = 24, 16


class CountingClient:
    def __init__(self, client):
        self.client, self.barriers = client, 0

    def __getattr__(self, name):
        self.barriers += name == "wait_at_barrier"
        return getattr(self.client, name)


class SumOfIds:
    """Its `total` metric shows which tokens each step saw, however they were packed."""

    def build(self, rngs):
        return nnx.Linear(1, 1, rngs=rngs)

    def loss(self, model, batch, key):
        total = batch["target_ids"].sum().astype("float32")
        return Loss(model(total[None]).sum(), 1, {"total": total})


def text_batches(path, host=0, hosts=1, **settings):
    config = data.DataConfig(train=str(path), input_length=64, workers=0, **settings)
    place = {"process_index": host, "process_count": hosts}
    tokenizer = data.load_tokenizer("bytes")
    return data.TrainingBatches(config, tokenizer, seed=0, global_batch_size=ROWS, **place)


def pairs(folder, *place):
    settings = {"objective": "seq2seq", "target_length": 64, "pack": False}
    return text_batches(folder / "pairs.jsonl", *place, **settings)


def main(folder):
    tpu = TPUConfig(enable_pod_coordination=True, xla_optimization_level="none")
    mesh = create_mesh(tpu)
    runtime = private_jax.runtime()
    place = runtime.process_id, runtime.num_processes
    client = runtime.client = CountingClient(runtime.client)
    kinds = {
        "pretraining": text_batches(folder / "text.txt", *place),
        "repacked": repacked(pairs(folder, *place), tiling_on(mesh, None), sum, 1, FREE_COMPILES),
        "own": ({"target_ids": np.full((ROWS // place[1], 1), n)} for n in range(STEPS)),
    }
    config = TrainConfig(steps=STEPS, log_every=1000, checkpoint_seconds=3600)
    found = {}
    for kind, batches in kinds.items():
        trainer = Trainer(SumOfIds(), optax.sgd(0.0), tpu, folder / kind, train=config, mesh=mesh)
        steps = [(client.barriers, metrics["total"]) for metrics in trainer.steps(batches)]
        found[kind] = [(barriers, float(total)) for barriers, total in steps]
    runtime.client = client.client
    if pod.is_leader():
        (folder / "found.json").write_text(json.dumps(found))


if __name__ == "__main__":
    with pod.failing_together():
        main(pathlib.Path(sys.argv[1]))
