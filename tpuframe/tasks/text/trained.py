"""A MODEL as the commands use it, with the command's overrides."""

import dataclasses
import functools
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import optax
from jax.sharding import Mesh

from tpuframe.config import Section
from tpuframe.config.imports import is_import_path
from tpuframe.config.sources import merge, parse_overrides
from tpuframe.data import DataConfig, EvalBatches, EvalExample
from tpuframe.data.framing import input_head
from tpuframe.data.pairs import InMemory
from tpuframe.errors import ConfigError, UserError
from tpuframe.file_jobs.job import FileJob
from tpuframe.file_jobs.result_files import Row
from tpuframe.generation.batching import fingerprint
from tpuframe.generation.decoding import GenerationConfig
from tpuframe.generation.inference import Session, check_beams
from tpuframe.generation.scoring import target_log_probs
from tpuframe.layers.lora import LoraConfig
from tpuframe.layers.pooling import EmbedderConfig
from tpuframe.models.family import TextModel
from tpuframe.models.loading import open_pretrained
from tpuframe.models.warm_start import read_matching
from tpuframe.parallel import pod
from tpuframe.parallel.devices import find_devices
from tpuframe.pretrained.input_format import (
    InputFormat,
    read_input_format,
)
from tpuframe.pretrained.saved_run import SavedRun, open_run
from tpuframe.pretrained.sentence_transformers import Prompts
from tpuframe.tasks.config import Seed, TrainedModel
from tpuframe.tasks.resolution import Reading, resolve
from tpuframe.tasks.text.allowed_texts import AllowedTexts
from tpuframe.tasks.text.command_values import OBJECTIVE_SECTIONS, models_own_values, overridden
from tpuframe.tasks.text.config import TextRunConfig
from tpuframe.tasks.text.embedder import text_limit
from tpuframe.tasks.text.export import export
from tpuframe.tasks.text.frozen import with_teacher
from tpuframe.tasks.text.generation import max_new_tokens, mesh_for_commands, placed_for_commands
from tpuframe.tasks.text.inheritance import with_inherited
from tpuframe.tasks.text.job import held_out_batches
from tpuframe.tasks.text.jobs import TextJobs
from tpuframe.tasks.text.outputs import TextGenerator, describe, scored_examples
from tpuframe.tasks.text.post_training import reward_of
from tpuframe.tasks.text.prompts import prompt_text, prompts_of
from tpuframe.tasks.text.retrieval.evaluation import RankedSets
from tpuframe.tasks.text.retrieval.job import SearchJob
from tpuframe.tasks.text.retrieval.ranker import Ranker, Role, role_of, uses_reranker
from tpuframe.tasks.text.retrieval.texts import TextReader
from tpuframe.tasks.text.vocabulary import read_fitted, run_tokenizer
from tpuframe.training.config import TrainConfig
from tpuframe.training.trainer import Trainer
from tpuframe.training.weights import ModelLayout

logger = logging.getLogger(__name__)

# A pair is cut here, with a warning, when nothing else sets its length.
_LONGEST = 4096
# Texts of up to this many tokens share one compiled program.
_SENTENCE_TOKENS = 64


@dataclasses.dataclass(frozen=True)
class _TrainSection(Section):
    train: TrainConfig = dataclasses.field(default_factory=TrainConfig)


@dataclasses.dataclass(frozen=True)
class _SeedSection(Section):
    seed: Seed


class _ModelRunConfig(TextRunConfig):
    """The config of a command's model, which has no run directory to resume from."""

    def resumed_run(self) -> None:
        return None

    def trained_run(self) -> SavedRun | None:
        return open_run(self.model.pretrained or "", self.model.checkpoint)


class TrainedTextModel(TrainedModel):
    """Starts no device and reads no weight until a method needs them."""

    def __init__(self, name: str, overrides: Sequence[str] = ()) -> None:
        given = parse_overrides(overrides)
        # Checked apart from the mesh, since any batch size will do where rows can be padded.
        self._train = _TrainSection.from_mapping({"train": given.pop("train", None)}).train
        self._format = read_input_format(name)
        inherited = merge(models_own_values(name), self._format.config_values)
        values = merge(overridden(inherited, given), {"model": {"pretrained": name}})
        # Only `evaluate` needs the objective's own section, or a user's own objective, whose module
        # may not be at hand.
        self._sections = {x: values.pop(x) for x in OBJECTIVE_SECTIONS if x in values}
        self._given_sections = self._sections.keys() & given.keys()
        self._objective = str(values["data"].get("objective", DataConfig.objective))
        if is_import_path(self._objective):
            values["data"]["objective"] = "seq2seq"
        # LoRA's adapters are merged as the weights are read.
        config = dataclasses.replace(_ModelRunConfig.from_mapping(values), lora=LoraConfig())
        self._source = open_pretrained(name, config.model.checkpoint)
        shaped = dataclasses.replace(
            config, model=config.model.shaped_like(self._source.config, self._source.guessed)
        )
        self.config = with_inherited(shaped)
        self.tokenizer = run_tokenizer(self.config)
        if "mixed_precision" not in values["tpu"] and not (
            config.tpu.chip or pod.attached_tpu_chips()
        ):
            # Without a TPU, float32 is faster, and gives the same answers as transformers.
            tpu = dataclasses.replace(config.tpu, mixed_precision=False)
            self.config = dataclasses.replace(self.config, tpu=tpu)
        if "prefix" in (given.get("data") or {}):  # The choice is made, for an export too.
            self._format = dataclasses.replace(self._format, prefixes=())
        if self._format.prefixes:
            prefixes = ", ".join(map(repr, self._format.prefixes))
            logger.warning("%s knows several prefixes (%s); set data.prefix to one", name, prefixes)
        self._values = values
        self._limits_inputs = "input_length" in values["data"]
        self._given_data = set(given.get("data") or {})
        self._limits_targets = bool((given.get("data") or {}).get("target_length"))

    def evaluate(self, file: str) -> tuple[dict[str, float], str]:
        """The loss and `eval.metrics` on a data file, and `eval.samples` outputs."""
        if not self.config.eval.retrieval_metrics:
            return self._loss_and_text_metrics(file)
        data = dataclasses.replace(self._pair_data, eval=file)
        sets = RankedSets(data, self.tokenizer, self.config.eval, self._role)
        metrics: dict[str, float] = {}
        samples = ""
        # Without a retrieval objective, the loss would be that of generating the documents.
        has_loss = self._role and sets.have_loss and self._objective != "seq2seq"
        if has_loss or self.config.eval.metric_names:
            metrics, samples = self._loss_and_text_metrics(file)
        found, count = sets.metrics(self._ranker)
        return metrics | found | {"queries": count}, samples

    def _loss_and_text_metrics(self, file: str) -> tuple[dict[str, float], str]:
        if not self.config.objective.trains_embedder:
            self._check_has_decoder()
        config = self._eval_config(file)
        held_out = EvalBatches(config.data, self.tokenizer, batch_size=1)
        examples = held_out.examples()
        if reward := reward_of(config, held_out):
            metrics: dict[str, float] = {"examples": len(examples)}
        elif config.objective.has_own_loss:
            metrics = self._objectives_loss(config) | {"examples": held_out.num_examples}
        else:
            metrics = self._cross_entropy(examples)
        if not examples:
            return metrics, ""
        model, generator = self._loaded
        scores, samples = generator.score(model, [examples], self.config.eval, reward)
        metrics |= scores
        if 0 < (scored := len(scored_examples(examples, self.config.eval, reward))) < len(examples):
            metrics["scored_examples"] = scored
        return metrics, describe(samples)

    def generate(
        self,
        texts: Sequence[str],
        file: str | InMemory | None,
        n_best: int | None = None,
        *,
        with_ids: bool = False,
        allowed: str | AllowedTexts | None = None,
        settings: Mapping[str, Any] | None = None,
        seed: int | None = None,
    ) -> FileJob:
        """`settings`, which are keys of `generate`, and `seed` hold for this job only."""
        self._check_has_decoder()
        chosen = self.config.generate
        if settings:
            chosen = GenerationConfig.from_mapping(settings).with_defaults(chosen.to_mapping())
        check_beams(chosen, self.config.model.architecture().vocab_size, n_best)
        changes: dict[str, Any] = {
            "settings": chosen,
            "seed": self.config.seed if seed is None else _SeedSection(seed).seed,
            # A file's inputs are many, and repay a program that is compiled just for them.
            "session": None if isinstance(file, str) else self._session,
        }

        def load() -> tuple[TextModel, TextGenerator]:
            model, generator = self._loaded
            return model, dataclasses.replace(generator, **changes)

        limit = chosen.max_new_tokens or max_new_tokens(self.config)
        if isinstance(allowed, str):
            allowed = AllowedTexts.read(allowed, self.tokenizer)
        if allowed:
            allowed.outputs.fitted(chosen)  # Refuses a wrong setting before the model loads.
            limit = allowed.outputs.longest
        return dataclasses.replace(self._jobs(), load=load).generate(
            texts, file, limit, n_best, with_ids, allowed
        )

    def score(self, file: str | InMemory, choices: Sequence[str] = ()) -> FileJob:
        self._check_has_decoder()
        return self._jobs().choose(file, choices) if choices else self._jobs().score(file)

    def embed(
        self, file: str | InMemory, pool: str | None = None, prompt: str | None = None
    ) -> FileJob:
        """Without `pool`, an embedder gives its own vectors, and any other model the mean."""
        data = dataclasses.replace(self._pair_data, prefix=prompt_text(self._prompts, prompt))
        jobs, embedder = dataclasses.replace(self._jobs(), data=data), self._embedder
        return (
            jobs.vectors(file, embedder)
            if embedder and not pool
            else jobs.embed(file, pool or "mean")
        )

    def search(
        self, corpus: str, queries: str, candidates: str | None, top: int | None, out: str | None
    ) -> FileJob:
        data, reranks = self._pair_data, uses_reranker(self._role, has_candidates=bool(candidates))
        if "truncate_field" in self._given_data and data.truncate_field:
            message = "does not apply to a query, which loses its end; unset it."
            raise ConfigError([("data.truncate_field", message)])
        if reranks and not candidates:
            remedy = "give a first stage's results, such as an embedder's, as --candidates"
            raise UserError(f"a reranker is too slow for a whole corpus; {remedy}.")

        def settings() -> Row:
            keys = {"data.document_prefix": data.document_prefix, "reranking": reranks}
            return self._jobs().common_settings("search") | keys

        reader, load = TextReader(data, self._given_data), functools.partial(self._ranker, data)
        return SearchJob(
            reader, load, settings, reranks, corpus, queries, candidates, top, out
        ).job()

    def export(self, out_dir: str, *, dtype: str = "float32", adapter: bool = False) -> None:
        kept = dataclasses.replace(
            InputFormat.of_config(self._values),
            prefixes=self._format.prefixes,
            trained_on_documents=self._format.trained_on_documents,
            is_reranker=self._role == "reranker",
        )
        options: dict[str, Any] = {"dtype": dtype, "adapter": adapter, "prompts": self._prompts}
        export(self.config, self._source, self.tokenizer, kept, out_dir, **options)

    def load(self) -> tuple[TextModel, TextGenerator]:
        """Starts the devices and reads the weights, if that has not happened yet."""
        return self._loaded

    @functools.cached_property
    def _session(self) -> Session:
        return Session(self._sentence_length, max_new_tokens(self.config))

    @functools.cached_property
    def _sentence_length(self) -> int:
        """A padded length that fits a sentence with the prefix, the template's text and EOS."""
        data, tokenizer = self.config.data, self.tokenizer
        literals = tokenizer.encode_many(data.template("input").literals, sentinels=True)
        frame = len(input_head(tokenizer, data.prefix)) + len(literals.values)
        length = _SENTENCE_TOKENS + frame + len(tokenizer.input_end)
        return length + -length % 16

    @property
    def _embedder(self) -> EmbedderConfig | None:
        return self.config.model.architecture().embedder

    @property
    def _role(self) -> Role:
        objective = "rerank" if self._format.is_reranker else self._objective
        return role_of(objective, self.config.model.architecture())

    def _ranker(self, data: DataConfig) -> Ranker:
        model, generator = self._loaded
        return Ranker.of(model, data, generator, self._mesh_and_batch_size[0])

    @property
    def _prompts(self) -> Prompts:
        sets_prefix = "prefix" in self._given_data
        return prompts_of(self._pair_data, self.config.model.pretrained, sets_prefix=sets_prefix)

    def _eval_config(self, file: str) -> TextRunConfig:
        """With the run's sections for its objective, unless the command has chosen another."""
        has_teacher = bool((self._sections.get("distill") or {}).get("teacher"))
        config = dataclasses.replace(self.config, data=self._eval_data(file, has_teacher))
        objective = config.objective
        used = {objective.section if objective.has_own_loss else "distill", *self._given_sections}
        sections = {name: x for name, x in self._sections.items() if name in used}
        return with_teacher(dataclasses.replace(config, **sections))

    def _eval_data(self, file: str, has_teacher: bool) -> DataConfig:
        """Pairs are evaluated whole. Any other objective keeps the lengths of its training."""
        if self._objective == "seq2seq" and not has_teacher:
            return dataclasses.replace(self._pair_data, eval=file)
        try:
            return dataclasses.replace(self.config.data, objective=self._objective, eval=file)
        except ConfigError as error:
            raise ConfigError([(f"data.{key}", why) for key, why in error.problems]) from None

    def _cross_entropy(self, examples: Sequence[EvalExample]) -> dict[str, float]:
        model, generator = self._loaded
        pairs = [(example.input_ids, example.target_ids) for example in examples]
        log_probs = target_log_probs(model, pairs, generator.batch_size, generator.compiler_options)
        total = -float(log_probs.sum())
        tokens = sum(len(example.target_ids) for example in examples)
        return {"loss": total / tokens, "examples": len(examples), "tokens": tokens}

    def _objectives_loss(self, config: TextRunConfig) -> dict[str, float]:
        """The loss and its metrics, found by a trainer just as in a run's evaluation."""
        mesh, batch_size = self._mesh_and_batch_size
        if config.objective.spans_microbatches:  # Its loss depends on the size of a batch.
            batch_size = self._train.global_batch_size or batch_size
        task, context = config.text_task(mesh), config.context(mesh, batch_size)
        trainer = Trainer(
            task,
            optax.identity(),
            config.tpu,
            mesh=mesh,
            memory=config.memory,
            axis_rules=config.mesh.rules,
        )
        held_out = held_out_batches(config.data, task, self.tokenizer, batch_size, context)
        return trainer.evaluate(held_out)

    def _check_has_decoder(self) -> None:
        if getattr(self._source.config, "num_decoder_layers", 1) == 0:
            name = self.config.model.pretrained
            raise UserError(f"{name} is only an encoder; use `tpuframe embed`.")

    def _jobs(self) -> TextJobs:
        return TextJobs(
            self._pair_data,
            self.tokenizer,
            load=lambda: self._loaded,
            weights_checksum=lambda: self._checksum,
            mixed_precision=self.config.tpu.mixed_precision,
            sentence_length=self._sentence_length,
        )

    @functools.cached_property
    def _pair_data(self) -> DataConfig:
        """How a command reads records: as pairs, whatever the model's own objective was."""
        own = self.config.data
        limit = own.input_length if "input_length" in self._given_data else text_limit(own)
        return dataclasses.replace(
            own,
            objective="seq2seq",
            input_length=limit if self._limits_inputs else _LONGEST,
            target_length=own.target_length if self._limits_targets else _LONGEST,
        )

    @functools.cached_property
    def _loaded(self) -> tuple[TextModel, TextGenerator]:
        """The model as it computes. The stored weights are let go, to leave room for the cache."""
        mesh, default_batch_size = self._mesh_and_batch_size
        model = placed_for_commands(self.config, self._as_stored)
        del self._as_stored
        batch_size = self._train.global_batch_size or default_batch_size
        return model, self.config.text_generator(self.tokenizer, mesh, batch_size)

    @functools.cached_property
    def _checksum(self) -> str:
        """Of the stored weights. A job asks for it before `_loaded`, so they are read once."""
        return fingerprint(self._as_stored)

    @functools.cached_property
    def _as_stored(self) -> TextModel:
        """The model with its float32 weights, split as far as they need to be."""
        mesh = self._mesh_and_batch_size[0]
        task = self.config.text_task(mesh).without_frozen()
        layout = ModelLayout(task.build, mesh)
        fitted = self._source._replace(read=lambda x: read_fitted(self.config, self._source, x))
        weights = read_matching(fitted, task.config, layout.shapes, trains_the_rest=False)
        return layout.merge(weights)

    @functools.cached_property
    def _mesh_and_batch_size(self) -> tuple[Mesh, int]:
        """Starts the devices."""
        if not self.config.tpu.enable_xla:
            raise ConfigError([("tpu.enable_xla", "false is for training only; remove it.")])
        devices = find_devices(self.config.tpu)
        if not pod.is_leader():
            logging.getLogger("tpuframe").setLevel(logging.ERROR)
        # `__init__` has read the model and its tokenizer.
        return mesh_for_commands(resolve(self.config, Reading.NOTHING), devices)
