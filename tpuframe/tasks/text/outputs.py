"""Generated text, its scores and the samples shown, during training and after it."""

import dataclasses
import itertools
import json
import logging
import statistics
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from etils import epath

from tpuframe.data import EvalBatches, EvalExample, Tokenizer
from tpuframe.generation.batching import Ids, bucket
from tpuframe.generation.decoding import GenerationConfig
from tpuframe.generation.inference import Session, generate
from tpuframe.generation.placement import place_for_generation
from tpuframe.models.family import TextModel
from tpuframe.parallel import pod
from tpuframe.parallel.chips import Chip
from tpuframe.pretrained.saved_run import FROZEN_MODEL
from tpuframe.storage import write_atomically
from tpuframe.tasks.text.metric_notices import notices
from tpuframe.tasks.text.metrics import METRICS
from tpuframe.tasks.text.rewards import Reward
from tpuframe.tasks.text.sections import EvalConfig
from tpuframe.training.gradients import added, means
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
    chip: Chip | None = None
    """The one that the config names, which may be simulated."""
    session: Session | None = None
    _noticed: set[str] = dataclasses.field(default_factory=set, compare=False)

    def generate(
        self, model: TextModel, inputs: Sequence[Ids], default_limit: int, **options: Any
    ) -> list[Any]:
        limit = self.settings.max_new_tokens or default_limit
        return generate(
            model,
            inputs,
            dataclasses.replace(self.settings, max_new_tokens=limit),
            batch_size=self.batch_size,
            seed=self.seed,
            compiler_options=self.compiler_options,
            session=self.session,
            **options,
        )

    def score(
        self,
        model: TextModel,
        sets: Sequence[Sequence[EvalExample]],
        config: EvalConfig,
        reward: Reward | None = None,
    ) -> tuple[dict[str, float], list[Sample]]:
        """The metrics of all sets together and of each named one, and the samples to show."""
        scored = [x for examples in sets for x in scored_examples(examples, config, reward)]
        every = (x for examples in sets for x in examples if not x.is_repeat)
        shown = list(itertools.islice(every, config.samples))
        if not (chosen := {id(x): x for x in scored + shown}):
            return {}, []
        longest = max(len(example.target_ids) for example in chosen.values())
        if scored and (self.settings.max_new_tokens or longest) < longest:
            logger.warning("generate.max_new_tokens is under the longest target, %d", longest)
        limit = max(_FEWEST_EVAL_TOKENS, bucket(longest + longest // 4))
        limit = reward.output_length if reward else limit
        inputs = [example.input_ids for example in chosen.values()]
        found = dict(zip(chosen, self.generate(model, inputs, limit), strict=True))

        groups = {"": scored} if scored else {}
        for example in scored:
            if example.set_name:
                groups.setdefault(f"{example.set_name}_", []).append(example)
        metrics: dict[str, float] = {}
        for prefix, examples in groups.items():
            outputs = [as_scored(self.tokenizer, found[id(x)], x.target_text) for x in examples]
            if reward:  # The loss is its opposite, since lower must be better.
                prompts = [x.prompt for x in examples if x.prompt]
                mean = statistics.fmean(reward.on_all_hosts(outputs, prompts))
                metrics |= {f"{prefix}loss": -mean, f"{prefix}reward": mean}
            references = [x.references for x in examples]
            scores = {name: METRICS[name](outputs, references) for name in config.metric_names}
            metrics |= {prefix + name: score for name, score in scores.items()}
            for notice in notices(scores, outputs, references):
                if notice not in self._noticed:  # A run says it once, not at every evaluation.
                    self._noticed.add(notice)
                    logger.warning("%s", notice)
        decode = self.tokenizer.decode
        return metrics, [Sample(x.input_text, x.target_text, decode(found[id(x)])) for x in shown]


def as_scored(tokenizer: Tokenizer, ids: list[int], reference: str) -> str:
    """Special tokens are dropped, except those of a kind that the reference spells out."""

    def is_kept(token_id: int) -> bool:
        name = tokenizer.special_names.get(token_id, "")
        kind = "<extra_id_" if name.startswith("<extra_id_") else name
        return token_id != tokenizer.unk_id and kind in reference

    return tokenizer.stopping_at(()).decode(filter(is_kept, ids))


def scored_examples(
    examples: Sequence[EvalExample], config: EvalConfig, reward: Reward | None = None
) -> list[EvalExample]:
    """Those of one set that the metrics cover."""
    distinct = [x for x in examples if not x.is_repeat] if config.metric_names or reward else []
    return distinct[: config.max_examples]


class TrainingEvaluation:
    """A job's `evaluate` and `finish`."""

    def __init__(
        self,
        text: TextGenerator,
        held_out: EvalBatches,
        config: EvalConfig,
        run_dir: epath.Path,
        last_step: int | None,
        reward: Reward | None = None,
    ) -> None:
        """With a `reward`, that of the generated text takes the place of the loss."""
        self._reward = reward
        self._text, self._held_out, self._config = text, held_out, config
        self._folder, self._last_step = run_dir / "samples", last_step
        generates = config.metric_names or config.samples or reward
        self._examples = [part.examples() for part in held_out.sets] if generates else []
        self._samples: list[Sample] | None = None

    def evaluate(self, trainer: Trainer) -> dict[str, float]:
        losses = {} if self._reward else self._losses(trainer)
        if not self._examples:
            return losses
        metrics, self._samples = self._score(trainer, self._config, self._reward)
        if self._samples and pod.is_leader():
            self._folder.mkdir(exist_ok=True)
            lines = (json.dumps(sample._asdict(), ensure_ascii=False) for sample in self._samples)
            write_atomically(self._folder / f"{trainer.step}.jsonl", "\n".join(lines) + "\n")
            if trainer.step != self._last_step:
                logger.info("samples at step %d:\n%s", trainer.step, describe(self._samples))
        return losses | metrics

    def _score(
        self, trainer: Trainer, config: EvalConfig, reward: Reward | None = None
    ) -> tuple[dict[str, float], list[Sample]]:
        """Generates from a copy of the weights, which is freed before training goes on."""
        model, beside = trainer.model, [trainer.optimizer_state]
        if hasattr(model, FROZEN_MODEL):
            beside.append(getattr(model, FROZEN_MODEL))
            delattr(model, FROZEN_MODEL)
        model = place_for_generation(model, chip=self._text.chip, beside=beside)
        return self._text.score(model, self._examples, config, reward)

    def _losses(self, trainer: Trainer) -> dict[str, float]:
        sets = self._held_out.sets
        if not any(part.name for part in sets):
            return trainer.evaluate(self._held_out)
        sums = [trainer.loss_sums(part) for part in sets]
        losses = means(added(sums))
        for part, own in zip(sets, sums, strict=True):
            losses |= {f"{part.name}_{key}": x for key, x in means(own).items() if part.name}
        return losses

    def show_samples(self, trainer: Trainer) -> None:
        if self._samples is None and self._config.samples:  # The run had no step left to take.
            only_samples = dataclasses.replace(self._config, metrics=())
            self._samples = self._score(trainer, only_samples)[1]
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
