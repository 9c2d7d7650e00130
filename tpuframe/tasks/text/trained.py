"""A MODEL as `eval`, `generate` and `export` use it, with the command's overrides."""

import dataclasses
import functools
import logging
from collections.abc import Sequence
from typing import Any, Self

import jax
import numpy as np
from jax.sharding import Mesh

from tpuframe import data
from tpuframe.config import Section
from tpuframe.config.sources import merge, parse_overrides
from tpuframe.errors import ConfigError, DataError, UserError
from tpuframe.generation.inference import DEFAULT_NEW_TOKENS
from tpuframe.layers.lora import LoraConfig
from tpuframe.models.family import TextModel
from tpuframe.models.loading import open_pretrained
from tpuframe.models.registry import family_of
from tpuframe.parallel import pod
from tpuframe.parallel.devices import find_devices
from tpuframe.parallel.mesh import one_device_mesh
from tpuframe.pretrained.saved_run import SavedRun, find_run
from tpuframe.pretrained.writer import write_model
from tpuframe.storage import names_in, to_path
from tpuframe.tasks.text.config import TextRunConfig
from tpuframe.tasks.text.outputs import TextGenerator, describe
from tpuframe.tasks.text.task import TextTask, cross_entropy
from tpuframe.tasks.text.vocabulary import check_vocabulary
from tpuframe.training.config import TrainConfig
from tpuframe.training.weights import ModelLayout

logger = logging.getLogger(__name__)

# A pair is cut here, with a warning, when nothing else sets its length.
_LONGEST = 4096
# What a run hands on: how it read data and computed, but not where it ran.
_INHERITED_SECTIONS = ("seed", "data", "generate", "eval", "memory")
_INHERITED_TPU_KEYS = ("mixed_precision", "batch_size_per_core", "memory_optimization")


@dataclasses.dataclass(frozen=True)
class _TrainSection(Section):
    train: TrainConfig = dataclasses.field(default_factory=TrainConfig)


class _ModelRunConfig(TextRunConfig):
    """A config with no run directory of its own, whose source is read already."""

    def with_sources_read(self) -> Self:
        return self

    def resumed_run(self) -> None:
        return None


class TrainedTextModel:
    """Starts no device and reads no weight until a method needs them."""

    def __init__(self, name: str, overrides: Sequence[str] = ()) -> None:
        given = parse_overrides(overrides)
        # Checked apart from the mesh, since any batch size will do where rows can be padded.
        self._train = _TrainSection.from_mapping({"train": given.pop("train", None)}).train
        values = merge(merge(_inherited(name), given), {"model": {"pretrained": name}})
        # LoRA's adapters are merged as the weights are read.
        config = dataclasses.replace(_ModelRunConfig.from_mapping(values), lora=LoraConfig())
        self._source = open_pretrained(name, config.model.checkpoint)
        self.config = dataclasses.replace(
            config, model=config.model.shaped_like(self._source.config)
        )
        self.tokenizer = self.config.open_tokenizer()
        check_vocabulary(self.tokenizer, self.config.model)
        self._limits_inputs = "input_length" in values["data"]
        self._limits_targets = bool((given.get("data") or {}).get("target_length"))

    def evaluate(self, file: str) -> tuple[dict[str, float], str]:
        """The loss and `eval.metrics` on a data file, and `eval.samples` outputs."""
        settings = dataclasses.replace(self.config.data, eval=file)
        if settings.objective == "seq2seq":
            target_length = settings.target_length if self._limits_targets else _LONGEST
            settings = dataclasses.replace(
                settings, input_length=self._input_length, target_length=target_length
            )
        examples = data.EvalBatches(settings, self.tokenizer, batch_size=1).examples()
        task, model, text = self._loaded
        pairs = [(example.input_ids, example.target_ids) for example in examples]
        total = cross_entropy(task, model, pairs, text.batch_size, text.compiler_options)
        tokens = sum(len(example.target_ids) for example in examples)
        scores, samples = text.score(model, examples, self.config.eval)
        metrics = {"loss": total / tokens, "examples": len(examples), "tokens": tokens, **scores}
        if scores and (self.config.eval.max_examples or len(examples)) < len(examples):
            metrics["scored_examples"] = self.config.eval.max_examples or 0
        return metrics, describe(samples)

    def generate(self, texts: Sequence[str], file: str | None) -> list[dict[str, Any]]:
        """The output for each text and each record, after `data.prefix`."""
        located = [(f"--text {number}", text) for number, text in enumerate(texts, start=1)]
        if file is not None:
            field = self.config.data.input_field
            records = data.read_records(file, [field], self.config.data)
            located += [(record.where, record[field]) for record in records]
        inputs = self._encoded(located)
        _, model, text = self._loaded
        limit = max(DEFAULT_NEW_TOKENS, self.config.data.target_length or 0)
        outputs = text.generate(model, inputs, limit)
        if unfinished := [ids for ids in outputs if ids[-1] != self.tokenizer.eos_id]:
            counts = len(unfinished), len(outputs), len(unfinished[0])
            logger.warning("%d of %d outputs stop at --max-new-tokens %d", *counts)
        return [
            {"input": given, "output": self.tokenizer.decode(ids), "output_ids": ids}
            for (_, given), ids in zip(located, outputs, strict=True)
        ]

    def export(self, out_dir: str) -> None:
        """Writes a folder that transformers loads. It runs on the CPU, beside any training."""
        folder = to_path(out_dir)
        if names_in(folder) or folder.is_file():
            raise UserError(f"{out_dir} is in use; give a new or an empty folder, or remove it.")
        jax.config.update("jax_platforms", "cpu")
        config, mesh = self.config.model.architecture(), one_device_mesh(jax.devices("cpu")[0])
        if (convert := family_of(config).to_transformers) is None:
            raise UserError(f"transformers has no form of a {self.config.model.family} model.")
        weights = self._source.read(ModelLayout(TextTask(config, "local").build, mesh).shapes)
        write_model(folder, convert(config, weights), self.tokenizer)
        if self.config.data.prefix:
            logger.info("start each input with the run's prefix, %r", self.config.data.prefix)

    @property
    def _input_length(self) -> int:
        return self.config.data.input_length if self._limits_inputs else _LONGEST

    def _encoded(self, texts: list[tuple[str, str]]) -> list[np.ndarray]:
        """As training encodes an input, so an overlong one is cut or refused."""
        prefix = self.tokenizer.encode(self.config.data.prefix, sentinels=True)
        inputs, room, cut = [], self._input_length - 1, 0
        for where, text in texts:
            ids = np.append(prefix, self.tokenizer.encode(text, sentinels=True))
            if len(ids) > room and self.config.data.overlong == "error":
                remedy = "Raise data.input_length, or set data.overlong=truncate."
                raise DataError(f"{where}: {len(ids)} tokens do not fit in {room}. {remedy}")
            cut += len(ids) > room
            inputs.append(np.append(ids[:room], self.tokenizer.eos_id))
        if cut:
            counts = cut, len(inputs), room + 1
            logger.warning("%d of %d inputs are cut to fit data.input_length=%d", *counts)
        return inputs

    @functools.cached_property
    def _loaded(self) -> tuple[TextTask, TextModel, TextGenerator]:
        mesh, default_batch_size = self._start_devices()
        task = self.config.text_task(mesh)
        layout = ModelLayout(task.build, mesh)
        model = layout.merge(self._source.read(layout.shapes))
        batch_size = self._train.global_batch_size or default_batch_size
        return task, model, self.config.text_generator(self.tokenizer, mesh, batch_size)

    def _start_devices(self) -> tuple[Mesh, int]:
        if not self.config.tpu.enable_xla:
            raise ConfigError([("tpu.enable_xla", "false is for training only; remove it.")])
        devices = find_devices(self.config.tpu)
        if not pod.is_leader():
            logging.getLogger("tpuframe").setLevel(logging.ERROR)
        return self.config.placed_on(devices)[1:]


def _inherited(name: str) -> dict[str, Any]:
    """The config values that a model brings along."""
    run = find_run(name)
    if run is None:
        return {"data": {"objective": "seq2seq"}}
    stored = SavedRun(run[0]).values
    values = {section: stored[section] for section in _INHERITED_SECTIONS if section in stored}
    values["tpu"] = {
        key: x for key, x in stored.get("tpu", {}).items() if key in _INHERITED_TPU_KEYS
    }
    forgotten = {
        "data": dict.fromkeys(("train", "eval", "tokenizer")),
        "eval": {"max_examples": None, "samples": 0},
    }
    return merge(values, forgotten)
