"""Held-out batches: every example exactly once, and the same ones every time."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tpuframe.data.config import DataConfig, Source
from tpuframe.data.corpus.opening import find_prepared, find_sources, load_corpus
from tpuframe.data.objectives import Examples
from tpuframe.data.packing import Batch, BatchBuffer, host_rows, make_rows
from tpuframe.data.ragged import Ragged
from tpuframe.data.records import read_records
from tpuframe.data.streams import source_tools
from tpuframe.data.tokenizers import Tokenizer
from tpuframe.errors import ConfigError, DataError

logger = logging.getLogger(__name__)

# Held-out noise ignores the run's seed, so that the losses of different runs compare.
_NOISE_SEED = 0


@dataclass(frozen=True)
class EvalExample:
    """The ids end in EOS, and the input's start with the prefix.

    For a pair in a file, the texts are the file's own, without prefix or truncation. Otherwise they
    are the ids decoded.
    """

    input_ids: np.ndarray
    target_ids: np.ndarray
    input_text: str
    target_text: str


class EvalBatches:
    """This host's rows of the batches of `config.eval`, one example a row. Can be iterated again.

    `batch_size` is global. Rows of padding fill the last batch, so all hosts take equal steps.
    """

    def __init__(
        self,
        config: DataConfig,
        tokenizer: Tokenizer,
        *,
        batch_size: int,
        process_index: int = 0,
        process_count: int = 1,
    ) -> None:
        if config.eval is None:
            raise ConfigError("data.eval: is not set, so there is nothing to evaluate on")
        self._rows = host_rows(batch_size, process_index, process_count)
        self._batch_size = batch_size
        self._tokenizer = tokenizer
        self._lengths = config.lengths()
        self._texts: list[tuple[str, str] | None] = []
        sources = find_sources(config.eval, config)
        parts = [part for source in sources for part in self._load(source, config)]
        self._examples = Examples(
            Ragged.concatenate([part.inputs for part in parts]),
            Ragged.concatenate([part.targets for part in parts]),
        )
        self.num_examples = len(self._examples)
        #: How many examples were cut to fit the lengths.
        self.num_truncated = sum(part.truncated for part in parts)
        if self.num_truncated:
            logger.warning(
                "%d of %d eval examples are cut to fit data.input_length=%d and "
                "data.target_length=%d",
                self.num_truncated,
                self.num_examples,
                *self._lengths,
            )

    def __len__(self) -> int:
        return -(-self.num_examples // self._batch_size)

    def __iter__(self) -> Iterator[Batch]:
        rows = make_rows(self._examples, self._lengths, pack=False)
        for first in range(0, self.num_examples, self._batch_size):
            buffer = BatchBuffer(len(self._rows), self._lengths)
            own = range(first + self._rows.start, min(first + self._rows.stop, self.num_examples))
            for into, row in enumerate(own):
                rows.write(row, buffer, into)
            yield buffer.batch()

    def examples(self) -> list[EvalExample]:
        """The examples of all hosts, in the order of the global batches."""
        decode = self._tokenizer.decode
        every = zip(self._examples.inputs, self._examples.targets, self._texts, strict=True)
        return [
            EvalExample(inputs, targets, *(texts or (decode(inputs), decode(targets))))
            for inputs, targets, texts in every
        ]

    def _load(self, source: Source, config: DataConfig) -> Iterator[Examples]:
        makers, encoder = source_tools(source, config, self._tokenizer)
        pairs: list[tuple[str, str] | None] = []
        if (corpus := find_prepared(source, encoder)) is None:
            records = list(read_records(source.paths, source.fields, config))
            corpus = load_corpus(records, encoder)
            if source.objective == "seq2seq":
                pairs = [(record[source.fields[0]], record[source.fields[1]]) for record in records]
        fields = corpus.everything().fields
        for maker in makers:
            examples = maker(fields, np.random.default_rng(_NOISE_SEED))
            if not len(examples):
                raise DataError(f"there is no text in {source.name}")
            self._texts += pairs or [None] * len(examples)
            yield examples
