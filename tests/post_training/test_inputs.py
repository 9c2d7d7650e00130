"""Settings, records and rewards, with no step taken."""

import contextlib
import dataclasses
import pathlib

import jax
import numpy as np
import pytest
from etils import epath

from tests.models.t5.tiny_checkpoints import make_tensors, write_checkpoint
from tests.post_training.support import ONE, RECORDS, train, words, write_records
from tests.pretrained.support import CASES, tpuframe
from tpuframe.data.prompts import Prompt
from tpuframe.errors import ConfigError, UserError
from tpuframe.models.t5gemma.config import T5GemmaConfig
from tpuframe.objectives.distillation import OwnSamples, _kl_divergence
from tpuframe.objectives.grpo import advantages
from tpuframe.pretrained.input_format import FORMAT_FILE, InputFormat
from tpuframe.run import load_config
from tpuframe.run.lowering import describe_step
from tpuframe.tasks.resolution import Reading, resolve
from tpuframe.tasks.text.rewards import Reward, SampleLog

REWARDS = "tests.post_training.rewards"


def config_of(method, *settings):
    name, *overrides = words(method, ONE, *settings)
    return load_config(name, overrides)


def placed(method, *settings):
    config, mesh, _ = resolve(config_of(method, *settings), Reading.EVERYTHING).placed_on(
        jax.devices()[:1]
    )
    return config, mesh


@contextlib.contextmanager
def job_of(method, *settings):
    config, mesh = placed(method, *settings)
    job = config.job(config.context(mesh, 8))
    with contextlib.closing(job.batches):
        yield job


@pytest.mark.parametrize(
    ("method", "setting", "message"),
    [
        ("dpo", "distill.teacher=teacher", "distill.teacher: data.objective=dpo has its own loss"),
        ("dpo", "grpo.group_size=4", "grpo: data.objective=dpo does not read this section"),
        ("dpo", "distill.temperature=2", "distill.teacher: is not set"),
        ("dpo", "loss.label_smoothing=0.1", "loss.label_smoothing: is no part of the loss of dpo"),
        ("distill", "distill.weight=1.5", "distill.weight: expected a number from 0 to 1"),
        ("distill", "distill.on_policy=0.5 data.pack=true", "data.pack: sampling needs a row"),
        ("grpo", "grpo.group_size=1", "grpo.group_size: expected a whole number, 2 to"),
        ("grpo", "grpo.reward=chrff", "Did you mean 'chrf'"),
    ],
)
def test_a_bad_setting_is_named(method, setting, message):
    with pytest.raises(ConfigError, match=message):
        config_of(method, setting)


@pytest.mark.parametrize(
    ("method", "setting", "message"),
    [
        ("distill", "distill.teacher=''", "distill.teacher: is not set"),
        ("distill", f"distill.teacher={CASES}/added-tokens/model", "has another tokenizer"),
        ("dpo", "data.chosen_field=rejected", "every record of data.jsonl is left out, because"),
        ("dpo", "data.chosen_field=best", "data.chosen_field or data.rejected_field"),
        ("grpo", "grpo.reward=chrf data.target_field=x", "line 1: the record has no target"),
        ("grpo", f"grpo.reward={REWARDS}:lenght", "Did you mean 'length'"),
        ("grpo", f"grpo.reward={REWARDS}.py:length", "name it without .py"),
    ],
)
def test_a_run_that_cannot_work_says_why(method, setting, message):
    assert message in train(method, "refused", ONE, setting, status=2)
    assert not pathlib.Path("refused").exists()


def test_prompts_cannot_be_prepared():
    name, *rest = words("grpo")
    assert "a reward needs the records" in tpuframe("prepare", name, "out", *rest, status=2)[1]


def test_a_launch_ships_the_teacher_and_the_reward():
    assert ("distill.teacher", "teacher") in [x[:2] for x in config_of("distill").named_paths()]
    assert ("grpo.reward", REWARDS) in config_of("grpo").named_modules()


def test_equal_pairs_are_counted_and_left_out():
    equal = [{"input": "same", "target": "x", "rejected": "x"}] * 2
    write_records("equal.jsonl", equal + RECORDS)
    with job_of("dpo", "data.train=equal.jsonl data.repack=false") as job:
        assert "2 (20.00%), because the chosen and the rejected" in job.batches.summary()
        for batch in (next(job.batches) for _ in range(5)):
            assert (batch["chosen_ids"] != batch["rejected_ids"]).any(axis=1).all()


@pytest.mark.parametrize(
    ("file", "content", "own"),
    [
        ("a.txt", "one\n\ntwo\n", [{"input": "one"}, {"input": "two"}]),
        ("a.csv", "input,n\none,1\n,\none,2\n", [{"input": "one", "n": x} for x in "12"]),
        ("a.jsonl", '{"input": "a", "n": [1, null]}\n\n', [{"input": "a", "n": [1, None]}]),
    ],
)
def test_each_row_leads_to_its_whole_record_which_needs_no_target(file, content, own):
    pathlib.Path(file).write_text(content)
    with job_of("grpo", f"data.train={file}") as job:
        batch, prompts = next(job.batches), job.task.rollout.rewarder.prompts
    assert [prompt.own for prompt in prompts.values()] == own
    halves = np.stack([batch["record_key_low"][:, 0], batch["record_key_high"][:, 0]], axis=1)
    for key, ids in zip(halves.view(np.int64).ravel(), batch["input_ids"], strict=True):
        assert bytes((ids[ids > 1] - 3).tolist()).decode() == prompts[key].input


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ("raises_for_five", r"^line 3: .* raised ZeroDivisionError: .*rewards.py, line \d+"),
        ("nan_for_five", "^line 3: .* gave nan for the output 'c'"),
        ("none_for_five", "^line 3: .* gave None"),
        ("one_number", "for 4 outputs it returned 1.0"),
        ("raises_for_many", "^line 1; line 2; line 3 and 1 more: .* too many"),
    ],
)
def test_a_failing_reward_names_the_record(function, message):
    prompts = [Prompt({"wanted": 2 + n}, f"line {n}", "", ()) for n in range(1, 5)]
    with pytest.raises(UserError, match=message):
        Reward(f"{REWARDS}:{function}", 8)(list("abcd"), prompts)


def test_a_metric_rewards_each_output_against_its_own_references():
    prompts = [Prompt({}, "", "", references) for references in (("a", "b c"), ("d",))]
    assert Reward("exact_match", 8)(["b c", "a"], prompts) == [100, 0]
    assert Reward("bleu", 8)(["b c", "a"], prompts) == pytest.approx([100, 0])
    assert Reward(f"{REWARDS}:length", 8)(["b c", "a"], prompts) == [3, 1]


def test_a_group_of_equal_rewards_shows_two_samples(tmp_path, caplog):
    log = SampleLog(epath.Path(tmp_path), groups=1, every=1)
    with caplog.at_level("INFO", "tpuframe"):
        log.write(1, [Prompt({}, "", "x", ())], [["one", "two"]], np.zeros((1, 2)))
    assert "'one' (0)" in caplog.text and "'two' (0)" in caplog.text


def test_advantages_ignore_the_unit_and_each_groups_level():
    rng = np.random.default_rng(0)
    rewards = rng.normal(size=(5, 3))
    found = advantages(100 * rewards + rng.normal(size=(5, 1)))
    np.testing.assert_allclose(found, advantages(rewards), atol=1e-12)
    assert found.std() == pytest.approx(1) and np.allclose(found.sum(1), 0)
    assert not advantages(np.full((2, 3), 0.1)).any()


@pytest.mark.parametrize("share", [0.1, 0.3, 0.5, 1])
def test_on_policy_is_the_share_of_steps(share):
    steps = [OwnSamples(share).step_batch(step, 0, lambda _: 1) for step in range(1, 101)]
    assert sum(steps) == round(100 * share)


def test_spare_rows_of_either_table_take_no_probability():
    logits = np.random.default_rng(0).normal(size=(1, 2, 4))
    wider = np.concatenate([logits, np.zeros((1, 2, 1))], axis=-1)
    np.testing.assert_allclose(_kl_divergence(wider, logits), 0, atol=1e-6)
    lost = 1 / (1 + np.exp(logits).sum(-1))
    np.testing.assert_allclose(_kl_divergence(logits, wider), -np.log(1 - lost), atol=1e-6)


@pytest.mark.parametrize(
    ("settings", "copies"), [("dpo", 2), ("dpo lora.rank=2", 1), ("grpo grpo.kl_weight=0", 1)]
)
def test_the_reference_is_held_only_where_it_is_needed(settings, copies):
    step, program, _ = describe_step(*placed(*settings.split()))
    assert sum(name.endswith("lm_head") for name in step.state["model"]) == copies
    assert not any("frozen" in name for name in program.trainable)


def test_a_student_keeps_the_first_and_the_last_of_the_teachers_layers():
    tensors = make_tensors()
    middle = {k.replace("block.1", "block.2"): -x for k, x in tensors.items() if "block.1" in k}
    write_checkpoint(pathlib.Path("deep"), tensors | middle, num_decoder_layers=3)
    settings = "distill.teacher=deep model.pretrained=deep model.num_decoder_layers=2"
    step, program, _ = describe_step(*placed("distill", settings))
    weights = program.task.initial_weights(step.state["model"])
    assert weights.keys() == step.state["model"].keys()
    for own, taught in [(0, 0), (1, 2)]:
        np.testing.assert_array_equal(
            weights[f"decoder.layers.{own}.mlp.linear_fc2.kernel"],
            weights[f"frozen_model.decoder.layers.{taught}.mlp.linear_fc2.kernel"],
        )


def test_kept_layers_keep_their_type_of_attention():
    shape = T5GemmaConfig.preset("t5gemma-s-s")
    fewer = shape.with_layers("decoder", [0, 2, 7])
    assert fewer.types_of("decoder") == ["sliding", "sliding", "full"]
    assert fewer.types_of("encoder") == shape.types_of("encoder")


def test_a_new_student_takes_the_teachers_tokenizer_and_vocabulary():
    settings = f"distill.teacher={CASES}/added-tokens/model model.pretrained=null model.preset=tiny"
    config, _ = placed("distill", settings)
    teacher = config.distill.teacher_architecture
    assert config.model.architecture().vocab_size == teacher["vocab_size"] != 384
    assert config.open_tokenizer().token_id("<sep>") is not None
    assert dataclasses.replace(config).distill == config.distill


@pytest.mark.parametrize(
    ("settings", "prefix"),
    [
        ("model.pretrained=null model.preset=tiny", "taught: "),
        ("model.pretrained=student", "taught: "),
        ("model.pretrained=tuned", "tuned: "),
        ("model.pretrained=student data.prefix=mine", "mine"),
    ],
)
def test_a_student_without_an_input_format_takes_the_teachers(settings, prefix):
    for name in ("taught", "tuned"):
        if not (folder := pathlib.Path(name)).exists():
            write_checkpoint(folder, make_tensors())
            (folder / FORMAT_FILE).write_text(InputFormat({"prefix": f"{name}: "}).to_json())
    config, _ = placed("distill", "distill.teacher=taught", settings)
    assert config.data.prefix == prefix
