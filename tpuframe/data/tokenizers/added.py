"""`data.added_tokens`: new entries at the end of a vocabulary."""

from collections.abc import Sequence

import tokenizers

from tpuframe.data.tokenizers.base import SENTINEL_PIECE, Tokenizer
from tpuframe.data.tokenizers.byte import ByteTokenizer
from tpuframe.data.tokenizers.conversion import from_sentencepiece, replace
from tpuframe.data.tokenizers.pipeline import (
    PIPELINE_FILE,
    Pipeline,
    PipelineTokenizer,
    added_token,
    dump_pipeline,
    load_pipeline,
    pipeline_tokenizer,
    token_ids,
)
from tpuframe.data.tokenizers.subword import SentencePieceTokenizer
from tpuframe.errors import ConfigError


def with_added_tokens(tokenizer: Tokenizer, tokens: Sequence[str]) -> Tokenizer:
    """The tokens that it lacks take the next ids, in order. Other text keeps its ids."""
    for token in tokens:
        if not token.strip(" ") and len(token) < 2:
            raise ConfigError([("data.added_tokens", f"{token!r} cannot be a token; remove it.")])
        if tokenizer.token_id(token) in {*tokenizer.controls.ids, tokenizer.unk_id}:
            message = f"{token} is a control token, which no text may spell; remove it."
            raise ConfigError([("data.added_tokens", message)])
    missing = [token for token in dict.fromkeys(tokens) if tokenizer.token_id(token) is None]
    new = {token: tokenizer.vocab_size + n for n, token in enumerate(missing)}
    if not new:
        return tokenizer
    if isinstance(tokenizer, ByteTokenizer):
        grown = tokenizer.with_tail(tokenizer.num_sentinels, {**tokenizer.added, **new})
        return grown.with_companions(tokenizer.files)
    if isinstance(tokenizer, SentencePieceTokenizer):
        pipeline = from_sentencepiece(tokenizer)
    else:
        assert isinstance(tokenizer, PipelineTokenizer)
        pipeline = tokenizer.pipeline()
    _add(pipeline, new)
    converted = pipeline_tokenizer({PIPELINE_FILE: dump_pipeline(pipeline)}, tokenizer.controls)
    return converted.with_companions(tokenizer.files)


def ids_of(tokenizer: Tokenizer, tokens: Sequence[str]) -> tuple[int, ...]:
    """The distinct ids of tokens that have been added, in order."""
    return tuple(sorted({i for i in map(tokenizer.token_id, tokens) if i is not None}))


def _add(pipeline: Pipeline, new: dict[str, int]) -> None:
    """The library starts a new word after each added token, which would put spaces into JSON.

    So where it can, a token becomes a piece of the unigram model instead, as good as any can be.
    """
    library, vocab = load_pipeline(pipeline), pipeline["model"]["vocab"]
    is_unigram = isinstance(vocab, list)

    def reaches_the_model(token: str) -> bool:
        text = library.normalizer.normalize_str(token) if library.normalizer else token
        words = library.pre_tokenizer.pre_tokenize_str(text) if library.pre_tokenizer else [(text,)]
        return len(words) == 1 and words[0][0].removeprefix("▁") == token

    if is_unigram:
        names = {i: token for token, i in (token_ids(pipeline) | new).items()}
        vocab += [(names.get(i, f"<spare_{i}>"), 0.0) for i in range(len(vocab), max(names) + 1)]
    apart = []
    for token, i in new.items():
        is_sentinel = bool(SENTINEL_PIECE.fullmatch(token))
        if is_sentinel or not (is_unigram and reaches_the_model(token)):
            pipeline["added_tokens"].append(added_token(token, i, special=is_sentinel))
            apart += [] if is_sentinel else [token]
    blanks = [token for token in apart if token[-1].isspace()]
    if blanks and _starts_words(library, blanks[0]):
        # After a newline or an indent, that word start stands for no space.
        steps = [{"type": "ByteFallback"}, {"type": "Fuse"}, replace(r"(?<=\s)▁|\A▁", "", "Regex")]
        pipeline["decoder"] = {"type": "Sequence", "decoders": [*steps, replace("▁", " ")]}


def _starts_words(library: tokenizers.Tokenizer, token: str) -> bool:
    library.add_tokens([tokenizers.AddedToken(token, normalized=False)])
    return "".join(library.encode(token + "a", add_special_tokens=False).tokens[1:])[:1] == "▁"
