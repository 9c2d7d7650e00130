"""Checks the settings of distillation, DPO and GRPO, and joins GRPO with its reward."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING

from tpuframe.config import Problem
from tpuframe.data import EvalBatches, Tokenizer
from tpuframe.objectives.distillation import Distillation
from tpuframe.objectives.dpo import DPO
from tpuframe.objectives.grpo import GRPO, GroupSamples
from tpuframe.storage import to_path
from tpuframe.tasks.text.outputs import as_scored
from tpuframe.tasks.text.rewards import (
    GroupRewards,
    Reward,
    SampleLog,
    require_targets,
    reward_problems,
    training_prompts,
)

if TYPE_CHECKING:
    from tpuframe.tasks.text.config import TextRunConfig


def problems(config: TextRunConfig) -> Iterator[Problem]:
    objective, name, teacher = config.objective, config.data.objective, config.distill.teacher
    yield from reward_problems(config.grpo.reward)
    if teacher is not None and not isinstance(objective, Distillation):
        remedy = "remove the teacher, or distil in a run of its own."
        yield "distill.teacher", f"data.objective={name} has its own loss; {remedy}"
    if objective.rollout() and config.data.pack:
        yield "data.pack", "sampling needs a row for each input; set it to false."
    if isinstance(objective, DPO | GRPO) or objective.texts_per_example:
        for key, value in config.loss.to_mapping().items():
            if value:
                yield f"loss.{key}", f"is no part of the loss of {name}; set it to 0."


def rewarded_rollout(config: TextRunConfig, tokenizer: Tokenizer) -> GroupSamples | None:
    """For GRPO, the rollout with its reward. It reads the training records into memory."""
    rollout = config.objective.rollout()
    if not isinstance(rollout, GroupSamples):
        return None
    reward = Reward(config.grpo.reward, rollout.length)
    prompts = training_prompts(config.data, tokenizer)
    reward.check(list(prompts.values()))
    folder = to_path(config.run_dir) / "samples"
    log = SampleLog(folder, config.eval.samples, config.train.eval_every)
    rewarder = GroupRewards(reward, prompts, functools.partial(as_scored, tokenizer), log)
    return dataclasses.replace(rollout, rewarder=rewarder)


def reward_of(config: TextRunConfig, held_out: EvalBatches) -> Reward | None:
    """For GRPO, what evaluation scores the held-out outputs with."""
    if not isinstance(config.objective, GRPO):
        return None
    reward = Reward(config.grpo.reward, config.data.lengths()[1])
    prompts = [example.prompt for example in held_out.examples() if example.prompt]
    reward.check(prompts)
    if config.eval.metric_names:
        require_targets(prompts, "eval.metrics")
    return reward
