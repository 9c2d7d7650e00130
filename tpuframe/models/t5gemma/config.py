"""The shape of a T5Gemma, and the published ones."""

import abc
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, Literal, Self

from tpuframe.config import (
    Fraction,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Problem,
    Section,
)
from tpuframe.errors import ConfigError
from tpuframe.generation.decoding import TokenIds
from tpuframe.layers import Execution, LayerConfig, RoPE
from tpuframe.models.family import Architecture
from tpuframe.parallel.mesh_config import Workload

LayerType = Literal["sliding", "full"]
GatedFeedForward = Literal["gated-gelu", "gated-relu", "gated-silu"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class EncoderChanges(Section):
    """Where the encoder differs from the decoder."""

    d_model: PositiveInt | None = None
    d_ff: PositiveInt | None = None
    d_kv: PositiveInt | None = None
    num_heads: PositiveInt | None = None
    num_kv_heads: PositiveInt | None = None
    feed_forward: GatedFeedForward | None = None
    norm_epsilon: PositiveFloat | None = None
    query_pre_attn_scalar: PositiveInt | None = None
    attention_soft_cap: NonNegativeFloat | None = None
    layer_types: tuple[LayerType, ...] | None = None
    sliding_window: PositiveInt | None = None
    rope_theta: PositiveFloat | None = None
    rope_factor: PositiveFloat | None = None
    sliding_rope_theta: PositiveFloat | None = None
    sliding_rope_factor: PositiveFloat | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class GemmaStacks(Architecture):
    """What both generations share. The fields describe the decoder, and by default the encoder."""

    d_model: PositiveInt
    d_ff: PositiveInt
    d_kv: PositiveInt
    num_heads: PositiveInt
    num_kv_heads: PositiveInt | None = None
    num_encoder_layers: PositiveInt
    num_decoder_layers: NonNegativeInt
    encoder: EncoderChanges | None = None
    feed_forward: GatedFeedForward = "gated-gelu"
    norm_epsilon: PositiveFloat = 1e-6
    query_pre_attn_scalar: PositiveInt | None = None
    """Scores are divided by its root. By default it is `d_kv`."""
    layer_types: tuple[LayerType, ...] = ("sliding", "full")
    """The pattern repeats."""
    sliding_window: PositiveInt = 4096
    rope_theta: PositiveFloat = 10_000.0
    rope_factor: PositiveFloat = 1.0
    logit_soft_cap: NonNegativeFloat = 30.0
    """0 is none."""
    dropout_rate: Fraction = 0.0
    attention_dropout_rate: Fraction = 0.0
    pad_token_id: NonNegativeInt = 0
    eos_token_id: NonNegativeInt = 1
    decoder_start_token_id: NonNegativeInt = 2
    stop_token_ids: tuple[NonNegativeInt, ...] = ()
    """More ids that end an output, such as the end of a turn."""

    def problems(self) -> Iterator[Problem]:
        if self.num_heads % self.kv_heads:
            yield "num_kv_heads", f"is {self.kv_heads}, but must divide {self.num_heads} heads."
        if self.d_kv % 2:
            yield "d_kv", f"must be even for RoPE, got {self.d_kv}."
        if not self.layer_types:
            yield "layer_types", "is empty; give a pattern such as [sliding, full]."
        try:
            self.stack("encoder")
        except ConfigError as error:
            yield from ((f"encoder.{key}", message) for key, message in error.problems)

    def stack(self, name: str) -> Self:
        """A config whose fields are those of the `encoder` or the `decoder`."""
        if name == "decoder" or self.encoder is None:
            return self
        changes = {key: x for key, x in self.encoder.to_mapping().items() if x is not None}
        return self.from_mapping(self.to_mapping() | changes | {"encoder": None})

    def types_of(self, name: str) -> list[LayerType]:
        """One for each layer of a stack."""
        depth = getattr(self, f"num_{name}_layers")
        return list(itertools.islice(itertools.cycle(self.stack(name).layer_types), depth))

    def with_layers(self, stack: str, layers: Sequence[int]) -> Self:
        """Each layer keeps its type."""
        types = {name: self.types_of(name) for name in ("encoder", "decoder")}
        types[stack] = [types[stack][i] for i in layers]
        changes = self.encoder or EncoderChanges()
        encoder = dataclasses.replace(changes, layer_types=tuple(types["encoder"]))
        shape = super().with_layers(stack, layers)
        return dataclasses.replace(shape, layer_types=tuple(types["decoder"]), encoder=encoder)

    def layer_config(self, name: str, execution: Execution | None = None) -> LayerConfig:
        shared = {f.name for f in dataclasses.fields(LayerConfig)} & vars(self).keys()
        sizes = {key: getattr(self.stack(name), key) for key in shared}
        memory = self.stack("encoder").d_model
        return LayerConfig(**sizes, d_memory=memory, execution=execution or Execution())

    def rope(self, layer_type: LayerType) -> RoPE:
        return RoPE(self.rope_theta, self.rope_factor)

    def window(self, name: str) -> tuple[int, int]:
        """How far a sliding layer of a stack sees to the left and to the right."""
        size = self.stack(name).sliding_window
        return (size, size) if name == "encoder" else (size - 1, 0)

    @property
    def kv_heads(self) -> int:
        return self.num_kv_heads or self.num_heads

    @property
    def token_ids(self) -> TokenIds:
        return TokenIds(self.pad_token_id, self.eos_token_id, self.decoder_start_token_id)

    def training_flops(self, input_length: int, target_length: int) -> int:
        total = target_length * self.d_model * self.vocab_size
        for name, length in (("encoder", input_length), ("decoder", target_length)):
            stack, reach = self.stack(name), min(length, sum(self.window(name)) + 1)
            for layer_type in self.types_of(name):
                keys = reach if layer_type == "sliding" else length
                total += length * (stack.layer_matrices + 2 * keys * stack.num_heads * stack.d_kv)
        reading = self._memory_flops(input_length, target_length)
        reading += 2 * input_length * target_length * self.num_heads * self.d_kv
        return 6 * (total + self.num_decoder_layers * reading)

    def workload(self) -> Workload:
        stacks = {"model.": self}
        if self.encoder is not None:
            stacks["model.encoder."] = self.stack("encoder")

        def sizes(*keys: str) -> dict[str, int]:
            return {at + key: getattr(x, key) for at, x in stacks.items() for key in keys}

        return Workload(
            self.num_parameters,
            fsdp_dimensions=sizes("d_model"),
            tensor_dimensions=sizes("num_heads", "d_ff"),
        )

    @property
    def layer_matrices(self) -> int:
        """The size of a layer's self attention and MLP."""
        return self.d_model * (2 * (self.num_heads + self.kv_heads) * self.d_kv + 3 * self.d_ff)

    @abc.abstractmethod
    def _memory_flops(self, input_length: int, target_length: int) -> int:
        """The multiplications in the projections with which a decoder layer reads the encoder."""


_SIZE_KEYS = ("d_model", "d_ff", "d_kv", "num_heads", "num_kv_heads")
_SIZES = {
    "s": (8, (512, 1024, 64, 8, None)),
    "b": (12, (768, 2048, 64, 12, None)),
    "l": (24, (1024, 2816, 64, 16, None)),
    "ml": (26, (1152, 6912, 256, 4, None)),
    "xl": (24, (2048, 5120, 64, 32, None)),
    "2b": (26, (2304, 9216, 256, 8, 4)),
    "9b": (42, (3584, 14336, 256, 16, 8)),
}


def _preset(encoder: str, decoder: str) -> dict[str, Any]:
    sizes = [dict(zip(_SIZE_KEYS, _SIZES[name][1], strict=True)) for name in (encoder, decoder)]
    return sizes[1] | {
        "vocab_size": 256000,
        "num_encoder_layers": _SIZES[encoder][0],
        "num_decoder_layers": _SIZES[decoder][0],
        "encoder": None if encoder == decoder else sizes[0],
    }


_PAIRS = [*((size, size) for size in _SIZES), ("9b", "2b")]


@dataclasses.dataclass(frozen=True, kw_only=True)
class T5GemmaConfig(GemmaStacks):
    presets = {f"t5gemma-{a}-{b}": _preset(a, b) for a, b in _PAIRS}  # noqa: RUF012
    # In training mode, transformers masks every pad id among this decoder's inputs.
    may_start_with_padding = False

    attention_soft_cap: NonNegativeFloat = 50.0
    """0 is none."""
    tie_embeddings: bool = True
    """The head is the decoder's table. The encoder always has its own."""

    @property
    def num_parameters(self) -> int:
        encoder = self.stack("encoder")
        total = self.num_encoder_layers * (encoder.layer_matrices + 4 * encoder.d_model)
        total += (self.vocab_size + 1) * encoder.d_model
        if not self.num_decoder_layers:
            return total
        layer = self.layer_matrices + self._memory_flops(1, 1) + 6 * self.d_model
        tables = self.vocab_size * (1 if self.tie_embeddings else 2)
        return total + self.num_decoder_layers * layer + (tables + 1) * self.d_model

    def _memory_flops(self, input_length: int, target_length: int) -> int:
        keys = input_length * self.stack("encoder").d_model * self.kv_heads
        return 2 * self.d_kv * (keys + target_length * self.d_model * self.num_heads)
