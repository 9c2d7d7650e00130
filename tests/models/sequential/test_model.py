import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from tpuframe import create_mesh
from tpuframe.models.sequential.model import softmax_losses
from tpuframe.parallel.top_k import sharded_top_k
from tpuframe.tasks.sequential.batches import Candidates

rng = np.random.default_rng(0)
QUERIES, TABLE = rng.normal(size=(2, 3, 4)).astype("f"), rng.normal(size=(45, 4)).astype("f")
TARGETS = rng.integers(45, size=(2, 3))


def full(queries, table):
    return optax.softmax_cross_entropy_with_integer_labels(queries @ table.T, TARGETS)


def sampled(queries, table, items, log_weights):
    items = items.ravel()
    return softmax_losses(
        queries, table[TARGETS], TARGETS, table[items], items, log_weights.ravel()
    )


def test_a_small_catalogue_gets_the_full_softmax_and_its_gradients():
    everything = Candidates(TARGETS.ravel(), 45, negatives=45, seed=0).draw(0, rows=2)

    def with_gradients(losses):
        weighted = jax.value_and_grad(lambda *x: jnp.sum(losses(*x) * TARGETS), (0, 1))
        return jax.tree.leaves(jax.jit(weighted)(QUERIES, TABLE))

    found = with_gradients(lambda *x: sampled(*x, *everything))
    for actual, expected in zip(found, with_gradients(full), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-4)


def test_a_sample_estimates_the_normalizer_without_bias():
    candidates = Candidates(np.array([3] * 20 + [5, 7]), 45, negatives=15, seed=0)
    draws = map(np.array, zip(*(candidates.draw(step, 2) for step in range(2000)), strict=True))
    losses = jax.jit(jax.vmap(sampled, (None, None, 0, 0)))(QUERIES / 2, TABLE, *draws)
    np.testing.assert_allclose(np.log(np.exp(losses).mean(0)), full(QUERIES / 2, TABLE), atol=0.04)


@pytest.mark.parametrize(("k", "block"), [(5, 4), (45, 100)])
def test_the_sharded_top_k_is_a_stable_sort(k, block):
    vectors = rng.integers(-2, 3, (56, 4)).astype("f")  # With ties, and a device of padding.
    queries, targets = rng.integers(-2, 3, (6, 4)).astype("f"), TARGETS.ravel()
    excluded = np.c_[[rng.integers(6, size=40), rng.integers(45, size=40)], [-1, -1]]
    sizes = {"k": k, "num_items": 45, "mesh": create_mesh(), "block_items": block}
    top = jax.device_get(sharded_top_k(vectors, queries, excluded, targets, **sizes))
    scores = (queries @ vectors[:45].T).astype(np.float64)
    np.testing.assert_allclose(top.log_normalizers, np.log(np.exp(scores).sum(1)), rtol=1e-6)
    np.testing.assert_array_equal(top.target_scores, scores[np.arange(6), targets])
    scores[tuple(excluded[:, :-1])] = -np.inf
    order = np.argsort(-scores, kind="stable")[:, :k]
    np.testing.assert_array_equal(top.scores, np.take_along_axis(scores, order, 1))
    is_item = np.isfinite(top.scores)
    np.testing.assert_array_equal(top.items[is_item], order[is_item])
