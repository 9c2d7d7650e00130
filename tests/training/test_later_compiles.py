"""A run's other shapes compile on a thread, while it trains in one that holds its batches."""

import threading

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from jax._src import monitoring

from tests.data.support import open_batches, write_pairs
from tpuframe import Trainer
from tpuframe.data.packing import Tiling
from tpuframe.data.repacking import RepackedBatches
from tpuframe.data.shapes import CompileCost
from tpuframe.parallel.mesh import AXES
from tpuframe.training.config import TrainConfig
from tpuframe.training.task import Loss

STEPS = 60


class Sizes:
    """Notes the thread that traces each shape, and reports each step's positions."""

    def __init__(self, on_trace=lambda count: None):
        self.traced, self._on_trace = [], on_trace

    def build(self, rngs):
        return nnx.Linear(1, 1, rngs=rngs)

    def loss(self, model, batch, key):
        self.traced.append(threading.current_thread())
        self._on_trace(len(self.traced))
        size = batch["input_ids"].size + batch["target_ids"].size
        total = model(batch["input_ids"][..., None] / 256).var()
        return Loss(total, np.float32(1), {"positions": np.float32(size)})


@pytest.fixture(scope="module")
def batches(tmp_path_factory):
    rng = np.random.default_rng(0)
    sizes = rng.lognormal(2.2, 0.5, (600, 1)) * rng.uniform(0.7, 1.3, (600, 2))
    pairs = [(f"{i}".ljust(a, "x"), "y" * b) for i, (a, b) in enumerate(sizes.astype(int))]
    path = write_pairs(tmp_path_factory.mktemp("pairs") / "a.jsonl", pairs)
    settings = {"train": path, "objective": "seq2seq", "input_length": 128, "pack": False}
    compiles = CompileCost(work=4000, steps=5000)
    return lambda: RepackedBatches(open_batches(16, **settings), Tiling(), sum, compiles=compiles)


def steps_of(task, batches, steps=STEPS, run_dir=None):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]).reshape([1] * len(AXES)), AXES)
    config = TrainConfig(steps=steps, log_every=1)
    return Trainer(task, optax.sgd(0.1), run_dir=run_dir, train=config, mesh=mesh).steps(batches)


def test_training_goes_on_during_a_compile_and_each_shape_compiles_once(batches):
    batches, may_compile, compiled = batches(), threading.Event(), []
    delay = min(x for x in batches.buckets.delays if x)
    task = Sizes(lambda count: count == 1 or may_compile.wait(30))

    def note(event, _seconds, fun_name="", **_):
        if event.endswith("backend_compile_duration") and "train_step" in fun_name:
            compiled.append(threading.current_thread())

    monitoring.register_event_duration_secs_listener(note)
    try:
        positions = []
        for metrics in steps_of(task, batches):
            positions.append(metrics["positions"])
            if metrics["step"] == delay:
                assert len(compiled) == 1
                may_compile.set()
    finally:
        monitoring.unregister_event_duration_listener(note)
    assert delay > 5 and set(positions[:delay]) == {max(positions)}
    assert len(set(positions)) == len(compiled) == 3
    assert threading.current_thread() not in compiled[:2]


def test_a_run_that_ends_before_a_shapes_turn_does_not_compile_it(batches):
    task = Sizes()
    assert len(list(steps_of(task, batches(), steps=5))) == 5
    assert len(task.traced) == 1


@pytest.mark.slow
def test_a_resume_takes_the_same_shapes_at_the_same_steps(batches, tmp_path):
    def positions(*arguments):
        return [x["positions"] for x in steps_of(Sizes(), batches(), *arguments)]

    assert positions(7, tmp_path) + positions(STEPS, tmp_path) == positions()


def test_a_compile_that_fails_on_the_thread_fails_the_step_that_needs_it(batches):
    def refuse_other_shapes(count):
        if count > 1:
            raise ValueError("not this shape")

    done = []
    with pytest.raises(ValueError, match="not this shape"):
        done.extend(steps_of(Sizes(refuse_other_shapes), batches()))
    assert len(done) > 5
