"""Imports a model from a Hugging Face folder or the hub."""

import functools
import logging
import re
from collections.abc import Collection

import jax
import numpy as np

from tpuframe.errors import UserError
from tpuframe.models.t5.huggingface import config_json
from tpuframe.models.t5.huggingface.files import ModelFiles
from tpuframe.models.t5.huggingface.names import EMBEDDING, HEAD, stored_names
from tpuframe.models.t5.huggingface.tensors import Tensors, find_tensors, refusal
from tpuframe.training.checkpoint import Targets
from tpuframe.training.weights import Arrays

logger = logging.getLogger(__name__)

_T5_TOKEN = re.compile(r"<pad>|</s>|<unk>|▁?<extra_id_\d+>")
_EMBEDDING_COPIES = ("encoder.embed_tokens.weight", "decoder.embed_tokens.weight")
# The first T5 checkpoints carry this table, which no release of the network reads.
_SPARE = "decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"


class HuggingFaceModel:
    """Its weight files are fetched only once they are needed."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._files = ModelFiles(name)
        values = self._files.read_json("config.json")
        if values is None and self._files.folder is not None:
            raise refusal(self._files, "it holds neither a run's run.json nor a config.json.")
        if values is None:
            cause = "there is no such folder, and the hub is out of reach or has no such model."
            raise refusal(self._files, cause)
        config_json.check_supported(values, name)
        self._may_be_tied = config_json.may_be_tied(values)
        has_own_head = not self._may_be_tied or HEAD in self._tensors
        self.config = config_json.from_json(values, has_own_head, name)

    def read(self, targets: Targets) -> Arrays:
        """Every weight in float32, placed as its target is. The host holds one at a time."""
        names = stored_names(self.config)
        expected = {stored.name for stored in names.values()}
        faults = [
            _listed("missing", expected - self._tensors.keys()),
            _listed("unused", self._tensors.keys() - expected),
        ]
        if any(faults):
            raise self._mismatch("; ".join(filter(None, faults)))
        self._report_added_tokens()
        return {name: self._place(*stored, targets[name]) for name, stored in names.items()}

    def _place(self, name: str, is_transposed: bool, target: jax.ShapeDtypeStruct) -> jax.Array:
        tensor = self._tensors[name]()
        expected = target.shape[::-1] if is_transposed else target.shape
        if tensor.shape != expected:
            raise self._mismatch(f"{name} has shape {tensor.shape}, not {expected}")
        if not np.isfinite(tensor).all():
            raise UserError(f"{self.name}: {name} holds NaN or infinity; use another checkpoint.")
        values = tensor.T if is_transposed else tensor
        array = jax.make_array_from_callback(
            target.shape, target.sharding, lambda index: values[index].astype(np.float32, order="C")
        )
        return array.block_until_ready()  # Or the host would run ahead, holding every copy.

    @functools.cached_property
    def _tensors(self) -> Tensors:
        """Without the spare table, and with one name for an embedding stored under several."""
        tensors = find_tensors(self._files)
        tensors.pop(_SPARE, None)
        copies = [*_EMBEDDING_COPIES, *([HEAD] if self._may_be_tied else [])]
        for name in filter(tensors.__contains__, copies):
            if EMBEDDING not in tensors:
                tensors[EMBEDDING] = tensors.pop(name)
            elif np.array_equal(tensors[name](), tensors[EMBEDDING]()):
                del tensors[name]
        return tensors

    def _report_added_tokens(self) -> None:
        """They live in transformers' own files, and not in the SentencePiece model."""
        added = set(self._files.read_json("added_tokens.json") or ())
        entries = (self._files.read_json("tokenizer.json") or {}).get("added_tokens") or ()
        added |= {str(entry.get("content")) for entry in entries if isinstance(entry, dict)}
        if foreign := [token for token in added if not _T5_TOKEN.fullmatch(token)]:
            logger.warning(
                "%s has tokens from add_tokens(), which tpuframe encodes as plain text and does "
                "not decode or export (%s)",
                self.name,
                _listed("added", foreign),
            )

    def _mismatch(self, fault: str) -> UserError:
        return UserError(
            f"the weights of {self.name} do not fit its config.json: {fault}. Fetch the model "
            "again, or correct the config."
        )


def _listed(kind: str, names: Collection[str]) -> str:
    more = f" and {len(names) - 4} more" if len(names) > 4 else ""
    return f"{kind}: {', '.join(sorted(names)[:4])}{more}" if names else ""
