"""`save_pretrained`: an export of a model in memory."""

import os
from typing import Any, Literal

import jax
import numpy as np
from jax.experimental import multihost_utils

from tpuframe.data import DataConfig, Tokenizer, load_tokenizer
from tpuframe.errors import UserError
from tpuframe.generation.decoding import GenerationConfig
from tpuframe.models.registry import family_name, family_of
from tpuframe.models.stock import stock_architecture, stock_weights
from tpuframe.parallel import pod
from tpuframe.pretrained.input_format import InputFormat
from tpuframe.pretrained.writer import unused_folder, write_model
from tpuframe.tasks.text.prompts import prompts_of
from tpuframe.tasks.text.usage import usage_of


def save_pretrained(
    model: Any,
    tokenizer: Tokenizer | str | os.PathLike[str],
    folder: str | os.PathLike[str],
    *,
    data: DataConfig | None = None,
    generate: GenerationConfig | None = None,
    dtype: Literal["float32", "bfloat16"] = "float32",
) -> None:
    """Writes what `tpuframe export` does, for a model of a known family, however it was trained.

    Any LoRA adapters are merged. On a pod, every host must call it, and the first one writes.

    Args:
        tokenizer: A tokenizer, or any name that `load_tokenizer` takes.
        folder: A new or an empty one, local or on gs://.
        data: The model keeps the prefix, templates, fields and lengths of this config.
        generate: The model keeps these as its generation settings.
    """
    out_dir, shape = os.fspath(folder), stock_architecture(model)
    if (convert := family_of(shape).to_transformers) is None:
        raise UserError(f"transformers has no form of a {family_name(shape)} model.")
    if dtype not in ("float32", "bfloat16"):
        raise UserError(f"dtype must be 'float32' or 'bfloat16', got {dtype!r}.")
    fitted = _fitted(tokenizer, shape)
    pod.on_leader(lambda: unused_folder(out_dir))
    input_format = InputFormat.of_config({"data": data.to_mapping()}) if data else InputFormat()
    prompts = prompts_of(data, None) if data else None
    usage = usage_of(
        out_dir, shape, fitted, input_format, generate or GenerationConfig(), prompts=prompts
    )
    weights = stock_weights(model, shape, _on_leaders_host)
    pod.on_leader(
        lambda: write_model(
            unused_folder(out_dir), convert(shape, weights), fitted, dtype=dtype, usage=usage
        )
    )


def _fitted(tokenizer: Any, shape: Any) -> Tokenizer:
    """The tokenizer, if the model can read and end its texts."""
    if isinstance(tokenizer, str | os.PathLike):
        tokenizer = load_tokenizer(tokenizer)
    if not isinstance(tokenizer, Tokenizer):
        remedy = "give its folder or hub name, or what tpuframe.data.load_tokenizer returns"
        raise UserError(f"a {type(tokenizer).__name__} is no tokenizer of tpuframe's; {remedy}.")
    if tokenizer.vocab_size > shape.vocab_size or tokenizer.eos_id != shape.token_ids.eos:
        raise UserError(
            f"the tokenizer has {tokenizer.vocab_size} ids and EOS {tokenizer.eos_id}, but the "
            f"model has {shape.vocab_size} and EOS {shape.token_ids.eos}; give the tokenizer that "
            "it was trained with."
        )
    return tokenizer.starting_at(shape.token_ids.start)


def _on_leaders_host(weight: jax.Array) -> np.ndarray | None:
    """One weight at a time is gathered, so the devices never hold a second copy of the model."""
    if not getattr(weight, "is_fully_addressable", True):
        weight = multihost_utils.process_allgather(weight, tiled=True)
    return np.asarray(weight, np.float32) if pod.is_leader() else None
