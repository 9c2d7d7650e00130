"""Ring attention against a float64 definition of attention that knows nothing of shards."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from tests.kernels.attention_reference import random_segments, t5_buckets
from tpuframe.kernels import flash_attention, ring_attention
from tpuframe.kernels.flash import tiling
from tpuframe.kernels.ring import block as blocks

fast = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})
BUCKETS = 8


def mesh_of(axis_type=AxisType.Auto, **sizes):
    shape = tuple(sizes.values())
    devices = np.array(jax.devices()[: np.prod(shape)]).reshape(shape)
    return Mesh(devices, tuple(sizes), axis_types=(axis_type,) * len(shape))


@dataclasses.dataclass
class Case:
    shards: int
    lengths: tuple[int, int]
    heads: tuple[int, int] = (2, 2)
    has_bias: bool = True
    packed: bool = True
    causal: bool = False
    bidirectional: bool | None = None
    max_distance: int = 6
    window: tuple[int, int] | None = None
    soft_cap: float | None = None
    dtype: str = "float32"
    other_axes: dict = dataclasses.field(default_factory=dict)
    seed: int = 0

    @classmethod
    def random(cls, seed, most_shards=8):
        rng = np.random.default_rng(seed)

        def choice(*values):
            return values[rng.integers(len(values))]

        shards, length = int(rng.integers(2, most_shards + 1)), int(rng.integers(1, 100))
        sides = tuple(int(x) for x in rng.integers(0, 40, 2))
        return cls(
            shards,
            (choice(length, length, int(rng.integers(1, 100))), length),
            heads=choice((1, 1), (2, 2), (2, 1), (4, 2)),
            has_bias=choice(True, False),
            packed=choice(True, True, False),
            causal=choice(True, False),
            bidirectional=choice(None, None, True, False),
            max_distance=choice(5, 9, 30),
            window=choice(None, None, sides),
            soft_cap=choice(None, None, 2.0),
            other_axes=choice({}, {"data": 2}, {"tensor": 2}) if 2 * shards <= most_shards else {},
            seed=seed,
        )

    def check(self, implementation, mesh=None, **options):
        rng, (q_length, k_length) = np.random.default_rng(self.seed), self.lengths
        q, dout = rng.normal(size=(2, 2, q_length, self.heads[0], 8)).astype(jnp.dtype(self.dtype))
        k, v = rng.normal(size=(2, 2, k_length, self.heads[1], 8)).astype(q.dtype)
        dlse = rng.normal(size=q.shape[:3]).astype(np.float32)
        table = rng.normal(size=(BUCKETS, self.heads[0])).astype(np.float32)
        ids = [random_segments(rng, 2, n) if self.packed else None for n in self.lengths]
        ids[1] = ids[q_length != k_length]
        names = "causal", "bidirectional", "max_distance", "window", "soft_cap"
        attend = functools.partial(
            ring_attention,
            implementation=implementation,
            scale=0.5,
            q_segment_ids=ids[0],
            kv_segment_ids=ids[1],
            return_logsumexp=True,
            **{name: getattr(self, name) for name in names} | options,
        )

        def run(*operands):
            outputs, pull_back = jax.vjp(attend, *operands)
            cotangents = (jnp.zeros_like(x) + d for x, d in zip(outputs, (dout, dlse), strict=True))
            return *outputs, *pull_back(tuple(cotangents))

        with jax.set_mesh(mesh or mesh_of(context=self.shards, **self.other_axes)):
            found = fast(run)(q, k, v, table if self.has_bias else None)
        expected = self.definition(*(np.float64(x) for x in (q, k, v, table, dout, dlse)), *ids)
        names = "out", "logsumexp", "dq", "dk", "dv", "dtable"
        for name, got, want in list(zip(names, found, expected, strict=True))[: 5 + self.has_bias]:
            size = max(1, np.abs(want[np.isfinite(want)]).max(initial=0))
            atol = size * (2e-5 if self.dtype == "float32" else 3e-2)
            np.testing.assert_allclose(np.float64(got), want, atol=atol, err_msg=f"{name}: {self}")

    def definition(self, q, k, v, table, dout, dlse, q_ids, kv_ids):
        (q_length, k_length), group, cap = self.lengths, q.shape[2] // k.shape[2], self.soft_cap
        k, v = np.repeat(k, group, 2), np.repeat(v, group, 2)
        ahead = np.arange(k_length) - np.arange(q_length)[:, None]
        ahead -= k_length - q_length if self.causal else 0
        left, right = self.window or (np.inf, np.inf)
        seen = (-left <= ahead) & (ahead <= (0 if self.causal else right))
        if self.packed:
            seen = seen & ((q_ids[:, :, None] == kv_ids[:, None]) & (kv_ids[:, None] != 0))[:, None]
        both_ways = not self.causal if self.bidirectional is None else self.bidirectional
        buckets = t5_buckets(ahead, BUCKETS, both_ways, self.max_distance)
        scores = 0.5 * np.einsum("bqhd,bkhd->bhqk", q, k)
        scores += self.has_bias * table[buckets].transpose(2, 0, 1)
        powers = np.exp(cap * np.tanh(scores / cap) if cap else scores) * seen
        total = powers.sum(-1, keepdims=True)
        weights = powers / np.where(total, total, 1)

        dweights = np.einsum("bqhd,bkhd->bhqk", dout, v)
        mean = (weights * dweights).sum(-1, keepdims=True)
        dscores = weights * (dweights - mean + dlse.mT[..., None])
        dscores /= np.cosh(scores / cap) ** 2 if cap else 1
        dtable = np.zeros_like(table)
        np.add.at(dtable, buckets, dscores.sum(0).transpose(1, 2, 0))
        dk = 0.5 * np.einsum("bhqk,bqhd->bkhd", dscores, q)
        dv = np.einsum("bhqk,bqhd->bkhd", weights, dout)
        with np.errstate(divide="ignore"):
            logsumexp = np.log(total[..., 0]).mT
        return (
            np.einsum("bhqk,bkhd->bqhd", weights, v),
            logsumexp,
            0.5 * np.einsum("bhqk,bkhd->bqhd", dscores, k),
            *(x.reshape(*x.shape[:2], -1, group, x.shape[3]).sum(3) for x in (dk, dv)),
            dtable,
        )


def seeds(in_every_run, total):
    rest = (pytest.param(n, marks=pytest.mark.exhaustive) for n in range(in_every_run, total))
    return [*range(in_every_run), *rest]


@pytest.mark.parametrize("implementation", ["pallas", "xla"])
@pytest.mark.parametrize("seed", seeds(1, 24))
def test_random_cases(seed, implementation, always_ring):
    Case.random(seed).check(implementation)


@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", range(100, 106))
def test_random_cases_in_the_strict_interpreter(seed, always_ring):
    with pltpu.force_tpu_interpret_mode(pltpu.InterpretParams(uninitialized_memory="nan")):
        Case.random(seed, most_shards=3).check("pallas")


CASES = {
    "an encoder": Case(3, (50, 50), heads=(4, 2), other_axes={"tensor": 2}),
    "a decoder on an even ring": Case(4, (45, 45), causal=True, soft_cap=3.0),
    "short targets": Case(4, (6, 90), has_bias=False, dtype="bfloat16"),
}
RARER_CASES = {
    "a halo over several shards": Case(7, (28, 28), causal=True, packed=False, max_distance=9),
    "long targets": Case(3, (40, 31), has_bias=False),
}


@pytest.mark.parametrize(
    "case", [*CASES, *(pytest.param(x, marks=pytest.mark.exhaustive) for x in RARER_CASES)]
)
def test_each_way_round_the_ring(case, always_ring):
    (CASES | RARER_CASES)[case].check("pallas")


@pytest.mark.parametrize("has_bias", [True, False])
def test_few_keys_are_gathered(has_bias):
    Case(3, (20, 20), has_bias=has_bias).check("xla")


@pytest.mark.exhaustive
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window": (150, 20)}])
def test_shards_of_several_tiles(options, monkeypatch):
    monkeypatch.setattr(tiling, "_LARGEST_TILE", 128)
    Case(4, (1500, 1500), heads=(1, 1), max_distance=128, **options).check("pallas")


def test_a_users_own_explicit_mesh(always_ring):
    mesh = mesh_of(AxisType.Explicit, rows=2, sequence=4)
    q, k, v = np.random.default_rng(0).normal(size=(3, 2, 24, 2, 8)).astype(np.float32)
    options = {"causal": True, "dropout_rate": 0.3, "dropout_key": jax.random.key(0)}
    sharding = NamedSharding(mesh, PartitionSpec("rows", "sequence"))
    found = ring_attention(*jax.device_put((q, k, v), sharding), axis_name="sequence", **options)
    assert found.sharding.is_equivalent_to(sharding, 4)
    np.testing.assert_allclose(found, flash_attention(q, k, v, **options), atol=1e-5)


def test_a_shard_map_over_the_ring_is_refused():
    spec, x = PartitionSpec(None, "context"), np.ones((1, 4, 1, 8), np.float32)
    attend = jax.shard_map(ring_attention, mesh=mesh_of(context=2), in_specs=spec, out_specs=spec)
    with pytest.raises(ValueError, match="outside your shard_map"):
        attend(x, x, x)


@pytest.mark.parametrize("shards", [5, 8])
def test_causal_work_is_balanced(shards, monkeypatch):
    """Counts the scores that each device computes and no mask hides."""
    length, scores, forward = 256 * shards, np.zeros(shards), blocks.PlainBlock.forward

    def note(device, count):
        scores[device] += count

    def counting(self, queries, keys, bias):
        zeros = jnp.zeros((1, 1, keys.k.shape[-1], queries.q.shape[-1]))
        count = jnp.isfinite(self._masked(zeros, queries, keys)).sum()
        jax.debug.callback(note, jax.lax.axis_index("context"), count)
        return forward(self, queries, keys, bias)

    monkeypatch.setattr(blocks.PlainBlock, "forward", counting)
    x, table = np.ones((1, length, 1, 8), np.float32), np.ones((BUCKETS, 1), np.float32)
    with jax.set_mesh(mesh_of(context=shards)):
        attend = fast(functools.partial(ring_attention, causal=True, max_distance=16))
        jax.block_until_ready(attend(x, x, x, table))
    jax.effects_barrier()
    assert scores.sum() == length * (length + 1) / 2
    assert scores.max() < 1.05 * scores.min()
