"""The shape of a T5, and the published ones."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from tpuframe.config import Fraction, NonNegativeInt, PositiveFloat, PositiveInt, Problem
from tpuframe.generation.decoding import TokenIds
from tpuframe.layers.config import Execution, FeedForward, LayerConfig
from tpuframe.models.family import Architecture
from tpuframe.parallel.mesh_config import Workload

_T5_1_0 = {"feed_forward": "relu", "tie_embeddings": True, "scale_decoder_outputs": True}
_SIZE_KEYS = ("d_model", "d_ff", "d_kv", "num_heads", "num_encoder_layers", "num_decoder_layers")
_T5_1_0_SIZES = {
    "small": (512, 2048, 64, 8, 6, 6),
    "base": (768, 3072, 64, 12, 12, 12),
    "large": (1024, 4096, 64, 16, 24, 24),
    "3b": (1024, 16384, 128, 32, 24, 24),
    "11b": (1024, 65536, 128, 128, 24, 24),
}
_T5_1_1_SIZES = {
    "small": (512, 1024, 64, 6, 8, 8),
    "base": (768, 2048, 64, 12, 12, 12),
    "large": (1024, 2816, 64, 16, 24, 24),
    "xl": (2048, 5120, 64, 32, 24, 24),
    "xxl": (4096, 10240, 64, 64, 24, 24),
}
_BYT5_SIZES = {
    "small": (1472, 3584, 64, 6, 12, 4),
    "base": (1536, 3968, 64, 12, 18, 6),
    "large": (1536, 3840, 64, 16, 36, 12),
    "xl": (2560, 6720, 64, 32, 36, 12),
    "xxl": (4672, 12352, 64, 64, 36, 12),
}
_FAMILIES: list[tuple[str, dict[str, tuple[int, ...]], dict[str, Any]]] = [
    ("", {"tiny": (64, 256, 8, 8, 2, 2)}, {"vocab_size": 384, "dropout_rate": 0.0}),
    ("t5-", dict(_T5_1_0_SIZES), {"vocab_size": 32128, **_T5_1_0}),
    ("t5-1.1-", dict(_T5_1_1_SIZES), {"vocab_size": 32128}),
    ("mt5-", dict(_T5_1_1_SIZES), {"vocab_size": 250112}),
    ("byt5-", dict(_BYT5_SIZES), {"vocab_size": 384}),
]
PRESETS: dict[str, dict[str, Any]] = {
    family + size: dict(zip(_SIZE_KEYS, numbers, strict=True)) | shared
    for family, sizes, shared in _FAMILIES
    for size, numbers in sizes.items()
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class T5Config(Architecture):
    """The architecture. The defaults are T5 1.1's."""

    presets = PRESETS
    bias_per_layer: ClassVar[bool] = False

    d_model: PositiveInt
    d_ff: PositiveInt
    d_kv: PositiveInt
    num_heads: PositiveInt
    num_encoder_layers: PositiveInt
    num_decoder_layers: NonNegativeInt
    """With 0, the model is only an encoder."""
    feed_forward: FeedForward = "gated-gelu"
    tie_embeddings: bool = False
    """Compute the logits with the embedding table instead of a matrix of their own."""
    separate_decoder_embedding: bool = False
    """Give the decoder a table of its own, as an adapter that trains `embed_tokens` does."""
    scale_decoder_outputs: bool = False
    """Multiply by d_model ** -0.5 before the logits, as only T5 1.0 does."""
    dropout_rate: Fraction = 0.1
    norm_epsilon: PositiveFloat = 1e-6
    relative_buckets: PositiveInt = 32
    relative_max_distance: PositiveInt = 128
    pad_token_id: NonNegativeInt = 0
    eos_token_id: NonNegativeInt = 1
    decoder_start_token_id: NonNegativeInt = 0
    stop_token_ids: tuple[NonNegativeInt, ...] = ()
    """More ids that end an output."""

    @classmethod
    def implied(cls, overrides: Mapping[str, Any]) -> dict[str, Any]:
        # The scale makes up for a tied table's large entries.
        tied = overrides.get("tie_embeddings")
        return {} if tied is None else {"scale_decoder_outputs": tied}

    def problems(self) -> Iterator[Problem]:
        if self.relative_buckets < 4:
            yield "relative_buckets", f"needs at least 4, got {self.relative_buckets}."
        if self.relative_max_distance <= self.relative_buckets // 2:
            yield "relative_max_distance", "must be more than half of relative_buckets."

    @property
    def token_ids(self) -> TokenIds:
        return TokenIds(self.pad_token_id, self.eos_token_id, self.decoder_start_token_id)

    def layer_config(self, execution: Execution | None = None) -> LayerConfig:
        """What `build_module` passes to this model's layers."""
        shared = {f.name for f in dataclasses.fields(LayerConfig)} & vars(self).keys()
        sizes = {name: getattr(self, name) for name in shared}
        return LayerConfig(**sizes, execution=execution or Execution())

    @property
    def num_parameters(self) -> int:
        encoder, decoder = self.num_encoder_layers, self.num_decoder_layers
        matrices = (encoder + 2 * decoder) * self._attention_size
        matrices += (encoder + decoder) * self._mlp_size
        tables = 1 + (not self.tie_embeddings) + self.separate_decoder_embedding if decoder else 1
        embeddings = self.vocab_size * self.d_model * tables
        stacks = 2 if decoder else 1
        norms = (2 * encoder + 3 * decoder + stacks) * self.d_model
        return matrices + embeddings + norms + stacks * self.relative_buckets * self.num_heads

    def training_flops(self, input_length: int, target_length: int) -> int:
        inputs, targets = input_length, target_length
        attention, mlp, pair = self._attention_size, self._mlp_size, 2 * self.num_heads * self.d_kv
        encoder = inputs * (attention + mlp + inputs * pair)
        decoder = targets * (attention + mlp + (targets + inputs) * pair)
        decoder += (targets + inputs) * attention // 2
        logits = targets * self.d_model * self.vocab_size
        return 6 * (self.num_encoder_layers * encoder + self.num_decoder_layers * decoder + logits)

    def workload(self) -> Workload:
        return Workload(
            self.num_parameters,
            fsdp_dimensions={"model.d_model": self.d_model},
            tensor_dimensions={"model.num_heads": self.num_heads, "model.d_ff": self.d_ff},
        )

    @property
    def _attention_size(self) -> int:
        return 4 * self.d_model * self.num_heads * self.d_kv

    @property
    def _mlp_size(self) -> int:
        return (3 if self.feed_forward.startswith("gated-") else 2) * self.d_model * self.d_ff
