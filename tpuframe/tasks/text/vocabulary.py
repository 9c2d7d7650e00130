"""Which tokenizer a text run uses, and whether the model has room for it."""

import logging

from tpuframe import data
from tpuframe.data import Tokenizer
from tpuframe.errors import ConfigError, DataError
from tpuframe.models.config import ModelConfig
from tpuframe.pretrained.saved_run import SavedRun, find_run

logger = logging.getLogger(__name__)


def resolve_tokenizer(
    asked: str | None, pretrained: str | None, resumed: SavedRun | None
) -> Tokenizer:
    """The pretrained model's own. `data.tokenizer` stands in where there is none."""
    if pretrained is None:
        return data.load_tokenizer(asked or "bytes")
    run = find_run(pretrained)
    try:
        own = data.load_tokenizer(resumed.name if resumed else run[0] if run else pretrained)
    except DataError as error:
        if asked is None:
            raise DataError(f"{error}. If the model has none, set data.tokenizer.") from None
        return data.load_tokenizer(asked)
    if asked is None or resumed or data.load_tokenizer(asked).fingerprint == own.fingerprint:
        return own
    if asked != "bytes":
        message = f"{asked} is not the tokenizer that {pretrained} brings; remove the key."
        raise ConfigError([("data.tokenizer", message)])
    logger.warning("%s brings its own tokenizer, which replaces data.tokenizer=bytes", pretrained)
    return own


def check_vocabulary(tokenizer: Tokenizer, model: ModelConfig) -> None:
    vocab_size = model.architecture().vocab_size
    if tokenizer.vocab_size <= vocab_size:
        return
    rounded = tokenizer.vocab_size + -tokenizer.vocab_size % 128
    remedy = f"set it to {rounded}, or use a smaller data.tokenizer."
    if model.pretrained is not None:
        remedy = f"give {model.pretrained} the tokenizer that it was trained with."
    message = f"is {vocab_size}, but the tokenizer has {tokenizer.vocab_size} ids; {remedy}"
    raise ConfigError([("model.vocab_size", message)])
