"""UL2's mixture of denoisers. A tag before each input tells the model which one made it."""

from collections.abc import Sequence

from tpuframe.objectives.base import DocumentObjective, Objective
from tpuframe.objectives.prefix_lm import PrefixLM
from tpuframe.objectives.span_corruption import Noise, SpanCorruption


class UL2(DocumentObjective):
    def mixture(self) -> Sequence[Objective]:
        parts = [
            (0.4, "[NLU] ", SpanCorruption(self.data)),
            (0.2, "[NLG] ", SpanCorruption(self.data, Noise(0.15, 32))),
            # Just under half, which keeps the target no longer than the input.
            (0.2, "[NLG] ", SpanCorruption(self.data, Noise(0.48, 32))),
            (0.2, "[S2S] ", PrefixLM(self.data)),
        ]
        for share, tag, part in parts:
            part.share, part.tag = share, tag
        return [part for _, _, part in parts]
