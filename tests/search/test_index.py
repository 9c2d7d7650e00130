"""Exact search over vectors that are split between devices."""

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh

from tpuframe.tasks.text.retrieval.index import VectorIndex, best_documents


def mesh_of(devices):
    return Mesh(np.array(jax.devices()[:devices]), ("data",), axis_types=(AxisType.Auto,))


@pytest.mark.parametrize("devices", [1, 8])
@pytest.mark.parametrize(
    ("count", "top"), [(5, 9), (1003, 200), pytest.param(1_000_003, 10, marks=pytest.mark.slow)]
)
def test_the_best_documents_are_numpys(devices, count, top):
    # Small whole numbers give exact scores, and many ties.
    rng = np.random.default_rng(count)
    documents, queries = (rng.integers(-9, 10, (n, 8)).astype(np.float32) for n in (count, 5))
    found, scores = VectorIndex(documents, mesh_of(devices), by_cosine=False).search(queries, top)
    every = queries @ documents.T
    wanted = np.argsort(-every, axis=1, kind="stable")[:, :top]
    np.testing.assert_array_equal(found, wanted)
    np.testing.assert_array_equal(scores, np.take_along_axis(every, wanted, axis=1))


def test_memory_for_scores_does_not_grow_with_the_corpus():
    def working_bytes(count):
        shapes = (jax.ShapeDtypeStruct((rows, 8), np.float32) for rows in (count, 128))
        with jax.set_mesh(mesh := mesh_of(1)):
            program = best_documents.lower(*shapes, 10, count, mesh).compile()
        return program.memory_analysis().temp_size_in_bytes

    assert working_bytes(10_000_000) <= 1.01 * working_bytes(100_000) < 128 * 100_000 * 4
