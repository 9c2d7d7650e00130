"""Endless training batches whose order does not depend on the number of hosts.

The rows of a global batch are divided among virtual shards, whose number depends only on the batch
size. Each shard reads its own part of every stream, through a cursor. A host runs the shards that
its rows belong to, so the same batches come out of any number of hosts.
"""

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from tpuframe.data.config import DataConfig
from tpuframe.data.corpus.base import Fetched
from tpuframe.data.evaluation import EvalBatches
from tpuframe.data.examples import refuse_if_all_left_out
from tpuframe.data.features import Batch, Examples
from tpuframe.data.overlap import Overlap, find_overlaps
from tpuframe.data.packing import BatchBuffer, Rows, host_rows
from tpuframe.data.streams import Window, WindowTask, open_streams, rows_per_pass
from tpuframe.data.summary import summarize
from tpuframe.data.tokenizers import Tokenizer
from tpuframe.data.workers import WindowMaker
from tpuframe.errors import DataError

logger = logging.getLogger(__name__)

STATE_VERSION = 1

#: A position in the data, as JSON values.
State = dict[str, Any]

# A batch has up to this many virtual shards, or more if it is large.
_SHARDS = 64
_ROWS_PER_SHARD_OF_LARGE_BATCHES = 16
# Without workers, each batch prepares one future window for every 16 of its rows. A window has
# about 32 rows, so windows are prepared twice as fast as they are used up.
_ROWS_PER_WINDOW_AHEAD = 16
# A source is refused once a whole epoch of windows, and this many more, have given no row.
_SPARE_EMPTY_WINDOWS = 100
_MIN_SAMPLED_LENGTHS = 4096


@dataclass(eq=False)
class _Cursor:
    """One virtual shard's position in one stream."""

    stream: int
    shard: int
    #: The number of the current window, and the index of the next row to take from it.
    window: int = 0
    row: int = 0
    #: The current window's rows, once it has been made.
    rows: Rows | None = None
    #: Waits for the window that is needed next: `window` until `rows` is set, then the one after.
    upcoming: Callable[[], Window] | None = None
    #: That window's blocks, on their way from remote storage.
    fetching: Future[Fetched] | None = None

    @property
    def rows_left(self) -> int:
        return 0 if self.rows is None else len(self.rows) - self.row


class TrainingBatches:
    """An endless iterator over this host's rows of each global batch.

    A batch maps each of the objective's features, and the segment ids of each feature group, to an
    array [this host's rows, the group's length]. Segment id 0 marks padding.
    """

    #: `TextRows`, which has the same interface, spreads an example over several rows.
    rows_per_example = 1

    def __init__(
        self,
        config: DataConfig,
        tokenizer: Tokenizer,
        *,
        seed: int,
        global_batch_size: int,
        process_index: int = 0,
        process_count: int = 1,
    ) -> None:
        #: This host's rows of a global batch.
        self.rows = own = host_rows(global_batch_size, process_index, process_count)
        self.process_count = process_count
        self.pad_id = tokenizer.pad_id
        self.config = config
        self.tokenizer = tokenizer
        self._seed = seed
        self.lengths = config.lengths()
        self._batch_size = global_batch_size
        self._num_shards = _count_shards(global_batch_size)
        self._shard_rows = size = global_batch_size // self._num_shards
        # A shard on the edge between two hosts is run by both, and each keeps its own rows.
        self._shards = range(own.start // size, -(-own.stop // size))
        # Of the global batch, this host generates its shards' rows. Of those, it keeps its own.
        self._generated_rows = slice(self._shards.start * size, self._shards.stop * size)
        self._own_rows = slice(
            own.start - self._generated_rows.start, own.stop - self._generated_rows.start
        )

        self._streams = open_streams(config, tokenizer, seed)
        #: The arrays of a batch. The sources of a mixture all give the same.
        self.groups = self._streams[0].maker.groups
        weights = np.array([stream.weight for stream in self._streams])
        #: [streams]: the probability that a row comes from each.
        self._shares = weights / weights.sum()
        self._maker = WindowMaker(self._streams, config.workers)
        self._skipped_records = 0
        self._exceeded_settings: set[str] = set()
        self._batch_number = 0
        #: [this host's shards][streams]
        self._cursors = [
            [_Cursor(stream, shard) for stream in range(len(self._streams))]
            for shard in self._shards
        ]

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        cursors = self._cursor_for_each_row()
        self._prefetch_windows(cursors)
        buffer = BatchBuffer(len(cursors), self.groups, self.pad_id)
        for row, cursor in enumerate(cursors):
            self._current_rows(cursor).write(cursor.row, buffer, row)
            cursor.row += 1
        self._batch_number += 1
        return buffer.batch(self._own_rows)

    def get_state(self) -> State:
        """This host's position after the batches given so far, as plain JSON values."""
        shards = {
            str(shard): [[cursor.window, cursor.row] for cursor in cursors]
            for shard, cursors in zip(self._shards, self._cursors, strict=True)
        }
        return self._state_header() | {"batches": self._batch_number, "shards": shards}

    def set_state(self, state: State) -> None:
        """Goes to the position in this host's own state, or in the merged state of any hosts."""
        for key, own in self._state_header().items():
            if state.get(key) != own:
                raise DataError(
                    f"the saved data position has {key} {state.get(key)}, but this run has {own}. "
                    "Resume with the settings and the tpuframe that saved it, or start a new run"
                )
        if any(str(shard) not in state["shards"] for shard in self._shards):
            raise DataError("the data position lacks this host's rows; merge all hosts' states")
        self._batch_number = state["batches"]
        self._cursors = [
            [_Cursor(i, shard, *place) for i, place in enumerate(state["shards"][str(shard)])]
            for shard in self._shards
        ]

    @staticmethod
    def merge_states(states: Sequence[State]) -> State:
        """Joins the states of all hosts into one that any number of hosts can resume from."""
        if len({state["batches"] for state in states}) != 1:
            raise ValueError("only states taken after the same batch can be merged")
        shards = {shard: places for state in states for shard, places in state["shards"].items()}
        return states[0] | {"shards": shards}

    def fingerprint(self) -> dict[str, Any]:
        """Everything that decides the batches, by name, so that a resume can say what changed."""
        facts: dict[str, Any] = {
            "seed": self._seed,
            "train.global_batch_size": self._batch_size,
            "data.tokenizer": self.tokenizer.fingerprint,
            "data.input_length": self.lengths[0],
            "data.target_length": self.lengths[1],
            "data.pack": self.config.packs_examples,
        }
        corpora = {id(stream.corpus): stream for stream in self._streams}.values()
        total = sum(stream.source.weight for stream in corpora)
        for index, stream in enumerate(corpora):
            of = f" of source {index}" if len(corpora) > 1 else ""
            facts[f"data.train{of}"] = stream.corpus.fingerprint()
            facts[f"data.objective{of}"] = stream.source.objective
            facts[f"data.prefix{of}"] = stream.source.prefix
            if not stream.corpus.totals:  # A streamed corpus has no hash of all its tokens.
                facts[f"the fields and templates{of}"] = repr((*stream.source.templates.values(),))
                facts["data.holdout"] = self.config.holdout
                facts[f"data.unnest{of}"] = stream.source.unnest
            if stream.source.truncate_field:
                facts[f"data.truncate_field{of}"] = stream.source.truncate_field
            if of:
                facts[f"weight{of}"] = round(stream.source.weight / total, 12)
        for stream in self._streams:
            facts |= stream.maker.converter.identity()
        return facts

    def steps_per_epoch(self) -> float:
        """The batches that hold as many rows as all the sources make in one pass."""
        return rows_per_pass(self._streams) / self._batch_size

    def sample_lengths(self) -> np.ndarray:
        """The [examples, groups] lengths of a sample of all streams, the same on every host."""
        lengths = self.sample(lambda examples: examples.lengths)
        return lengths if len(lengths) else np.array([[x.length for x in self.groups]])

    def sample(self, measure: Callable[[Examples], np.ndarray]) -> np.ndarray:
        """The rows that `measure` gives for the examples of that sample, one for each."""
        samples = [measure(stream.sample().converted.examples) for stream in self._streams]
        total = max(sum(map(len, samples)), _MIN_SAMPLED_LENGTHS)
        counts = np.ceil(self._shares * total).astype(int)
        parts = [
            lengths[np.arange(count) * len(lengths) // count]
            for lengths, count in zip(samples, counts, strict=True)
            if len(lengths)
        ]
        return np.concatenate(parts or samples)

    def summary(self, *, packing: bool = True, steps: int | None = None) -> str:
        """Describes the data for a person about to train on it. The position does not move.

        For a mixture, it says how many passes each source gets in `steps`, or else in an epoch.
        """
        rows = steps * self._batch_size if steps else None
        return summarize(self._streams, self.tokenizer, self.config, packing, rows)

    def overlap(self, held_out: EvalBatches) -> list[Overlap]:
        """For each set of `held_out`, how many of its inputs are also in the training data."""
        return find_overlaps(self._streams, held_out.sets, self.config)

    def close(self) -> None:
        """Stops the workers."""
        self._maker.close()
        skipped, self._skipped_records = self._skipped_records, 0
        if skipped:
            logger.warning("this host skipped %s bad records while training", f"{skipped:,}")

    def _state_header(self) -> State:
        return {
            "format_version": STATE_VERSION,
            "global_batch_size": self._batch_size,
            "streams": len(self._streams),
        }

    def _cursor_for_each_row(self) -> list[_Cursor]:
        """Draws a stream for each row of the global batch, the same on every host."""
        rng = np.random.default_rng([self._seed, self._batch_number])
        streams = rng.choice(len(self._shares), self._batch_size, p=self._shares)[
            self._generated_rows
        ]
        return [self._cursors[row // self._shard_rows][s] for row, s in enumerate(streams.tolist())]

    def _prefetch_windows(self, cursors: list[_Cursor]) -> None:
        """Prepares the next windows of these cursors before they are needed.

        Workers start on all of them. Without workers, only the few most urgent are made now, so
        that every batch takes about the same time.
        """
        idle = [cursor for cursor in dict.fromkeys(cursors) if cursor.upcoming is None]
        if not self.config.workers:
            for cursor in idle:
                if cursor.fetching is None and self._streams[cursor.stream].corpus.is_remote:
                    cursor.fetching = self._maker.fetch(self._next_task(cursor))
            # A cursor is due once it has used half of its window.
            due = (cursor for cursor in idle if cursor.rows_left <= cursor.row)
            idle = [cursor for cursor in due if cursor.fetching is None or cursor.fetching.done()]
            idle.sort(key=lambda cursor: cursor.rows_left)
            del idle[-(-len(cursors) // _ROWS_PER_WINDOW_AHEAD) :]
        for cursor in idle:
            cursor.upcoming = self._start(cursor)

    def _next_task(self, cursor: _Cursor) -> WindowTask:
        number = cursor.window + (cursor.rows is not None)
        blocks = self._streams[cursor.stream].blocks_of(cursor.shard, self._num_shards, number)
        return WindowTask(cursor.stream, cursor.shard, number, blocks)

    def _start(self, cursor: _Cursor) -> Callable[[], Window]:
        fetching, cursor.fetching = cursor.fetching, None
        return self._maker.start(self._next_task(cursor), fetching)

    def _current_rows(self, cursor: _Cursor) -> Rows:
        """The cursor's current window, after moving it on past any that has no row left."""
        first = cursor.window
        while cursor.rows is None or cursor.rows_left <= 0:
            if cursor.rows is not None:
                cursor.window, cursor.row, cursor.rows = cursor.window + 1, 0, None
            wait, cursor.upcoming = cursor.upcoming or self._start(cursor), None
            window = wait()
            cursor.rows = window.rows
            self._warn_of_losses(window)
            stream = self._streams[cursor.stream]
            epoch = stream.blocks.count // stream.window_blocks
            if cursor.window - first > epoch + _SPARE_EMPTY_WINDOWS:
                refuse_if_all_left_out(stream.source, stream.sample().converted)
                raise DataError(f"there is no usable record in {stream.source.name}")
        return cursor.rows

    def _warn_of_losses(self, window: Window) -> None:
        """Warns of truncated examples and skipped records, the first time that each occurs."""
        for setting in sorted(set(window.exceeded_settings) - self._exceeded_settings):
            is_template_cut = self.config.input_template and "input_length" in setting
            remedy = "; to cut one field instead of the template's end, set data.truncate_field"
            remedy = remedy if is_template_cut and not self.config.truncate_field else ""
            logger.warning("some training examples are cut to fit %s%s", setting, remedy)
            self._exceeded_settings.add(setting)
        if window.tally["skipped"] and not self._skipped_records:
            logger.warning("skipping bad records; their number is given when the run ends")
        self._skipped_records += window.tally["skipped"]


def _count_shards(global_batch_size: int) -> int:
    """The largest number of virtual shards, up to the limit, that divides the batch evenly."""
    most = max(_SHARDS, global_batch_size // _ROWS_PER_SHARD_OF_LARGE_BATCHES)
    return next(count for count in range(most, 0, -1) if global_batch_size % count == 0)
