"""The config values that a command runs a MODEL with: the model's own, and then the command's."""

from typing import Any

from tpuframe.config.sources import merge
from tpuframe.config.values import Unquoted
from tpuframe.pretrained.input_format import drop_stale_truncate_field
from tpuframe.pretrained.saved_run import open_run
from tpuframe.tasks.text.config import TextRunConfig
from tpuframe.tasks.text.prompts import data_of_folder

# What a run hands on: how it read data and computed, but not where it ran.
OBJECTIVE_SECTIONS = tuple(TextRunConfig().objective_sections())
_INHERITED_SECTIONS = ("seed", "data", "eval", "memory", *OBJECTIVE_SECTIONS)
_INHERITED_TPU_KEYS = ("mixed_precision", "batch_size_per_core", "memory_optimization")


def overridden(inherited: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """A model's own config values, with a command's on top."""
    values = merge(inherited, given)
    data, given_data = values["data"], given.get("data") or {}
    if not isinstance(data, dict):
        return values
    for side in ("input", "target"):  # A template would hide the field that was asked for.
        if f"{side}_field" in given_data and f"{side}_template" not in given_data:
            data.pop(f"{side}_template", None)
    if "truncate_field" not in given_data:
        drop_stale_truncate_field(data)
    steps = values["model"].get("checkpoint") if isinstance(values.get("model"), dict) else None
    if isinstance(steps, str) and "," in steps:  # As in `--checkpoint 100,200`.
        values["model"]["checkpoint"] = [Unquoted(step.strip()) for step in steps.split(",")]
    return values


def models_own_values(name: str) -> dict[str, Any]:
    """The config values that a model brings along."""
    run = open_run(name)
    if run is None:
        data = data_of_folder(name)
        return {"data": data | {"objective": "contrastive" if data else "seq2seq"}}
    stored = run.values
    values = {section: stored[section] for section in _INHERITED_SECTIONS if section in stored}
    values["tpu"] = {
        key: x for key, x in stored.get("tpu", {}).items() if key in _INHERITED_TPU_KEYS
    }
    forgotten = {
        "data": dict.fromkeys(("train", "eval", "holdout", "tokenizer", "sentinels"))
        | {"added_tokens": []},
        "eval": {"max_examples": None, "samples": 0, "candidates": None},
    }
    # A run that does not say was trained on label numbers, not on class names.
    return merge(merge({"data": {"reader_version": 1}}, values), forgotten)
