"""The layer written out with loops in float64 NumPy, and inputs to compare it on."""

import jax
import numpy as np
from flax import nnx
from jax.sharding import AxisType, Mesh

from tpuframe.embedding import FTRL, SGD, Adagrad, Adam, RowWiseAdagrad, ShardedEmbedding


def make_mesh(*sizes, names="xyz", types=None):
    if not sizes:
        return None
    devices = np.array(jax.devices()[: np.prod(sizes)]).reshape(sizes)
    return Mesh(devices, tuple(names[: len(sizes)]), types or (AxisType.Auto,) * len(sizes))


def make_layer(*tables, batch_size=4, mesh=None, **options):
    return ShardedEmbedding(tables, batch_size=batch_size, mesh=mesh, rngs=nnx.Rngs(0), **options)


def random_inputs(rng, count, num_samples, vocabulary_size):
    """Unordered, with many duplicates."""
    ids = (rng.zipf(1.3, count) * 7) % vocabulary_size
    return rng.integers(num_samples, size=count), ids, rng.uniform(0.2, 2, count).astype("f4")


def bag_matrix(samples, ids, weights, combiner, num_samples, vocabulary_size):
    """The matrix that maps a table to its activations."""
    samples, ids, weights = np.array(samples), np.array(ids), np.array(weights, np.float64)
    matrix = np.zeros((num_samples, vocabulary_size))
    for sample in set(samples):
        bag = weights[samples == sample]
        denominator = {"sum": 1, "mean": bag.sum(), "sqrtn": np.linalg.norm(bag)}[combiner]
        for row, weight in zip(ids[samples == sample], bag, strict=True):
            matrix[sample, row] += weight / denominator
    return matrix


class Table:
    def __init__(self, values, optimizer):
        self.values, self.optimizer, self.step = values.astype(np.float64), optimizer, 0
        start = getattr(optimizer, "initial_accumulator_value", 0.0)
        self.squares, self.linear = np.full(values.shape, start), np.zeros(values.shape)

    def update(self, matrix, ids, activation_gradients):
        gradients = matrix.T @ activation_gradients.reshape(len(matrix), -1)
        rate = self.optimizer.learning_rate
        rate = float(rate(self.step)) if callable(rate) else rate
        self.step += 1
        for row in set(ids):
            self.values[row] = self._new_row(row, gradients[row], rate)

    def _new_row(self, row, gradient, rate):
        rule, value = self.optimizer, self.values[row]
        if type(rule) is SGD:
            return value - rate * gradient
        if type(rule) is Adam:
            self.linear[row] = rule.b1 * self.linear[row] + (1 - rule.b1) * gradient
            self.squares[row] = rule.b2 * self.squares[row] + (1 - rule.b2) * gradient**2
            mean = self.linear[row] / (1 - rule.b1**self.step)
            variance = self.squares[row] / (1 - rule.b2**self.step)
            return value - rate * mean / (np.sqrt(variance) + rule.eps)
        before = self.squares[row].copy()
        self.squares[row] += np.mean(gradient**2) if type(rule) is RowWiseAdagrad else gradient**2
        root = np.sqrt(self.squares[row])
        if type(rule) in (Adagrad, RowWiseAdagrad):
            return value - rate * gradient / root
        assert type(rule) is FTRL  # Algorithm 1 of the paper, with l2 * w**2 as the penalty
        self.linear[row] += gradient - (root - np.sqrt(before)) / rate * value
        z = self.linear[row]
        solution = (np.sign(z) * rule.l1 - z) / ((rule.beta + root) / rate + 2 * rule.l2)
        return np.where(abs(z) > rule.l1, solution, 0)
