"""Describes the training data before a run starts."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from tpuframe.data.objectives import Examples
from tpuframe.data.streams import Stream
from tpuframe.data.tokenizers import Tokenizer

_SAMPLE_TOKENS = 1 << 17
_SAMPLE_TOKENS_IN_MEMORY = 1 << 22
_SAMPLE_WINDOWS = 4
_SHOWN_CHARACTERS = 300


def summarize(streams: Sequence[Stream], tokenizer: Tokenizer) -> str:
    total = sum(stream.weight for stream in streams)
    lines = []
    for stream in streams:
        source, (input_length, target_length) = stream.source, stream.maker.lengths
        share = f", {stream.weight / total:.0%} of the rows" if len(streams) > 1 else ""
        lines.append(f"{source.name}: {source.objective} at {input_length}/{target_length}{share}")
        lines += [f"  {name:<10} {value}" for name, value in _facts(stream, tokenizer)]
    return "\n".join(lines)


def _facts(stream: Stream, tokenizer: Tokenizer) -> Iterator[tuple[str, str]]:
    is_pairs = stream.maker.denoiser.kind == "pairs"
    # Text is never truncated, so only pairs are worth a full pass.
    is_cheap = is_pairs and stream.corpus.in_memory
    sample = stream.blocks.sample(_SAMPLE_TOKENS_IN_MEMORY if is_cheap else _SAMPLE_TOKENS)
    documents = stream.blocks.read(sample)
    examples = stream.maker(documents.fields, np.random.default_rng(0))
    scale = stream.blocks.count / len(sample)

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
    truncated = _rate(examples.truncated, len(examples))
    yield "truncated", f"{estimate(examples.truncated) if examples.truncated else 0} ({truncated})"
    yield "packing", _packing(stream)
    yield from _first_example(examples, tokenizer)
    if scale > 1:
        yield "note", f"estimates are from a sample of {1 / scale:.2%} of the data"


def _packing(stream: Stream) -> str:
    windows = [stream.window(0, n, stream.blocks_of(0, 1, n)) for n in range(_SAMPLE_WINDOWS)]
    rows = max(1, sum(len(window.rows) for window in windows))
    inputs = sum(window.rows.encoder_offsets[-1] for window in windows) / stream.maker.lengths[0]
    targets = sum(window.rows.decoder_offsets[-1] for window in windows) / stream.maker.lengths[1]
    examples = sum(window.tally["examples"] for window in windows)
    return (
        f"{inputs / rows:.0%} of input and {targets / rows:.0%} of target positions filled, "
        f"{examples / rows:.1f} examples a row"
    )


def _first_example(examples: Examples, tokenizer: Tokenizer) -> Iterator[tuple[str, str]]:
    if len(examples):
        for name, sequences in (("input", examples.inputs), ("target", examples.targets)):
            text = tokenizer.decode(next(iter(sequences)))
            yield name, repr(text[:_SHOWN_CHARACTERS]) + "..." * (len(text) > _SHOWN_CHARACTERS)


def _rate(count: int, total: int) -> str:
    rate = count / max(1, total)
    return "under 0.01%" if 0 < rate < 1e-4 else f"{rate:.2%}"
