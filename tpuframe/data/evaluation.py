"""Held-out batches: every example exactly once, and the same ones every time."""

import functools
import itertools
import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from tpuframe.data.config import DataConfig, Source
from tpuframe.data.corpus.opening import find_prepared, find_sources, load_corpus, within_limit
from tpuframe.data.corpus.prepared import is_prepared
from tpuframe.data.examples import Conversion, refuse_if_all_left_out
from tpuframe.data.features import (
    Batch,
    Examples,
    FeatureGroup,
    are_documents,
    keeps_records,
    with_lengths,
)
from tpuframe.data.packing import BatchBuffer, Rows, Tiling, host_rows, make_rows, round_up
from tpuframe.data.pairs import fields_of
from tpuframe.data.prompts import Prompt
from tpuframe.data.ragged import Ragged
from tpuframe.data.records import Record
from tpuframe.data.records.aligned import AlignedFiles
from tpuframe.data.records.reader import aligned_parts
from tpuframe.data.streams import Pipeline, source_pipelines
from tpuframe.data.text_rows import packed_texts
from tpuframe.data.tokenizers import Tokenizer
from tpuframe.errors import ConfigError, DataError

logger = logging.getLogger(__name__)

# Held-out text is corrupted with a fixed seed, so that different runs' losses are comparable.
_NOISE_SEED = 0
# Longer rows would pack a little better, and spend more on attention.
_PACKED_LENGTH = 128
# Metrics read only the first row of an input. A full list for each row would take quadratic time.
_MOST_REFERENCES_OF_A_REPEAT = 32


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
    #: Every target that the set gives for this input, `target_text` first. A repeat has only some
    #: of them if there are very many.
    references: tuple[str, ...] = ()
    set_name: str | None = None
    #: An earlier example has the same input and references, and stands for both in metrics.
    is_repeat: bool = False
    #: The whole record, for an objective whose reward reads it.
    prompt: Prompt | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "references", self.references or (self.target_text,))


class EvalInputs(NamedTuple):
    """Each record's first field, such as its input or its document, whole and without a prefix."""

    ids: Ragged
    #: There are none for a prepared corpus.
    texts: list[str]


class _Texts(NamedTuple):
    input: str
    references: tuple[str, ...]
    is_repeat: bool = False


@dataclass(frozen=True)
class _Layout:
    """How examples become this host's rows."""

    tokenizer: Tokenizer
    groups: tuple[FeatureGroup, ...]
    batch_size: int
    #: This host's index, and the number of hosts.
    process: tuple[int, int]
    pack: bool = False

    def rows(self, examples: Examples) -> Rows:
        return make_rows(examples, self.groups, pack=self.pack)

    def batches(self, examples: Examples) -> Iterator[Batch]:
        rows, own = self.rows(examples), host_rows(self.batch_size, *self.process)
        for first in range(0, len(rows), self.batch_size):
            buffer = BatchBuffer(len(own), self.groups, self.tokenizer.pad_id)
            for into, row in enumerate(range(first + own.start, min(first + own.stop, len(rows)))):
                rows.write(row, buffer, into)
            yield buffer.batch()

    def packed(self, sets: Sequence[Examples], tiling: Tiling) -> "_Layout":
        """A layout that packs all sets into one shape, with the fewest and shortest rows.

        Each group's length is the same share of its total, so that all groups fill equally fast.
        """
        sizes = np.concatenate([examples.lengths for examples in sets])  # [examples, groups]
        totals = np.maximum(sizes.sum(0), 1)
        share = max(*(sizes.max(0) / totals), min(1, _PACKED_LENGTH / totals.max()))
        lengths = [
            min(group.length, round_up(math.ceil(share * total), tiling.length))
            for group, total in zip(self.groups, totals.tolist(), strict=True)
        ]
        layout = replace(self, groups=with_lengths(self.groups, lengths), pack=True)
        most_rows = max(len(layout.rows(examples)) for examples in sets)
        rows = math.ceil(most_rows / math.ceil(most_rows / self.batch_size))
        rows = round_up(rows, math.lcm(tiling.rows, self.process[1]))
        return replace(layout, batch_size=min(rows, self.batch_size))


@dataclass(frozen=True, kw_only=True)
class _TextsLayout(_Layout):
    """For examples that are lists of texts. A batch keeps its examples, and packs their texts."""

    tiling: Tiling
    microbatches: int

    def batches(self, examples: Examples) -> Iterator[Batch]:
        whole = _Layout(self.tokenizer, self.groups, self.batch_size, (0, 1))
        options = self.tokenizer.pad_id, self.tiling, self.microbatches, self.process
        return packed_texts(lambda: whole.batches(examples), self.groups, *options)


@dataclass(frozen=True)
class _Loaded:
    """One source, whole and in memory."""

    source: Source
    #: One for each part of the objective's mixture.
    parts: list[Conversion]
    #: The records' own texts, if each record is one example.
    texts: list[_Texts] | None
    inputs: EvalInputs
    prompts: list[Prompt] | None = None

    @functools.cached_property
    def examples(self) -> Examples:
        return Examples.concatenate([part.examples for part in self.parts])

    def sequences(self, name: str) -> Ragged:
        return Ragged.concatenate([part.sequences[name] for part in self.parts])


class EvalSet:
    """One entry of `data.eval`. Iterating gives this host's rows of its batches."""

    def __init__(self, loaded: _Loaded, layout: _Layout) -> None:
        self.name = loaded.source.set_name
        self.source, self.inputs = loaded.source, loaded.inputs
        self.num_examples = len(loaded.examples)
        self._loaded, self._layout = loaded, layout

    def __iter__(self) -> Iterator[Batch]:
        return self._layout.batches(self._loaded.examples)

    def examples(self) -> list[EvalExample]:
        """The examples of all hosts, in the order of the files.

        There are none if the objective has no prompt and reference to generate from.
        """
        loaded, decode = self._loaded, self._layout.tokenizer.decode
        prompt, reference = loaded.source.converter.prompt, loaded.source.converter.reference
        if prompt is None or reference is None:
            return []
        if loaded.prompts is not None:
            return self._rewarded_examples(loaded.sequences(prompt), loaded.prompts)
        ids = list(zip(loaded.sequences(prompt), loaded.sequences(reference), strict=True))
        texts = loaded.texts or [_Texts(decode(x), (decode(y),)) for x, y in ids]
        return [
            EvalExample(x, y, text, references[0], references, self.name, is_repeat)
            for (x, y), (text, references, is_repeat) in zip(ids, texts, strict=True)
        ]

    def _rewarded_examples(self, inputs: Ragged, prompts: list[Prompt]) -> list[EvalExample]:
        """Each record counts by itself, since a reward may read any of its fields."""
        targets = ["".join(x.references[:1]) for x in prompts]
        target_ids = self._layout.tokenizer.encode_many(targets, sentinels=True)
        return [
            EvalExample(x, y, prompt.input, target, prompt.references, self.name, prompt=prompt)
            for x, y, target, prompt in zip(inputs, target_ids, targets, prompts, strict=True)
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
        microbatches: int = 1,
    ) -> None:
        host_rows(batch_size, process_index, process_count)
        loaded = [_load(x, config) for x in eval_pipelines(config, tokenizer)]
        groups = tuple(loaded[0].source.converter.feature_groups(*config.lengths()))
        layout = _Layout(tokenizer, groups, batch_size, (process_index, process_count))
        if loaded[0].source.converter.texts_per_example:
            options: dict[str, Any] = {"tiling": tiling or Tiling(), "microbatches": microbatches}
            layout = _TextsLayout(**vars(layout), **options)
        elif tiling:
            layout = layout.packed([x.examples for x in loaded], tiling)
        self._layout = layout
        self._examples = Examples.concatenate([x.examples for x in loaded])
        self.sets = [EvalSet(x, self._layout) for x in loaded]
        self.num_examples = len(self._examples)
        parts = [part for x in loaded for part in x.parts]
        #: How many examples were cut to fit the lengths.
        self.num_truncated = sum(part.num_truncated for part in parts)
        if self.num_truncated:
            settings = " and ".join(sorted({x for part in parts for x in part.exceeded_settings}))
            counts = self.num_truncated, max(self.num_examples, self.num_truncated)
            logger.warning("%d of %d eval examples are cut to fit %s", *counts, settings)

    def __len__(self) -> int:
        return math.ceil(len(self._layout.rows(self._examples)) / self._layout.batch_size)

    def __iter__(self) -> Iterator[Batch]:
        return self._layout.batches(self._examples)

    def examples(self) -> list[EvalExample]:
        """The examples of all hosts and all sets, in the order of the files."""
        return [example for part in self.sets for example in part.examples()]


def eval_pipelines(config: DataConfig, tokenizer: Tokenizer) -> list[Pipeline]:
    """One for each set of `config.eval`, or for the holdout of each source of `config.train`."""
    side: Literal["eval"] | None = "eval" if config.eval is None else None
    return source_pipelines(_eval_sources(config), config, tokenizer, side)


def _eval_sources(config: DataConfig) -> list[Source]:
    if config.eval is None:
        if config.holdout is None or config.train is None:
            raise ConfigError("data.eval: is not set, so there is nothing to evaluate on")
        return find_sources(config.train, config)
    sources = []
    for source in find_sources(config.eval, config, "eval"):
        # Splitting a source of running text by its paths would change its corruption masks.
        is_whole = are_documents(source.converter.fields) or source.set_name is not None
        is_whole = is_whole or _has_aligned_files(source, config)
        parts = [source.paths] if is_whole else [(path,) for path in dict.fromkeys(source.paths)]
        sources += [replace(source, paths=paths) for paths in parts]
    return sources


def _has_aligned_files(source: Source, config: DataConfig) -> bool:
    if len(source.paths) == 1 or any(map(is_prepared, source.paths)):
        return False
    fields = fields_of(source.converter.fields, source.templates)
    parts = aligned_parts(source.paths, fields, config, source.split)
    return any(isinstance(part, AlignedFiles) for part in parts)


def _load(pipeline: Pipeline, config: DataConfig) -> _Loaded:
    (source, makers, encoder), is_holdout = pipeline, config.eval is None
    records: list[Record] = []
    if (corpus := find_prepared(source, encoder)) is None:
        stream = encoder.read(source, config)
        if is_holdout:
            stream = within_limit(stream, f"the holdout of {source.name}", "Lower data.holdout")
        if not (records := list(stream)):
            raise DataError(f"data.holdout: takes no record of {source.name}; raise it")
        corpus = load_corpus(records, encoder)
    fields = corpus.everything().fields
    parts = [maker(fields, np.random.default_rng(_NOISE_SEED)) for maker in makers]
    refuse_if_all_left_out(source, parts[0])
    if left_out := sum(part.num_left_out for part in parts):
        reason = source.converter.left_out_because
        logger.info("%s: the loss leaves out %s, because %s", source.name, f"{left_out:,}", reason)
    if not all(len(part.examples) for part in parts):
        raise DataError(f"there is no text in {source.name}")
    if is_holdout:
        logger.info("%s: holding out %s records", source.name, f"{corpus.totals['records']:,}")
    if empty := corpus.totals["empty"]:
        logger.info("%s: %s eval records have a field without text", source.name, f"{empty:,}")
    first = encoder.fields[0].name
    inputs = EvalInputs(fields[first], list(map(encoder.holdout_key, records)))
    if keeps_records(encoder.fields):
        return _Loaded(source, parts, None, inputs, list(map(encoder.prompt, records)))
    return _Loaded(source, parts, _own_texts(source, records, parts), inputs)


def _own_texts(
    source: Source, records: list[Record], parts: list[Conversion]
) -> list[_Texts] | None:
    """Each record's prompt and references as its file has them, if it is one whole example."""
    prompt, reference = source.converter.prompt or "", source.converter.reference or ""
    if not {prompt, reference} <= source.templates.keys():
        return None
    if len(records) != sum(len(part.sequences[prompt]) for part in parts):
        return None
    prompts, references = source.templates[prompt], source.templates[reference]
    pairs = [_Texts(prompts.render(x), references.render_each(x)) for x in records]
    return _with_shared_references(pairs, source.name)


def _with_shared_references(pairs: list[_Texts], name: str) -> list[_Texts]:
    """Where several rows have the same input, each gets all of their targets as references."""
    rows_of: dict[str, list[int]] = {}
    for row, pair in enumerate(pairs):
        rows_of.setdefault(pair.input, []).append(row)
    groups = [rows for rows in rows_of.values() if len({pairs[i].references for i in rows}) > 1]
    shared = list(pairs)
    for rows in groups:
        every = dict.fromkeys(itertools.chain.from_iterable(pairs[i].references for i in rows))
        few = dict.fromkeys(itertools.islice(every, _MOST_REFERENCES_OF_A_REPEAT))
        for row in rows:
            others = every if row == rows[0] else few
            references = tuple(dict.fromkeys(pairs[row].references) | others)
            shared[row] = _Texts(pairs[row].input, references, row != rows[0])
    if groups:
        logger.info(
            "%s: %d inputs stand in several rows with different targets; metrics count each once, "
            "against all its references",
            name,
            len(groups),
        )
    return shared
