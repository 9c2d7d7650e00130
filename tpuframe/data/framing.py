"""Adds the prefix and the tokenizer's special tokens around tokenised texts."""

import functools

import numpy as np

from tpuframe.data.features import Side
from tpuframe.data.ragged import Ragged
from tpuframe.data.tokenizers import Tokenizer
from tpuframe.errors import ConfigError


def input_head(tokenizer: Tokenizer, prefix: str) -> np.ndarray:
    """The ids before an input's text. `tokenizer.input_end` follows the text."""
    return np.array([*tokenizer.input_start, *tokenizer.encode(prefix, sentinels=True)], np.int32)


def never_empty(framed: Ragged, tokenizer: Tokenizer) -> Ragged:
    """T5Gemma puts no token around an input, so a blank one becomes a lone EOS, as in T5."""
    if framed.lengths.all():
        return framed
    values = np.insert(framed.values, framed.starts[framed.lengths == 0], tokenizer.eos_id)
    return Ragged.from_lengths(values, np.maximum(framed.lengths, 1))


class Framing:
    """Turns texts into the sequences that a model reads, for rows of the given lengths.

    For T5, an input becomes the prefix, the text and EOS, and a target becomes the text and EOS.
    """

    def __init__(self, tokenizer: Tokenizer, prefix: str, lengths: tuple[int, int]) -> None:
        self.tokenizer, self.prefix = tokenizer, prefix
        self.lengths = {"input": lengths[0], "target": lengths[1]}
        head = input_head(tokenizer, prefix)
        self._frames = {
            "input": (head, tokenizer.input_end),
            "target": (np.array(tokenizer.target_start, np.int32), (tokenizer.eos_id,)),
        }
        #: The most tokens of text that fit in a row beside the frame, for each side.
        self.limits = {
            side: self.lengths[side] - len(before) - len(after)
            for side, (before, after) in self._frames.items()
        }
        if self.limits["input"] < 1:
            raise ConfigError(
                f"data.prefix: {prefix!r} takes {len(head)} tokens and leaves no "
                f"room in {lengths[0]}. Shorten it or raise data.input_length"
            )
        if self.limits["target"] < 1:
            raise ConfigError(f"data.target_length: {lengths[1]} leaves no room; raise it")

    def frame(self, side: Side, texts: Ragged) -> Ragged:
        """The texts as inputs or as targets. They must be within `limits`."""
        return never_empty(texts.wrap(*self._frames[side]), self.tokenizer)

    def decoder_inputs(self, targets: Ragged) -> Ragged:
        """What the decoder reads under teacher forcing: the start id, then the target less EOS."""
        shifted = np.roll(targets.values, 1)
        shifted[targets.starts] = self.tokenizer.start_id
        return Ragged(shifted, targets.offsets)

    @functools.cached_property
    def sentinel_ids(self) -> np.ndarray:
        """The ids of <extra_id_0>, <extra_id_1> and so on."""
        numbers = range(self.tokenizer.num_sentinels)
        return np.array([self.tokenizer.sentinel_id(n) for n in numbers], np.int32)
