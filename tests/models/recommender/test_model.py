import itertools

import jax
import numpy as np
import pytest
from flax import nnx

from tpuframe.models.recommender.config import RecommenderConfig
from tpuframe.models.recommender.model import Recommender
from tpuframe.tasks.recommender.task import area_under_roc, label_ranks


def linear(layer, x):
    return x @ np.array(layer.kernel[...]) + np.array(layer.bias[...])


def test_logits_match_a_numpy_dlrm():
    rng = np.random.default_rng(0)
    dense = np.c_[rng.normal(50, 9, 5), np.full(5, 7)].astype(np.float32)
    activations = {"a": rng.normal(size=(5, 2, 4)), "b": rng.normal(size=(5, 1, 4))}
    config = RecommenderConfig(embedding_dim=4, bottom_mlp=[], top_mlp=[6], dropout_rate=0.5)
    moments = dense.mean(0), dense.std(0)
    model = nnx.jit(lambda: Recommender(config, None, 3, moments, 2, np.float32, nnx.Rngs(0)))()
    (bottom,), (hidden, last) = model.bottom.layers[1].layers, model.top.layers

    standard = np.c_[(dense[:, 0] - dense[:, 0].mean()) / dense[:, 0].std(), np.zeros(5)]
    vectors = [*activations["a"].swapaxes(0, 1), activations["b"][:, 0], linear(bottom, standard)]
    dots = [(u * v).sum(1, keepdims=True) for u, v in itertools.combinations(vectors, 2)]
    expected = linear(last, np.maximum(linear(hidden, np.hstack(vectors + dots)), 0))
    run = nnx.jit(lambda model, key: model(activations, dense, key))
    np.testing.assert_allclose(run(model, None), expected, atol=1e-5)
    assert abs(run(model, jax.random.key(0)) - expected).max() > 0.1


@pytest.mark.parametrize("rank", [None, 3])
def test_logits_match_a_numpy_dcnv2(rank):
    activations = {"a": np.random.default_rng(0).normal(size=(2, 2, 4))}
    sizes = {"embedding_dim": 4, "bottom_mlp": [], "top_mlp": [], "cross_layers": 2}
    config = RecommenderConfig(interaction="cross", cross_rank=rank, **sizes)
    moments = np.array([5.0]), np.array([2.0])
    model = nnx.jit(lambda: Recommender(config, None, 2, moments, 1, np.float32, nnx.Rngs(0)))()
    bottom = linear(model.bottom.layers[1].layers[0], np.array([[2], [0]]))
    x = first = np.hstack([activations["a"].reshape(2, 8), bottom])
    for layer in model.cross:
        x = first * linear(layer.up, x @ np.array(layer.down.kernel[...]) if rank else x) + x
    found = nnx.jit(lambda model: model(activations, np.array([[9], [np.nan]])))(model)
    np.testing.assert_allclose(found, linear(model.top.layers[0], x), atol=1e-5)


def test_auc_counts_pairs_and_halves_ties():
    rng = np.random.default_rng(0)
    scores, labels = rng.integers(6, size=80), rng.integers(2, size=80)
    pairs = scores[labels == 1, None] - scores[labels == 0]
    assert area_under_roc(scores, labels) == pytest.approx((np.sign(pairs).mean() + 1) / 2)


def test_ties_and_nans_earn_no_recall():
    logits = np.array([[1, 3, 2], [1, 3, 2], [0, 0, 0], [np.nan] * 3])
    assert jax.jit(label_ranks)(logits, np.array([1, 2, 0, 0])).tolist() == [1, 2, 3, 3]
