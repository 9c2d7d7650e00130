"""Generated text, its scores and the samples shown, during training and after it."""

import dataclasses
import json
import logging
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from etils import epath

from tpuframe.data import EvalBatches, EvalExample, Tokenizer
from tpuframe.generation.batching import Ids, bucket
from tpuframe.generation.decoding import GenerationConfig
from tpuframe.generation.inference import generate
from tpuframe.models.family import TextModel
from tpuframe.parallel import pod
from tpuframe.storage import write_atomically
from tpuframe.tasks.text.metrics import METRICS
from tpuframe.tasks.text.sections import EvalConfig
from tpuframe.training.trainer import Trainer

logger = logging.getLogger(__name__)

_FEWEST_EVAL_TOKENS = 64
_SHOWN_CHARACTERS = 240


class Sample(NamedTuple):
    input: str
    target: str
    output: str


@dataclasses.dataclass(frozen=True)
class TextGenerator:
    """All that turns a model's weights into text."""

    tokenizer: Tokenizer
    settings: GenerationConfig
    batch_size: int
    seed: int
    compiler_options: Mapping[str, Any]

    def generate(
        self, model: TextModel, inputs: Sequence[Ids], default_limit: int
    ) -> list[list[int]]:
        limit = self.settings.max_new_tokens or default_limit
        return generate(
            model,
            inputs,
            dataclasses.replace(self.settings, max_new_tokens=limit),
            batch_size=self.batch_size,
            seed=self.seed,
            compiler_options=self.compiler_options,
        )

    def score(
        self, model: TextModel, examples: Sequence[EvalExample], config: EvalConfig
    ) -> tuple[dict[str, float], list[Sample]]:
        """The metrics and the samples that `config` asks for. With neither, nothing runs."""
        scored = len(examples[: config.max_examples]) if config.metric_names else 0
        chosen = examples[: max(scored, config.samples)]
        if not chosen:
            return {}, []
        longest = max(len(example.target_ids) for example in chosen)
        if scored and (self.settings.max_new_tokens or longest) < longest:
            logger.warning("generate.max_new_tokens is under the longest target, %d", longest)
        limit = max(_FEWEST_EVAL_TOKENS, bucket(longest + longest // 4))
        found = self.generate(model, [example.input_ids for example in chosen], limit)

        references = [example.target_text for example in chosen[:scored]]
        outputs = list(map(self._as_scored, found, references))
        metrics = {name: METRICS[name](outputs, references) for name in config.metric_names}
        shown = zip(chosen[: config.samples], map(self.tokenizer.decode, found), strict=False)
        return metrics, [Sample(x.input_text, x.target_text, output) for x, output in shown]

    def _as_scored(self, ids: list[int], reference: str) -> str:
        """Special tokens are dropped, but sentinels stay where the reference has them too."""
        known = [i for i in ids if i != self.tokenizer.unk_id]
        return self.tokenizer.decode(known, sentinels="<extra_id_" in reference)


class TrainingEvaluation:
    """A job's `evaluate` and `finish`."""

    def __init__(
        self,
        text: TextGenerator,
        held_out: EvalBatches,
        config: EvalConfig,
        run_dir: epath.Path,
        last_step: int | None,
    ) -> None:
        self._text, self._held_out, self._config = text, held_out, config
        self._folder, self._last_step = run_dir / "samples", last_step
        self._examples = held_out.examples() if config.metric_names or config.samples else []
        self._samples: list[Sample] | None = None

    def evaluate(self, trainer: Trainer) -> dict[str, float]:
        losses = trainer.evaluate(self._held_out)
        if not self._examples:
            return losses
        metrics, self._samples = self._text.score(trainer.model, self._examples, self._config)
        if self._samples and pod.is_leader():
            self._folder.mkdir(exist_ok=True)
            lines = (json.dumps(sample._asdict(), ensure_ascii=False) for sample in self._samples)
            write_atomically(self._folder / f"{trainer.step}.jsonl", "\n".join(lines) + "\n")
            if trainer.step != self._last_step:
                logger.info("samples at step %d:\n%s", trainer.step, describe(self._samples))
        return losses | metrics

    def show_samples(self, trainer: Trainer) -> None:
        if self._samples is None and self._config.samples:  # The run had no step left to take.
            only_samples = dataclasses.replace(self._config, metrics=())
            self._samples = self._text.score(trainer.model, self._examples, only_samples)[1]
        if self._samples and pod.is_leader():
            print(f"Samples at step {trainer.step}:\n{describe(self._samples)}", flush=True)


def describe(samples: Sequence[Sample]) -> str:
    """Three short lines for each sample, safe to show on a terminal."""

    def line(label: str, text: str) -> str:
        visible = "".join(c if c.isprintable() else " " for c in text)
        cut = visible[:_SHOWN_CHARACTERS] + ("..." if len(visible) > _SHOWN_CHARACTERS else "")
        return f"{label + ':':<8}{cut}"

    blocks = ("\n".join(map(line, Sample._fields, sample)) for sample in samples)
    return textwrap.indent("\n\n".join(blocks), "  ")
