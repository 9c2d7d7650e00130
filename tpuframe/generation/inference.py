"""Generates for any number of inputs, with a model of any family."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, overload

import jax
import numpy as np

from tpuframe.errors import ConfigError, UserError
from tpuframe.generation import decoder
from tpuframe.generation.batching import Ids, Runner, batches, bucket, padded
from tpuframe.generation.decoding import GenerationConfig, Generative, LogitsHook, stop_ids
from tpuframe.generation.search import Found, Search
from tpuframe.layers import weights_first

DEFAULT_NEW_TOKENS = 128

_SHORTEST = 16
_SMALL_CACHE = 64
# With more batches than this, less padding repays compiling for more lengths.
_BATCHES_FOR_MORE_SIZES = 8


class Hypothesis(NamedTuple):
    ids: list[int]
    score: float
    """The log-probability, divided by the length to the power `length_penalty`."""


@overload
def generate(
    model: Generative,
    inputs: Sequence[Ids],
    config: GenerationConfig | None = None,
    *,
    n_best: int,
    **options: Any,
) -> list[list[Hypothesis]]: ...
@overload
def generate(
    model: Generative, inputs: Sequence[Ids], config: GenerationConfig | None = None, **options: Any
) -> list[list[int]]: ...
def generate(  # type: ignore[misc]
    model: Generative,
    inputs: Sequence[Ids],
    config: GenerationConfig | None = None,
    *,
    batch_size: int = 32,
    seed: int = 0,
    compiler_options: Mapping[str, Any] | None = None,
    logits_hook: LogitsHook | None = None,
    n_best: int | None = None,
    first_index: int = 0,
) -> list[list[int]] | list[list[Hypothesis]]:
    """The new ids for each input, with their EOS if they reach one; or its `n_best` hypotheses.

    An input is ids, which for T5 end in EOS too, or embeddings, [length, d_model]. Batches are
    split over the model's mesh; on a pod, every host passes all inputs and gets all outputs. A
    sampled output depends on the seed and the input's index, counted from `first_index`, and not
    on the batching. `logits_hook(logits, ids, positions)` is traced, and may change the logits.
    """
    config = config or GenerationConfig()
    inputs = [np.asarray(x) for x in inputs]
    _check_inputs(inputs, model.config)
    check_beams(config, model.config.vocab_size, n_best)
    limit = config.max_new_tokens or DEFAULT_NEW_TOKENS
    settings = dataclasses.replace(config, max_new_tokens=None)
    start_id = model.config.token_ids.start
    search = Search(settings, bucket(limit), start_id, stop_ids(model), n_best, logits_hook)
    runner = Runner(model, compiler_options)
    outputs: list[list[Hypothesis]] = [[] for _ in inputs]
    rows = runner.rows(len(inputs), batch_size)
    for found in _decode_all(runner, search, inputs, rows, first_index, seed, limit):
        for row in np.flatnonzero((found.number >= 0) & ~found.is_open):
            ranked = zip(found.ids[row], found.lengths[row], found.scores[row], strict=True)
            outputs[found.number[row] - first_index] = [
                Hypothesis(ids[:length].tolist(), float(score))
                for rank, (ids, length, score) in enumerate(ranked)
                if rank == 0 or (rank < (n_best or 1) and score > -np.inf)
            ]
    return outputs if n_best else [best[0].ids for best in outputs]


def check_beams(config: GenerationConfig, vocab_size: int, n_best: int | None) -> None:
    if config.beams > vocab_size:
        message = f"{config.beams} is more than the {vocab_size} ids to choose from."
        raise ConfigError([("generate.beams", message)])
    if n_best is not None and n_best < 1:
        raise UserError(f"n_best must be at least 1, got {n_best}.")
    if (n_best or 1) > config.beams:
        message = f"is {config.beams}, but the {n_best} best outputs need at least {n_best} beams."
        raise ConfigError([("generate.beams", message)])


def _decode_all(
    runner: Runner,
    search: Search,
    inputs: Sequence[Ids],
    rows: int,
    first_index: int,
    seed: int,
    limit: int,
) -> Iterator[Found]:
    """Queues one batch after another. The slots grow and shrink with what they hold."""
    sizes = [len(x) for x in inputs]
    is_long_job = len(inputs) > _BATCHES_FOR_MORE_SIZES * rows
    # Every step reads the whole cache, but a small one hardly counts.
    fits_cache = is_long_job and search.length * search.config.beams > _SMALL_CACHE
    # Dealt out like cards, so that every shard has as much to do.
    dealt = np.arange(rows).reshape(-1, runner.shards).T.ravel()
    slots, left, longest_input, longest_output = _Slots(runner), len(inputs), 0, 0
    kernels = {}
    if inputs and runner.is_one_cpu and rows * search.config.beams in weights_first.USEFUL_ROWS:
        kernels = runner(decoder.transposed_kernels, None)
    for indices in batches(sizes, rows):
        length = bucket(sizes[indices[0]], _SHORTEST)
        if is_long_job:  # A CPU compiles quickly, and pays in full for padding.
            step = length // (8 if runner.is_one_cpu else 4)
            length = sizes[indices[0]] + -sizes[indices[0]] % step
        values, segment_ids = padded([inputs[i] for i in indices], rows, length)
        numbers = np.full(rows, -1, np.int32)
        numbers[: len(indices)] = np.add(indices, first_index)
        queue = runner(decoder.read_inputs, search, values[dealt], segment_ids[dealt])

        shape = rows, bucket(max(length, longest_input), _SHORTEST), *values.shape[2:]
        room = decoder.Room(search, jax.ShapeDtypeStruct(shape, values.dtype), search.length)
        if shape[1] != length:
            queue = runner(decoder.resized_inputs, room, queue)
        left, taken = left - len(indices), np.zeros(runner.shards, np.int32)
        scalars = np.uint32(seed), np.int32(limit), np.bool_(not left)
        is_full = True
        while is_full:
            if fits_cache:
                wanted = bucket(longest_output + 1, min(shape[1], 2 * _SHORTEST))
                room = room._replace(cache_length=min(wanted, search.length))
            arguments = kernels, queue, numbers[dealt], taken, *scalars
            taken, (ended, current, positions) = slots.decode(room, *arguments)
            yield from (ended, current)
            furthest = int(positions[current.is_open].max(initial=0))
            is_full = furthest >= room.cache_length
            longest_output = max(furthest, int(ended.lengths.max()))
        still_open = current.number[current.is_open] - first_index
        longest_input = max((sizes[index] for index in still_open), default=0)


class _Slots:
    """The decoder's state on the devices."""

    _slots: decoder.Slots

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._room: decoder.Room | None = None

    def decode(self, room: decoder.Room, *arguments: Any) -> tuple[Any, decoder.Progress]:
        run, before, self._room = self._runner, self._room, room
        slots = run(decoder.empty_slots, room) if before is None else self._slots
        if before and before.batch != room.batch:
            slots = slots._replace(inputs=run(decoder.resized_inputs, room, slots.inputs))
        if before and before.cache_length != room.cache_length:
            slots = slots._replace(cache=run(decoder.resized_cache, room, slots.cache))
        self._slots, taken, progress = run(decoder.decode, room, *arguments, donated=slots)
        return taken, jax.device_get(progress)


def _check_inputs(inputs: Sequence[Any], config: Any) -> None:
    for index, x in enumerate(inputs):
        is_embedded = x.ndim == 2 and jax.dtypes.issubdtype(x.dtype, np.floating)
        if not x.size or not (is_embedded or (x.ndim == 1 and x.dtype.kind in "iu")):
            forms = "a list of one or more token ids, or floats of shape [length, d_model]"
            raise UserError(f"inputs[{index}] must be {forms}.")
        if x.shape[1:] != inputs[0].shape[1:]:
            shapes = f"{x.shape}, but inputs[0] has {inputs[0].shape}"
            raise UserError(f"inputs[{index}] has shape {shapes}; only their lengths may differ.")
        if not is_embedded and (outside := x[(x < 0) | (x >= config.vocab_size)]).size:
            known = f"the model has {config.vocab_size} ids"
            raise UserError(f"inputs[{index}] has id {outside[0]}; {known}.")
