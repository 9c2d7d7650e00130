"""Generates for any number of inputs, with a model of any family."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import jax
import numpy as np
from flax import nnx

from tpuframe.errors import ConfigError, UserError
from tpuframe.generation.batching import Ids, Runner, bucket, padded
from tpuframe.generation.decoding import Cache, GenerationConfig, LogitsHook, Step, decode
from tpuframe.parallel.sharding import constrain

DEFAULT_NEW_TOKENS = 128


class Generative(Protocol):
    """An `nnx.Module` whose `config` has `vocab_size` and `token_ids`."""

    config: Any

    def start_decoding(
        self, input_ids: jax.Array, segment_ids: jax.Array, hypotheses: int, length: int
    ) -> tuple[Step, Cache]:
        """Reads the inputs, and makes room for `hypotheses` outputs of `length` ids for each."""
        ...


def generate(
    model: Generative,
    inputs: Sequence[Ids],
    config: GenerationConfig | None = None,
    *,
    batch_size: int = 32,
    seed: int = 0,
    compiler_options: Mapping[str, Any] | None = None,
    logits_hook: LogitsHook | None = None,
) -> list[list[int]]:
    """The new ids for each input, with their EOS if they reach one. An input ends in EOS too.

    Batches are split over the model's mesh; on a pod, every host passes all inputs and gets all
    outputs. A sampled output depends on the seed and the input's index, not on the batching.
    `logits_hook(logits, ids, position)` is traced, and changes the logits of each step.
    """
    config = config or GenerationConfig()
    _check_ids(inputs, model.config.vocab_size)
    if config.beams > model.config.vocab_size:
        message = f"{config.beams} is more than the {model.config.vocab_size} ids to choose from."
        raise ConfigError([("generate.beams", message)])
    limit = config.max_new_tokens or DEFAULT_NEW_TOKENS
    static = dataclasses.replace(config, max_new_tokens=None), bucket(limit), logits_hook
    eos_id = model.config.token_ids.eos
    runner = Runner(decode_batch, static, model, compiler_options)
    outputs: list[list[int]] = [[] for _ in inputs]
    for indices, rows in runner.batches([len(ids) for ids in inputs], batch_size):
        ids, segment_ids = padded([inputs[i] for i in indices], rows)
        numbers = np.pad(indices, (0, rows - len(indices))).astype(np.uint32)
        found = runner((ids, segment_ids, numbers), np.uint32(seed), np.int32(limit))
        for index, row in zip(indices, found[:, :limit].tolist(), strict=False):
            outputs[index] = row[: row.index(eos_id) + 1] if eos_id in row else row
    return outputs


def decode_batch(
    static: tuple[nnx.GraphDef[Any], GenerationConfig, int, LogitsHook | None],
    state: nnx.State,
    batch: tuple[jax.Array, jax.Array, jax.Array],
    seed: jax.Array,
    limit: jax.Array,
) -> jax.Array:
    """The program that `generate` compiles. A batch holds ids, segment ids and row numbers."""
    graph, config, length, logits_hook = static
    input_ids, segment_ids, numbers = batch
    keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(seed), numbers)
    model = nnx.merge(graph, nnx.map_state(_for_compute, state))
    step, cache = model.start_decoding(input_ids, segment_ids, config.beams, length)
    has_input, token_ids = segment_ids.any(axis=1), model.config.token_ids
    return decode(step, cache, has_input, keys, limit, config, length, token_ids, logits_hook)


def _for_compute(_path: object, variable: nnx.Variable[jax.Array]) -> nnx.Variable[jax.Array]:
    """Rounds and gathers a weight once, where the loop would do so for every token."""
    if not hasattr(variable, "compute_dtype"):
        return variable
    rounded = variable[...].astype(variable.compute_dtype)
    return variable.replace(constrain(rounded, *variable.logical_axes))


def _check_ids(inputs: Sequence[Ids], vocab_size: int) -> None:
    for index, ids in enumerate(map(np.asarray, inputs)):
        if ids.ndim != 1 or not ids.size or ids.dtype.kind not in "iu":
            raise UserError(f"inputs[{index}] must be a list of one or more token ids.")
        if (outside := ids[(ids < 0) | (ids >= vocab_size)]).size:
            raise UserError(f"inputs[{index}] has id {outside[0]}; the model has {vocab_size} ids.")
