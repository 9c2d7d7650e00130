"""The four softmaxes by name, and their definition in float64 NumPy."""

import numpy as np

from tpuframe import kernels

NAMES = {
    "plain": "scaled_softmax",
    "masked": "scaled_masked_softmax",
    "triangular": "scaled_upper_triang_masked_softmax",
    "aligned": "scaled_aligned_causal_masked_softmax",
}


def forward(kind, x, mask, scale, implementation="pallas"):
    operands = (x, mask) if kind == "masked" else (x,)
    return getattr(kernels, NAMES[kind])(*operands, scale, implementation=implementation)


def backward(kind, grads, y, scale, implementation="pallas"):
    return getattr(kernels, f"{NAMES[kind]}_backward")(grads, y, scale, implementation)


def expected_forward(kind, x, mask, scale):
    x = np.asarray(x, np.float64)
    seen = np.ones(x.shape, bool)
    if kind == "masked":
        seen &= np.asarray(mask) == 0
    elif kind != "plain":
        seen = np.tril(seen, x.shape[-1] - x.shape[-2])
    result = np.zeros(x.shape)
    for row in np.ndindex(x.shape[:-1]):
        if seen[row].any():
            scores = scale * x[row][seen[row]]
            result[row][seen[row]] = np.exp(scores - np.logaddexp.reduce(scores))
    return result


def expected_backward(grads, y, scale):
    grads, y = np.asarray(grads, np.float64), np.asarray(y, np.float64)
    return scale * y * (grads - (grads * y).sum(-1, keepdims=True))
