"""What each objective does to a text, and the lengths that follow, in plain Python."""

import bisect
from dataclasses import dataclass
from typing import Literal

Objective = Literal["span_corruption", "seq2seq", "prefix_lm", "ul2"]

_LONGEST_DEFAULT_PAIR_TARGET = 256


@dataclass(frozen=True)
class Denoiser:
    """One way to make examples. UL2 mixes several; every other objective has one."""

    kind: Literal["spans", "prefix", "pairs"]
    noise_density: float = 0.0
    mean_span_length: float = 1.0
    share: float = 1.0
    tag: str = ""

    def noise(self, length: int) -> tuple[int, int]:
        """The tokens and the spans that T5's rule removes from a text of this length."""
        tokens = max(1, min(round(length * self.noise_density), length - 1))
        # Two spans need a kept token between them.
        spans = min(round(tokens / self.mean_span_length), length - tokens + 1)
        return tokens, max(1, spans)

    def corrupted_lengths(self, length: int) -> tuple[int, int]:
        """The input and target lengths, EOS included, once a text has lost its spans."""
        tokens, spans = self.noise(length)
        return length - tokens + spans + 1, tokens + spans + 1

    def text_length(self, input_length: int) -> int:
        """The longest text whose input fits in `input_length`."""
        if self.kind != "spans":
            return input_length
        lengths = range(1, int(input_length / (1 - self.noise_density)) + 2)
        return bisect.bisect_right(
            lengths, input_length, key=lambda length: self.corrupted_lengths(length)[0]
        )

    def target_length(self, input_length: int) -> int:
        """The target length that spans need, and a fitting default for the other kinds."""
        if self.kind == "spans":
            return self.corrupted_lengths(self.text_length(input_length))[1]
        if self.kind == "prefix":
            return max(2, input_length // 2)
        return min(input_length, _LONGEST_DEFAULT_PAIR_TARGET)

    def misfit(
        self, input_length: int, target_length: int, num_sentinels: int
    ) -> tuple[str, str] | None:
        """The config key and the remedy, if this denoiser cannot run at these lengths."""
        if self.kind != "spans":
            return None
        if not num_sentinels:
            return "objective", (
                "span corruption needs sentinels such as <extra_id_0>, and this tokenizer has "
                "none. List them in data.added_tokens, or set data.objective=prefix_lm"
            )
        needed = self._spans(input_length)
        if needed > num_sentinels:
            longest = 1 + bisect.bisect_right(
                range(2, input_length), num_sentinels, key=self._spans
            )
            return "input_length", (
                f"{input_length} tokens need {needed} sentinels, one a span, but the tokenizer has "
                f"{num_sentinels}. Lower data.input_length to {longest} or less, raise "
                "data.mean_span_length or lower data.noise_density"
            )
        derived = self.target_length(input_length)
        if target_length < derived:
            return "target_length", (
                f"span corruption turns {input_length} input tokens into {derived} target tokens, "
                f"which do not fit in {target_length}. Set data.target_length to {derived} or more "
                "(null derives it from the config's objectives)"
            )
        return None

    def _spans(self, input_length: int) -> int:
        return self.noise(self.text_length(input_length))[1]


def denoisers_for(
    objective: Objective, noise_density: float, mean_span_length: float
) -> tuple[Denoiser, ...]:
    if objective == "seq2seq":
        return (Denoiser("pairs"),)
    if objective == "prefix_lm":
        return (Denoiser("prefix"),)
    if objective == "span_corruption":
        return (Denoiser("spans", noise_density, mean_span_length),)
    return (
        Denoiser("spans", noise_density, mean_span_length, share=0.4, tag="[NLU] "),
        Denoiser("spans", 0.15, 32, share=0.2, tag="[NLG] "),
        # Just under half, which keeps the target no longer than the input.
        Denoiser("spans", 0.48, 32, share=0.2, tag="[NLG] "),
        Denoiser("prefix", share=0.2, tag="[S2S] "),
    )
