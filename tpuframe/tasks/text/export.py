"""Writes a text model as transformers loads it, or its LoRA adapter as PEFT does."""

import functools
import logging
from collections.abc import Callable

import jax
from etils import epath

from tpuframe.checkpoint.reader import Targets
from tpuframe.data import Tokenizer
from tpuframe.errors import UserError
from tpuframe.layers.lora import LoraConfig
from tpuframe.models.custom_specs import check_exportable
from tpuframe.models.family import Pretrained
from tpuframe.models.registry import family_of
from tpuframe.models.warm_start import read_matching
from tpuframe.parallel.mesh import one_device_mesh
from tpuframe.pretrained import adapters
from tpuframe.pretrained.input_format import InputFormat
from tpuframe.pretrained.saved_run import open_run
from tpuframe.pretrained.sentence_transformers import Prompts
from tpuframe.pretrained.writer import Usage, unused_folder, write_adapter, write_model
from tpuframe.storage import to_path
from tpuframe.tasks.text.config import TextRunConfig
from tpuframe.tasks.text.model_card import CARD_FILE, AdapterBase
from tpuframe.tasks.text.task import TextTask
from tpuframe.tasks.text.usage import usage_of
from tpuframe.tasks.text.vocabulary import read_fitted
from tpuframe.training.weights import ModelLayout

logger = logging.getLogger(__name__)


def export(
    config: TextRunConfig,
    source: Pretrained,
    tokenizer: Tokenizer,
    input_format: InputFormat,
    out_dir: str,
    *,
    dtype: str = "float32",
    adapter: bool = False,
    prompts: Prompts | None = None,
) -> None:
    """`config.model.pretrained` names the model. It runs on the CPU, beside any training."""
    folder = unused_folder(out_dir)
    jax.config.update("jax_platforms", "cpu")
    shape, mesh = config.model.architecture(), one_device_mesh(jax.devices("cpu")[0])
    if (convert := family_of(shape).to_transformers) is None:
        raise UserError(f"transformers has no form of a {config.model.family} model.")
    check_exportable(family_of(shape), shape)
    targets = ModelLayout(TextTask(shape, "local").build, mesh).shapes
    usage = functools.partial(
        usage_of,
        *(out_dir, shape, tokenizer, input_format, config.generate, config.model.pretrained),
        prompts=prompts,
    )
    if adapter:
        _export_adapter(config, targets, tokenizer, usage, folder, dtype)
    else:
        fitted = source._replace(read=lambda x: read_fitted(config, source, x))
        model = convert(shape, read_matching(fitted, shape, targets, trains_the_rest=False))
        write_model(folder, model, tokenizer, dtype=dtype, usage=usage())
    if config.data.prefix or config.data.input_template:
        logger.info("%s shows how other libraries apply the input format", folder / CARD_FILE)


def _export_adapter(
    config: TextRunConfig,
    targets: Targets,
    tokenizer: Tokenizer,
    usage: Callable[[AdapterBase], Usage],
    folder: epath.Path,
    dtype: str,
) -> None:
    name, shape = config.model.pretrained or "", config.model.architecture()
    run = open_run(name, config.model.checkpoint)
    lora = LoraConfig.from_mapping(run.values.get("lora", {}) if run else {})
    if not (run and lora.rank):
        raise UserError(
            f"{name} is not a run with lora.rank, so it has no adapter; drop --adapter."
        )
    found = run.read_adapted(targets)
    exported = family_of(shape).to_transformers(shape, found.weights)  # type: ignore[misc]
    stored = {ours: x.loaded_name or x.name for ours, x in exported.names.items()}
    factors = {stored[n].removesuffix(".weight"): pair for n, pair in found.factors.items()}
    tables = {stored[ours]: exported.tensor(ours) for ours in found.tables}

    base = run.values["model"]["pretrained"]
    base = str(to_path(base)) if to_path(base).exists() else base
    if to_path(base).exists() and not (to_path(base) / "config.json").exists():
        logger.warning(
            "transformers cannot load the base model, %s; export that too, and name the export "
            "as base_model_name_or_path in %s",
            *(base, adapters.CONFIG_FILE),
        )
    if tables:
        logger.info(
            "the adapter holds whole tables for its added tokens; call "
            "resize_token_embeddings(%d) on the base model before PEFT loads it",
            shape.vocab_size,
        )
    settings = adapters.adapter_settings(base, list(factors), list(tables), lora.rank, lora.alpha)
    tensors = adapters.adapter_tensors(factors, tables)
    with_base = usage(AdapterBase(base, shape.vocab_size if tables else None))
    write_adapter(folder, settings, tensors, tokenizer, dtype, exported.token_ids, with_base)
