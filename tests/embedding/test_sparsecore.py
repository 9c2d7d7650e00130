"""SparseCore kernels cannot run here, so stand-ins read the library's real buffers on CPU."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.embedding.definition import make_layer, make_mesh, random_inputs
from tpuframe.embedding import Adagrad, Adam, RowWiseAdagrad, TableConfig
from tpuframe.errors import ConfigError, DataError

pytest.importorskip("jax_tpu_embedding", reason="needs the sparsecore extra, on Python 3.12+")

from jax_tpu_embedding.sparsecore.lib.nn.custom_optimizer_lowering import _call_stablehlo_p

from tpuframe.embedding import sparsecore

DEVICES, CORES = 4, 2
OPTIONS = {"backend": "sparsecore", "experimental_features": True}


def bag_matrix(ends, rows, samples, gains, num_samples, num_rows):
    """Decodes one device's buffers into the map from all stored rows to its samples."""
    matrix = np.zeros((num_samples, DEVICES * num_rows), np.float32)
    for sender, core_ends in enumerate(np.reshape(ends, (CORES, -1))):
        base, start = sender * len(rows) // CORES, 0
        for owner, end in enumerate(core_ends[: DEVICES * CORES]):
            part = slice(base + start, base + end)
            sample = sender * num_samples // CORES + np.array(samples)[part]
            row = owner * num_rows // CORES + np.array(rows)[part]
            np.add.at(matrix, (sample, row), np.array(gains)[part])
            start = -(-end // 8) * 8
    return matrix


def decode(buffers, num_samples, num_rows):
    shape = jax.ShapeDtypeStruct((num_samples, DEVICES * num_rows), np.float32)
    return jax.pure_callback(lambda *b: bag_matrix(*b, num_samples, num_rows), shape, *buffers)


def lookup(*operands, device_batch_size, **_):
    table = operands[5]
    matrix = decode(operands[:4], device_batch_size, len(table))
    return matrix @ jax.lax.all_gather(table, "x", tiled=True)


def update(*operands, num_hyperparameters, stablehlo, **_):
    gradients, *rest = operands[5:]
    coefficients, state = rest[:num_hyperparameters], rest[num_hyperparameters:]
    matrix = decode(operands[:4], len(gradients), len(state[0]))
    summed = jax.lax.psum_scatter(matrix.T @ gradients, "x", tiled=True)
    touched = jax.lax.psum_scatter(abs(matrix).sum(0), "x", tiled=True) > 0
    row = jax.core.ShapedArray((1, summed.shape[1]), np.float32)

    def update_row(arrays):
        inputs = [jnp.broadcast_to(value, row.shape) for value in (*arrays, *coefficients)]
        outputs = (row,) * len(state)
        return _call_stablehlo_p.bind(*inputs, stablehlo_str=stablehlo, out_avals=outputs)

    updated = jax.lax.map(update_row, (summed, *state))
    return [
        jnp.where(touched[:, None], new[:, 0], old) for new, old in zip(updated, state, strict=True)
    ]


@pytest.fixture
def mesh(monkeypatch):
    monkeypatch.setitem(sparsecore.NUM_SC_PER_DEVICE_MAP, "cpu", CORES)
    monkeypatch.setattr(sparsecore, "lookup_kernel", types.SimpleNamespace(bind=lookup))
    monkeypatch.setattr(sparsecore, "update_kernel", types.SimpleNamespace(bind=update))
    return make_mesh(DEVICES)


@pytest.mark.parametrize(("optimizer", "sharding"), [(Adagrad(0.1), "mod"), (Adam(0.1), "div")])
def test_both_backends_give_the_same_activations_and_updates(mesh, optimizer, sharding):
    table, rng = TableConfig("t", 201, 8, 2, optimizer, sharding), np.random.default_rng(0)
    layers = [make_layer(table, batch_size=8, mesh=mesh, **options) for options in ({}, OPTIONS)]
    for count, enabled in [(60, True), (60, False), (0, True), (20, True)]:
        inputs, gradients = random_inputs(rng, count, 16, 201), rng.normal(size=(8, 2, 8))
        results = []
        for layer in layers:
            batch = layer.enqueue(*zip(inputs, strict=True), combiners=["sqrtn"])
            activations = np.array(layer(batch)["t"])
            layer.apply_gradients(batch, {"t": gradients}, enabled)
            results.append(np.append(activations, layer.get_tables()["t"]))
        np.testing.assert_allclose(*results, atol=1e-5)


def test_one_crowded_partition_neither_aborts_nor_loses_ids(mesh):
    layer = make_layer(
        TableConfig("t", 40_000, 8, init_stddev=0), batch_size=8, mesh=mesh, **OPTIONS
    )
    packed = layer.enqueue([np.zeros(3000, int)], [np.arange(3000) * DEVICES]).packed["t"]
    assert packed.limit == 4096
    # The library leaves the buffer uninitialised past the last partition's end.
    assert np.max(packed.ends) == 3000
    assert (np.asarray(packed.gains)[:3000] == 1).all()
    with pytest.raises(DataError, match="id 40000 at position 0"):
        layer.enqueue([[0]], [[40_000]])


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (TableConfig("t", 9, 3), {}, "dim must be a multiple of 8"),
        (TableConfig("t", 9, 8, optimizer=RowWiseAdagrad(1)), {}, "needs the xla backend"),
        (TableConfig("t", 9, 8), {"batch_size": 4}, "multiple of the mesh's 8 SparseCores"),
        (TableConfig("t", 9, 8), {"mesh": None}, "a mesh of v5p, v6e or v7x"),
    ],
)
def test_what_sparsecore_cannot_do_is_refused(mesh, table, options, message):
    with pytest.raises(ConfigError, match=message):
        make_layer(table, **{"batch_size": 8, "mesh": mesh, **OPTIONS, **options})
