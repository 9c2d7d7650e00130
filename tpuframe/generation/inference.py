"""Generates for any number of inputs, with a model of any family."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, overload

import jax
import numpy as np

from tpuframe.errors import ConfigError, UserError
from tpuframe.generation import decode_loop
from tpuframe.generation.allowed import AllowedOutputs
from tpuframe.generation.batching import Ids, Runner, ShapeBuckets, batches, bucket, padded
from tpuframe.generation.decode_loop import DecodeShapes, Queue, RunTimeValues
from tpuframe.generation.decoding import (
    GenerationConfig,
    Generative,
    LogitsHook,
    SearchValues,
    stop_ids,
)
from tpuframe.generation.placement import place_for_generation
from tpuframe.generation.search import FinishedBeams, Search
from tpuframe.layers import weights_first

DEFAULT_NEW_TOKENS = 128


class Hypothesis(NamedTuple):
    ids: list[int]
    score: float
    """The log-probability, divided by the length to the power `length_penalty`."""


@dataclasses.dataclass
class Session:
    """What many small calls of `generate` on one model share, so that only the first one compiles.

    Its program is a general one, which can sample or not and apply any penalty, and its shapes
    leave room for other inputs and limits. A single large call is faster without one.
    """

    input_length: int
    """All inputs up to this length are padded to it."""
    output_length: int
    """The largest output limit so far. Smaller ones use its shapes."""
    runner: Runner | None = None
    """Kept from the first call, since taking a model apart is slow beside decoding a sentence."""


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
    session: Session | None = None,
    allowed: Sequence[Ids] | AllowedOutputs | None = None,
) -> list[list[int]] | list[list[Hypothesis]]:
    """The new ids for each input, with their EOS if they reach one; or its `n_best` hypotheses.

    An input is ids, which for T5 end in EOS too, or embeddings, [length, d_model]. Batches are
    split over the model's devices; on a pod, every host passes all inputs and gets all outputs. A
    sampled output depends on the seed and the input's index, counted from `first_index`, and not
    on the batching. `logits_hook(logits, ids, positions)` is traced, and may change the logits.
    With `allowed`, every output is one of these lists of ids, each of which ends in EOS.
    """
    config = config or GenerationConfig()
    arrays = [np.asarray(x) for x in inputs]
    _check_inputs(arrays, model.config.vocab_size)
    check_beams(config, model.config.vocab_size, n_best)
    if allowed is not None:
        allowed = allowed if isinstance(allowed, AllowedOutputs) else AllowedOutputs(allowed)
        config = allowed.fitted(config)
    if not arrays:
        return []
    runner = (session and session.runner) or Runner(place_for_generation(model), compiler_options)
    limit = length = config.max_new_tokens or DEFAULT_NEW_TOKENS
    if session:
        length = max(limit, session.output_length)
        session.runner, session.output_length = runner, length
    search = search_for(model, config, length, n_best, logits_hook)
    values = SearchValues.of(config, seed, limit, general=session is not None)
    if allowed is not None:
        search = dataclasses.replace(search, has_trie=True)
        values = values._replace(trie=allowed.trie_for(model, runner.mesh))
    outputs: list[list[Hypothesis]] = [[] for _ in inputs]
    rows = runner.rows(len(inputs), batch_size)
    shortest = session.input_length if session else None
    buckets = ShapeBuckets.for_job(runner, search, [len(x) for x in arrays], rows, shortest)
    for finished in _decode_all(runner, buckets, arrays, rows, first_index, values):
        # Outputs arrive in the order in which they end. Empty and unfinished slots are skipped.
        for row in np.flatnonzero((finished.input_index >= 0) & ~finished.is_active):
            ranked = zip(
                finished.ids[row], finished.lengths[row], finished.scores[row], strict=True
            )
            outputs[finished.input_index[row] - first_index] = [
                Hypothesis(ids[:size].tolist(), float(score))
                for rank, (ids, size, score) in enumerate(ranked)
                if rank == 0 or (rank < (n_best or 1) and score > -np.inf)
            ]
    return outputs if n_best else [best[0].ids for best in outputs]


def search_for(
    model: Generative,
    config: GenerationConfig,
    limit: int,
    n_best: int | None = None,
    logits_hook: LogitsHook | None = None,
) -> Search:
    """The search for outputs of up to `limit` ids. Nearby limits share one, and so its compile."""
    ids = model.config.token_ids.start, stop_ids(model)
    return Search(bucket(limit), *ids, config.beams, config.top_k, n_best, logits_hook)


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
    buckets: ShapeBuckets,
    inputs: Sequence[Ids],
    rows: int,
    first_index: int,
    search_values: SearchValues,
) -> Iterator[FinishedBeams]:
    """The host's side of continuous batching: encodes each batch and queues it for the loop.

    The loop returns once the queue is empty, while its slots may still hold unfinished outputs.
    Those go on beside the next batch. Each `FinishedBeams` that is yielded has `rows` rows.
    """
    search, lengths = buckets.search, [len(x) for x in inputs]
    # Inputs go to the shards in turn, so that every shard gets long and short ones alike.
    row_order = np.arange(rows).reshape(-1, runner.shards).T.ravel()
    loop, unqueued = _LoopDriver(runner, rows * search.beams), len(inputs)
    longest_active_input = longest_output = 0
    for indices in batches(lengths, rows):
        length = buckets.encoder_length(lengths[indices[0]])
        batch, segment_ids = padded([inputs[i] for i in indices], rows, length)
        encoded = runner(decode_loop.encode, search, batch[row_order], segment_ids[row_order])

        # The slots must also fit the longer inputs of earlier batches that are still decoding.
        memory_length = buckets.memory_length(max(length, longest_active_input))
        in_slots = jax.ShapeDtypeStruct((rows, memory_length, *batch.shape[2:]), batch.dtype)
        shapes = DecodeShapes(search, in_slots, search.length)
        if memory_length != length:
            encoded = runner(decode_loop.resized_inputs, shapes, encoded)
        input_indices = np.full(rows, -1, np.int32)
        input_indices[: len(indices)] = np.add(indices, first_index)
        queue = Queue(encoded, input_indices[row_order], np.zeros(runner.shards, np.int32))  # type: ignore[arg-type]
        unqueued -= len(indices)
        values = RunTimeValues(search_values, is_last_queue=np.bool_(not unqueued))

        # The cache may start short. When an output fills it, the loop returns and it is enlarged.
        cache_is_full = True
        while cache_is_full:
            cache_length = buckets.cache_length(longest_output, memory_length)
            shapes = shapes._replace(cache_length=cache_length)
            queue, progress = loop.run(shapes, queue, values)
            replaced, current, positions = progress
            yield from (replaced, current)
            longest_active_output = int(positions[current.is_active].max(initial=0))
            cache_is_full = longest_active_output >= cache_length
            longest_output = max(longest_active_output, int(replaced.lengths.max()))
        active = current.input_index[current.is_active] - first_index
        longest_active_input = max((lengths[index] for index in active), default=0)
        del queue, encoded  # They are as large as the next batch's, which is about to be made.


class _LoopDriver:
    """Keeps the slots on the devices between runs of the loop, and resizes them as needed."""

    _slots: decode_loop.Slots

    def __init__(self, runner: Runner, hypotheses: int) -> None:
        self._runner = runner
        self._shapes: DecodeShapes | None = None
        transposes = runner.is_one_cpu and hypotheses in weights_first.USEFUL_ROWS
        self._kernels = runner(decode_loop.transposed_kernels, None) if transposes else {}

    def run(
        self, shapes: DecodeShapes, queue: Queue, values: RunTimeValues
    ) -> tuple[Queue, decode_loop.Progress]:
        runner, previous = self._runner, self._shapes
        self._shapes = shapes
        slots = runner(decode_loop.empty_slots, shapes) if previous is None else self._slots
        if previous and previous.inputs != shapes.inputs:
            slots = slots._replace(inputs=runner(decode_loop.resized_inputs, shapes, slots.inputs))
        if previous and previous.cache_length != shapes.cache_length:
            cache = runner(decode_loop.resized_cache, shapes, slots.cache, slots.step)
            slots = slots._replace(cache=cache)
        self._slots, taken, progress = runner(
            decode_loop.decode, shapes, queue, values, self._kernels, donated=slots
        )
        return queue._replace(taken=taken), jax.device_get(progress)


def _check_inputs(inputs: Sequence[np.ndarray], vocab_size: int) -> None:
    for index, x in enumerate(inputs):
        is_embedded = x.ndim == 2 and jax.dtypes.issubdtype(x.dtype, np.floating)
        if not x.size or not (is_embedded or (x.ndim == 1 and x.dtype.kind in "iu")):
            forms = "a list of one or more token ids, or floats of shape [length, d_model]"
            raise UserError(f"inputs[{index}] must be {forms}.")
        if x.shape[1:] != inputs[0].shape[1:]:
            shapes = f"{x.shape}, but inputs[0] has {inputs[0].shape}"
            raise UserError(f"inputs[{index}] has shape {shapes}; only their lengths may differ.")
        if not is_embedded and (outside := x[(x < 0) | (x >= vocab_size)]).size:
            known = f"the model has {vocab_size} ids"
            raise UserError(f"inputs[{index}] has id {outside[0]}; {known}.")
