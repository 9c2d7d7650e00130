"""The tokenizer in a Hugging Face model's files."""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from tpuframe.data.tokenizers.base import (
    CHAT_TEMPLATE_FILE,
    COMPANION_FILES,
    SENTINEL_PIECE,
    SpecialTokenIds,
    Tokenizer,
)
from tpuframe.data.tokenizers.byte import ByteTokenizer
from tpuframe.data.tokenizers.conversion import from_merges, from_sentencepiece, template
from tpuframe.data.tokenizers.pipeline import (
    PIPELINE_FILE,
    Pipeline,
    added_token,
    dump_pipeline,
    framing,
    only_folds_spaces,
    parse_pipeline,
    pipeline_tokenizer,
    token_ids,
    unknown_id,
)
from tpuframe.data.tokenizers.subword import (
    MODEL_FILE,
    T5_SENTINELS,
    SentencePieceTokenizer,
    parse_model,
)
from tpuframe.errors import DataError

CONFIG_FILE = "tokenizer_config.json"
SETTINGS_FILES = ("special_tokens_map.json", CONFIG_FILE)

#: Gives the content of a model's file, or None if it has no such file.
Fetch = Callable[[str], bytes | None]

_USUAL_NAMES = {
    "pad": ("<pad>", "[PAD]", "<|pad|>"),
    "eos": ("</s>", "<eos>", "[EOS]", "<|endoftext|>", "[SEP]"),
    "bos": ("<s>", "<bos>"),
    "unk": ("<unk>", "[UNK]"),
}


class _Settings:
    """What the files beside a vocabulary say of it."""

    def __init__(self, fetch: Fetch) -> None:
        names = (*SETTINGS_FILES, "added_tokens.json")
        self.files = {name: content for name in names if (content := fetch(name))}
        special, config, added = (json.loads(self.files.get(name, "{}")) for name in names)
        self.values = special | {key: x for key, x in config.items() if x is not None}
        self.model = json.loads(fetch("config.json") or "{}")
        self.kind = self.values.get("tokenizer_class") or self.model.get("tokenizer_class") or ""
        self.added = {token: added_token(token, i, normalized=True) for token, i in added.items()}
        for i, entry in (config.get("added_tokens_decoder") or {}).items():
            flags = {key: value for key, value in entry.items() if key != "content"}
            self.added[entry["content"]] = added_token(entry["content"], int(i), **flags)

    def id_of(self, role: str, ids: Mapping[str, int]) -> int | None:
        """The tokenizer's word goes first, since the model was trained on what it gave."""
        named: Any = self.values.get(f"{role}_token")
        if (name := named["content"] if isinstance(named, dict) else named) in ids:
            return ids[name]
        if usual := [ids[name] for name in _USUAL_NAMES[role] if name in ids]:
            return usual[0]
        return self.model_id(role)

    def model_id(self, role: str) -> int | None:
        found = self.model.get(f"{role}_token_id")
        return found[0] if isinstance(found, list) else found

    def controls(
        self, ids: Mapping[str, int], unk_id: int, pipeline: Pipeline | None
    ) -> SpecialTokenIds:
        pad, eos, bos = (self.id_of(role, ids) for role in ("pad", "eos", "bos"))
        before, after = framing(pipeline) if pipeline else ((), ())
        if eos is None and not after:
            raise DataError(f"it has no EOS token; name one as eos_token in {CONFIG_FILE}")
        eos = after[-1] if eos is None else eos
        pad = next(i for i in (pad, unk_id, eos) if i is not None and i >= 0)
        is_t5s = not self.kind or "T5" in self.kind
        if pipeline is None or (is_t5s and not before and not after):
            is_roberta = "Roberta" in self.kind
            has_bos = is_roberta or self.values.get("add_bos_token", not is_t5s)
            before = (bos,) if has_bos and bos is not None else ()
            after = (eos,) if is_t5s or is_roberta or self.values.get("add_eos_token") else ()
        if (start := self.model_id("decoder_start")) is None:
            start = before[0] if before and not after else pad  # T5Gemma's starts with its BOS.
        return SpecialTokenIds(pad, eos, start, before, after)

    def special_tokens(self) -> Iterator[dict[str, Any]]:
        """Each as a name and its flags."""
        named = [x for key, x in self.values.items() if key.endswith("_token")]
        for token in (*named, *(self.values.get("additional_special_tokens") or ())):
            if isinstance(token, str | dict):
                yield {"content": token} if isinstance(token, str) else token


def read_published(fetch: Fetch) -> Tokenizer | None:
    """The tokenizer, with any chat template and processor settings, or None if there is none."""
    settings = _Settings(fetch)
    if (tokenizer := _vocabulary(fetch, settings)) is None:
        return None
    companions = {name: content for name in COMPANION_FILES if (content := fetch(name))}
    # Older releases kept the template in tokenizer_config.json, which an export may write anew.
    inline = settings.values.get("chat_template")
    if isinstance(inline, list):
        inline = {entry["name"]: entry["template"] for entry in inline}.get("default")
    if isinstance(inline, str):
        companions.setdefault(CHAT_TEMPLATE_FILE, inline.encode())
    return tokenizer.with_companions(companions)


def _vocabulary(fetch: Fetch, settings: _Settings) -> Tokenizer | None:
    """tokenizer.json decides, unless it is a mere conversion of the spiece.model beside it."""
    content, model = fetch(PIPELINE_FILE), fetch(MODEL_FILE)
    if settings.kind == "ByT5Tokenizer" and model is None:
        return _bytes(settings)
    if content is None:
        model = model or fetch("tokenizer.model")
        return _sentencepiece(model, settings) if model else _byte_pairs(fetch, settings)
    pipeline = parse_pipeline(content)
    files = settings.files | {PIPELINE_FILE: content} | ({MODEL_FILE: model} if model else {})
    if _take_added(pipeline, settings):
        files[PIPELINE_FILE] = dump_pipeline(pipeline)
    controls = settings.controls(token_ids(pipeline), unknown_id(pipeline), pipeline)
    if model and (original := _original_of(pipeline, model, controls)):
        original.files = files
        return original
    return pipeline_tokenizer(files, controls)


def _bytes(settings: _Settings) -> Tokenizer:
    sentinels = sum(bool(SENTINEL_PIECE.fullmatch(token)) for token in settings.added)
    plain = ByteTokenizer()
    # transformers writes extra_ids=0 once it has listed the sentinels one by one.
    sentinels = sentinels or settings.values.get("extra_ids") or plain.num_sentinels
    plain = plain.with_tail(sentinels, {})
    added = {name: t["id"] for name, t in settings.added.items() if plain.token_id(name) is None}
    return ByteTokenizer().with_tail(sentinels, added)


def _sentencepiece(content: bytes, settings: _Settings) -> Tokenizer:
    model = parse_model(content)
    ids = {piece.piece: i for i, piece in enumerate(model.pieces)}
    controls = settings.controls(ids, ids.get(model.trainer_spec.unk_piece, -1), None)
    is_t5s = not settings.kind or "T5" in settings.kind
    extra_ids = settings.values.get("extra_ids", T5_SENTINELS if is_t5s else 0)
    tokenizer = SentencePieceTokenizer(content, extra_ids=extra_ids, controls=controls)
    if all(tokenizer.token_id(name) == token["id"] for name, token in settings.added.items()):
        return tokenizer
    if any(map(SENTINEL_PIECE.fullmatch, settings.added)):  # They are listed with their own ids.
        tokenizer = SentencePieceTokenizer(content, extra_ids=0, controls=controls)
    pipeline = from_sentencepiece(tokenizer)
    _take_added(pipeline, settings)
    return _converted(pipeline, settings)


def _byte_pairs(fetch: Fetch, settings: _Settings) -> Tokenizer | None:
    vocab, merges = fetch("vocab.json"), fetch("merges.txt")
    if not (vocab and merges):
        return None
    pipeline = from_merges(vocab, merges, bool(settings.values.get("add_prefix_space")))
    _take_added(pipeline, settings)
    ids, listed = token_ids(pipeline), {t["content"]: t for t in pipeline["added_tokens"]}
    for token in settings.special_tokens():
        if (name := token["content"]) in ids:
            flags = {key: bool(token.get(key)) for key in ("lstrip", "rstrip", "single_word")}
            listed.setdefault(name, added_token(name, ids[name], special=True, **flags))
    pipeline["added_tokens"] = sorted(listed.values(), key=lambda token: token["id"])
    return _converted(pipeline, settings)


def _converted(pipeline: Pipeline, settings: _Settings) -> Tokenizer:
    ids = token_ids(pipeline)
    controls = settings.controls(ids, unknown_id(pipeline), None)
    pipeline["post_processor"] = template(controls, {i: token for token, i in ids.items()})
    return pipeline_tokenizer({PIPELINE_FILE: dump_pipeline(pipeline)}, controls)


def _take_added(pipeline: Pipeline, settings: _Settings) -> bool:
    """Adds the tokens that only the settings list. Returns whether there were any."""
    ids = token_ids(pipeline)
    taken = set(ids.values())
    new = [t for name, t in settings.added.items() if name not in ids and t["id"] not in taken]
    pipeline["added_tokens"] += sorted(new, key=lambda token: token["id"])
    return bool(new)


def _original_of(pipeline: Pipeline, content: bytes, controls: SpecialTokenIds) -> Tokenizer | None:
    """The SentencePiece model, if the pipeline has the same vocabulary and adds nothing to it."""
    pieces, ids = parse_model(content).pieces, token_ids(pipeline)
    extra_ids = max(ids.values()) + 1 - len(pieces)
    if extra_ids < 0 or not only_folds_spaces(pipeline) or max(controls.ids) >= len(pieces):
        return None
    original = SentencePieceTokenizer(content, extra_ids=extra_ids, controls=controls)
    reserved = {*controls.ids, original.unk_id}
    reserved.update(map(original.sentinel_id, range(original.num_sentinels)))
    is_same = all(original.token_id(token) == i for token, i in ids.items())
    adds_nothing = all(
        token["id"] in reserved or pieces[token["id"]].type == pieces[0].CONTROL
        for token in (pipeline["added_tokens"] if is_same else ())
    )
    return original if is_same and adds_nothing else None
