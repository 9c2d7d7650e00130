"""Dropout masks are statistically sound, and follow each example wherever it is packed."""

import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tpuframe.kernels.attention import drop_values
from tpuframe.kernels.hashing import keep_mask
from tpuframe.layers import AttentionContext
from tpuframe.layers.dropout import (
    dropout,
    split_key,
    split_layer_key,
    with_a_mask_per_token,
    with_origins,
)

AXES = ("step", "layer", "site", "example", "position", "feature")
RATE = 0.3


@pytest.fixture(scope="module")
def deviations():
    """Masks along `AXES`, from keys derived as training derives them, with mean 0 and spread 1."""
    counters = np.indices((12, 24, 32), sparse=True)

    def of_layer(key):
        sites = jnp.stack(split_layer_key(key, 6))
        return jax.vmap(lambda site: keep_mask(site, RATE, *counters))(sites)

    def of_step(step):
        key = jax.random.fold_in(jax.random.key(0), step)
        return jax.vmap(of_layer)(jnp.stack(split_key(key, 6)))

    masks = np.asarray(jax.jit(jax.vmap(of_step))(np.arange(6)))
    return ((masks - (1 - RATE)) / np.sqrt(RATE * (1 - RATE))).astype(np.float32)


def z_score(x):
    """A standard normal, if the elements are uncorrelated with mean 0 and spread 1."""
    return x.sum(dtype=np.float64) / np.sqrt(x.size)


@pytest.mark.parametrize("axis", range(len(AXES)), ids=AXES)
def test_every_slice_keeps_its_share_and_is_independent_of_the_others(deviations, axis):
    slices = np.moveaxis(deviations, axis, 0).reshape(deviations.shape[axis], -1)
    assert max(abs(z_score(x)) for x in (deviations, *slices)) < 4.5
    products = (slices @ slices.T)[np.triu_indices(len(slices), 1)] / np.sqrt(slices.shape[1])
    assert np.abs(products).max() < 4.5


def test_three_corners_of_a_square_say_nothing_of_the_fourth(deviations):
    """A hash that only adds or XORs its counters' own hashes would fail this."""
    for axes in itertools.combinations(range(len(AXES)), 2):
        x = np.moveaxis(deviations, axes, (0, 1))
        assert abs(z_score(x[::2, ::2] * x[1::2, ::2] * x[::2, 1::2] * x[1::2, 1::2])) < 4.5


def test_masks_per_token_average_out_and_follow_their_example():
    def dropped(segment_ids, example_ids):
        context = AttentionContext(jnp.array([segment_ids]), example_ids=jnp.array([example_ids]))
        x, own = jnp.ones((1, len(segment_ids), 64)), with_a_mask_per_token(with_origins(context))
        return dropout(x, RATE, jax.random.key(0), own)[0]

    alone = dropped([1] * 400, [7])
    np.testing.assert_allclose(alone.mean(axis=0), 1, atol=0.15)
    np.testing.assert_array_equal(dropped([1] * 5 + [2] * 400, [3, 7])[5:], alone)


@pytest.mark.parametrize("rate", [0.001, 0.1, 0.5, 0.99])
def test_hidden_dropout_drops_its_rate_and_keeps_the_mean(rate):
    x = np.asarray(dropout(jnp.ones((256, 2, 1024)), rate, jax.random.key(1)))
    np.testing.assert_array_equal(x[:, 0], x[:, 1])
    assert abs(z_score(((x[:, 0] == 0) - rate) / np.sqrt(rate * (1 - rate)))) < 4.5
    np.testing.assert_allclose(x[x != 0], 1 / (1 - rate), 1e-6)


def test_an_example_has_the_masks_of_its_own_row_wherever_it_is_packed():
    @jax.jit
    def masks(context):
        ones, key = jnp.ones((4, 12, 64)), jax.random.key(0)
        values = drop_values(ones[..., None], 0.5, key, with_origins(context).origins)
        return jnp.stack([dropout(ones, 0.5, key, context), values[..., 0]], -1)

    alone, rng = np.asarray(masks(AttentionContext())), np.random.default_rng(0)
    for _ in range(20):
        example_ids, lengths = rng.integers(4, size=(4, 3)), rng.integers(1, 5, size=(4, 3))
        segment_ids = np.array([np.repeat([1, 2, 3, 0], [*x, 12 - x.sum()]) for x in lengths])
        packed = np.asarray(masks(AttentionContext(segment_ids, example_ids=example_ids)))
        for (row, slot), example in np.ndenumerate(example_ids):
            own = packed[row, segment_ids[row] == slot + 1]
            np.testing.assert_array_equal(own, alone[example, : len(own)])


@pytest.mark.parametrize("key", [jax.random.PRNGKey, lambda seed: jax.random.key(seed, impl="rbg")])
def test_a_layer_takes_any_kind_of_key(key):
    draws = [jax.random.bits(x) for seed in (0, 1) for x in split_layer_key(key(seed), 3)]
    assert len(set(map(int, draws))) == 6


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="JAX 0.10 fuses across a barrier")
def test_a_cpu_keeps_the_hash_out_of_the_kernels_that_read_a_mask():
    """Each kernel with a copy of the hash would be compiled apart, which slows a start down."""

    def layer(x, key):
        for site in split_layer_key(key, 3):
            x = dropout(jnp.sin(x), RATE, site) @ x[0]
        return x.sum()

    program = jax.jit(jax.grad(layer)).lower(jnp.ones((2, 8, 8)), jax.random.key(0)).compile()
    kernels = re.findall(r"^%fused.*?^}", program.as_text(), re.MULTILINE | re.DOTALL)
    hashing = [kernel for kernel in kernels if " xor(" in kernel]
    assert hashing and not any("f32[" in kernel for kernel in hashing)
