"""What a run takes from its tokenizer and from the model that it starts from."""

import dataclasses
import logging
from typing import Any, TypeVar

from tpuframe.pretrained.generation_settings import read_generation_settings
from tpuframe.pretrained.saved_run import open_run
from tpuframe.tasks.text.vocabulary import fit_to_tokenizer, run_tokenizer

logger = logging.getLogger(__name__)

_Config = TypeVar("_Config")


def with_inherited(config: _Config) -> _Config:
    """A `TextRunConfig` whose model fits its tokenizer, with the model's generation settings.

    They are written into the run's config, where a resume and an export find them.
    """
    fitted: Any = config
    tokenizer = run_tokenizer(fitted)
    fitted = fit_to_tokenizer(fitted, tokenizer)
    if (name := fitted.model.pretrained) is None:
        return fitted
    if any(file.startswith("chat_template") for file in tokenizer.files):
        logger.warning(
            "%s has a chat template, which tpuframe does not apply; if the model expects it, "
            "write its markers into data.input_template",
            name,
        )
    if run := fitted.resumed_run() or open_run(name):
        settings = fitted.generate.from_mapping(run.values.get("generate", {})).to_mapping()
    else:
        settings = read_generation_settings(name)
    return dataclasses.replace(fitted, generate=fitted.generate.with_defaults(settings, name))
