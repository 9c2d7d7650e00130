"""Describes the training data before a run starts."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence

from tpuframe.data.config import DataConfig, Source
from tpuframe.data.features import Sequences
from tpuframe.data.streams import Stream
from tpuframe.data.text_checks import check_texts
from tpuframe.data.tokenizers import Tokenizer

_SAMPLE_WINDOWS = 4
_SHOWN_CHARACTERS = 300


def summarize(
    streams: Sequence[Stream], tokenizer: Tokenizer, config: DataConfig, packing: bool
) -> str:
    total = sum(stream.weight for stream in streams)
    lines: list[str] = []
    inspected: list[Source] = []
    for stream in streams:
        source, (input_length, target_length) = stream.source, config.lengths()
        share = f", {stream.weight / total:.0%} of the rows" if len(streams) > 1 else ""
        lines.append(f"{source.name}: {source.objective} at {input_length}/{target_length}{share}")
        facts = list(_facts(stream, tokenizer, packing, config.pack))
        if source not in inspected:
            inspected.append(source)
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
    rate = _rate(truncated, made)
    yield "truncated", f"{estimate(truncated) if truncated else 0} ({rate})"
    if packing:
        yield _filling(stream, packs)
    yield from _first_example(sequences, tokenizer)
    if scale > 1:
        yield "note", f"estimates are from a sample of {1 / scale:.2%} of the data"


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
        for first in itertools.islice(values, 1):
            if first.dtype.kind == "f":
                yield name, " ".join(f"{number:g}" for number in first)
            else:
                text = tokenizer.decode(first)
                yield name, repr(text[:_SHOWN_CHARACTERS]) + "..." * (len(text) > _SHOWN_CHARACTERS)


def _rate(count: int, total: int) -> str:
    rate = count / max(1, total)
    return "under 0.01%" if 0 < rate < 1e-4 else f"{rate:.2%}"
