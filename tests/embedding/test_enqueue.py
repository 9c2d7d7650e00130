import chex
import jax
import numpy as np
import pytest
import scipy.sparse
from flax import nnx
from jax.experimental.sparse import BCOO

from tests.embedding.definition import make_layer, make_mesh, random_inputs
from tpuframe.embedding import (
    FTRL,
    SGD,
    Adam,
    EmbeddingQueue,
    TableConfig,
    bags_from_lists,
    bags_from_matrix,
)
from tpuframe.errors import ConfigError, DataError, UserError

ITEMS = TableConfig("items", 10, 3, num_features=2)


def abstract_layer(table=ITEMS, devices=(), **options):
    return nnx.eval_shape(lambda: make_layer(table, mesh=make_mesh(*devices), **options))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([[0, 1]], [[3, 10]], None), "'items': id 10 at position 1 of embedding_indices"),
        (([[0]], [[-1]], None), "id -1 at position 0"),
        (([[0]], [[2**32 + 1]], None), "id 4294967297 at position 0"),
        (([[0, 8]], [[1, 1]], None), "sample 8 at position 1 of sample_indices"),
        (([[0]], [[1.0]], None), "must hold integers, not float64"),
        (([[0]], [[True]], None), "must hold integers, not bool"),
        (([[0]], [[[1]]], None), "must have rank 1"),
        (([[0]], [[[1], [1, 2]]], None), "ragged"),
        (([[0, 1]], [[1]], None), "same length, not 2, 1 and 1"),
        (([[0]], [[1]], [[1, 1]]), "same length, not 1, 1 and 2"),
        (([[0]], [[1]], [[np.nan]]), "weight nan at position 0"),
        (([[0]], [[1]], [[1e39]]), "not a finite float32"),
        ((None, [[1, 2]], None), "each of the 8 samples needs exactly one id"),
        (([[0]], None, None), "embedding_indices is required"),
        (([[0], [0]], [[1]], None), "one entry for each table"),
        ((np.zeros(1, int), [[1]], None), "one entry for each table"),
        (([[0]], [[1]], None, "test"), "mode_override must be one of"),
        (([[0]], [[1]], None, "train", ["sqrt"]), "Did you mean 'sqrtn'"),
        (([[0]], [[1]], None, "train", "sum"), "combiners must be a list"),
        (([[3, 3]], [[1, 2]], [[1, -1]], "train", ["mean"]), r"sample 3 \(example 1, feature 1\)"),
        (([[0] * 3], [[1] * 3], [[0.1, 0.2, -0.3]], "train", ["mean"]), "sum to zero"),
        (([[0]], [[1]], [[0]], "train", ["sqrtn"]), "squared weights of sample 0"),
        (([[0]], [[1]], None, "train", None, 1), "device_ordinal 1 is out of range"),
        (([[0]], [[1]], None, "train", None, -1), "device_ordinal -1 is out of range"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(UserError, match=message):
        abstract_layer().enqueue(*arguments)


def test_traced_ids_are_checked_when_the_program_runs():
    enqueue = jax.jit(lambda ids: abstract_layer().enqueue([[0, 1]], [ids]))
    with pytest.raises(Exception, match="id 10 at position 1"):
        jax.block_until_ready(enqueue(np.array([3, 10])))
    # JAX would report the failed callback again at exit.
    jax._src.dispatch.runtime_tokens.clear()


def test_absent_inputs_mean_one_id_a_sample_with_weight_one():
    layer, ids = abstract_layer(), np.arange(8, 0, -1, dtype=np.uint8)
    explicit = layer.enqueue([np.arange(8)], [ids], [np.ones(8)])
    chex.assert_trees_all_equal(layer.enqueue(None, [ids], None), explicit)
    chex.assert_trees_all_equal(layer.enqueue([None], [ids], [None]), explicit)


def test_ragged_batches_take_few_shapes():
    layer, rng = abstract_layer(), np.random.default_rng(0)
    batches = (
        layer.enqueue(*zip(random_inputs(rng, n, 8, 10), strict=True)) for n in range(0, 8000, 97)
    )
    assert len({str(jax.tree.map(np.shape, batch)) for batch in batches}) == 4


def test_max_ids_per_example_fixes_the_shape_and_drops_nothing():
    layer = abstract_layer(TableConfig("t", 10, 3, max_ids_per_example=2))
    for count in (0, 8):
        batch = layer.enqueue([[0] * count], [[1] * count])
        assert {array.shape for array in jax.tree.leaves(batch)} == {(8,)}
    with pytest.raises(DataError, match="raise it to at least 3"):
        layer.enqueue([[0] * 9], [[1] * 9])


@pytest.mark.parametrize(("devices", "first_samples"), [(2, [0, 4]), (3, [0, 4, 6])])
def test_the_parts_of_all_devices_make_the_whole_batch(devices, first_samples):
    layer = abstract_layer(devices=(devices,))
    queue = EmbeddingQueue(layer)
    for ordinal in reversed(range(devices)):
        queue.enqueue(0, [[1]], [[ordinal]], device_ordinal=ordinal)
        alone = layer.enqueue([[1]], [[ordinal]], device_ordinal=ordinal)
        chex.assert_trees_all_equal(
            alone, layer.enqueue([[first_samples[ordinal] + 1]], [[ordinal]])
        )
    chex.assert_trees_all_equal(
        queue.dequeue(0), layer.enqueue([np.add(first_samples, 1)], [range(devices)])
    )
    with pytest.raises(DataError, match="sample 4 at position 0"):
        layer.enqueue([[4]], [[0]], device_ordinal=0)


@pytest.mark.parametrize("ordinals", [(None, None), (None, 0), (0, None), (1, 1)])
def test_a_second_enqueue_for_a_step_is_refused(ordinals):
    queue = EmbeddingQueue(abstract_layer(devices=(2,)))
    queue.enqueue(5, [[0]], [[1]], device_ordinal=ordinals[0])
    with pytest.raises(UserError, match="step 5 is already enqueued"):
        queue.enqueue(5, [[0]], [[1]], device_ordinal=ordinals[1])


def test_the_queue_hands_out_only_complete_steps_in_order():
    queue = EmbeddingQueue(abstract_layer(devices=(2,)))
    queue.enqueue(1, [[0]], [[1]], device_ordinal=0)
    queue.enqueue(2, [[0]], [[1]], mode_override="inference")
    for step, message in enumerate(["nothing is", "missing device_ordinal 1", "step 1 before"]):
        with pytest.raises(UserError, match=message):
            queue.dequeue(step)
    with pytest.raises(UserError, match="same mode and combiners"):
        queue.enqueue(1, [[0]], [[1]], combiners=["mean"], device_ordinal=1)
    queue.enqueue(1, [[0]], [[1]], device_ordinal=1)
    assert [queue.dequeue(step).mode for step in (1, 2)] == ["training", "inference"]
    with pytest.raises(UserError, match="already dequeued"):
        queue.enqueue(2, [[0]], [[1]])


def test_lists_and_matrices_give_the_same_bags():
    first, second = np.array([[0, 2, 3], [0, 0, 0.0]]), np.array([[0, 0, 0], [4, 0, 0.0]])
    expected = [(0, 1, 2), (0, 2, 3), (3, 0, 4)]
    for bags in (
        bags_from_lists([[1, 2], []], [[], [0]], weights=[[[2, 3], []], [[], [4]]]),
        bags_from_matrix(scipy.sparse.csr_array(first), scipy.sparse.csc_matrix(second)),
        bags_from_matrix(
            BCOO(([2, 3, 0], [[0, 1], [0, 2], [2, 3]]), shape=(2, 3)),
            scipy.sparse.coo_array(second),
        ),
    ):
        assert sorted(zip(*bags, strict=True)) == expected
    assert bags_from_lists([[7], [], [8, 9]]).aggregation_weights.tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: bags_from_lists([[1]], [[1], [2]]), r"equal numbers of examples, not \[1, 2\]"),
        (lambda: bags_from_lists([1, 2]), "needs a list of ids"),
        (lambda: bags_from_lists([[1], [2]], weights=[[[1], []]]), "example 1 .* 1 ids but 0"),
        (lambda: bags_from_lists([[1], [2]], weights=[[1], [1]]), "an entry for each feature"),
        (lambda: bags_from_matrix(np.eye(2)), "not a ndarray"),
    ],
)
def test_bad_lists_and_matrices_are_named(build, message):
    with pytest.raises(DataError, match=message):
        build()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: TableConfig("t", 0, 3), "vocabulary_size must be a positive integer"),
        (lambda: TableConfig("t", 1e6, 3), "vocabulary_size must be a positive integer"),
        (lambda: TableConfig("t", 2**31, 3), "split the table"),
        (lambda: TableConfig("t", 4, 3, sharding="hash"), "'mod' or 'div'"),
        (lambda: TableConfig("t", 4, 3, optimizer="adam"), "optimizer must be"),
        (lambda: TableConfig("t", 4, 3, init_stddev=-1), "init_stddev"),
        (lambda: SGD(-1), "learning_rate must be finite and at least 0"),
        (lambda: Adam(0.1, b2=1), "b2 must be at least 0 and below 1"),
        (lambda: FTRL(0.1, l1=np.nan), "l1 must be"),
        (lambda: make_layer(), "one or more TableConfig"),
        (lambda: make_layer(ITEMS, ITEMS), "two tables are named 'items'"),
        (lambda: make_layer(ITEMS, batch_size=0), "batch_size must be"),
        (lambda: make_layer(ITEMS, backend="gpu"), "backend must be"),
        (lambda: make_layer(ITEMS, backend="sparsecore"), "set experimental_features"),
    ],
)
def test_bad_configs_are_named(build, message):
    with pytest.raises(ConfigError, match=message):
        build()
