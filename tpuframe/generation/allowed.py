"""The host's side of constrained generation: checks the allowed outputs, and places their trie."""

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tpuframe.data.ragged import Ragged
from tpuframe.errors import ConfigError, UserError
from tpuframe.generation.batching import Ids
from tpuframe.generation.decoding import GenerationConfig, Generative, stop_ids
from tpuframe.generation.trie import Trie


class AllowedOutputs:
    """Keeps its trie on the devices, so that many calls of `generate` build it only once."""

    def __init__(self, outputs: Sequence[Ids] | Ragged) -> None:
        if not len(outputs):
            raise UserError("no output is allowed; give at least one.")
        if not isinstance(outputs, Ragged):
            outputs = Ragged.from_lengths(np.concatenate(outputs), [len(x) for x in outputs])
        self._outputs, self.longest = outputs, int(outputs.lengths.max())
        self._tries: dict[tuple[int, Mesh | None], Trie] = {}

    def fitted(self, config: GenerationConfig) -> GenerationConfig:
        """`config` with room for the longest output. It refuses what could keep one from ending."""
        problems = [
            (f"generate.{key}", "could rule out every allowed output; set it to 0.")
            for key in ("no_repeat_ngram_size", "min_new_tokens")
            if getattr(config, key)
        ]
        if (limit := config.max_new_tokens or self.longest) < self.longest:
            cause = f"is {limit}, but the longest allowed output has {self.longest} tokens"
            problems.append(("generate.max_new_tokens", f"{cause}; raise it."))
        if problems:
            raise ConfigError(problems)
        return dataclasses.replace(config, max_new_tokens=self.longest)

    def trie_for(self, model: Generative, mesh: Mesh | None) -> Trie:
        key = model.config.vocab_size, mesh
        if key not in self._tries:
            self._check_ids(model)
            trie = Trie.of(self._outputs, model.config.vocab_size)
            whole = None if mesh is None else NamedSharding(mesh, PartitionSpec())
            self._tries[key] = jax.device_put(trie, whole)
        return self._tries[key]

    def _check_ids(self, model: Generative) -> None:
        ids, ends, size = self._outputs.values, self._outputs.offsets[1:], model.config.vocab_size
        if not self._outputs.lengths.all() or ids.min() < 0 or ids.max() >= size:
            raise UserError(f"every allowed output needs one or more ids, from 0 to {size - 1}.")
        is_last = np.zeros(len(ids), bool)
        is_last[ends - 1] = True
        if len(wrong := np.flatnonzero(np.isin(ids, stop_ids(model)) != is_last)):
            number = 1 + np.searchsorted(ends, wrong[0], side="right")
            raise UserError(f"allowed output number {number} must have EOS at its end, only there.")
