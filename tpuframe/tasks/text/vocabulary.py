"""Which tokenizer a text run uses, and how the model is made to fit it."""

import dataclasses
import logging
import math
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import jax

from tpuframe.checkpoint.reader import Arrays, Targets
from tpuframe.data import DataConfig, Tokenizer, load_tokenizer
from tpuframe.data.tokenizers.added import ids_of, with_added_tokens
from tpuframe.data.tokenizers.base import SENTINEL_PIECE
from tpuframe.data.tokenizers.loading import NoTokenizer
from tpuframe.data.tokenizers.subword import T5_SENTINELS, SentencePieceTokenizer
from tpuframe.errors import ConfigError, DataError
from tpuframe.models.added_rows import grown, vocab_axis
from tpuframe.models.config import ModelConfig
from tpuframe.models.family import Pretrained
from tpuframe.objectives.distillation import DistillConfig
from tpuframe.pretrained.saved_run import SavedRun, find_run
from tpuframe.pretrained.sources import places_of
from tpuframe.storage import to_path
from tpuframe.tasks.text.task import TextTask
from tpuframe.training.weights import ModelLayout

logger = logging.getLogger(__name__)

_TILE = 128  # A TPU works in tiles of this many rows.


class _Run(Protocol):
    """What this file reads of a run's config."""

    @property
    def model(self) -> ModelConfig: ...
    @property
    def data(self) -> DataConfig: ...
    @property
    def distill(self) -> DistillConfig: ...
    def resumed_run(self) -> SavedRun | None: ...


_AnyRun = TypeVar("_AnyRun", bound=_Run)


def run_tokenizer(config: _Run) -> Tokenizer:
    """With `data.added_tokens`. A resume takes the run's own, and so asks no hub."""
    resumed = config.resumed_run()
    tokenizer = with_added_tokens(_base_tokenizer(config, resumed), config.data.added_tokens)
    stop_ids = getattr(config.model, "stop_token_ids", None) or ()
    return tokenizer.starting_at(_start_id(config.model, tokenizer, resumed)).stopping_at(stop_ids)


def _base_tokenizer(config: _Run, resumed: SavedRun | None) -> Tokenizer:
    """Before `data.added_tokens`, but with the sentinels that a bare SentencePiece file gets."""
    model, data = config.model, config.data
    source = model.pretrained or config.distill.teacher or None
    tokenizer = resolve_tokenizer(data.tokenizer, source, resumed, _sentinels(config))
    added = sum(map(bool, map(SENTINEL_PIECE.fullmatch, data.added_tokens)))
    if data.sentinels not in (None, tokenizer.num_sentinels, tokenizer.num_sentinels - added):
        owner = "the run that resumes" if resumed else "this tokenizer"
        message = (
            f"is {data.sentinels}, but {owner} has {tokenizer.num_sentinels}; remove the key. It "
            "is for a new run whose data.tokenizer is a SentencePiece file without sentinels."
        )
        raise ConfigError([("data.sentinels", message)])
    return tokenizer


def _sentinels(config: _Run) -> Callable[[int], int]:
    """Gives the number of sentinels to put after a SentencePiece file of so many pieces."""

    def count(pieces: int) -> int:
        if config.data.sentinels is not None:
            return config.data.sentinels
        model, usual = config.model, config.model.architecture_class.num_sentinels
        # A model with no rows for its family's count was made for another vocabulary, with T5's.
        rows = model.architecture().vocab_size if model.has_architecture else math.inf
        return usual if pieces + usual <= rows else T5_SENTINELS

    return count


def _start_id(model: ModelConfig, tokenizer: Tokenizer, resumed: SavedRun | None) -> int:
    """The decoder's first input. A trained model keeps its own; a new one takes the tokenizer's."""
    if model.pretrained:
        start = getattr(model, "decoder_start_token_id", None)
        return tokenizer.start_id if start is None else start
    if tokenizer.start_id != tokenizer.pad_id or model.architecture_class.may_start_with_padding:
        return tokenizer.start_id
    stored = resumed.values.get("model", {}) if resumed else {}
    return stored.get("decoder_start_token_id", tokenizer.eos_id)


def resolve_tokenizer(
    asked: str | None,
    pretrained: str | None,
    resumed: SavedRun | None,
    sentinels: Callable[[int], int] = lambda pieces: T5_SENTINELS,
) -> Tokenizer:
    """The pretrained model's own. `data.tokenizer` stands in where there is none."""
    if resumed and (pretrained or resumed.values.get("data", {}).get("tokenizer") == asked):
        try:
            return load_tokenizer(resumed.name)
        except NoTokenizer:
            logger.warning("%s has lost its tokenizer folder; loading it afresh", resumed.name)
    if pretrained is None:
        return _named_tokenizer(asked or "bytes", sentinels)
    try:
        own = own_tokenizer(pretrained)
    except DataError as error:
        if asked is None:
            remedy = (
                "set data.tokenizer to the vocabulary that it was trained with: a SentencePiece "
                "file, a tokenizer.json, a folder or a hub name"
            )
            raise DataError(f"{error}; {remedy}.") from None
        if not isinstance(error, NoTokenizer):
            logger.warning("%s; using data.tokenizer", error)
        return _named_tokenizer(asked, sentinels)
    if asked is None:
        return own
    if _named_tokenizer(asked, lambda pieces: own.num_sentinels).fingerprint == own.fingerprint:
        return own
    if asked != "bytes":
        message = f"{asked} is not the tokenizer that {pretrained} brings; remove the key."
        raise ConfigError([("data.tokenizer", message)])
    logger.warning("%s brings its own tokenizer, which replaces data.tokenizer=bytes", pretrained)
    return own


def _named_tokenizer(name: str, sentinels: Callable[[int], int]) -> Tokenizer:
    """A bare SentencePiece file does not say how many sentinels follow its pieces."""
    found = load_tokenizer(name)
    is_bare = to_path(name).is_file() and not name.endswith(".json")
    if not (is_bare and isinstance(found, SentencePieceTokenizer) and found.added_sentinels):
        return found
    count = sentinels(found.vocab_size - found.added_sentinels)
    if count == found.added_sentinels:
        return found
    return SentencePieceTokenizer(found.model_bytes, extra_ids=count)


def own_tokenizer(pretrained: str) -> Tokenizer:
    if run := find_run(pretrained):
        return load_tokenizer(run[0])
    absent = NoTokenizer(f"{pretrained} is a T5X checkpoint, which holds no tokenizer")
    for files in places_of(pretrained):
        try:
            return load_tokenizer(files.name)
        except NoTokenizer as error:
            absent = NoTokenizer(f"{files.name} holds no tokenizer") if files.folder else error
    raise absent


def fit_to_tokenizer(config: _AnyRun, tokenizer: Tokenizer) -> _AnyRun:
    """The model takes the tokenizer's control ids, and rows for `data.added_tokens`."""
    model: Any = config.model
    changes = {"pad_token_id": tokenizer.pad_id, "eos_token_id": tokenizer.eos_id}
    if model.pretrained is None:
        changes["decoder_start_token_id"] = tokenizer.start_id
    shape = model.architecture()
    changes = {key: x for key, x in changes.items() if getattr(shape, key, x) != x}
    if changes:
        logger.info(
            "the tokenizer sets %s", ", ".join(f"model.{k}={x}" for k, x in changes.items())
        )
    if 0 < tokenizer.vocab_size - shape.vocab_size <= len(config.data.added_tokens):
        changes["vocab_size"] = _in_tiles(tokenizer.vocab_size)
        logger.info("data.added_tokens grows model.vocab_size to %d", changes["vocab_size"])
    model = dataclasses.replace(model, **changes)
    check_vocabulary(tokenizer, model)
    needed = _in_tiles(tokenizer.vocab_size)
    if model.pretrained is None and shape.vocab_size > 2 * needed and not config.resumed_run():
        logger.warning(
            f"the tokenizer has {tokenizer.vocab_size:,} ids, so most of the model's "
            f"{shape.vocab_size:,} rows go unused; set model.vocab_size={needed}, or another "
            "data.tokenizer"
        )
    return dataclasses.replace(config, model=model)  # type: ignore[type-var]


def check_vocabulary(tokenizer: Tokenizer, model: ModelConfig) -> None:
    vocab_size = model.architecture().vocab_size
    if tokenizer.vocab_size <= vocab_size:
        return
    remedy = f"set it to {_in_tiles(tokenizer.vocab_size)}, or use a smaller data.tokenizer."
    if model.pretrained is not None:
        remedy = f"give {model.pretrained} the tokenizer that it was trained with."
    message = f"is {vocab_size}, but the tokenizer has {tokenizer.vocab_size} ids; {remedy}"
    raise ConfigError([("model.vocab_size", message)])


def added_ids(config: _Run) -> tuple[int, ...]:
    """The rows that LoRA trains beside its adapters."""
    tokens = config.data.added_tokens
    return ids_of(run_tokenizer(config), tokens) if tokens else ()


def read_fitted(config: _Run, source: Pretrained, targets: Targets) -> Arrays:
    """The source's weights, with fresh rows for the tokens that it does not know."""
    if not config.data.added_tokens:
        return source.read(targets)
    own = _base_tokenizer(config, None)
    new = range(own.vocab_size, with_added_tokens(own, config.data.added_tokens).vocab_size)
    if not new:
        return source.read(targets)
    mesh = next(iter(targets.values())).sharding.mesh
    layout = ModelLayout(TextTask(source.config, "local").build, mesh)
    axes = {n: axis for n, x in layout.variables.items() if (axis := vocab_axis(x)) is not None}
    axes = {name: axis for name, axis in axes.items() if name in targets}
    weights = source.read({**targets, **{name: layout.shapes[name] for name in axes}})
    for number, (name, axis) in enumerate(axes.items()):
        target = targets[name]
        grow = jax.jit(grown, static_argnums=(1, 2, 3, 4), out_shardings=target.sharding)
        weights[name] = grow(weights[name], axis, new, target.shape[axis], number)
    return weights


def _in_tiles(rows: int) -> int:
    return rows + -rows % _TILE
