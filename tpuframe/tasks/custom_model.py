"""Notes in a custom task's run which text model it trains, so that the commands can open it."""

import contextlib
import json
from typing import Any

import jax.numpy as jnp
from etils import epath
from flax import nnx
from jax.sharding import Mesh

from tpuframe.data import Tokenizer, TrainingBatches, load_tokenizer
from tpuframe.errors import DataError, UserError
from tpuframe.layers.lora import FACTORS
from tpuframe.models.registry import family_name
from tpuframe.models.stock import stock_architecture, text_models_in
from tpuframe.pretrained.input_format import InputFormat
from tpuframe.pretrained.saved_run import TEXT_MODEL_FILE, TEXT_MODEL_VERSION
from tpuframe.storage import write_atomically
from tpuframe.training.job import Job
from tpuframe.training.weights import ModelLayout, named_leaves


def describe_text_model(job: Job, mesh: Mesh, run_dir: epath.Path) -> None:
    """Writes nothing unless all that the task trains is one stock model of a known family."""
    layout = ModelLayout(job.task.build, mesh)
    whole = layout.merge(layout.shapes)
    trained = named_leaves(nnx.state(whole, getattr(job.task, "trainable", nnx.Param)))
    models = {f"{path}." if path else "": x for path, x in text_models_in(whole).items()}
    prefix = next((x for x in models if all(name.startswith(x) for name in trained)), None)
    (run_dir / TEXT_MODEL_FILE).unlink(missing_ok=True)
    if prefix is None or any(name.endswith(FACTORS) for name in layout.shapes):
        return
    model = models[prefix]
    try:
        shape = stock_architecture(model)
    except UserError:
        return
    config: dict[str, Any] = {
        "model": {"preset": None, "family": family_name(shape), **shape.to_mapping()},
        "data": {"objective": "seq2seq"},
    }
    if isinstance(batches := job.batches, TrainingBatches):
        data = batches.config
        config["data"] = InputFormat.of_config({"data": data.to_mapping()}).data
        config["data"]["objective"] = data.all_sources()[0].objective
    if execution := getattr(model, "execution", None):
        config["tpu"] = {"mixed_precision": jnp.dtype(execution.dtype) != jnp.float32}
    if not (run_dir / "tokenizer").exists() and (tokenizer := _tokenizer(job, layout, model)):
        tokenizer.save(run_dir / "tokenizer")
    content = {"format_version": TEXT_MODEL_VERSION, "weight_prefix": prefix, "config": config}
    write_atomically(run_dir / TEXT_MODEL_FILE, json.dumps(content, indent=2) + "\n")


def _tokenizer(job: Job, layout: ModelLayout, model: nnx.Module) -> Tokenizer | None:
    """That of the job's batches, or else that of the pretrained model which `model` was."""
    if isinstance(job.batches, TrainingBatches):
        return job.batches.tokenizer
    own = {(name, x.shape) for name, x in named_leaves(nnx.state(model)).items()}
    sources = {
        loaded.source
        for loaded in layout.deferred
        if own <= {(name, x.shape) for name, x in loaded.shapes.items()}
    }
    with contextlib.suppress(DataError):  # A model may come without one.
        return load_tokenizer(sources.pop()) if len(sources) == 1 else None
    return None
