"""What a family of text models tells the rest of tpuframe."""

import abc
import dataclasses
import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import jax
from flax import nnx

from tpuframe.checkpoint.reader import Arrays, Targets
from tpuframe.config import PositiveInt, Section
from tpuframe.errors import ConfigError, suggestion
from tpuframe.generation.decoding import TokenIds
from tpuframe.generation.inference import Generative
from tpuframe.hub import ModelFiles
from tpuframe.layers import Execution
from tpuframe.layers.cores import SpecName as SpecName
from tpuframe.layers.cores import fastest_spec as fastest_spec
from tpuframe.layers.lora import LoraConfig
from tpuframe.layers.pooling import EmbedderConfig
from tpuframe.parallel.memory import Work
from tpuframe.parallel.mesh_config import Workload
from tpuframe.pretrained.writer import Exported

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Architecture(Section, abc.ABC):
    """The shape of a model. Each field is also a key of a config's `model` section."""

    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    num_sentinels: ClassVar[int] = 100
    """How many follow the pieces of a bare SentencePiece file, unless `data.sentinels` says."""
    may_start_with_padding: ClassVar[bool] = True
    """Whether the pad id can be the decoder's first input, as it is in T5."""

    vocab_size: PositiveInt
    encoder_spec: str | None = None
    """`package.module:function`, which makes the spec of a stack or of a layer to repeat."""
    decoder_spec: str | None = None
    embedder: EmbedderConfig | None = None
    """How the model makes one vector for a text, if it is an embedder."""

    @classmethod
    def preset(cls, name: str, **overrides: Any) -> Self:
        """A published size, such as `t5-1.1-base`, with any fields replaced."""
        if name.lower() not in cls.presets:
            message = f"unknown preset {name!r}.{suggestion(name.lower(), cls.presets)}"
            raise ConfigError([("preset", f"{message} The presets are {', '.join(cls.presets)}.")])
        return cls.from_mapping({**cls.presets[name.lower()], **overrides})

    @classmethod
    def implied(cls, overrides: Mapping[str, Any]) -> dict[str, Any]:
        """Fields of a preset that follow those which a config sets."""
        return {}

    @property
    def token_ids(self) -> TokenIds:
        return TokenIds()

    @property
    @abc.abstractmethod
    def num_parameters(self) -> int: ...

    @abc.abstractmethod
    def training_flops(self, input_length: int, target_length: int) -> int:
        """Matmul FLOPs for one row: three times the forward pass, with no causal halving."""

    def with_layers(self, stack: str, layers: Sequence[int]) -> Self:
        """The shape of a model that has only these layers of the `encoder` or the `decoder`."""
        changes: dict[str, Any] = {f"num_{stack}_layers": len(layers)}
        return dataclasses.replace(self, **changes)

    def workload(self) -> Workload:
        """Override it to name the sizes that the mesh must divide."""
        return Workload(self.num_parameters)


class TextModel(Generative, Protocol):
    """The `nnx.Module` that a family builds."""

    def hidden_states(
        self,
        input_ids: jax.Array,
        decoder_input_ids: jax.Array,
        input_segment_ids: jax.Array,
        decoder_segment_ids: jax.Array,
        dropout_key: jax.Array | None,
        *,
        example_ids: jax.Array | None = None,
    ) -> jax.Array: ...

    def logits(self, hidden: jax.Array) -> jax.Array: ...


class Pretrained(NamedTuple):
    config: Architecture
    read: Callable[[Targets], Arrays]
    """Reads every weight, each placed as its target is."""
    guessed: tuple[str, ...] = ()
    """The fields of `config` that the model's files do not give, and that a key may override."""


def report_guesses(name: str, config: Architecture, keys: Collection[str]) -> None:
    if guesses := ", ".join(f"model.{key}={getattr(config, key)}" for key in keys):
        logger.info("%s does not state these settings, so they are guessed: %s", name, guesses)


@dataclasses.dataclass(frozen=True)
class Family:
    config: type[Architecture]
    build: Callable[[Any, SpecName, Execution, LoraConfig, nnx.Rngs], Any]
    """Makes a `TextModel` from an instance of `config`."""
    row_work: Callable[..., Work] | None = None
    """Lets `plan` count activations and search memory settings."""
    model_types: tuple[str, ...] = ()
    """Those of a config.json that `from_transformers` reads."""
    from_transformers: Callable[[ModelFiles, Mapping[str, Any]], Pretrained] | None = None
    to_transformers: Callable[[Any, Arrays], Exported] | None = None
    stock_specs: Callable[[Any, SpecName], tuple[Any, Any]] | None = None
    """The two stacks' specs, if `build` lets a config replace them."""
