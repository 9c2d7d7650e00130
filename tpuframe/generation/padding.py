"""The lengths that a job's inputs and its KV cache are padded to.

Every step reads all of the padding, but every new length compiles the loop again. That takes
seconds on a CPU and far longer for a TPU, so a CPU pads tightly and a TPU keeps to a few sizes.
"""

import dataclasses
from collections.abc import Sequence
from typing import Self

from tpuframe.generation.batching import Runner, bucket
from tpuframe.generation.search import Search

_SHORTEST = 16
_SHORTEST_ON_A_TPU = 128
# A cache with no more than this many tokens for an input is too small to be worth resizing.
_SMALL_CACHE = 64
# With more batches than this, less padding repays compiling for more lengths.
_BATCHES_OF_A_LONG_JOB = 8


@dataclasses.dataclass(frozen=True)
class Padding:
    search: Search
    longest_input: int
    is_long_job: bool
    is_tpu: bool
    is_one_cpu: bool = False

    @classmethod
    def for_job(cls, runner: Runner, search: Search, lengths: Sequence[int], rows: int) -> Self:
        is_long_job = len(lengths) > _BATCHES_OF_A_LONG_JOB * rows
        return cls(search, max(lengths), is_long_job, runner.is_tpu, runner.is_one_cpu)

    def encoder_length(self, longest: int) -> int:
        """The length at which a batch is encoded, given its longest input."""
        length = self.memory_length(longest)
        if self.is_tpu or not self.is_long_job:
            return length
        step = length // (8 if self.is_one_cpu else 4)
        return longest + -longest % step

    def memory_length(self, longest: int) -> int:
        """The length at which the slots hold their inputs, given the longest of them."""
        if not self.is_tpu:
            return bucket(longest, _SHORTEST)
        for_any_input = bucket(self.longest_input, _SHORTEST_ON_A_TPU)
        length = _SHORTEST_ON_A_TPU
        while length < longest:
            length *= 4
        return min(length, for_any_input) if self.is_long_job else for_any_input

    def cache_length(self, longest_output: int, memory_length: int) -> int:
        """The cache's length, with room for one more token of the longest recent output."""
        whole = self.search.length
        if self.is_tpu or not self.is_long_job or whole * self.search.config.beams <= _SMALL_CACHE:
            return whole
        return min(bucket(longest_output + 1, min(memory_length, 2 * _SHORTEST)), whole)
