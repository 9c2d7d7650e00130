"""Exact search by cosine or by dot product, over vectors that are split between the devices."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tpuframe.errors import DataError
from tpuframe.parallel.top_k import sharded_top_k

# Each pass over the corpus serves this many queries, which is the width of a TPU's matrix unit.
_QUERIES_AT_ONCE = 128


class VectorIndex:
    """A device scores a block of its own documents at a time, and keeps only the best."""

    def __init__(self, vectors: np.ndarray, mesh: Mesh, *, by_cosine: bool = True) -> None:
        """`vectors` is [documents, width]."""
        self._count, self._width = vectors.shape
        self._mesh, self._by_cosine = mesh, by_cosine
        rows = self._count + -self._count % mesh.size

        def shard(index: tuple[slice, ...] | None) -> np.ndarray:
            start, stop, _ = (index or [slice(None)])[0].indices(rows)
            own = self._scaled(vectors[start:stop])
            return np.pad(own, ((0, stop - start - len(own)), (0, 0)))

        sharding = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
        self._vectors = jax.make_array_from_callback((rows, self._width), sharding, shard)

    def search(self, queries: np.ndarray, top: int) -> tuple[np.ndarray, np.ndarray]:
        """The best documents and their scores, both [queries, top]. Ties go to the first."""
        check_widths(queries.shape[1], self._width)
        padded = np.pad(self._scaled(queries), ((0, -len(queries) % _QUERIES_AT_ONCE), (0, 0)))
        with jax.set_mesh(self._mesh):
            found = [
                best_documents(self._vectors, some, min(top, self._count), self._count, self._mesh)
                for some in np.split(padded, len(padded) // _QUERIES_AT_ONCE)
            ]
        documents, scores = (np.concatenate(x)[: len(queries)] for x in zip(*found, strict=True))
        return documents, scores

    def _scaled(self, vectors: np.ndarray) -> np.ndarray:
        return unit_length(vectors) if self._by_cosine else np.asarray(vectors, np.float32)


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def best_documents(
    vectors: jax.Array, queries: jax.Array, top: int, count: int, mesh: Mesh
) -> tuple[jax.Array, jax.Array]:
    """A program of its own, so that the compiler drops what only a recommender needs."""
    no_exclusions, no_targets = jnp.zeros((2, 0), jnp.int32), jnp.full(len(queries), -1)
    best = sharded_top_k(
        vectors, queries, no_exclusions, no_targets, k=top, num_items=count, mesh=mesh
    )
    return best.items, best.scores


def unit_length(vectors: np.ndarray) -> np.ndarray:
    """A vector of zeros stays as it is."""
    vectors = np.asarray(vectors, np.float32)
    norms = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return vectors / np.where(norms > 0, norms, 1)


def check_widths(of_queries: int, of_documents: int) -> None:
    if of_queries != of_documents:
        raise DataError(
            f"the queries' vectors have {of_queries} numbers and the corpus's have {of_documents}; "
            "make both with the same model."
        )
