"""A task that compiles in a moment, and that can bring a fault on itself at a chosen step.

`task_args.faults` lists `{host, step, kind}`. Each strikes once in a run directory's life.
`task_args.held_out` names files of pairs, whose examples the evaluation counts on the devices.
"""

import hashlib
import os
import pathlib
import resource
import signal
import time

import jax
import numpy as np
import orbax.checkpoint as ocp
from flax import nnx

from tpuframe import Job, Loss, data
from tpuframe.errors import DataError
from tpuframe.parallel import pod

WIDTH = 16
EOS = 1


class Regression:
    def build(self, rngs):
        return nnx.Linear(WIDTH, WIDTH, rngs=rngs)

    def loss(self, model, batch, key):
        if key is None:
            examples = ((batch["target_ids"] == EOS) & (batch["decoder_segment_ids"] > 0)).sum()
            return Loss(0.0, examples, {"tokens": examples})  # The one metric that is not divided.
        x = batch["x"] * jax.random.bernoulli(key, 0.9, (WIDTH,))
        return Loss(((model(x) - batch["x"][:, ::-1]) ** 2).sum(), x.shape[0])


class Batches:
    def __init__(self, context):
        self.context, self.step = context, 0

    def __iter__(self):
        return self

    def __next__(self):
        context = self.context
        self.step += 1
        for number, fault in enumerate(context.args.get("faults", ())):
            if (fault["host"], fault["step"]) == (context.process_index, self.step):
                mark = pathlib.Path(context.args["marks"], f"fault-{number}")
                if not mark.exists():
                    mark.write_text(str(time.time()))
                    FAULTS[fault["kind"]](mark)
        rows = np.random.default_rng(self.step).normal(size=(context.global_batch_size, WIDTH))
        return {
            "x": np.split(rows.astype(np.float32), context.process_count)[context.process_index]
        }

    def get_state(self):
        return self.step

    def set_state(self, step):
        self.step = step

    def merge_states(self, steps):
        return steps[0]


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def die_in_next_save(_):
    ocp.PyTreeCheckpointHandler.finalize = die  # The arrays are written, and nothing is committed.


def preempt(_):
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(1)  # Steps take a millisecond, and would outrun the notice to the other host.


def bad_record(_):
    raise DataError("toy.jsonl, line 7: not a record")


def end(_):
    raise StopIteration


def fill_disk(_):
    """From now on no file may grow past 100 bytes."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, resource.RLIM_INFINITY))


def pause(mark):
    """Holds the run until the test removes the mark."""
    while mark.exists():
        time.sleep(0.1)


FAULTS = {
    "kill": die,
    "kill_in_save": die_in_next_save,
    "term": preempt,
    "bad_record": bad_record,
    "end": end,
    "fill_disk": fill_disk,
    "pause": pause,
}


def job(context):
    def print_weights(trainer):
        digest = hashlib.sha256()
        for weight in jax.tree.leaves(nnx.state(trainer.model)):
            digest.update(np.asarray(weight).tobytes())
        if pod.is_leader():
            print(f"weights {digest.hexdigest()}", flush=True)

    def count(trainer, path):
        batches = data.EvalBatches(
            data.DataConfig(eval=path, objective="seq2seq", input_length=8, pack=False),
            data.load_tokenizer("bytes"),
            batch_size=4,
            process_index=context.process_index,
            process_count=context.process_count,
        )
        return trainer.evaluate(batches)["tokens"]

    def evaluate(trainer):
        return {
            name: count(trainer, path) for name, path in context.args.get("held_out", {}).items()
        }

    return Job(
        task=Regression(),
        batches=Batches(context),
        evaluate=evaluate,
        save_assets=lambda run_dir: (run_dir / "notes.txt").write_text("a toy"),
        finish=print_weights,
        steps_per_epoch=context.args.get("steps_per_epoch"),
    )
