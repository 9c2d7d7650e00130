"""The sampler of training, against the model's own distribution."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.models.t5.tiny_checkpoints import (
    FAST_COMPILE,
    byte_ids,
    make_tensors,
    reference_greedy,
    write_checkpoint,
)
from tpuframe import load_pretrained
from tpuframe.generation.sampling import _draw, sample_outputs


@pytest.mark.parametrize("vocab_size", [5, 300])
def test_ids_are_drawn_with_their_probabilities(vocab_size):
    logits, draws = np.random.default_rng(0).normal(0, 2, vocab_size), 20_000
    ids = jax.jit(_draw)(jnp.broadcast_to(logits, (draws, vocab_size)), jax.random.key(0))
    expected = draws * np.exp(logits) / np.exp(logits).sum()
    counts = np.bincount(ids, minlength=vocab_size)
    assert np.all(np.abs(counts - expected) < 4.5 * np.sqrt(expected) + 1)


def test_cold_samples_are_the_greedy_outputs_in_the_form_of_teacher_forcing(tmp_path):
    tensors = make_tensors()
    tensors["lm_head.weight"][1] *= 4
    inputs, length = [byte_ids(text) for text in ("a", "word", "two words", "zz", "Q?")], 6
    padded = np.array([x + [0] * (10 - len(x)) for x in inputs])
    sample = functools.partial(sample_outputs, count=2, length=length, temperature=1e-4)
    model = load_pretrained(write_checkpoint(tmp_path, tensors))
    outputs = jax.jit(sample, compiler_options=FAST_COMPILE)(
        model, padded, np.int32(padded != 0), jax.random.key(0)
    )
    greedy = [reference_greedy(tensors, x, length) for x in inputs]
    assert {ids[-1] == 1 for ids in greedy} == {True, False}
    for row, ids in enumerate(greedy):
        padding = [0] * (length - len(ids))
        expected = [ids + padding, [0, *ids[:-1], *padding], [1] * len(ids) + padding]
        assert [x[row].tolist() for x in outputs] == [[x, x] for x in expected]
