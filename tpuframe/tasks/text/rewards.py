"""The host's side of GRPO: scores sampled text with a metric or with a user's function."""

import dataclasses
import functools
import json
import logging
import math
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from etils import epath

from tpuframe.config import Problem
from tpuframe.config.imports import import_named, is_import_path
from tpuframe.data import DataConfig, Tokenizer
from tpuframe.data.corpus.opening import find_sources
from tpuframe.data.packing import host_rows
from tpuframe.data.prompts import Prompt
from tpuframe.data.records import BadRecords
from tpuframe.data.streams import source_pipelines
from tpuframe.errors import ConfigError, DataError, UserError, suggestion
from tpuframe.parallel import pod
from tpuframe.storage import write_atomically
from tpuframe.tasks.text.metrics import BLEU_TOKENIZERS, METRICS, Metric, bleu, missing_package

logger = logging.getLogger(__name__)

_KEY = "grpo.reward"
_SHOWN_CHARACTERS = 200
_NAMED_RECORDS = 3


def reward_problems(name: str) -> Iterator[Problem]:
    """A function is not imported here, since only training and evaluation need it."""
    if name.lower() not in METRICS and not is_import_path(name):
        expected = f"{', '.join(METRICS)} or package.module:function"
        yield _KEY, f"expected {expected}, got {name!r}.{suggestion(name.lower(), METRICS)}"
    elif name.lower() in METRICS and (package := missing_package(name.lower())):
        yield _KEY, f"{name} needs a package; run pip install '{package}'."


def _for_one_output(name: str) -> Metric | None:
    """Corpus BLEU would give 0 to any output of fewer than four words."""
    if name in BLEU_TOKENIZERS:
        return functools.partial(bleu, tokenizer=BLEU_TOKENIZERS[name], effective_order=True)
    return METRICS.get(name)


class Reward:
    """The value of `grpo.reward`, as a function whose results are checked."""

    def __init__(self, name: str, output_length: int) -> None:
        self.name, self._metric = name, _for_one_output(name.lower())
        self.output_length = output_length
        """Where training cuts its samples off. Evaluation does the same."""
        self._function: Callable[..., Any] = self._metric or import_named(_KEY, name)
        if not callable(self._function):
            raise ConfigError([(_KEY, f"{name} must be a function of (outputs, records).")])

    def check(self, prompts: Sequence[Prompt]) -> None:
        if self._metric:
            require_targets(prompts, f"{_KEY}={self.name}")

    def on_all_hosts(self, outputs: Sequence[str], prompts: Sequence[Prompt]) -> list[float]:
        """Each host scores a share. If the reward fails on one of them, all raise."""
        shares = np.array_split(np.arange(len(outputs)), jax.process_count())
        share = shares[jax.process_index()].tolist()
        own = pod.on_each(lambda: self([outputs[i] for i in share], [prompts[i] for i in share]))
        return [reward for part in pod.gather(own) for reward in part]

    def __call__(self, outputs: Sequence[str], prompts: Sequence[Prompt]) -> list[float]:
        """A finite number for each output. An error names the record that it came from."""
        if not outputs:
            return []
        try:
            results = self._results(outputs, prompts)
        except Exception as error:  # A user's function may raise anything.
            raise self._blame(error, outputs, prompts) from error
        if not hasattr(results, "__len__") or len(results) != len(outputs):
            found = f"{len(results)} values" if hasattr(results, "__len__") else repr(results)
            raise UserError(
                f"{_KEY}: {self.name} must return one number for each output, but for "
                f"{len(outputs)} outputs it returned {found}."
            )
        for result, output, prompt in zip(results, outputs, prompts, strict=True):
            if not _is_finite(result):
                raise UserError(
                    f"{prompt.where}: the reward {self.name} gave {result!r} for the output "
                    f"{output[:_SHOWN_CHARACTERS]!r}. Make it a finite number, and run again."
                )
        return [float(result) for result in results]

    def _results(self, outputs: Sequence[str], prompts: Sequence[Prompt]) -> Any:
        if self._metric:
            pairs = zip(outputs, prompts, strict=True)
            return [self._metric([output], [prompt.references]) for output, prompt in pairs]
        results = self._function(list(outputs), [dict(prompt.own) for prompt in prompts])
        if isinstance(results, Iterator):
            return list(results)
        return results.tolist() if hasattr(results, "tolist") else results

    def _blame(self, error: Exception, outputs: Sequence[str], prompts: Sequence[Prompt]) -> Any:
        """Tries each record's outputs alone, to find the first on which the function raises."""
        places = list(dict.fromkeys(prompt.where for prompt in prompts))
        for place in places if len(places) > 1 else ():
            own = [i for i, prompt in enumerate(prompts) if prompt.where == place]
            try:
                self._results([outputs[i] for i in own], [prompts[i] for i in own])
            except Exception as again:
                error, places = again, [place]
                break
        more = len(places) - _NAMED_RECORDS
        named = "; ".join(places[:_NAMED_RECORDS]) + f" and {more} more" * (more > 0)
        frame = traceback.extract_tb(error.__traceback__)[-1]
        return UserError(
            f"{named}: the reward {self.name} raised {type(error).__name__}: {error} (in "
            f"{frame.filename}, line {frame.lineno}). Mend it, and run again."
        )


def require_targets(prompts: Sequence[Prompt], setting: str) -> None:
    if bare := next((prompt for prompt in prompts if not prompt.references), None):
        raise DataError(
            f"{bare.where}: the record has no target, which {setting} compares outputs with. "
            "Name it with data.target_field, or reward with a function of your own"
        )


def training_prompts(data: DataConfig, tokenizer: Tokenizer) -> dict[int, Prompt]:
    """Every training record by its key. Of equal records, the first stands for all."""
    prompts: dict[int, Prompt] = {}
    sources = find_sources(data.train or (), data)
    for source, _, encoder in source_pipelines(sources, data, tokenizer, None):
        for record in encoder.read(source, data, BadRecords(data.skip_bad_records, quiet=True)):
            prompt = encoder.prompt(record)
            prompts.setdefault(prompt.key, prompt)
    return prompts


@dataclasses.dataclass(frozen=True)
class SampleLog:
    """Keeps the first few groups of some steps in the run directory, and shows the first."""

    folder: epath.Path
    groups: int
    every: int

    def write(
        self, step: int, prompts: list[Prompt], texts: list[list[str]], rewards: np.ndarray
    ) -> None:
        if not (self.groups and pod.is_leader() and (step == 1 or step % self.every == 0)):
            return
        lines = (
            json.dumps({"input": x.input, "outputs": y, "rewards": z}, ensure_ascii=False) + "\n"
            for x, y, z in zip(prompts[: self.groups], texts, rewards.tolist(), strict=False)
        )
        self.folder.mkdir(exist_ok=True)
        write_atomically(self.folder / f"train-{step}.jsonl", "".join(lines))
        shown = [f"  input:  {prompts[0].input[:_SHOWN_CHARACTERS]!r}"]
        order = rewards[0].argsort()  # So that a tie still shows two samples.
        for label, i in (("best: ", order[-1]), ("worst:", order[0])):
            shown.append(f"  {label}  {texts[0][i][:_SHOWN_CHARACTERS]!r} ({rewards[0, i]:.4g})")
        logger.info("a group of samples at step %d, with rewards:\n%s", step, "\n".join(shown))


@dataclasses.dataclass(frozen=True)
class GroupRewards:
    """The `Rewarder` of a run."""

    reward: Reward
    prompts: dict[int, Prompt]
    decode: Callable[[list[int], str], str]
    """From an output's ids and its reference to the text that is scored."""
    log: SampleLog

    def __call__(self, step: int, keys: list[int], ids: list[list[np.ndarray]]) -> np.ndarray:
        prompts = [self.prompts[key] for key in keys]
        own = host_rows(len(keys), jax.process_index(), jax.process_count())
        texts = [[self._text(output, prompts[row]) for output in ids[row]] for row in own]
        repeated = [prompts[row] for row in own for _ in ids[row]]
        found = pod.on_each(lambda: self.reward([x for row in texts for x in row], repeated))
        rewards = np.array(pod.gather(found)).reshape(len(keys), -1)
        self.log.write(step, prompts, texts, rewards)
        return rewards

    def _text(self, ids: np.ndarray, prompt: Prompt) -> str:
        return self.decode(ids.tolist(), "".join(prompt.references[:1]))


def _is_finite(value: Any) -> bool:
    """Also in float32, in which the step logs it."""
    try:
        return math.isfinite(value) and abs(value) < 1e30
    except (TypeError, ValueError, OverflowError):
        return False
