"""The shape of a T5Gemma 2, and the published ones."""

import dataclasses
from collections.abc import Iterator

from tpuframe.config import NonNegativeFloat, NonNegativeInt, PositiveFloat, Problem
from tpuframe.layers import RoPE
from tpuframe.models.t5gemma.config import GemmaStacks, LayerType
from tpuframe.models.t5gemma2 import vision

_SIZE_KEYS = ("d_model", "d_ff", "num_heads", "num_kv_heads", "sliding_window")
_SIZES = {
    "270m": (18, (640, 2048, 4, 1, 512)),
    "1b": (26, (1152, 6912, 4, 1, 512)),
    "4b": (34, (2560, 10240, 8, 4, 1024)),
}
_PRESETS = {
    f"t5gemma-2-{name}-{name}": dict(zip(_SIZE_KEYS, sizes, strict=True))
    | {"num_encoder_layers": depth, "num_decoder_layers": depth}
    | {"vocab_size": 262144, "d_kv": 256, "rope_factor": 8.0}
    for name, (depth, sizes) in _SIZES.items()
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class T5Gemma2Config(GemmaStacks):
    presets = _PRESETS

    layer_types: tuple[LayerType, ...] = ("sliding",) * 5 + ("full",)
    rope_theta: PositiveFloat = 1_000_000.0
    """This and `rope_factor` are those of the full layers."""
    sliding_rope_theta: PositiveFloat = 10_000.0
    sliding_rope_factor: PositiveFloat = 1.0
    logit_soft_cap: NonNegativeFloat = 0.0
    eoi_token_id: NonNegativeInt = 256000
    """The end-of-image token has a vector of its own, outside the table."""
    vision: str | None = None
    """As JSON, the settings of a vision tower whose weights are kept for an export."""

    def problems(self) -> Iterator[Problem]:
        yield from super().problems()
        if self.encoder and self.encoder.d_model not in (None, self.d_model):
            yield "encoder.d_model", "must be the decoder's, since they share one table; remove it."
        try:
            vision.shapes(self.vision, self.d_model)
        except (ValueError, TypeError, KeyError, ZeroDivisionError) as error:
            yield "vision", f"does not describe a SigLIP tower ({error!r}); an import sets it."

    def rope(self, layer_type: LayerType) -> RoPE:
        sliding = RoPE(self.sliding_rope_theta, self.sliding_rope_factor)
        return sliding if layer_type == "sliding" else super().rope(layer_type)

    def window(self, name: str) -> tuple[int, int]:
        size = self.stack(name).sliding_window
        return ((size - 1) // 2, size // 2) if name == "encoder" else super().window(name)

    @property
    def num_parameters(self) -> int:
        """Those that read text."""
        total = (self.vocab_size + (3 if self.num_decoder_layers else 2)) * self.d_model
        for name in ("encoder", "decoder"):
            stack = self.stack(name)
            norms = 4 * stack.d_model + 2 * stack.d_kv
            total += len(self.types_of(name)) * (stack.layer_matrices + norms)
        return total

    def _memory_flops(self, input_length: int, target_length: int) -> int:
        return 2 * input_length * self.d_model * self.kv_heads * self.d_kv
