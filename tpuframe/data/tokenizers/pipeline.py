"""A Hugging Face tokenizer.json, run by the `tokenizers` library."""

import base64
import hashlib
import json
import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
import tokenizers

from tpuframe.data.ragged import Ragged
from tpuframe.data.tokenizers.base import SENTINEL_PIECE, SpecialTokenIds, Tokenizer, as_ragged
from tpuframe.data.tokenizers.subword import T5_SENTINELS, fingerprint_of
from tpuframe.errors import DataError

PIPELINE_FILE = "tokenizer.json"
Pipeline = dict[str, Any]
"""The content of a tokenizer.json."""
FIRST_STAND_IN = "\U0010f000"
"""Our conversions take a piece past the character map as one of the characters from here on."""

# Gemma has no sentinels by name, but keeps these ids free for such uses.
_SPARE_PIECE = re.compile(r"<unused(\d+)>")


class _Encoder(NamedTuple):
    library: tokenizers.Tokenizer
    true_ids: np.ndarray
    """The library numbers added tokens afresh once their pieces are hidden."""


class PipelineTokenizer(Tokenizer):
    """Any model, normaliser and added tokens. `files` holds the tokenizer.json."""

    kind = "tokenizers"

    def __init__(self, files: Mapping[str, bytes], controls: SpecialTokenIds) -> None:
        self.files = dict(files)
        vars(self).update(controls._asdict())
        pipeline = self.pipeline()
        self._ids = token_ids(pipeline)
        self._tokens = {i: token for token, i in self._ids.items()}
        self.vocab_size = max(self._tokens) + 1
        self.unk_id = unknown_id(pipeline)
        self.eos_token = self._tokens[self.eos_id]
        self._reserved = {*controls.ids, self.unk_id}
        sentinels = _sentinels(self._ids)
        super().__init__(list(sentinels.values()))
        special = {t["content"]: t["id"] for t in pipeline["added_tokens"] if t.get("special")}
        markers = special | sentinels
        self._markers = {name: i for name, i in markers.items() if i not in self._reserved}
        self.fingerprint = _fingerprint(pipeline, self._sentinel_ids) + controls.fingerprint
        self._plain = self._encoder(pipeline, {})

    def pipeline(self) -> Pipeline:
        return parse_pipeline(self.files[PIPELINE_FILE])

    def token_id(self, token: str) -> int | None:
        return self._ids.get(token, self._markers.get(token))

    def __reduce__(self) -> tuple[Any, ...]:
        return PipelineTokenizer, (self.files, self.controls), {"stop_ids": self.stop_ids}

    def __copy__(self) -> "PipelineTokenizer":
        other = object.__new__(PipelineTokenizer)
        vars(other).update(vars(self))
        return other

    @cached_property
    def _marked(self) -> _Encoder:
        return self._encoder(self.pipeline(), self._markers)

    def _encoder(self, pipeline: Pipeline, markers: Mapping[str, int]) -> _Encoder:
        """The pipeline, less every way from a text to a control id or to another marker."""
        hidden = self._reserved | set(self._markers.values())
        listed = {token["content"]: token for token in pipeline["added_tokens"]}
        added = [token for token in listed.values() if token["id"] not in hidden]
        # SentencePiece makes no token of the space before a sentinel; its conversions would.
        strips = _character_map(pipeline) and _has_step(pipeline["pre_tokenizer"], "Metaspace")
        for name, i in markers.items():
            token = listed.get(name) or added_token(name, i, lstrip=True)
            added.append(token | {"lstrip": True} if strips and i in self._sentinel_ids else token)
        model = _without(pipeline["model"], {self._tokens.get(i) for i in hidden})
        library = load_pipeline(pipeline | {"model": model, "added_tokens": added})
        true_ids = np.arange(self.vocab_size + len(added), dtype=np.int32)
        for token in added:
            true_ids[library.token_to_id(token["content"])] = token["id"]
        return _Encoder(library, true_ids)

    def _encode(self, texts: Sequence[str], threads: int) -> Ragged:
        return _run(self._plain, texts, threads)

    def _encode_marked(self, texts: Sequence[str], threads: int) -> Ragged:
        return _run(self._marked, texts, threads)

    @cached_property
    def _shown(self) -> dict[int, str]:
        """Where spaces are folded away, a sentinel is shown as a word of its own."""
        decoder = self._plain.library.decoder
        folds = np.array_equal(self.encode("a b "), self.encode("a  b "))
        if not (folds and decoder and decoder.decode(["a", "▁b"]) == "a b"):
            return self._tokens
        return self._tokens | {i: "▁" + self._tokens[i].lstrip("▁") for i in self._sentinel_ids}

    def _decode(self, ids: list[int]) -> str:
        tokens = [self._shown[i] for i in ids if i in self._shown]
        decoder = self._plain.library.decoder
        return decoder.decode(tokens) if decoder and tokens else " ".join(tokens)


def pipeline_tokenizer(files: Mapping[str, bytes], controls: SpecialTokenIds) -> PipelineTokenizer:
    """Remembers the last two, since a vocabulary of 256K takes seconds to build."""
    return _remembered(tuple(sorted(files.items())), controls)


@lru_cache(maxsize=2)
def _remembered(
    files: tuple[tuple[str, bytes], ...], controls: SpecialTokenIds
) -> PipelineTokenizer:
    return PipelineTokenizer(dict(files), controls)


def parse_pipeline(content: bytes) -> Pipeline:
    """Without the truncation, padding or BPE dropout that a file may have been saved with."""
    pipeline = json.loads(content) | {"truncation": None, "padding": None}
    if "dropout" in pipeline["model"]:
        pipeline["model"]["dropout"] = None
    steps = dict.fromkeys(("normalizer", "pre_tokenizer", "post_processor", "decoder"))
    return steps | pipeline | {"added_tokens": pipeline.get("added_tokens") or []}


def dump_pipeline(pipeline: Pipeline) -> bytes:
    return json.dumps(pipeline, ensure_ascii=False).encode()


def load_pipeline(pipeline: Pipeline) -> tokenizers.Tokenizer:
    try:
        return tokenizers.Tokenizer.from_str(json.dumps(pipeline))
    except Exception as error:  # The library raises nothing narrower.
        raise DataError(f"the tokenizers library cannot read {PIPELINE_FILE} ({error})") from None


def token_ids(pipeline: Pipeline) -> dict[str, int]:
    vocab = pipeline["model"]["vocab"]
    ids = vocab if isinstance(vocab, dict) else {piece: i for i, (piece, _) in enumerate(vocab)}
    return ids | {token["content"]: token["id"] for token in pipeline["added_tokens"]}


def unknown_id(pipeline: Pipeline) -> int:
    model = pipeline["model"]
    found = (
        model["vocab"].get(model["unk_token"]) if model.get("unk_token") else model.get("unk_id")
    )
    return -1 if found is None else found


def framing(pipeline: Pipeline) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The ids that the post-processor puts before and after a text."""
    model = {"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "a"}
    probe = {"model": model, "post_processor": pipeline["post_processor"]}
    encoding = load_pipeline(probe).encode("a")
    own = encoding.special_tokens_mask.index(0)
    return tuple(encoding.ids[:own]), tuple(encoding.ids[own + 1 :])


def added_token(content: str, token_id: int, **flags: bool) -> dict[str, Any]:
    """An entry of `added_tokens`."""
    names = ("single_word", "lstrip", "rstrip", "normalized", "special")
    return {"id": token_id, "content": content} | {n: bool(flags.get(n)) for n in names}


def only_folds_spaces(pipeline: Pipeline) -> bool:
    """Whether the normaliser does no more than a conversion from SentencePiece gives it to do."""

    def is_plain(step: dict[str, Any]) -> bool:
        if step["type"] == "Replace":
            old, new = "".join(step["pattern"].values()), step["content"]
            return (" " in old and new in ("", " ", "▁")) or max(old, new) >= FIRST_STAND_IN
        return step["type"] in ("Precompiled", "Strip", "Prepend")

    return all(map(is_plain, steps_of(pipeline["normalizer"])))


def steps_of(stage: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    """The steps of a normaliser, a pre-tokenizer or a decoder."""
    if stage and stage["type"] == "Sequence":
        for step in next(value for value in stage.values() if isinstance(value, list)):
            yield from steps_of(step)
    elif stage:
        yield stage


def _has_step(stage: dict[str, Any] | None, kind: str) -> bool:
    return any(step["type"] == kind for step in steps_of(stage))


def _character_map(pipeline: Pipeline) -> bytes:
    steps = steps_of(pipeline["normalizer"])
    return b"".join(base64.b64decode(step.get("precompiled_charsmap") or "") for step in steps)


def _run(encoder: _Encoder, texts: Sequence[str], threads: int) -> Ragged:
    library = encoder.library
    if threads > 1:
        encodings = library.encode_batch_fast(list(texts), add_special_tokens=False)
    else:
        encodings = [library.encode(text, add_special_tokens=False) for text in texts]
    found = as_ragged([encoding.ids for encoding in encodings])
    return Ragged(encoder.true_ids[found.values], found.offsets)


def _sentinels(ids: Mapping[str, int]) -> dict[str, int]:
    """The id of each, in order, by the name that a text gives it."""
    candidates = [token for token in ids if token.endswith(">")]
    for pattern in (SENTINEL_PIECE, _SPARE_PIECE):
        matches = sorted(filter(None, map(pattern.fullmatch, candidates)), key=lambda m: int(m[1]))
        if matches:
            return {m[0].lstrip("▁"): ids.get(m[0].lstrip("▁"), ids[m[0]]) for m in matches}
    return {}


def _without(model: dict[str, Any], tokens: set[str | None]) -> dict[str, Any]:
    """The model, with these pieces under names that no text can know."""
    secret = secrets.token_hex(16)

    def renamed(piece: str) -> str:
        return secret + piece if piece in tokens else piece

    if isinstance(model["vocab"], list):
        return model | {"vocab": [(renamed(piece), score) for piece, score in model["vocab"]]}
    model = model | {"vocab": {renamed(piece): i for piece, i in model["vocab"].items()}}
    if model.get("unk_token"):
        model["unk_token"] = renamed(model["unk_token"])
    if "merges" in model:
        pairs = (m.split(" ") if isinstance(m, str) else m for m in model["merges"])
        model["merges"] = [(a, b) for a, b in pairs if tokens.isdisjoint((a, b, a + b))]
    return model


def _fingerprint(pipeline: Pipeline, sentinel_ids: list[int]) -> str:
    """A plain conversion of a SentencePiece model shares its fingerprint, and so its corpora."""
    vocab, added = pipeline["model"]["vocab"], pipeline["added_tokens"]
    if isinstance(vocab, list) and only_folds_spaces(pipeline):
        pieces = [entry for entry in vocab if not entry[0].startswith("<extra_id_")]
        appended = list(range(len(pieces) + T5_SENTINELS - 1, len(pieces) - 1, -1))
        has_own = bool(sentinel_ids) and len(pieces) == len(vocab)
        is_t5s = has_own or (sentinel_ids == appended and vocab[: len(pieces)] == pieces)
        is_bare = all(token["id"] < 3 or token["id"] in sentinel_ids for token in added)
        if is_t5s and is_bare and len(vocab) <= len(pieces) + T5_SENTINELS:
            return fingerprint_of(_character_map(pipeline), pieces)
    deciding = [pipeline[key] for key in ("model", "normalizer", "pre_tokenizer", "added_tokens")]
    digest = hashlib.sha256(json.dumps(deciding, sort_keys=True).encode())
    return f"tokenizers-{digest.hexdigest()[:16]}"
