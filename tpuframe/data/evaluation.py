"""Held-out batches: every example exactly once, and the same ones every time."""

import itertools
import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from tpuframe.data.config import DataConfig, Source
from tpuframe.data.corpus.opening import find_prepared, find_sources, load_corpus, within_limit
from tpuframe.data.objectives import Examples
from tpuframe.data.packing import Batch, BatchBuffer, Rows, Tiling, host_rows, make_rows, round_up
from tpuframe.data.streams import source_tools
from tpuframe.data.tokenizers import Tokenizer
from tpuframe.errors import ConfigError, DataError

logger = logging.getLogger(__name__)

# Held-out noise ignores the run's seed, so that the losses of different runs compare.
_NOISE_SEED = 0
# Longer rows would pack a little better, and spend more on attention.
_PACKED_LENGTH = 128


@dataclass(frozen=True)
class EvalExample:
    """The ids are framed as in training, and the input's include the prefix.

    For a pair in a file, the texts are the file's own, without prefix or truncation. Otherwise they
    are the ids decoded.
    """

    input_ids: np.ndarray
    target_ids: np.ndarray
    input_text: str
    target_text: str
    #: Every target that the set gives for this input, `target_text` first.
    references: tuple[str, ...] = ()
    set_name: str | None = None
    #: An earlier example has the same input and references, and stands for both in metrics.
    is_repeat: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "references", self.references or (self.target_text,))


class _Texts(NamedTuple):
    input: str
    references: tuple[str, ...]
    is_repeat: bool = False


@dataclass(frozen=True)
class _Layout:
    """How examples become this host's rows."""

    tokenizer: Tokenizer
    lengths: tuple[int, int]
    batch_size: int
    process: tuple[int, int]
    pack: bool = False

    def rows(self, examples: Examples) -> Rows:
        return make_rows(examples, self.lengths, pack=self.pack, start_id=self.tokenizer.start_id)

    def batches(self, examples: Examples) -> Iterator[Batch]:
        rows, own = self.rows(examples), host_rows(self.batch_size, *self.process)
        for first in range(0, len(rows), self.batch_size):
            buffer = BatchBuffer(len(own), self.lengths, self.tokenizer.pad_id)
            for into, row in enumerate(range(first + own.start, min(first + own.stop, len(rows)))):
                rows.write(row, buffer, into)
            yield buffer.batch()

    def packed(self, sets: Sequence[Examples], tiling: Tiling) -> "_Layout":
        """One shape for all sets, whose inputs and targets fill their rows about equally fast."""
        every = np.concatenate([examples.lengths for examples in sets])
        totals = np.maximum(every.sum(0), 1)
        share = max(*(every.max(0) / totals), min(1, _PACKED_LENGTH / totals.max()))
        inputs, targets = (
            min(most, round_up(math.ceil(share * total), tiling.length))
            for most, total in zip(self.lengths, totals.tolist(), strict=True)
        )
        layout = replace(self, lengths=(inputs, targets), pack=True)
        most_rows = max(len(layout.rows(examples)) for examples in sets)
        rows = math.ceil(most_rows / math.ceil(most_rows / self.batch_size))
        rows = round_up(rows, math.lcm(tiling.rows, self.process[1]))
        return replace(layout, batch_size=min(rows, self.batch_size))


@dataclass(frozen=True, eq=False)
class EvalSet:
    """One entry of `data.eval`. Iterating gives this host's rows of its batches."""

    name: str | None
    _examples: Examples
    _texts: list[_Texts] | None
    _layout: _Layout

    @property
    def num_examples(self) -> int:
        return len(self._examples)

    @property
    def num_tokens(self) -> int:
        """Those of the targets, over which the loss is a mean."""
        return len(self._examples.targets.values)

    def __iter__(self) -> Iterator[Batch]:
        return self._layout.batches(self._examples)

    def examples(self) -> list[EvalExample]:
        """The examples of all hosts, in the order of the files."""
        decode = self._layout.tokenizer.decode
        ids = list(zip(self._examples.inputs, self._examples.targets, strict=True))
        texts = self._texts or [_Texts(decode(x), (decode(y),)) for x, y in ids]
        return [
            EvalExample(x, y, text, references[0], references, self.name, is_repeat)
            for (x, y), (text, references, is_repeat) in zip(ids, texts, strict=True)
        ]


class EvalBatches:
    """This host's rows of the batches of `config.eval`, or of its holdout. Can be iterated again.

    `batch_size` is global. Rows of padding fill the last batch, so all hosts take equal steps. Each
    example has a row; with a `tiling`, they are packed into batches that are no larger.
    """

    def __init__(
        self,
        config: DataConfig,
        tokenizer: Tokenizer,
        *,
        batch_size: int,
        process_index: int = 0,
        process_count: int = 1,
        tiling: Tiling | None = None,
    ) -> None:
        host_rows(batch_size, process_index, process_count)
        sources = _eval_sources(config)
        loaded = [_load(source, config, tokenizer) for source in sources]
        layout = _Layout(tokenizer, config.lengths(), batch_size, (process_index, process_count))
        self._layout = layout.packed([x for x, _ in loaded], tiling) if tiling else layout
        self._examples = Examples.concatenate([examples for examples, _ in loaded])
        self.sets = [
            EvalSet(source.set_name, *content, self._layout)
            for source, content in zip(sources, loaded, strict=True)
        ]
        self.num_examples = len(self._examples)
        #: How many examples were cut to fit the lengths.
        self.num_truncated = self._examples.truncated
        if self.num_truncated:
            logger.warning(
                "%d of %d eval examples are cut to fit data.input_length=%d and "
                "data.target_length=%d",
                self.num_truncated,
                self.num_examples,
                *layout.lengths,
            )

    def __len__(self) -> int:
        return math.ceil(len(self._layout.rows(self._examples)) / self._layout.batch_size)

    def __iter__(self) -> Iterator[Batch]:
        return self._layout.batches(self._examples)

    def examples(self) -> list[EvalExample]:
        """The examples of all hosts and all sets, in the order of the files."""
        return [example for part in self.sets for example in part.examples()]


def _eval_sources(config: DataConfig) -> list[Source]:
    if config.eval is None:
        if config.holdout is None or config.train is None:
            raise ConfigError("data.eval: is not set, so there is nothing to evaluate on")
        return find_sources(config.train, config)
    sources = []
    for source in find_sources(config.eval, config, "eval"):
        # Each path of pairs is a set. Parting documents would change their noise.
        is_parted = source.objective == "seq2seq" and source.set_name is None
        parts = [(path,) for path in dict.fromkeys(source.paths)] if is_parted else [source.paths]
        sources += [replace(source, paths=paths) for paths in parts]
    return sources


def _load(
    source: Source, config: DataConfig, tokenizer: Tokenizer
) -> tuple[Examples, list[_Texts] | None]:
    is_holdout = config.eval is None
    makers, encoder = source_tools(source, config, tokenizer, "eval" if is_holdout else None)
    texts = None
    if (corpus := find_prepared(source, encoder)) is None:
        stream = encoder.read(source, config)
        if is_holdout:
            stream = within_limit(stream, f"the holdout of {source.name}", "Lower data.holdout")
        if not (records := list(stream)):
            raise DataError(f"data.holdout: takes no record of {source.name}; raise it")
        corpus = load_corpus(records, encoder)
        if encoder.is_pair:
            inputs, targets = source.templates
            pairs = [_Texts(inputs.render(x), targets.render_each(x)) for x in records]
            texts = _with_shared_references(pairs, source.name)
    fields = corpus.everything().fields
    parts = [maker(fields, np.random.default_rng(_NOISE_SEED)) for maker in makers]
    if not all(map(len, parts)):
        raise DataError(f"there is no text in {source.name}")
    if is_holdout:
        logger.info("%s: holding out %s records", source.name, f"{corpus.totals['records']:,}")
    return Examples.concatenate(parts), texts


def _with_shared_references(pairs: list[_Texts], name: str) -> list[_Texts]:
    """Rows that give one input different targets are its references."""
    rows_of: dict[str, list[int]] = {}
    for row, pair in enumerate(pairs):
        rows_of.setdefault(pair.input, []).append(row)
    groups = [rows for rows in rows_of.values() if len({pairs[i].references for i in rows}) > 1]
    shared = list(pairs)
    for rows in groups:
        every = dict.fromkeys(itertools.chain.from_iterable(pairs[i].references for i in rows))
        for row in rows:
            references = tuple(dict.fromkeys(pairs[row].references) | every)
            shared[row] = _Texts(pairs[row].input, references, row != rows[0])
    if groups:
        logger.info(
            "%s: %d inputs stand in several rows with different targets; metrics count each once, "
            "against all its references",
            name,
            len(groups),
        )
    return shared
