"""What an export holds beside the model, so that every library gives the same answers with it."""

import dataclasses

from tpuframe.data import Tokenizer
from tpuframe.generation.decoding import GenerationConfig
from tpuframe.generation.inference import DEFAULT_NEW_TOKENS
from tpuframe.models.family import Architecture
from tpuframe.pretrained.generation_settings import their_settings
from tpuframe.pretrained.input_format import FORMAT_FILE, InputFormat
from tpuframe.pretrained.sentence_transformers import Prompts
from tpuframe.pretrained.writer import Usage
from tpuframe.tasks.text.model_card import CARD_FILE, AdapterBase, ModelCard


def usage_of(
    out_dir: str,
    shape: Architecture,
    tokenizer: Tokenizer,
    input_format: InputFormat,
    settings: GenerationConfig,
    source: str | None = None,
    base: AdapterBase | None = None,
    *,
    prompts: Prompts | None = None,
) -> Usage:
    """`source` names the model that is exported. Its settings that we do not apply are kept."""
    generates = getattr(shape, "num_decoder_layers", 1) > 0
    default_limit = None
    if generates and settings.max_new_tokens is None:  # transformers would stop at 20 tokens.
        default_limit = max(DEFAULT_NEW_TOKENS, input_format.data.get("target_length") or 0)
        settings = dataclasses.replace(settings, max_new_tokens=default_limit)
    input_format = dataclasses.replace(input_format, default_max_new_tokens=default_limit)
    embedder, prompts = shape.embedder, prompts or Prompts()
    generation = settings if generates else None
    card = ModelCard(out_dir, input_format, tokenizer, generation, base, embedder is not None)
    return Usage(
        their_settings(settings.to_mapping(), source),
        prompts.max_length if embedder else input_format.data.get("input_length"),
        {FORMAT_FILE: input_format.to_json(), CARD_FILE: card.text()},
        embedder,
        prompts,
    )
