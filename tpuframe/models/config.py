"""The `model` section of a text run, whose keys depend on the family."""

import dataclasses
import functools
import typing
from collections.abc import Collection, Iterator, Mapping
from typing import Any, ClassVar, Literal

from tpuframe.config import PositiveInt, Problem, Section
from tpuframe.config.imports import is_import_path
from tpuframe.errors import ConfigError, suggestion
from tpuframe.layers.pooling import EmbedderConfig
from tpuframe.models.family import Architecture, SpecName, report_guesses
from tpuframe.models.registry import DEFAULT_FAMILY, family_name, family_names, get_family

_SPEC_KEYS = ("encoder_spec", "decoder_spec")
_CHANGEABLE = ("dropout_rate", "attention_dropout_rate", "embedder", *_SPEC_KEYS)


@dataclasses.dataclass(frozen=True)
class ModelConfig(Section):
    """A preset or a trained model. A subclass for each family adds its architecture's fields."""

    architecture_class: ClassVar[type[Architecture]]

    preset: str | None = "t5-1.1-base"
    pretrained: str | None = None
    """A run directory, a Hugging Face folder or a hub name. It takes the preset's place."""
    checkpoint: PositiveInt | Literal["latest", "best"] | tuple[PositiveInt, ...] = "latest"
    """Which checkpoint to take, or which to average, when `pretrained` is a run directory."""
    spec: SpecName = "auto"
    family: str | None = None
    """By default that of the preset or the trained model."""

    @classmethod
    def variant(cls, values: Mapping[str, Any]) -> type[Any]:
        preset = "" if values.get("pretrained") else str(values.get("preset") or "").lower()
        named = values.get("family")
        for name in family_names() if named or preset else ():
            if name == named or (not named and preset in get_family(name).config.presets):
                return _section_for(get_family(name).config)
        return _section_for(get_family(DEFAULT_FAMILY).config)

    @property
    def has_architecture(self) -> bool:
        """Whether the shape is known without reading `pretrained`."""
        fields = dataclasses.fields(self.architecture_class)
        if self.pretrained is not None:  # Its values may differ from the defaults.
            return all(f.default is None or f.name in self.shape for f in fields)
        required = [f.name for f in fields if f.default is dataclasses.MISSING]
        return self.preset is not None or all(name in self.shape for name in required)

    @property
    def shape(self) -> dict[str, Any]:
        """The architecture's fields that are set here."""
        names = (field.name for field in dataclasses.fields(self.architecture_class))
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    def architecture(self) -> Architecture:
        cls, shape = self.architecture_class, self.shape
        if not self.has_architecture:
            choices = "a hub name such as google/flan-t5-small, a folder or a run directory"
            raise ConfigError([("model.pretrained", f"is not set; give {choices}.")])
        if self.pretrained is not None or self.preset is None:
            return cls.from_mapping(shape)
        return cls.preset(self.preset, **cls.implied(shape) | shape)

    def written_out(self, architecture: Architecture) -> "ModelConfig":
        own = {field.name: getattr(self, field.name) for field in dataclasses.fields(ModelConfig)}
        own["family"] = family_name(architecture)
        return ModelConfig.from_mapping(own | architecture.to_mapping())

    def shaped_like(self, found: Architecture, guessed: Collection[str] = ()) -> "ModelConfig":
        """With the pretrained model's architecture written out.

        Dropout, the specs, the embedder and any value that had to be guessed may differ from the
        model's, and the decoder may be left out.
        """
        model = dataclasses.replace(self.written_out(found), preset=None)
        given: dict[str, Any] = self.shape | ({"family": self.family} if self.family else {})
        had = {key: getattr(model, key, None) for key in given}

        def may_differ(key: str) -> bool:
            if key not in guessed:
                return key in _CHANGEABLE and hasattr(model, key)
            changed = dataclasses.replace(model, **{key: given[key]}).architecture()
            return changed.num_parameters == found.num_parameters  # The weights must fit.

        conflicts = [
            (f"model.{key}", f"is {value}, but {self.pretrained} has {had[key]}; remove it.")
            for key, value in given.items()
            if value != had[key]
            and not may_differ(key)
            and (key, value) != ("num_decoder_layers", 0)
        ]
        if conflicts:
            raise ConfigError(conflicts)
        report_guesses(self.pretrained or "", found, [key for key in guessed if key not in given])
        if found.embedder and (own := given.get("embedder")):
            changes = {key: getattr(own, key) for key in own.given_keys}
            given["embedder"] = dataclasses.replace(found.embedder, **changes)
        return dataclasses.replace(model, **given)

    def as_embedder(self) -> "ModelConfig":
        """The model's encoder alone, to be trained on the cosines of its vectors."""
        shape = self.architecture()
        if not hasattr(shape, "num_decoder_layers"):
            raise ConfigError([("model.family", f"{self.family} has no encoder to train alone.")])
        embedder = dataclasses.replace(shape.embedder or EmbedderConfig(), similarity="cosine")
        changes: dict[str, Any] = {"num_decoder_layers": 0, "embedder": embedder}
        return dataclasses.replace(self, **changes)

    def named_modules(self) -> Iterator[tuple[str, str]]:
        """Each key that names a user's spec, and its module."""
        for key in filter(self.shape.__contains__, _SPEC_KEYS):
            yield f"model.{key}", self.shape[key].partition(":")[0]

    def checks(self) -> list[Iterator[Problem]]:
        return [self.problems(), self._spec_problems()]

    def _spec_problems(self) -> Iterator[Problem]:
        family = self.family or ""
        for key in _SPEC_KEYS:
            if (path := getattr(self, key, None)) is None:
                continue
            if not is_import_path(path):
                yield key, f"expected package.module:function, with no path or .py, got {path!r}."
            elif family in family_names() and not get_family(family).stock_specs:
                yield key, f"the {self.family} family is not built from specs; remove it."

    def problems(self) -> Iterator[Problem]:
        if self.checkpoint != "latest" and self.pretrained is None:
            yield "checkpoint", "chooses among the checkpoints of model.pretrained; set that too."
        if self.family is not None and self.family not in family_names():
            names = list(family_names())
            hint = suggestion(self.family, names) or " Install the package that brings it."
            yield "family", f"expected {' or '.join(names)}, got {self.family!r}.{hint}"
        elif self.preset and self.pretrained is None and self.family is None:
            yield from _unknown_preset(self.preset, self.architecture_class) or self._misfits()
        else:
            yield from self._misfits()

    def _misfits(self) -> Iterator[Problem]:
        try:
            if self.has_architecture:
                self.architecture()
        except ConfigError as error:
            yield from error.problems

    def __reduce__(self) -> tuple[Any, ...]:
        return ModelConfig.from_mapping, (self.to_mapping(),)


def _unknown_preset(preset: str, chosen: type[Architecture]) -> list[Problem]:
    if preset.lower() in chosen.presets:
        return []
    known = [name for family in family_names() for name in get_family(family).config.presets]
    hint = suggestion(preset.lower(), known)
    return [("preset", f"unknown preset {preset!r}.{hint} The presets are {', '.join(known)}.")]


@functools.cache
def _section_for(architecture: type[Architecture]) -> type[ModelConfig]:
    types = typing.get_type_hints(architecture, include_extras=True)
    fields = [(f.name, types[f.name] | None, None) for f in dataclasses.fields(architecture)]
    namespace = {"architecture_class": architecture}
    return dataclasses.make_dataclass(
        "ModelConfig", fields, bases=(ModelConfig,), namespace=namespace, frozen=True
    )
