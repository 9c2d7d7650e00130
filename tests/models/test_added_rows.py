"""Trainable rows, in a family with two tables."""

import jax
import numpy as np
from flax import nnx

from tests.models.families.test_agreement import FAST_COMPILE, write_folder
from tpuframe.layers.lora import is_adapter
from tpuframe.models.added_rows import grown, with_trainable_rows
from tpuframe.models.loading import load_pretrained

IDS, INPUTS = (5, 9), np.array([[5, 7, 9, 1]])


def test_rows_act_as_an_edit_of_every_table(tmp_path):
    plain = load_pretrained(write_folder(tmp_path, "t5gemma"), "local")
    model = with_trainable_rows(nnx.clone(plain), IDS)
    assert len(jax.tree.leaves(nnx.state(model, is_adapter))) == 2
    for name in ("embedding", "decoder_embedding"):
        rows, table = getattr(model, name).table_rows.lora_b, getattr(plain, name).table
        rows[...] = np.random.default_rng(0).normal(size=rows.shape).astype(np.float32)
        table[...] = table[...].at[np.array(IDS)].add(rows[...])
    forward = jax.jit(lambda model: model(INPUTS, INPUTS), compiler_options=FAST_COMPILE)
    np.testing.assert_allclose(forward(model), forward(plain), atol=1e-5)


def test_a_head_grows_by_columns_like_its_own():
    head = np.random.default_rng(0).normal([[5.0], [-3.0]], [[2.0], [0.1]], (2, 300))
    head[:, 200:] = 99  # Spare columns, which new ids take first.
    head = head.astype(np.float32)
    found = np.asarray(grown(head, 1, range(200, 500), 512, 0))
    np.testing.assert_array_equal(found[:, :200], head[:, :200])
    np.testing.assert_allclose(found[:, 200:500].mean(1), [5, -3], rtol=0.1)
    np.testing.assert_allclose(found[:, 200:500].std(1), [2, 0.1], rtol=0.2)
    np.testing.assert_allclose(found[:, 500:].T, [head[:, :200].mean(1)] * 12, rtol=1e-5)
    np.testing.assert_array_equal(grown(head, 1, range(200, 202), 300, 0)[:, 202:], head[:, 202:])
