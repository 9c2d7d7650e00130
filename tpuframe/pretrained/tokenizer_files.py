"""A tokenizer as transformers reads it."""

import base64
import json
import logging
from typing import Any

from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

from tpuframe.data.tokenizers import SentencePieceTokenizer, Tokenizer
from tpuframe.data.tokenizers.subword import MODEL_FILE

logger = logging.getLogger(__name__)


def tokenizer_files(tokenizer: Tokenizer) -> dict[str, bytes]:
    """The content of each file, by name."""
    if not isinstance(tokenizer, SentencePieceTokenizer):
        controls = ["<pad>", "</s>", "<unk>"]
        return _settings("ByT5Tokenizer", controls, tokenizer.num_sentinels)
    model = ModelProto.FromString(tokenizer.model_bytes)
    controls = [model.pieces[i].piece for i in (0, 1, tokenizer.unk_id)]
    # T5Tokenizer rebuilds the model with T5's own settings; the generic class takes the file's.
    is_like_t5 = tokenizer.unk_id == 2 and not model.trainer_spec.byte_fallback
    kind = "T5Tokenizer" if is_like_t5 else "PreTrainedTokenizerFast"
    if model.trainer_spec.model_type != model.trainer_spec.UNIGRAM:
        logger.warning(
            "the vocabulary is not a unigram model, so transformers will split text differently; "
            "encode with the sentencepiece package and %s instead",
            MODEL_FILE,
        )
    return _settings(kind, controls, tokenizer.added_sentinels) | {
        MODEL_FILE: tokenizer.model_bytes,
        "tokenizer.json": json.dumps(_pipeline(tokenizer, model), ensure_ascii=False).encode(),
    }


def _settings(kind: str, controls: list[str], sentinels: int) -> dict[str, bytes]:
    settings = {
        "tokenizer_class": kind,
        **dict(zip(("pad_token", "eos_token", "unk_token"), controls, strict=True)),
        "extra_ids": sentinels,
        "additional_special_tokens": [f"<extra_id_{n}>" for n in range(sentinels)],
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
    }
    return {"tokenizer_config.json": json.dumps(settings, indent=2).encode()}


def _pipeline(tokenizer: SentencePieceTokenizer, model: ModelProto) -> dict[str, Any]:
    """tokenizer.json, which transformers reads without the sentencepiece package."""
    vocabulary = [(piece.piece, piece.score) for piece in model.pieces]
    vocabulary += [(f"<extra_id_{n}>", 0.0) for n in reversed(range(tokenizer.added_sentinels))]
    special = [0, 1, tokenizer.unk_id, *range(len(model.pieces), len(vocabulary))]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    character_map = base64.b64encode(model.normalizer_spec.precompiled_charsmap).decode()
    normalizer = {"type": "Precompiled", "precompiled_charsmap": character_map}
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
    has_bytes = model.trainer_spec.byte_fallback
    from_bytes = {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, spaces]}
    eos = vocabulary[tokenizer.eos_id][0]

    def ended(text: str) -> list[dict[str, Any]]:
        return [
            {"Sequence": {"id": text, "type_id": 0}},
            {"SpecialToken": {"id": eos, "type_id": 0}},
        ]

    return {
        "version": "1.0",
        "added_tokens": [
            {"id": i, "content": vocabulary[i][0], "special": True, **flags} for i in special
        ],
        "normalizer": normalizer if character_map else None,
        "pre_tokenizer": {
            "type": "Sequence",
            "pretokenizers": [{"type": "WhitespaceSplit"}, spaces],
        },
        "post_processor": {
            "type": "TemplateProcessing",
            "single": ended("A"),
            "pair": ended("A") + ended("B"),
            "special_tokens": {eos: {"id": eos, "ids": [tokenizer.eos_id], "tokens": [eos]}},
        },
        "decoder": from_bytes if has_bytes else spaces,
        "model": {
            "type": "Unigram",
            "unk_id": tokenizer.unk_id,
            "vocab": vocabulary,
            "byte_fallback": has_bytes,
        },
    }
