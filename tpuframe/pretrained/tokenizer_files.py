"""A tokenizer as transformers reads it."""

import itertools
import json
import logging
import random
from typing import Any

import numpy as np

from tpuframe.data.tokenizers import ByteTokenizer, SentencePieceTokenizer, Tokenizer
from tpuframe.data.tokenizers.base import any_of
from tpuframe.data.tokenizers.byte import CONTROL_TOKENS
from tpuframe.data.tokenizers.conversion import (
    from_bytes,
    from_sentencepiece,
    is_like_t5,
    template,
)
from tpuframe.data.tokenizers.pipeline import (
    PIPELINE_FILE,
    Pipeline,
    added_token,
    dump_pipeline,
    framing,
    load_pipeline,
    parse_pipeline,
    token_ids,
)
from tpuframe.data.tokenizers.published import CONFIG_FILE, read_published
from tpuframe.errors import RunError

logger = logging.getLogger(__name__)

_SAMPLES = (
    "The house is wonderful.",
    "if river:\n    small\tstone  42",
    '{"name": "Größe", "n": [1, 2]}',
    " ﬁrst ① naïve Привет 中文 🙂 ",
)
_DRAWN_SAMPLES = 64


def tokenizer_files(tokenizer: Tokenizer) -> dict[str, bytes]:
    """The content of each file, by name: the originals, or ones that are checked on samples."""
    files = dict(tokenizer.files)
    if isinstance(tokenizer, ByteTokenizer):
        files[CONFIG_FILE] = _byte_settings(tokenizer)
        # For a umT5, AutoTokenizer ignores the class that is named, and reads only this file.
        files[PIPELINE_FILE] = dump_pipeline(from_bytes(tokenizer))
    elif PIPELINE_FILE not in files or CONFIG_FILE not in files:
        files |= _written(tokenizer)
    found = read_published(files.get)
    for text in _samples(tokenizer):
        if found is None or not _agrees(tokenizer, text, found.encode(text, sentinels=True)):
            raise RunError(
                f"the exported tokenizer would give other ids for {text!r}; report this."
            )
    return files


def _written(tokenizer: Tokenizer) -> dict[str, bytes]:
    # T5Tokenizer rebuilds the pipeline with T5's own settings; the generic class takes the file's.
    settings: dict[str, Any] = {"tokenizer_class": "PreTrainedTokenizerFast"}
    if isinstance(tokenizer, SentencePieceTokenizer):
        pipeline = from_sentencepiece(tokenizer)
        if is_like_t5(tokenizer) and tokenizer.added_sentinels:
            names = [f"<extra_id_{n}>" for n in range(tokenizer.added_sentinels)]
            settings = {"tokenizer_class": "T5Tokenizer", "extra_ids": len(names)}
            settings["additional_special_tokens"] = names
    else:
        pipeline = parse_pipeline(tokenizer.files[PIPELINE_FILE])
    tokens = {i: token for token, i in token_ids(pipeline).items()}
    if framing(pipeline) != (tokenizer.input_start, tokenizer.input_end):
        pipeline["post_processor"] = template(tokenizer.controls, tokens)
    roles = {"pad": tokenizer.pad_id, "eos": tokenizer.eos_id, "unk": tokenizer.unk_id}
    roles |= {"bos": tokenizer.input_start[0]} if tokenizer.input_start else {}
    settings |= {f"{role}_token": tokens[i] for role, i in roles.items() if i in tokens}
    _compare_with_library(tokenizer, pipeline)
    return {PIPELINE_FILE: dump_pipeline(pipeline), CONFIG_FILE: _settings_file(settings)}


def _compare_with_library(tokenizer: Tokenizer, pipeline: Pipeline) -> None:
    library = load_pipeline(pipeline)
    typed_control = any_of(filter(None, map(library.id_to_token, tokenizer.controls.ids)))
    for text in itertools.filterfalse(typed_control.search, _samples(tokenizer)):
        if not _agrees(tokenizer, text, library.encode(text, add_special_tokens=False).ids):
            logger.warning(
                "transformers cannot split text quite as this vocabulary does: it gives other ids "
                "for %r. Encode with tpuframe.data.load_tokenizer(FOLDER) instead",
                text,
            )
            return


def _byte_settings(tokenizer: ByteTokenizer) -> bytes:
    names = [f"<extra_id_{n}>" for n in range(tokenizer.num_sentinels)]
    listed = [added_token(name, tokenizer.token_id(name) or 0, special=True) for name in names]
    listed += [added_token(token, i) for token, i in tokenizer.added.items()]
    return _settings_file(
        {
            "tokenizer_class": "ByT5Tokenizer",
            **dict(zip(("pad_token", "eos_token", "unk_token"), CONTROL_TOKENS, strict=True)),
            "extra_ids": len(names),
            "additional_special_tokens": names,
            **(
                {"added_tokens_decoder": {t.pop("id"): t for t in listed}}
                if tokenizer.added
                else {}
            ),
        }
    )


def _settings_file(settings: dict[str, Any]) -> bytes:
    shared = {
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
    }
    return json.dumps(settings | shared, indent=2).encode()


def _samples(tokenizer: Tokenizer) -> list[str]:
    """Fixed texts, and seeded ones made of the vocabulary's own entries, the last among them."""
    rng, size = random.Random(0), tokenizer.vocab_size
    drawn = [[rng.randrange(size) for _ in range(8)] for _ in range(_DRAWN_SAMPLES)]
    drawn.append(list(range(max(size - 16, 0), size)))
    texts = [tokenizer.decode(i for i in ids if i != tokenizer.unk_id) for ids in drawn]
    if tokenizer.num_sentinels:
        name = tokenizer.decode([tokenizer.sentinel_id(0)])
        texts += [f"river {name} stone", f"river{name}stone"]
    return [*_SAMPLES, *texts]


def _agrees(tokenizer: Tokenizer, text: str, ids: Any) -> bool:
    """In any order, since the libraries break a tie such as 1+11 against 11+1 differently."""
    return np.array_equal(np.sort(tokenizer.encode(text, sentinels=True)), np.sort(ids))
