"""What the data pipeline asks of an objective, and how it finds one by name.

`tpuframe.objectives.Objective` completes this class with a loss.
"""

from __future__ import annotations

import abc
import pkgutil
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, get_args

from tpuframe.config import Problem
from tpuframe.config.imports import import_named, is_import_path
from tpuframe.errors import ConfigError, suggestion

if TYPE_CHECKING:
    import numpy as np

    from tpuframe.data.config import DataConfig, SourceConfig
    from tpuframe.data.features import FeatureGroup, Field, Sequences, Side
    from tpuframe.data.framing import Framing
    from tpuframe.data.templates import Template

# Only the one in use is imported, as a user's own objective is.
BUILT_IN_OBJECTIVES = {
    "span_corruption": "tpuframe.objectives.span_corruption:SpanCorruption",
    "seq2seq": "tpuframe.objectives.base:Objective",
    "prefix_lm": "tpuframe.objectives.prefix_lm:PrefixLM",
    "dpo": "tpuframe.objectives.dpo:DPO",
    "grpo": "tpuframe.objectives.grpo:GRPO",
    "ul2": "tpuframe.objectives.ul2:UL2",
    "contrastive": "tpuframe.objectives.contrastive:Contrastive",
    "rerank": "tpuframe.objectives.rerank:Rerank",
}

_LONGEST_DEFAULT_TARGET = 256


class FeatureConverter(abc.ABC):
    """Turns tokenised records into examples, and examples into the features of a batch.

    Its methods run on the host, in NumPy, on many records at once. They may run in input workers,
    so their results must depend on their arguments and on `data` alone.
    """

    #: What is read from each record. The first decides on which side of `data.holdout` it falls.
    fields: ClassVar[tuple[Field, ...]]
    #: For a part of a `mixture`: its share of the rows, and a text that precedes `data.prefix`.
    share: float = 1.0
    tag: str = ""
    #: Why `features` may leave an example out, for the messages that count such examples.
    left_out_because: ClassVar[str] = "the objective makes no features of them"

    def __init__(self, data: DataConfig) -> None:
        self.data = data

    def examples(self, fields: Sequences, framing: Framing, rng: np.random.Generator) -> Sequences:
        """The named sequences of each example. By default, each record is an example as it is.

        Inputs and targets arrive in their frames, and cut to fit. A document arrives bare.
        """
        return fields

    @abc.abstractmethod
    def feature_groups(self, input_length: int, target_length: int) -> tuple[FeatureGroup, ...]:
        """The arrays of a batch, and which of them share their segment ids."""

    @abc.abstractmethod
    def features(self, examples: Sequences, framing: Framing) -> Sequences:
        """Every feature of `feature_groups`, for each example that is to be trained on."""

    @property
    def prompt(self) -> str | None:
        """The name of the sequence from which evaluation generates text."""
        return next((field.name for field in self.fields if field.role == "input"), None)

    @property
    def reference(self) -> str | None:
        """The name of the sequence with which evaluation compares the generated text."""
        return next((name for name, role in self.fields if role in ("target", "record")), None)

    @property
    def texts_per_example(self) -> int | None:
        """For examples that are lists of texts, the most in one. See `data.text_rows`."""
        return None

    def template(self, name: str, entry: SourceConfig) -> Template:
        """How the text of a field is made from a record of this source."""
        return self.data.template(name, entry)

    def overlong(self, fields: Sequences, framing: Framing) -> Mapping[Side, np.ndarray]:
        """The indices of the records that `examples` itself will cut, by the length they exceed."""
        return {}

    def mixture(self) -> Sequence[FeatureConverter]:
        """The ways in which rows are made from the same records. UL2 has several."""
        return (self,)

    def mixes_with(self, other: FeatureConverter) -> bool:
        """Whether one batch may hold rows of both."""
        lengths = self.data.lengths()
        return self.feature_groups(*lengths) == other.feature_groups(*lengths)

    def default_target_length(self) -> int:
        """The value of `data.target_length` if the config leaves it out."""
        return min(self.data.input_length, _LONGEST_DEFAULT_TARGET)

    def text_length(self, framing: Framing) -> int:
        """How many tokens of a document make one example."""
        return framing.limits["input"]

    def problems(self, lengths: tuple[int, int], num_sentinels: int) -> Iterator[Problem]:
        """The keys of `data` with which no example can be made, each with its remedy."""
        return iter(())

    def identity(self) -> dict[str, Any]:
        """Settings that change the examples, by key. A resumed run must keep them."""
        return {}


def find_objective(name: str) -> type[FeatureConverter]:
    """The class behind a value of `data.objective`."""
    if name in BUILT_IN_OBJECTIVES:
        return pkgutil.resolve_name(BUILT_IN_OBJECTIVES[name])
    if not is_import_path(name):
        message = f"expected {', '.join(BUILT_IN_OBJECTIVES)} or package.module:name, got {name!r}."
        raise ConfigError([("objective", message + suggestion(name.lower(), BUILT_IN_OBJECTIVES))])
    found = import_named("objective", name)
    if not (isinstance(found, type) and issubclass(found, FeatureConverter)):
        message = f"{name} must be a subclass of tpuframe.objectives.Objective."
        raise ConfigError([("objective", message)])
    if fault := _fault_in_fields(found.fields):
        raise ConfigError([("objective", f"{name}.fields {fault}.")])
    return found


def _fault_in_fields(fields: Sequence[Field]) -> str | None:
    from tpuframe.data.features import Role  # It imports NumPy, which a config alone must not.

    roles = [getattr(field, "role", None) for field in fields]
    if not roles or not set(roles) <= set(get_args(Role)):
        return "must list Field(name, role), with the roles input, target, document or number"
    if "document" in roles and roles != ["document"]:
        return "has a document, which must be the only field"
    if len({field.name for field in fields}) < len(fields):
        return "names a field twice"
    return None
