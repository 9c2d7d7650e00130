"""T5 attention and its gradients in float64 NumPy, and random cases to compare with it."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

TOLERANCES = {"float32": 1e-5, "float16": 3e-3, "bfloat16": 2e-2}


def t5_buckets(position, num_buckets, bidirectional, max_distance):
    """The formula of the T5 paper's code, in float32 as published."""
    bucket = np.zeros_like(position)
    if bidirectional:
        num_buckets //= 2
        bucket += (position > 0) * num_buckets
        distance = np.abs(position)
    else:
        distance = np.maximum(-position, 0)
    exact = num_buckets // 2
    ratio = np.maximum(distance, 1).astype(np.float32) / np.float32(exact)
    logarithm = np.log(ratio.astype(np.float64)).astype(np.float32)
    steps = logarithm / math.log(max_distance / exact) * (num_buckets - exact)
    wide = np.minimum(exact + steps.astype(int), num_buckets - 1)
    return bucket + np.where(distance < exact, distance, wide)


def random_segments(rng, batch, length):
    """Up to three packed segments a row, then some padding."""
    cuts = np.sort(rng.integers(0, length + 1, (batch, 3)), axis=1)
    cuts[:, 2] = np.maximum(cuts[:, 2], length - length // 8)
    return ((1 + (np.arange(length) >= cuts[:, :, None]).sum(1)) % 4).astype(np.int32)


@dataclasses.dataclass
class Case:
    """Seeded operands for one attention call, with a random cotangent."""

    q_length: int
    k_length: int
    batch: int = 2
    heads: int = 2
    head_dim: int = 16
    value_dim: int | None = None
    dtype: str = "float32"
    buckets: int | None = 32
    segments: bool = True
    causal: bool = False
    bidirectional: bool | None = None
    max_distance: int = 128
    scale: float = 1.0
    seed: int = 0

    def __post_init__(self):
        rng = np.random.default_rng(self.seed)

        def normal(length, width, deviation=1.0):
            x = rng.normal(0, deviation, (self.batch, length, self.heads, width))
            return x.astype(jnp.dtype(self.dtype))

        self.q = normal(self.q_length, self.head_dim, self.head_dim**-0.5)
        self.k = normal(self.k_length, self.head_dim)
        self.v = normal(self.k_length, self.value_dim or self.head_dim)
        self.cotangent = normal(self.q_length, self.value_dim or self.head_dim)
        self.table = self.q_ids = self.kv_ids = None
        if self.buckets:
            self.table = rng.normal(size=(self.buckets, self.heads)).astype(np.float32)
        if self.segments:
            self.q_ids = self.kv_ids = random_segments(rng, self.batch, self.q_length)
            if self.q_length != self.k_length:
                self.kv_ids = random_segments(rng, self.batch, self.k_length)

    @classmethod
    def random(cls, seed, longest):
        rng = np.random.default_rng(seed)
        q_length, k_length = (int(n) for n in rng.integers(1, longest + 1, 2))
        return cls(
            q_length,
            q_length if rng.random() < 0.4 else k_length,
            batch=int(rng.integers(1, 4)),
            heads=int(rng.integers(1, 4)),
            head_dim=int(rng.choice([3, 8, 24, 64, 128])),
            dtype=str(rng.choice(["float32", "float32", "bfloat16", "float16"])),
            buckets=[None, 8, 32, 32][rng.integers(4)],
            segments=bool(rng.random() < 0.6),
            causal=bool(rng.random() < 0.5),
            bidirectional=[None, None, True, False][rng.integers(4)],
            max_distance=int(rng.choice([20, 128, 300])),
            scale=float(rng.choice([1.0, 0.3, -0.7])),
            seed=seed,
        )

    @property
    def operands(self):
        return self.q, self.k, self.v, self.table

    def bind(self, attention):
        """`attention` as a function of the four operands alone."""
        return functools.partial(
            attention,
            causal=self.causal,
            bidirectional=self.bidirectional,
            max_distance=self.max_distance,
            q_segment_ids=self.q_ids,
            kv_segment_ids=self.kv_ids,
            scale=self.scale,
        )

    def run(self, attention, operands=None):
        """The output, and the gradients of q, k, v and the table."""

        def forward_and_backward(*operands):
            out, pullback = jax.vjp(self.bind(attention), *operands)
            return out, *pullback(jnp.zeros_like(out) + self.cotangent)

        return jax.jit(forward_and_backward)(*(operands or self.operands))

    def expected(self):
        """What `run` should return, from the definition."""
        q, k, v, dout = (
            np.asarray(x, np.float64).transpose(0, 2, 1, 3)
            for x in (self.q, self.k, self.v, self.cotangent)
        )
        offset = self.k_length - self.q_length if self.causal else 0
        position = np.arange(self.k_length) - (np.arange(self.q_length)[:, None] + offset)
        scores = self.scale * q @ k.mT
        if self.buckets:
            both_ways = not self.causal if self.bidirectional is None else self.bidirectional
            buckets = t5_buckets(position, self.buckets, both_ways, self.max_distance)
            scores += self.table[buckets].transpose(2, 0, 1)
        if self.causal:
            scores = np.where(position <= 0, scores, -np.inf)
        if self.q_ids is not None:
            queries, keys = self.q_ids[:, None, :, None], self.kv_ids[:, None, None, :]
            scores = np.where((queries == keys) & (queries != 0), scores, -np.inf)
        weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-1e300))
        weights /= np.maximum(weights.sum(-1, keepdims=True), 1e-300)

        dweights = dout @ v.mT
        dscores = weights * (dweights - (weights * dweights).sum(-1, keepdims=True))
        dtable = None
        if self.buckets:
            dtable = np.zeros(self.table.shape)
            np.add.at(dtable, buckets, dscores.sum(0).transpose(1, 2, 0))
        dq, dk = self.scale * dscores @ k, self.scale * dscores.mT @ q
        return *(x.transpose(0, 2, 1, 3) for x in (weights @ v, dq, dk, weights.mT @ dout)), dtable

    def check(self, results):
        """Each result is within the dtype's tolerance, taken relative to its largest entry."""
        names = ("out", "dq", "dk", "dv", "dtable")
        likes = (self.cotangent, *self.operands)
        for name, got, want, like in zip(names, results, self.expected(), likes, strict=True):
            if like is None:
                assert got is None
                continue
            assert (got.shape, got.dtype) == (like.shape, like.dtype), name
            tolerance = TOLERANCES[self.dtype] * max(1, np.abs(want).max())
            np.testing.assert_allclose(
                np.asarray(got, np.float64), want, rtol=0, atol=tolerance, err_msg=f"{name}: {self}"
            )
