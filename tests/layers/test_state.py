"""A part's state is the same under remat and scan as without them."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from tests.layers.support import jit, seeded
from tpuframe.layers import (
    AuxiliaryLoss,
    Execution,
    LayerConfig,
    ModuleSpec,
    TransformerBlock,
    TransformerBlockSubmodules,
    segment_positions,
    take_auxiliary_loss,
)
from tpuframe.training.weights import named_leaves

pytestmark = pytest.mark.filterwarnings("ignore:Using 'Module.sow")
X = np.random.default_rng(0).normal(size=(2, 3, 4)).astype(np.float32)


class Stateful(nnx.Module):
    def __init__(self, config, *, gain=1.0, shares_rngs=False, rngs):
        self.gain = gain
        self.norm = nnx.BatchNorm(config.d_model, momentum=0.5, rngs=rngs)
        self.rngs = rngs if shares_rngs else rngs.fork()
        self.drop = nnx.Dropout(0.5)
        self.balance = AuxiliaryLoss(jnp.zeros(()))

    def __call__(self, x, context, key):
        y = self.gain * self.drop(self.norm(x), rngs=self.rngs)
        self.balance[...] = jnp.square(y).mean()
        self.sow(nnx.Intermediate, "peak", y.max())
        return x + y


def stack_of(specs, **execution):
    config = LayerConfig(4, 4, 2, 2, execution=Execution(**execution))
    parts = TransformerBlockSubmodules(specs, shared_bias=False)
    return seeded(lambda rngs: TransformerBlock(config, submodules=parts, rngs=rngs))


@functools.cache
def outcome(shares_rngs=False, **execution):
    """Two calls' hidden states and auxiliary losses, the state after them, and the gradients."""
    specs = [ModuleSpec(Stateful, {"gain": x, "shares_rngs": shares_rngs}) for x in (1, 2, 1, 2, 3)]
    graph, params, rest = nnx.split(stack_of(specs, **execution), nnx.Param, ...)

    def losses(params):
        stack = nnx.merge(graph, params, rest, copy=True)
        calls = [(stack(X, return_hidden_states=True), take_auxiliary_loss(stack)) for _ in "ab"]
        return calls[1][1], (calls, named_leaves(nnx.state(stack, nnx.Not(nnx.RngKey))))

    return jit(jax.grad(losses, has_aux=True))(params)


@pytest.mark.parametrize(
    "execution",
    [
        pytest.param({"remat": "full"}, marks=pytest.mark.slow),
        {"remat": "minimal", "scan_layers": True},
    ],
)
def test_state_survives(execution):
    gradients, (calls, state) = outcome(**execution)
    chex.assert_trees_all_close((gradients, (calls, state)), outcome(), atol=1e-4, rtol=1e-4)
    ((first, hidden), loss), ((second, _), _) = calls
    assert loss > 0 and state["layers.2.balance"] == 0 and not np.allclose(first, second)
    assert len(hidden) == 6 and (hidden[0] == X).all() and (hidden[-1] == first).all()
    assert sum("layers.3.peak" in name for name in state) == 2
    assert all(np.any(x) for name, x in named_leaves(gradients).items() if name.startswith("lay"))


@pytest.mark.slow
def test_layers_that_share_state_still_see_each_others_writes():
    chex.assert_trees_all_close(
        outcome(True, scan_layers=True), outcome(True), atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize(
    ("kinds", "groups"),
    [("aaab", [[0, 1, 2]]), ("aabaaba", [[0, 3], [1, 4], [2, 5]]), ("abb", [[1, 2]]), ("ab", [])],
)
def test_a_scan_covers_a_repeating_pattern(kinds, groups):
    stack = stack_of([ModuleSpec(Stateful, {"gain": ord(x)}) for x in kinds], scan_layers=True)
    index = {id(layer): i for i, layer in enumerate(stack.layers)}
    assert [[index[id(x)] for x in group] for group in stack.scanned_layers()] == groups


def test_positions_restart_in_each_segment():
    ids = np.random.default_rng(0).integers(0, 3, (50, 9))
    for row, found in zip(
        ids, np.asarray(jit(lambda x: segment_positions(x, 9))(ids)), strict=True
    ):
        current = start = None
        for index in np.flatnonzero(row):
            current, start = row[index], start if row[index] == current else index
            assert found[index] == index - start
