"""Turns a base model and a LoRA adapter into plain weights that compute what PEFT's model does.

PEFT leaves a base's tied tables tied, but adapts each module on its own. So after LoRA on the
embedding, or a trained copy of it, the head still reads the old table. Merging must untie them.
"""

import functools
import math
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from tpuframe.errors import UserError
from tpuframe.pretrained.tensor import Box, Tensor, Tensors, are_equal, as_tensor

PREFIX = "base_model.model."
REMEDY = "Merge it with PEFT's merge_and_unload() and save the whole model."

_FACTOR = re.compile(r"(.+)\.lora_(embedding_)?([AB])(?:\.weight)?")
_WRAPPED = re.compile(r"\.(base_layer|original_module|modules_to_save)(?=\.)")
# Classes and versions of transformers differ in these parts of a name.
_NESTING = re.compile(r"\b(model|text_model|vision_model)\.")
_ENCODER, _DECODER = "encoder.embed_tokens.weight", "decoder.embed_tokens.weight"
_T5_TABLES = ("shared.weight", _ENCODER, _DECODER, "lm_head.weight")
_GEMMA_TABLES = (_ENCODER, _DECODER, "lm_head.out_proj.weight")
# The weights that transformers ties, by model type. The head is last, and T5's are the default.
_TIED = {"t5gemma": _GEMMA_TABLES[1:], "t5gemma2": _GEMMA_TABLES}


class _Factors(NamedTuple):
    down: Callable[[], np.ndarray]
    up: Callable[[], np.ndarray]
    scale: float
    is_embedding: bool


class Adapter:
    """An adapter's tensors, sorted by what PEFT does with them, under the names of the weights."""

    def __init__(self, source: str, tensors: Tensors, settings: Mapping[str, Any]) -> None:
        self._source = source
        self._factors: dict[str, _Factors] = {}
        self._overwrites: Tensors = {}
        """Loaded into a weight of the base, and so into every weight that is tied to it."""
        self._copies: Tensors = {}
        """Those of `modules_to_save`, each of which takes the place of one module's weight."""
        tensors = {name.removeprefix(PREFIX): x for name, x in tensors.items()}
        for name, tensor in tensors.items():
            if match := _FACTOR.fullmatch(name):
                self._add_factors(match, tensors, settings)
            else:
                kind = self._copies if _is_copy(name, settings) else self._overwrites
                kind[_plain(_WRAPPED.sub("", name))] = tensor
        if settings.get("ensure_weight_tying") and _T5_TABLES[0] in {*self._factors, *self._copies}:
            raise UserError(
                f"{source} has ensure_weight_tying=True on T5's `shared` table. PEFT loads such an "
                "adapter without its tied modules, and so gives other scores than it did in "
                "training. Train it without that option, or merge it before it is saved."
            )

    @property
    def changes_tables(self) -> bool:
        changed = {*self._factors, *self._overwrites, *self._copies}
        return not changed.isdisjoint({*_T5_TABLES, *_GEMMA_TABLES})

    @property
    def vocab_size(self) -> int | None:
        """The rows of the tables that it holds whole, which added tokens may have grown."""
        whole = self._overwrites | self._copies
        tables = (whole[name] for name in (*_T5_TABLES, *_GEMMA_TABLES) if name in whole)
        return max((as_tensor(table).shape[0] for table in tables), default=None)

    def merged_into(self, base: Tensors, config: Mapping[str, Any]) -> Tensors:
        """`base` is the tensors of the base model's files, and `config` its config.json."""
        stored_names = {_plain(name): name for name in base}
        weights = {_plain(name): tensor for name, tensor in base.items()}
        tied = _tied_names(weights, config) if self.changes_tables else []
        if tied:
            places = (self._overwrites, weights)
            table = next(place[name] for place in places for name in tied if name in place)
            weights |= dict.fromkeys(tied, table)
        for name in (*self._overwrites, *self._copies, *self._factors):
            # T5Gemma 2 ties its decoder's end-of-image vector too, so its files leave that out.
            if name not in weights and not name.endswith(".eoi_embedding"):
                raise UserError(
                    f"{self._source} has a tensor for {name}, which is neither plain LoRA nor a "
                    f"weight of its base model. If the base is the right one: {REMEDY}"
                )
        weights |= self._overwrites | self._copies
        for name, factors in self._factors.items():
            weights[name] = _updated(f"{self._source}: {name}", as_tensor(weights[name]), factors)
        is_one_table = (are_equal(weights[tied[0]], weights[name]) for name in tied[1:])
        if config.get("model_type") == "t5gemma2" and not all(is_one_table):
            raise UserError(
                f"{self._source} unties the embedding tables and the head, through embed_tokens or "
                "lm_head in target_modules or modules_to_save, and tpuframe's T5Gemma 2 has one "
                "table for all three. Train the adapter without those modules."
            )
        return {stored_names.get(name, name): tensor for name, tensor in weights.items()}

    def _add_factors(
        self, match: re.Match[str], tensors: Tensors, settings: Mapping[str, Any]
    ) -> None:
        module, name = match[1], match[0]
        pair = [name[: match.start(3)] + letter + name[match.end(3) :] for letter in "AB"]
        if not tensors.keys() >= set(pair):
            raise UserError(f"{self._source}: {name} has no pair; fetch the adapter again.")
        down, up = (tensors[factor] for factor in pair)
        scale = _scale(module, as_tensor(down).shape[0], settings)
        self._factors[_plain(f"{module}.weight")] = _Factors(down, up, scale, bool(match[2]))


def _plain(name: str) -> str:
    return _NESTING.sub("", name)


def _is_copy(name: str, settings: Mapping[str, Any]) -> bool:
    """Whether a tensor belongs to a module that PEFT trained as a copy of its own."""
    if wrapped := _WRAPPED.search(name):
        return wrapped[1] == "modules_to_save"
    return any(f".{module}." in f".{name}" for module in settings.get("modules_to_save") or ())


def _tied_names(weights: Tensors, config: Mapping[str, Any]) -> list[str]:
    """The names under which the loaded base holds one table. Its files may store just one."""
    *names, head = _TIED.get(config.get("model_type", ""), _T5_TABLES)
    names += [head] if config.get("tie_word_embeddings") is not False else []
    if (first := next((name for name in names if name in weights), None)) is None:
        return []
    is_same = functools.partial(are_equal, weights[first])
    return [
        name for name in names if name == first or name not in weights or is_same(weights[name])
    ]


def _scale(module: str, rank: int, settings: Mapping[str, Any]) -> float:
    patterns = (settings.get("alpha_pattern") or {}).items()
    own = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", module))
    alpha = next(own, settings.get("lora_alpha", 8))
    return alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)


def _updated(where: str, weight: Tensor, factors: _Factors) -> Tensor:
    """The weight plus the product of the factors. PEFT stores an embedding's transposed."""
    (_, inputs), (outputs, _) = (as_tensor(x).shape[:2] for x in (factors.down, factors.up))
    if weight.shape != ((inputs, outputs) if factors.is_embedding else (outputs, inputs)):
        raise UserError(f"{where} does not fit the base model; is it the right one?")

    def read(box: Box) -> np.ndarray:
        a, b = factors.down().astype(np.float32), factors.up().astype(np.float32)
        rows, columns = (a.T, b.T) if factors.is_embedding else (b, a)
        update = factors.scale * rows[box[0]] @ columns[:, box[1]]
        return weight.read(box).astype(np.float32) + update

    return Tensor(weight.shape, read)
