"""A text model as a Python function. It runs the commands' own jobs, on inputs in memory."""

import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tpuframe.data.pairs import InMemory
from tpuframe.errors import UserError
from tpuframe.file_jobs.job import FileJob
from tpuframe.pretrained.saved_run import Checkpoint, open_run
from tpuframe.tasks.registry import model_class
from tpuframe.tasks.text.allowed_texts import AllowedTexts
from tpuframe.tasks.text.trained import TrainedTextModel

POOLS = ("mean", "first", "none")

Input = str | Mapping[str, Any]
"""A text, or a record that has the fields of the model's template."""


def pipeline(
    model: str | os.PathLike[str],
    *,
    checkpoint: Checkpoint = "latest",
    overrides: Sequence[str] = (),
) -> "Pipeline":
    """Loads a run, a folder or a hub model, with its prefix, template and generation settings.

    Args:
        checkpoint: Of a run: `latest`, `best`, a step, or a list of steps to average.
        overrides: Config keys as a command takes them, such as `["data.input_length=1024"]`.
    """
    name = os.fspath(model)
    if isinstance(overrides, str):
        raise UserError(f"overrides must be a list; write [{overrides!r}].")
    if (run := open_run(name)) and model_class(run.values) is not TrainedTextModel:
        raise UserError(f"{name} is a recommender, which reads no text; use `tpuframe predict`.")
    steps = ",".join(map(str, _as_list(checkpoint)))
    chosen = [] if steps == "latest" else [f"model.checkpoint={steps}"]
    trained = TrainedTextModel(name, [*overrides, *chosen])
    trained.load()
    return Pipeline(trained)


class Pipeline:
    """Each method takes one input and gives one result, or takes a list and gives one for each."""

    def __init__(self, trained: TrainedTextModel) -> None:
        self._trained = trained
        # Calls with the same allowed texts share their trie.
        self._allowed = functools.lru_cache(1)(lambda x: AllowedTexts(x, trained.tokenizer))

    def __call__(
        self,
        inputs: Input | Iterable[Input],
        *,
        seed: int | None = None,
        n_best: int | None = None,
        allowed: Iterable[str] | None = None,
        **settings: Any,
    ) -> Any:
        """Generates text. `settings` are keys of `generate`, such as `beams` or `temperature`.

        With `n_best`, each result is a list of that many (text, score) pairs, best first. With
        `allowed`, every output is one of those texts.
        """
        if isinstance(allowed, str):
            raise UserError(f"allowed must be a list of texts; write [{allowed!r}].")
        only = None if allowed is None else self._allowed(tuple(allowed))
        listed = InMemory(_as_list(inputs))
        job = self._trained.generate((), listed, n_best, allowed=only, settings=settings, seed=seed)
        found = [
            list(zip(row["outputs"], row["scores"], strict=True)) if n_best else row["output"]
            for row in _rows(job)
        ]
        return found[0] if _is_single(inputs) else found

    def score(
        self, inputs: Input | Iterable[Input], targets: Input | Iterable[Input] | None = None
    ) -> Any:
        """The log-probability of each target, EOS included. Records may hold their own targets."""
        listed = InMemory(_as_list(inputs), None if targets is None else _as_list(targets))
        found = [row["log_prob"] for row in _rows(self._trained.score(listed))]
        return found[0] if _is_single(inputs) else found

    def embed(
        self, inputs: Input | Iterable[Input], pool: str | None = None, *, prompt: str | None = None
    ) -> Any:
        """float32 vectors, [inputs, width]. `pool` and `prompt` are those of `tpuframe embed`."""
        if pool not in (None, *POOLS):
            raise UserError(f"pool must be one of {', '.join(POOLS)}, got {pool!r}.")
        job = self._trained.embed(InMemory(_as_list(inputs)), pool, prompt)
        found = [row["embedding"] for row in _rows(job)]
        if _is_single(inputs):
            return found[0]
        return found if pool == "none" else np.array(found, np.float32)


def _is_single(inputs: object) -> bool:
    return isinstance(inputs, str | bytes | Mapping) or not isinstance(inputs, Iterable)


def _as_list(inputs: Any) -> list[Any]:
    if hasattr(inputs, "iterrows"):  # Iterating over a pandas table would give its column names.
        return inputs.to_dict("records")
    return [inputs] if _is_single(inputs) else list(inputs)


def _rows(job: FileJob) -> list[Mapping[str, Any]]:
    return [new for _, _, new in job.results()]
