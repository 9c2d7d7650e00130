import numpy as np
import pytest

from tpuframe.embedding import bags_from_lists, bags_from_padded, hash_ids
from tpuframe.errors import UserError


@pytest.mark.parametrize("shape", [(5,), (5, 3), (5, 3, 4)])
@pytest.mark.parametrize("padding", [-1, 0, None])
def test_padded_ids_are_the_lists_without_their_padding(shape, padding):
    rng = np.random.default_rng(0)
    ids, weights = rng.integers(-1, 3, shape), rng.random(shape)
    cube = (*shape, 1, 1)[:3]

    def lists(values):
        features = zip(*(x.reshape(cube).swapaxes(0, 1) for x in (ids, values)), strict=True)
        return [[v[i != padding] for i, v in zip(*pair, strict=True)] for pair in features]

    expected = bags_from_lists(*lists(ids), weights=lists(weights))
    np.testing.assert_array_equal(bags_from_padded(ids, padding, weights), expected)


def test_the_hash_is_crc32_of_a_keys_text():
    check = 0xCBF43926 % 1000  # The published check value, of "123456789".
    keys = [["123456789", b"123456789"], [123456789, 123456789.0], [" 123456789", "a"]]
    assert hash_ids(keys, 1000).tolist() == [[check] * 2, [check] * 2, [check, 0xE8B7BE43 % 1000]]
    assert hash_ids("e\u0301", 1000) == hash_ids("\xe9", 1000)
    wide = [2**64 - 1, 2**64 - 2, 2**32 + 5, 5]
    expected = hash_ids([str(key) for key in wide], 2**31).tolist()
    assert len(set(expected)) == 4
    assert hash_ids(np.array(wide, np.uint64), 2**31).tolist() == expected
    assert hash_ids([*wide, -1], 2**31)[:4].tolist() == expected


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bags_from_padded([[1, 2], [3]]), "bags_from_lists"),
        (lambda: bags_from_padded([["a"]]), "hash_ids takes text"),
        (lambda: bags_from_padded([[1, 2]], weights=[1]), "shape of ids"),
        (lambda: hash_ids(["a", None], 5), "not None"),
        (lambda: hash_ids(["a"], 0), "num_buckets"),
        (lambda: hash_ids([1.0, float("nan")], 5), "key 1 is NaN"),
        (lambda: hash_ids([["a"], ["b", "c"]], 5), "ragged"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(UserError, match=message):
        call()
