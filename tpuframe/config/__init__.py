"""Typed config sections, and the YAML files and overrides that fill them."""

from tpuframe.config.section import Problem, Section
from tpuframe.config.values import (
    Fraction,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

__all__ = [
    "Fraction",
    "NonNegativeFloat",
    "NonNegativeInt",
    "PositiveFloat",
    "PositiveInt",
    "Problem",
    "Section",
]
