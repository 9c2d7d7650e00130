import itertools
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.data.support import BYTES, EOS, FIRST_SENTINEL, rebuild, segments, text_of
from tpuframe.data import DataConfig
from tpuframe.data.examples import ExampleMaker
from tpuframe.data.packing import BatchBuffer, make_rows
from tpuframe.errors import ConfigError
from tpuframe.objectives import Objective
from tpuframe.objectives.prefix_lm import PrefixLM
from tpuframe.objectives.span_corruption import Noise, SpanCorruption

PROPERTY = settings(max_examples=60, deadline=None, derandomize=True, database=None)
PAIRS, PREFIXES = Objective(DataConfig()), PrefixLM(DataConfig())


def spans(density, mean_span_length):
    return SpanCorruption(DataConfig(), Noise(density, mean_span_length))


def make(objective, *texts, lengths, prefix=""):
    maker = ExampleMaker(objective, prefix, BYTES, lengths)
    fields = {x.name: BYTES.encode_many(y) for x, y in zip(objective.fields, texts, strict=True)}
    return maker(fields, np.random.default_rng(0))


def listed(converted):
    inputs, targets = converted.sequences["input"], converted.sequences["target"]
    return [(a.tolist(), b.tolist()) for a, b in zip(inputs, targets, strict=True)]


def some_text(length):
    return "".join(chr(33 + i * 7 % 90) for i in range(length))


@PROPERTY
@given(
    st.lists(st.integers(0, 150), max_size=6),
    st.integers(2, 70),
    st.sampled_from([0.01, 0.15, 0.5, 0.9]),
    st.sampled_from([1, 3, 32]),
)
def test_spans_of_any_text_fit_and_rebuild_it(sizes, input_length, density, mean_span):
    objective, texts = spans(density, mean_span), [some_text(size) for size in sizes]
    lengths = input_length, objective.noise.target_length(input_length)
    examples = listed(make(objective, texts, lengths=lengths))
    assert all(len(a) <= lengths[0] and len(b) <= lengths[1] for a, b in examples)
    assert "".join(text_of(rebuild(*example)) for example in examples) == "".join(texts)
    neighbours = (pair for inputs, _ in examples for pair in itertools.pairwise(inputs))
    assert all(min(pair) < FIRST_SENTINEL for pair in neighbours)


def test_a_long_text_is_one_example_whose_sentinels_start_again():
    objective, length = spans(0.15, 3), 2**16
    text = some_text(objective.noise.longest_text(length))
    lengths = length, objective.noise.target_length(length)
    ((inputs, targets),) = listed(make(objective, [text], lengths=lengths))
    assert (len(inputs), len(targets)) == lengths
    assert inputs.count(FIRST_SENTINEL) == 30
    assert text_of(rebuild(inputs, targets)) == text


def test_a_full_piece_fills_input_and_target_exactly():
    examples = make(spans(0.15, 3), [some_text(568 * 3)], lengths=(512, 114))
    assert [(len(a), len(b)) for a, b in listed(examples)] == [(512, 114)] * 3


def test_a_short_document_loses_any_of_its_tokens_equally():
    examples = make(spans(0.15, 3), ["abcde"] * 2000, lengths=(32, 8))
    lost = Counter(text_of(targets[1:]) for _, targets in listed(examples))
    assert sorted(lost) == list("abcde")
    assert all(340 < count < 460 for count in lost.values())


@PROPERTY
@given(st.lists(st.integers(0, 90), max_size=6), st.integers(2, 40), st.integers(2, 40))
def test_prefix_lm_continues_the_text(sizes, input_length, target_length):
    texts = [some_text(size) for size in sizes]
    examples = listed(make(PREFIXES, texts, lengths=(input_length, target_length)))
    assert all(len(a) <= input_length and 2 <= len(b) <= target_length for a, b in examples)
    assert "".join(text_of(a + b) for a, b in examples) == "".join(texts)


def test_overlong_pairs_keep_their_prefix_and_eos_and_are_counted():
    inputs, targets = ["abcd", "abcde", "a"], ["xyz", "x", "wxyz"]
    examples = make(PAIRS, inputs, targets, lengths=(8, 4), prefix="p: ")
    texts = [(text_of(a), text_of(b)) for a, b in listed(examples)]
    assert texts == [("p: abcd", "xyz"), ("p: abcd", "x"), ("p: a", "wxy")]
    assert all(a[-1] == b[-1] == EOS for a, b in listed(examples))
    assert examples.num_truncated == 2
    assert examples.exceeded_settings == ["data.input_length=8", "data.target_length=4"]


def test_a_prefix_that_leaves_no_room_is_refused():
    with pytest.raises(ConfigError, match="data.prefix"):
        make(PAIRS, [], [], lengths=(4, 4), prefix="long")


@PROPERTY
@given(st.lists(st.tuples(st.integers(0, 11), st.integers(0, 7)), max_size=30), st.booleans())
def test_rows_hold_every_example_once_and_restart_the_shift(sizes, pack):
    inputs, targets = ([some_text(size[i]) for size in sizes] for i in (0, 1))
    examples = make(PAIRS, inputs, targets, lengths=(12, 8))
    groups = PAIRS.feature_groups(12, 8)
    rows = make_rows(examples.examples, groups, pack=pack)
    buffer = BatchBuffer(len(rows), groups)
    for row in range(len(rows)):
        rows.write(row, buffer, row)
    batch = buffer.batch()
    assert sorted(segments([batch])) == sorted(listed(examples))
    assert pack or len(rows) == len(sizes)
    np.testing.assert_array_equal(batch["input_ids"] == 0, batch["input_segment_ids"] == 0)
    for row, column in np.ndindex(batch["target_ids"].shape):
        own = batch["decoder_segment_ids"][row]
        continues = column and own[column] and own[column] == own[column - 1]
        shifted = batch["target_ids"][row, column - 1] if continues else 0
        assert batch["decoder_input_ids"][row, column] == shifted
