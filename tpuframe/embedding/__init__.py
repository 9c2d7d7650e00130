"""Row-sharded embedding tables with sparse lookups and sparse updates."""

from tpuframe.embedding.batch import SparseBatch
from tpuframe.embedding.hashing import hash_ids
from tpuframe.embedding.inputs import Bags, bags_from_lists, bags_from_matrix, bags_from_padded
from tpuframe.embedding.layer import ShardedEmbedding
from tpuframe.embedding.optimizers import FTRL, SGD, Adagrad, Adam, RowWiseAdagrad
from tpuframe.embedding.queue import EmbeddingQueue
from tpuframe.embedding.table import TableConfig
from tpuframe.embedding.variables import EmbeddingTable

__all__ = [
    "FTRL",
    "SGD",
    "Adagrad",
    "Adam",
    "Bags",
    "EmbeddingQueue",
    "EmbeddingTable",
    "RowWiseAdagrad",
    "ShardedEmbedding",
    "SparseBatch",
    "TableConfig",
    "bags_from_lists",
    "bags_from_matrix",
    "bags_from_padded",
    "hash_ids",
]
