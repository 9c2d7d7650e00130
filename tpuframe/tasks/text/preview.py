"""What `tpuframe data` shows of a text run: the data summary, and the first rows as text."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from tpuframe.data import DataConfig, EvalBatches, Tokenizer, TrainingBatches
from tpuframe.data.features import Batch, FeatureGroup
from tpuframe.tasks.config import rows_of


def preview(
    data: DataConfig, tokenizer: Tokenizer, seed: int, batch_size: int, rows: int
) -> Iterator[str]:
    """The rows are those that a run with this seed and batch size starts with."""
    data = dataclasses.replace(data, workers=0)
    batches = TrainingBatches(data, tokenizer, seed=seed, global_batch_size=batch_size)
    with contextlib.closing(batches):
        yield batches.summary(packing=data.pack)
        if data.has_eval:
            held_out = EvalBatches(data, tokenizer, batch_size=1)
            yield f"held out: {held_out.num_examples:,} examples"
            yield from map(str, batches.overlap(held_out))
        for number, row in enumerate(itertools.islice(rows_of(batches), rows), start=1):
            yield "\n".join([f"\nrow {number}", *_examples(row, batches.groups, tokenizer)])


def _examples(row: Batch, groups: Sequence[FeatureGroup], tokenizer: Tokenizer) -> Iterator[str]:
    """A line for each feature of each example that is packed into a row."""
    count = int(row[groups[0].segment_ids].max())
    for segment in range(1, count + 1):
        if count > 1:
            yield f"  example {segment}"
        for group in groups:
            values = {name: row[name][row[group.segment_ids] == segment] for name in group.features}
            for name, own in values.items():
                others = [values[x] for x in group.tokens if x != name]
                if name not in group.tokens:
                    yield f"    {name}: {' '.join(f'{x:g}' for x in own)}"
                elif not _is_decoder_input(own, others, tokenizer.eos_id):
                    size = "1 token" if len(own) == 1 else f"{len(own)} tokens"
                    yield f"    {name} ({size}): {_spelled(own, tokenizer)!r}"


def _is_decoder_input(ids: np.ndarray, others: Sequence[np.ndarray], eos_id: int) -> bool:
    """Whether they are only another feature's ids, shifted right by one."""
    if len(ids) <= 1:  # An empty target is EOS alone, and the decoder reads only its start.
        return eos_id not in ids and any(eos_id in other for other in others)
    return any(np.array_equal(ids[1:], other[:-1]) and ids[0] != other[0] for other in others)


def _spelled(ids: np.ndarray, tokenizer: Tokenizer) -> str:
    """The text with its BOS and EOS, which decoding would hide."""
    names = dict.fromkeys(tokenizer.input_start, "<bos>") | {tokenizer.eos_id: tokenizer.eos_token}
    runs = itertools.groupby(ids.tolist(), names.__contains__)
    return "".join(
        "".join(map(names.__getitem__, run)) if is_control else tokenizer.decode(run)
        for is_control, run in runs
    )
