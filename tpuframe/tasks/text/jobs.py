"""`generate`, `score` and `embed` as jobs over the records of a file."""

import collections
import dataclasses
import itertools
import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from tpuframe.data import DataConfig, Tokenizer
from tpuframe.data.framing import input_head
from tpuframe.data.pairs import InMemory, Pair, read_pairs, text_pair
from tpuframe.data.shortening import Shortening
from tpuframe.errors import DataError, UserError
from tpuframe.file_jobs.job import FileJob
from tpuframe.file_jobs.result_files import Row
from tpuframe.generation import scoring
from tpuframe.generation.batching import FIRST_BUCKET
from tpuframe.generation.decoding import stop_ids
from tpuframe.layers.pooling import EmbedderConfig
from tpuframe.models.family import TextModel
from tpuframe.tasks.text.allowed_texts import AllowedTexts
from tpuframe.tasks.text.embedder import Embedder
from tpuframe.tasks.text.outputs import TextGenerator

logger = logging.getLogger(__name__)

_INPUT_KEYS = (
    "prefix",
    "input_field",
    "input_template",
    "input_length",
    "reader_version",
    "truncate_field",
)
_TARGET_KEYS = ("target_field", "target_template", "target_length")


@dataclasses.dataclass(frozen=True)
class TextJobs:
    """Each public method makes a job, and an instance serves only one, whose warnings it counts.

    `load` starts the devices, which nothing needs until the job runs.
    """

    data: DataConfig
    tokenizer: Tokenizer
    load: Callable[[], tuple[TextModel, TextGenerator]]
    weights_checksum: Callable[[], str]
    mixed_precision: bool
    #: A call from Python that fits one batch is padded to at least this, so that it shares a shape.
    sentence_length: int = FIRST_BUCKET
    _warnings: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)

    def generate(
        self,
        texts: Sequence[str],
        file: str | InMemory | None,
        limit: int,
        n_best: int | None,
        with_ids: bool,
        allowed: AllowedTexts | None = None,
    ) -> FileJob:
        """Outputs of up to `limit` ids, for `texts` and then for the records of `file`."""
        decode = (allowed or self.tokenizer).decode

        def process(pairs: list[Pair], first: int) -> Iterable[Row]:
            model, generator = self.load()
            options = {
                "n_best": n_best,
                "first_index": first,
                "allowed": allowed and allowed.outputs,
            }
            for found in generator.generate(model, self._inputs(pairs), limit, **options):
                ids = found[0].ids if n_best else found
                if len(ids) == limit and ids[-1] not in stop_ids(model):
                    option = "max_new_tokens" if isinstance(file, InMemory) else "--max-new-tokens"
                    self._warnings[f"outputs stop at {option} {limit}"] += 1
                row: dict[str, Any] = {"output": decode(ids)}
                if n_best:
                    row["outputs"] = [decode(x.ids) for x in found]
                    row["scores"] = [x.score for x in found]
                yield row | ({"output_ids": ids} if with_ids else {})

        def settings() -> Row:
            generator = self.load()[1]
            chosen = dataclasses.replace(generator.settings, max_new_tokens=limit)
            return {f"generate.{key}": x for key, x in chosen.to_mapping().items()} | {
                "seed": generator.seed if chosen.samples else None,
                "--n-best": n_best,
                "--json": with_ids,
                **({"the allowed texts' checksum": allowed.checksum} if allowed else {}),
            }

        given = [text_pair(x, f"--text {n}", self.data) for n, x in enumerate(texts, start=1)]
        read = () if file is None else read_pairs(file, self.data)
        return self._job("generate", itertools.chain(given, read), process, settings, file)

    def score(self, file: str | InMemory) -> FileJob:
        def process(pairs: list[Pair], _first: int) -> Iterable[Row]:
            model, generator = self.load()
            several = sum(len(pair.references) > 1 for pair in pairs)
            self._warnings["records have several targets; log_prob is the first one's"] += several
            targets = self._targets([(pair.where, pair.references[0]) for pair in pairs])
            ids = list(zip(self._inputs(pairs), targets, strict=True))
            found = scoring.target_log_probs(
                model, ids, generator.batch_size, generator.compiler_options, self._shortest(file)
            )
            return ({"log_prob": x} for x in found.tolist())

        pairs = read_pairs(file, self.data, targets=True)
        return self._job("score", pairs, process, lambda: self._data_settings(_TARGET_KEYS), file)

    def choose(self, file: str | InMemory, choices: Sequence[str]) -> FileJob:
        start, end = self.tokenizer.target_start, self.tokenizer.eos_id
        targets = [(*start, *self.tokenizer.encode(x, sentinels=True), end) for x in choices]
        for index, ids in enumerate(targets):
            if (first := targets.index(ids)) < index:
                both = f"{choices[first]!r} and {choices[index]!r}"
                raise UserError(f"--choices: {both} are the same to the tokenizer; change one.")

        def process(pairs: list[Pair], _first: int) -> Iterable[Row]:
            model, generator = self.load()
            found = scoring.choice_log_probs(
                model,
                self._inputs(pairs),
                targets,
                generator.batch_size,
                generator.compiler_options,
            )
            return ({"choice": choices[x.argmax()], "log_probs": x.tolist()} for x in found)

        return self._job(
            "score", read_pairs(file, self.data), process, lambda: {"--choices": choices}, file
        )

    def embed(self, file: str | InMemory, pool: str) -> FileJob:
        def process(pairs: list[Pair], _first: int) -> Iterable[Row]:
            model, generator = self.load()
            options = generator.batch_size, generator.compiler_options, self._shortest(file)
            found = scoring.embeddings(model, self._inputs(pairs), pool, *options)
            return ({"embedding": x} for x in found)

        return self._job(
            "embed", read_pairs(file, self.data), process, lambda: {"--pool": pool}, file
        )

    def vectors(self, file: str | InMemory, config: EmbedderConfig) -> FileJob:
        """`embed` for a model that says how its vectors are made."""

        def process(pairs: list[Pair], _first: int) -> Iterable[Row]:
            model, generator = self.load()
            options = generator.batch_size, generator.compiler_options, self._warnings
            texts, where = [pair.input for pair in pairs], [pair.where for pair in pairs]
            embedder = Embedder(self.data, self.tokenizer, *options, self._shortest(file))
            found = embedder.queries(model, texts, where)
            return ({"embedding": x} for x in found)

        settings = {"model.embedder": config.to_mapping()}
        return self._job("embed", read_pairs(file, self.data), process, lambda: settings, file)

    def common_settings(self, command: str) -> dict[str, Any]:
        """What decides the results of any job, and so may not change when it resumes."""
        return {
            "the command": command,
            "the weights' checksum": self.weights_checksum(),
            "the tokenizer": self.tokenizer.fingerprint,
            "tpu.mixed_precision": self.mixed_precision,
            **self._data_settings(_INPUT_KEYS),
        }

    def _job(
        self,
        command: str,
        pairs: Iterable[Pair],
        process: Callable[[list[Pair], int], Iterable[Row]],
        settings: Callable[[], Row],
        file: str | InMemory | None = None,
    ) -> FileJob:
        """`file` is where the `pairs` come from."""
        processed = 0
        # What the template makes of a record with no text, such as "question: context:".
        blank = self.data.template("input").render(collections.defaultdict(str)).split()

        def counted(pairs: list[Pair], first: int) -> list[Row]:
            nonlocal processed
            processed += len(pairs)
            blanks = sum(pair.input.split() in ([], blank) for pair in pairs)
            self._warnings["inputs are blank, so their results rest on no text"] += blanks
            return list(process(pairs, first))

        def finish() -> None:
            for message, count in (+self._warnings).items():  # `+` drops the counts of 0.
                logger.warning("%d of %d %s", count, processed, message)

        def every_setting() -> Row:
            return {**self.common_settings(command), **settings()}

        def preview() -> Iterable[Row]:
            return (pair.own for pair in (read_pairs(file, self.data) if file else ()))

        records = ((pair.own, pair) for pair in pairs)
        return FileJob(
            records, counted, every_setting, lambda: self.load()[1].batch_size, finish, preview
        )

    def _shortest(self, file: str | InMemory) -> int:
        is_small = isinstance(file, InMemory) and len(file.inputs) <= self.load()[1].batch_size
        return self.sentence_length if is_small else FIRST_BUCKET

    def _data_settings(self, keys: Sequence[str]) -> dict[str, Any]:
        return {f"data.{key}": getattr(self.data, key) for key in keys}

    def _inputs(self, pairs: Sequence[Pair]) -> list[np.ndarray]:
        head, end = input_head(self.tokenizer, self.data.prefix), self.tokenizer.input_end
        encoded = list(self.tokenizer.encode_many([x.input for x in pairs], sentinels=True))
        if field := self.data.truncate_field:
            length = self.data.input_length
            shortening = Shortening(field, length - len(head) - len(end), self.tokenizer)
            for index, pair in enumerate(pairs):
                if pair.around and len(ids := encoded[index]) > shortening.room:
                    encoded[index] = shortening(pair.input, ids, pair.around, pair.where)
                    self._warnings[f"inputs have {field!r} cut to fit {length} tokens"] += 1
        return self._framed([pair.where for pair in pairs], encoded, "input", head, end)

    def _targets(self, texts: Sequence[tuple[str, str]]) -> list[np.ndarray]:
        encoded = self.tokenizer.encode_many([text for _, text in texts], sentinels=True)
        frame = self.tokenizer.target_start, [self.tokenizer.eos_id]
        return self._framed([where for where, _ in texts], encoded, "target", *frame)

    def _framed(
        self,
        places: Sequence[str],
        encoded: Iterable[np.ndarray],
        side: str,
        head: Any,
        end: Sequence[int],
    ) -> list[np.ndarray]:
        """As training frames a text, so an overlong one is cut or refused."""
        length = getattr(self.data, f"{side}_length")
        room, framed = length - len(end), []
        for where, own in zip(places, encoded, strict=True):
            ids = np.concatenate([head, own])
            if len(ids) > room:
                if self.data.overlong == "error":
                    remedy = f"Raise data.{side}_length, or set data.overlong=truncate."
                    raise DataError(f"{where}: {len(ids)} tokens do not fit in {room}. {remedy}")
                self._warnings[f"{side}s are cut to fit data.{side}_length={length}"] += 1
            # As in training, a blank input that would have no token at all is a lone EOS.
            tail = end if len(ids) + len(end) else [self.tokenizer.eos_id]
            framed.append(np.concatenate([ids[:room], tail]).astype(np.int32))
        return framed
