"""Prefix language modelling: the model reads the start of a text and writes the rest."""

import numpy as np

from tpuframe.data.features import Sequences
from tpuframe.data.framing import Framing
from tpuframe.data.ragged import Ragged
from tpuframe.objectives.base import DocumentObjective


class PrefixLM(DocumentObjective):
    def examples(self, fields: Sequences, framing: Framing, rng: np.random.Generator) -> Sequences:
        """Cuts each piece of text at a random place, such that both parts fit."""
        texts = fields["text"].split(self.text_length(framing))
        longest_targets = np.clip(texts.lengths - 1, 1, framing.limits["target"])
        target_lengths = rng.integers(1, longest_targets, endpoint=True)
        input_lengths = texts.lengths - target_lengths
        inputs = Ragged.from_slices(texts.values, texts.starts, input_lengths)
        targets = Ragged.from_slices(texts.values, texts.starts + input_lengths, target_lengths)
        return {"input": framing.frame("input", inputs), "target": framing.frame("target", targets)}

    def text_length(self, framing: Framing) -> int:
        return framing.limits["input"] + 1  # At least one token goes to the target.

    def default_target_length(self) -> int:
        return max(2, self.data.input_length // 2)
