"""A tokenizer.json that gives the ids of a vocabulary in another form."""

import base64
import json
from collections.abc import Mapping
from typing import Any

import tokenizers

from tpuframe.data.tokenizers.base import SpecialTokenIds
from tpuframe.data.tokenizers.byte import CONTROL_TOKENS, ByteTokenizer
from tpuframe.data.tokenizers.model_proto import Piece
from tpuframe.data.tokenizers.pipeline import FIRST_STAND_IN, Pipeline, added_token
from tpuframe.data.tokenizers.subword import SentencePieceTokenizer, parse_model

_METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}


def from_sentencepiece(tokenizer: SentencePieceTokenizer) -> Pipeline:
    model = parse_model(tokenizer.model_bytes)
    vocab = [(piece.piece, piece.score) for piece in model.pieces]
    vocab += [("", 0.0)] * tokenizer.added_sentinels
    special = {i for i, p in enumerate(model.pieces) if p.type in (Piece.CONTROL, Piece.UNKNOWN)}
    for n in range(tokenizer.num_sentinels):
        vocab[tokenizer.sentinel_id(n)] = (f"<extra_id_{n}>", 0.0)
        special.add(tokenizer.sentinel_id(n))
    special |= tokenizer.controls.ids
    has_bytes = model.trainer_spec.byte_fallback
    pieces = {"type": "Unigram", "unk_id": tokenizer.unk_id, "vocab": vocab}
    if model.trainer_spec.model_type == model.trainer_spec.BPE:
        pieces = _merges(vocab, special) | {"unk_token": vocab[tokenizer.unk_id][0]}
    return {
        "version": "1.0",
        "added_tokens": [added_token(vocab[i][0], i, special=True) for i in sorted(special)],
        **(_t5_spaces(model) if is_like_t5(tokenizer) else _own_spaces(tokenizer, model)),
        "post_processor": template(tokenizer.controls, {i: vocab[i][0] for i in special}),
        "model": pieces | {"byte_fallback": has_bytes},
    }


def from_merges(vocab: bytes, merges: bytes, add_prefix_space: bool) -> Pipeline:
    """Byte-level BPE from vocab.json and merges.txt, as CodeT5 is published."""
    lines = [line for line in merges.decode().splitlines() if line and line[:8] != "#version"]
    pairs = [tuple(line.split(" ")) for line in lines]
    library = tokenizers.Tokenizer(tokenizers.models.BPE())
    library.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space)
    library.decoder = tokenizers.decoders.ByteLevel()
    pipeline = json.loads(library.to_str())
    pipeline["model"] |= {"vocab": json.loads(vocab), "merges": pairs}
    return pipeline


def from_bytes(tokenizer: ByteTokenizer) -> Pipeline:
    """A BPE model with no merges, in which every character falls back to its bytes."""
    names = dict(enumerate([*CONTROL_TOKENS, *(f"<0x{byte:02X}>" for byte in range(256))]))
    special = dict(enumerate(CONTROL_TOKENS)) | tokenizer.special_names
    added = [added_token(name, i, special=True) for i, name in special.items()]
    added += [added_token(name, i) for name, i in tokenizer.added.items()]
    vocab = {name: i for i, name in names.items()} | {t["content"]: t["id"] for t in added}
    return {
        "version": "1.0",
        "added_tokens": added,
        "post_processor": template(tokenizer.controls, names),
        "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]},
        "model": {"type": "BPE", "vocab": vocab, "merges": [], "byte_fallback": True},
    }


def is_like_t5(tokenizer: SentencePieceTokenizer) -> bool:
    """Whether transformers' T5Tokenizer, which imposes T5's own settings, gives the same ids."""
    model = parse_model(tokenizer.model_bytes)
    trainer, own = model.trainer_spec, [p for p in model.pieces if p.type == Piece.USER_DEFINED]
    return (
        (tokenizer.controls._replace(start_id=0), tokenizer.unk_id) == (SpecialTokenIds(), 2)
        and (trainer.model_type, trainer.byte_fallback) == (trainer.UNIGRAM, False)
        and tokenizer.normalize(" a \n\tb ") == "▁a▁b"
        and not any("▁" in piece.piece[1:] for piece in model.pieces)
        and all(tokenizer.normalize(piece.piece).endswith(piece.piece) for piece in own)
        and not any(character.isspace() for piece in own for character in piece.piece)
    )


def template(controls: SpecialTokenIds, names: Mapping[int, str]) -> dict[str, Any]:
    """The post-processor that frames a text with these control ids."""

    def framed(text: str) -> list[dict[str, Any]]:
        before, after = (
            [{"SpecialToken": {"id": names[i], "type_id": 0}} for i in ids]
            for ids in (controls.input_start, controls.input_end)
        )
        return [*before, {"Sequence": {"id": text, "type_id": 0}}, *after]

    used = (*controls.input_start, *controls.input_end)
    return {
        "type": "TemplateProcessing",
        "single": framed("A"),
        "pair": framed("A") + framed("B"),
        "special_tokens": {
            names[i]: {"id": names[i], "ids": [i], "tokens": [names[i]]} for i in used
        },
    }


def replace(pattern: str, content: str, kind: str = "String") -> dict[str, Any]:
    """A step of a normaliser or a decoder."""
    return {"type": "Replace", "pattern": {kind: pattern}, "content": content}


def _character_map(model: Any) -> list[dict[str, Any]]:
    encoded = base64.b64encode(model.normalizer_spec.precompiled_charsmap).decode()
    return [{"type": "Precompiled", "precompiled_charsmap": encoded}] if encoded else []


def _t5_spaces(model: Any) -> dict[str, Any]:
    words = [{"type": "WhitespaceSplit"}, _METASPACE]
    return {
        "normalizer": _character_map(model)[0],
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": words},
        "decoder": _METASPACE,
    }


def _own_spaces(tokenizer: SentencePieceTokenizer, model: Any) -> dict[str, Any]:
    """SentencePiece's own steps, one by one."""
    settings, steps = model.normalizer_spec, _character_map(model)
    if steps:  # It keeps a user's pieces, such as a newline, from the character map.
        mapping = tokenizers.normalizers.Precompiled(settings.precompiled_charsmap)
        own = [piece.piece for piece in model.pieces if piece.type == Piece.USER_DEFINED]
        for n, piece in enumerate(p for p in own if "▁" not in p and mapping.normalize_str(p) != p):
            stand_in = chr(ord(FIRST_STAND_IN) + n)
            steps = [replace(piece, stand_in), *steps, replace(stand_in, piece)]
    if settings.remove_extra_whitespaces:
        steps += [replace(" {2,}", " ", "Regex"), replace(r"\A | \z", "", "Regex")]
    decoders = [replace("▁", " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    if settings.add_dummy_prefix:
        steps.append({"type": "Prepend", "prepend": "▁"})
        decoders.append(replace(r"\A ", "", "Regex"))
    return {
        "normalizer": {"type": "Sequence", "normalizers": [*steps, replace(" ", "▁")]},
        "pre_tokenizer": None,
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _merges(vocab: list[tuple[str, float]], special: set[int]) -> dict[str, Any]:
    """SentencePiece joins whichever two neighbours make the piece with the best score."""
    ids = {piece: i for i, (piece, _) in enumerate(vocab)}
    best_first = sorted(set(range(len(vocab))) - special, key=lambda i: (-vocab[i][1], i))
    halves = (
        (piece[:cut], piece[cut:])
        for piece, _ in map(vocab.__getitem__, best_first)
        for cut in range(1, len(piece))
    )
    merges = [pair for pair in halves if pair[0] in ids and pair[1] in ids]
    return {"type": "BPE", "vocab": ids, "merges": merges, "fuse_unk": True}
