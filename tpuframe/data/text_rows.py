"""Batches for objectives whose example is a list of texts, such as a query and its documents.

The loader gives each example a row, with its texts end to end. Here each text gets a row of its
own, so that all of a step's texts can be packed together and encoded in one pass. The texts'
feature `places` then says where each belongs in the step's [examples, texts] arrays.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Self

import numpy as np

from tpuframe.data.features import Batch, Examples, FeatureGroup
from tpuframe.data.packing import BatchBuffer, Rows, Tiling, host_rows, make_rows, round_up
from tpuframe.data.ragged import Ragged, positions_in
from tpuframe.errors import ConfigError

if TYPE_CHECKING:
    from tpuframe.data.loader import State, TrainingBatches

#: [examples, texts]: the length of each of an example's texts, and 0 where it has no more.
TEXT_LENGTHS = "text_lengths"
# Held-out texts are packed into rows of at least this length.
_SHORTEST_EVAL_ROW = 128


def row_group(groups: Sequence[FeatureGroup]) -> FeatureGroup:
    """The arrays that hold a step's texts.

    Of the objective's `groups`, the first has the tokens of all of an example's texts, and the
    second has `TEXT_LENGTHS`. All but the first keep one row for each example.
    """
    tokens, texts = groups[:2]
    length, integers = tokens.length // texts.length, (*tokens.integers, "places")
    return dataclasses.replace(tokens, length=length, integers=integers)


class TextRows:
    """`TrainingBatches` with one row for each text, and an empty row for each that is absent."""

    def __init__(self, batches: TrainingBatches, microbatches: int) -> None:
        if len(batches.rows) % microbatches:
            message = f"must divide the {len(batches.rows)} examples of each host; change it."
            raise ConfigError([("train.microbatches", message)])
        self._batches, self._microbatches = batches, microbatches
        self.rows_per_example = texts = batches.groups[1].length
        self.rows = range(batches.rows.start * texts, batches.rows.stop * texts)
        self.groups: tuple[FeatureGroup, ...] = (row_group(batches.groups),)
        self.pad_id, self.process_count = batches.pad_id, batches.process_count
        self.merge_states = batches.merge_states

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        batch, groups = next(self._batches), self._batches.groups
        texts = _texts(batch, groups[0], self._microbatches, self.rows.start)
        buffer = BatchBuffer(len(texts), self.groups, self.pad_id)
        where = np.repeat(np.arange(len(texts)), texts.lengths), positions_in(texts.lengths)
        for array, values in zip(buffer.arrays[0], [*texts.values.T, 1], strict=True):
            array[where] = values
        example_ids = np.array(self.rows, np.int32)[:, None]
        return batch | buffer.batch() | {"example_ids": example_ids}

    def sample_lengths(self) -> np.ndarray:
        """[texts, 1], with `rows_per_example` entries for each example of the sample."""

        def text_lengths(examples: Examples) -> np.ndarray:
            by_text, group = examples.groups[1], self._batches.groups[1]
            lengths = np.zeros((len(examples), group.length), np.int64)
            is_present = np.arange(group.length) < by_text.lengths[:, None]
            lengths[is_present] = by_text.values[:, group.features.index(TEXT_LENGTHS)]
            return lengths

        return self._batches.sample(text_lengths).reshape(-1, 1)

    def get_state(self) -> State:
        return self._batches.get_state()

    def set_state(self, state: State) -> None:
        self._batches.set_state(state)

    def close(self) -> None:
        self._batches.close()


def packed_texts(
    global_batches: Callable[[], Iterable[Batch]],
    groups: Sequence[FeatureGroup],
    pad_id: int,
    tiling: Tiling,
    microbatches: int,
    process: tuple[int, int],
) -> Iterator[Batch]:
    """This host's part of each held-out batch, with the texts packed into one shape for all.

    `process` is this host's index, and the number of hosts.
    """
    group = row_group(groups)
    longest = max(int(batch[TEXT_LENGTHS].max()) for batch in global_batches())
    length = round_up(max(longest, _SHORTEST_EVAL_ROW), tiling.length)
    group = dataclasses.replace(group, length=min(length, group.length))

    def pack(batch: Batch) -> Iterator[Rows]:
        """The rows of each microbatch."""
        texts = _texts(batch, groups[0], microbatches, 0)
        for microbatch in range(microbatches):
            own = texts.take(slice(microbatch, None, microbatches))
            longest_first = np.argsort(-own.lengths, kind="stable")[: np.count_nonzero(own.lengths)]
            yield make_rows(Examples((own.take(longest_first),)), [group], pack=True)

    packed = [list(pack(batch)) for batch in global_batches()]
    every = [rows for parts in packed for rows in parts]
    count = microbatches * round_up(max(map(len, every)), int(np.lcm(tiling.rows, process[1])))
    most_in_a_row = max(int(rows.arrays[0][-1].max(initial=1)) for rows in every)
    for batch, parts in zip(global_batches(), packed, strict=True):
        buffer = BatchBuffer(count, [group], pad_id)
        for microbatch, rows in enumerate(parts):
            for row in range(len(rows)):
                rows.write(row, buffer, row * microbatches + microbatch)
        # Without dropout only the width of `example_ids` matters.
        batch |= buffer.batch() | {"example_ids": np.zeros((count, most_in_a_row), np.int32)}
        yield {name: x[host_rows(len(x), *process)] for name, x in batch.items()}


def _texts(batch: Batch, group: FeatureGroup, microbatches: int, first_row: int) -> Ragged:
    """The batch's texts in the order of their rows, with the features of `row_group`.

    A microbatch is every `microbatches`-th row of each array. This order keeps an example's texts
    in the example's own microbatch, and a text's place counts only the texts of that microbatch.
    """
    is_token, lengths = batch[group.segment_ids] != 0, batch[TEXT_LENGTHS]
    values = np.stack([batch[name][is_token] for name in group.features], axis=1)
    order = np.arange(lengths.size).reshape(-1, microbatches, lengths.shape[1]).swapaxes(1, 2)
    texts = Ragged.from_lengths(values, lengths.ravel()).take(order.ravel())
    places = texts.filled_with((first_row + np.arange(len(texts))) // microbatches).values
    return Ragged(np.column_stack([texts.values, places]).astype(np.int32), texts.offsets)
