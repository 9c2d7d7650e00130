"""Describes the training data before a run starts."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from tpuframe.data.config import DataConfig, Source
from tpuframe.data.features import Sequences
from tpuframe.data.streams import Stream, by_source, rows_per_pass
from tpuframe.data.text_checks import check_texts
from tpuframe.data.text_lists import TextLists
from tpuframe.data.tokenizers import Tokenizer

_SAMPLE_WINDOWS = 4
_NEARLY_ONE = 0.95
_SHOWN_CHARACTERS = 300


def summarize(
    streams: Sequence[Stream],
    tokenizer: Tokenizer,
    config: DataConfig,
    packing: bool,
    rows: int | None,
) -> str:
    """`rows` is how many the whole run takes, if that is known."""
    total = sum(stream.weight for stream in streams)
    lines: list[str] = []
    inspected: list[Source] = []
    for stream in streams:
        source, (input_length, target_length) = stream.source, config.lengths()
        share = f", {stream.weight / total:.0%} of the rows" if len(streams) > 1 else ""
        lines.append(f"{source.name}: {source.objective} at {input_length}/{target_length}{share}")
        facts = list(_facts(stream, tokenizer, packing, config.packs_examples))
        if source not in inspected:
            inspected.append(source)
            facts += _passes(stream, streams, config, rows)
            facts += check_texts(source, tokenizer, config)
        lines += [f"  {name:<10} {value}" for name, value in facts]
    return "\n".join(lines)


def _facts(
    stream: Stream, tokenizer: Tokenizer, packing: bool, packs: bool
) -> Iterator[tuple[str, str]]:
    documents, (sequences, examples, truncated, _), scale = stream.sample()

    def estimate(count: int) -> str:
        return f"{count:,}" if scale == 1 else f"about {round(count * scale):,}"

    totals: Counter[str] = stream.corpus.totals or documents.tally
    show = "{:,}".format if stream.corpus.totals else estimate
    yield "records", show(totals["records"])
    if totals["empty"]:
        yield "empty", f"{show(totals['empty'])} records have a field without text"
    yield "skipped", f"{show(totals['skipped'])} bad records"
    yield "tokens", show(totals["tokens"])
    yield "unknown", f"{_rate(totals['unknown'], totals['tokens'])} of tokens"
    yield "examples", f"{estimate(len(examples))} an epoch"
    made = len(next(iter(sequences.values())))
    if (left_out := made - len(examples)) > 0:
        reason = stream.maker.converter.left_out_because
        yield "left out", f"{estimate(left_out)} ({_rate(left_out, made)}), because {reason}"
    # `truncated` counts records, and one that lists several positives makes several examples.
    has_lists = stream.maker.converter.texts_per_example
    rate = _rate(truncated, len(next(iter(documents.fields.values()))) if has_lists else made)
    yield "truncated", f"{estimate(truncated) if truncated else 0} ({rate})"
    if totals["shortened"]:
        yield "shortened", f"{show(totals['shortened'])} inputs, in data.truncate_field"
    keys = [name for name, role in stream.maker.converter.fields if role == "record"]
    if packing:
        yield _filling(stream, packs)
    yield from _first_example({x: sequences[x] for x in sequences if x not in keys}, tokenizer)
    if scale > 1:
        yield "note", f"estimates are from a sample of {1 / scale:.2%} of the data"


def _passes(
    stream: Stream, streams: Sequence[Stream], config: DataConfig, rows: int | None
) -> Iterator[tuple[str, str]]:
    """How often the run goes through the stream's source, if that is one of a mixture."""
    sources = by_source(streams)
    if len(sources) == 1:
        return
    own = next(group for group in sources if stream in group)
    share = sum(x.weight for x in own) / sum(x.weight for x in streams)
    in_an_epoch = share * rows_per_pass(streams) / rows_per_pass(own)
    passes = share * rows / rows_per_pass(own) if rows else in_an_epoch
    text = f"about {passes:,.2f} in {'this run' if rows else 'an epoch'}"
    if max(passes, in_an_epoch) < _NEARLY_ONE and not config.size_exponent:
        text += ", so some records go unused; data.size_exponent=1 weights the sources by size"
    yield "passes", text


def _filling(stream: Stream, packs: bool) -> tuple[str, str]:
    windows = [stream.window(0, n, stream.blocks_of(0, 1, n)) for n in range(_SAMPLE_WINDOWS)]
    rows = max(1, sum(len(window.rows) for window in windows))
    shares = [
        f"{sum(window.rows.offsets[index][-1] for window in windows) / rows / group.length:.0%}"
        f" of {group.label}"
        for index, group in enumerate(stream.maker.groups)
    ]
    examples = sum(window.tally["examples"] for window in windows)
    filled = f"{' and '.join(shares)} positions filled"
    if not packs:
        return "unpacked", filled
    return "packing", f"{filled}, {examples / rows:.1f} examples a row"


def _first_example(sequences: Sequences, tokenizer: Tokenizer) -> Iterator[tuple[str, str]]:
    for name, values in sequences.items():
        if isinstance(values, TextLists):  # One text shows their form, and a list may be empty.
            values = values.texts.take(np.arange(values.counts[:1].sum()))
        for first in itertools.islice(values, 1):
            if first.dtype.kind == "f":
                yield name, " ".join(f"{number:g}" for number in first)
            else:
                text = tokenizer.decode(first)
                yield name, repr(text[:_SHOWN_CHARACTERS]) + "..." * (len(text) > _SHOWN_CHARACTERS)


def _rate(count: int, total: int) -> str:
    rate = count / max(1, total)
    return "under 0.01%" if 0 < rate < 1e-4 else f"{rate:.2%}"
