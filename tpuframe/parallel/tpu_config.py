"""`TPUConfig`: which slice a run uses, and how."""

import dataclasses
import math
import re
from collections.abc import Iterator
from typing import Any, Literal, Self

from tpuframe.config import NonNegativeInt, PositiveInt, Problem, Section
from tpuframe.errors import ConfigError
from tpuframe.parallel.chips import CHIPS, CHIPS_PER_POD_HOST, Chip, Topology, format_topology

_SHAPE = re.compile(r"[0-9]{1,4}(x[0-9]{1,4}){1,2}")


@dataclasses.dataclass(frozen=True)
class TPUConfig(Section):
    """The slice, the precision, the batch size and the compiler settings of a run."""

    tpu_version: Literal["auto", "v2", "v3", "v4", "v5e", "v5p", "v6e", "v7x"] = "auto"
    num_cores: PositiveInt | None = None
    """TensorCores in a slice: the 32 of v4-32. On CPU and GPU a device counts as one."""
    pod_topology: str = "auto"
    """`auto`, `single` (one host), or a shape in chips such as `4x4`."""
    num_slices: PositiveInt = 1
    enable_xla: bool = True
    xla_optimization_level: Literal["none", "basic", "standard", "aggressive", "experimental"] = (
        "aggressive"
    )
    mixed_precision: bool = True
    batch_size_per_core: PositiveInt = 32
    enable_pod_coordination: bool = False
    memory_optimization: Literal["speed", "balanced", "memory", "custom"] = "balanced"
    gradient_compression: bool = False
    prefetch_depth: NonNegativeInt = 2
    experimental_features: bool = False
    simulate: bool = False

    @classmethod
    def from_accelerator_type(cls, name: str, **fields: Any) -> Self:
        """The config for a slice as Google Cloud names it, such as `v4-32` or `v5litepod-16`."""
        prefix, _, cores = name.strip().lower().rpartition("-")
        for chip in CHIPS.values():
            if prefix in (chip.accelerator_prefix, chip.name) and cores.isdecimal():
                given = {"tpu_version": chip.name, "num_cores": int(cores)} | fields
                is_pod = cls.from_mapping(given).is_multi_host
                return cls.from_mapping({"enable_pod_coordination": is_pod} | given)
        examples = ", ".join(f"{chip.accelerator_prefix}-8" for chip in CHIPS.values())
        raise ConfigError(f"unknown accelerator type {name!r}; types look like {examples}.")

    @property
    def chip(self) -> Chip | None:
        """The named generation; None for `auto`."""
        return CHIPS.get(self.tpu_version)

    @property
    def topology(self) -> Topology | None:
        """The slice's shape in chips; None when the config leaves it to the devices found."""
        if shape := self._written_shape:
            return shape
        if self.chip and self.num_cores:
            return self.chip.slice_of(self.num_cores // self.chip.cores)
        return None

    @property
    def cores_per_slice(self) -> int | None:
        if self.chip and self.topology:
            return math.prod(self.topology) * self.chip.cores
        return self.num_cores

    @property
    def devices_per_slice(self) -> int | None:
        if self.chip and self.topology:
            return math.prod(self.topology) * self.chip.devices
        return self.num_cores

    @property
    def hosts_per_slice(self) -> int:
        """1 when the config leaves the size to the devices found."""
        if not (self.chip and self.topology):
            return 1
        chips = math.prod(self.topology)
        return 1 if chips <= self.chip.single_host_chips else chips // CHIPS_PER_POD_HOST

    @property
    def is_multi_host(self) -> bool:
        return self.hosts_per_slice * self.num_slices > 1

    @property
    def accelerator_type(self) -> str | None:
        """The slice's name on Google Cloud, if the config gives its generation and size."""
        if self.chip and self.cores_per_slice:
            return f"{self.chip.accelerator_prefix}-{self.cores_per_slice}"
        return None

    def sized(self) -> Self:
        """This config, with one full host as the size of a named generation that has none."""
        if self.chip is None or self.topology is not None:
            return self
        return dataclasses.replace(self, num_cores=self.chip.single_host_chips * self.chip.cores)

    @property
    def _topology_word(self) -> str:
        return self.pod_topology.lower().replace(" ", "").replace("\N{MULTIPLICATION SIGN}", "x")

    @property
    def _written_shape(self) -> Topology | None:
        word = self._topology_word
        return tuple(map(int, word.split("x"))) if _SHAPE.fullmatch(word) else None

    def checks(self) -> list[Iterator[Problem]]:
        return [self._slice_problems(), self._compiler_problems()]

    def _slice_problems(self) -> Iterator[Problem]:
        chip, shape = self.chip, self._written_shape
        if shape is None and self._topology_word not in ("auto", "single"):
            expected = "auto, single or a shape in chips such as 4x4 or 4x4x8"
            yield "pod_topology", f"expected {expected}, got {self.pod_topology!r}."
        elif chip is None:
            if shape:
                yield "pod_topology", "a shape needs its generation; set tpu.tpu_version too."
        elif shape and not chip.has_slice(shape):
            yield (
                "pod_topology",
                f"{chip.name} has no {format_topology(shape)} slice; "
                f"its slices are {chip.describe_slices()}.",
            )
        elif shape and self.num_cores not in (None, self.cores_per_slice):
            yield (
                "num_cores",
                f"is {self.num_cores}, but tpu.pod_topology {format_topology(shape)} on "
                f"{chip.name} has {self.cores_per_slice} cores; change one or leave one out.",
            )
        elif self.num_cores and (self.num_cores % chip.cores or self.topology is None):
            sizes = ", ".join(str(math.prod(s) * chip.cores) for s in chip.small_slices)
            more = (
                f", then multiples of {64 * chip.cores}" if len(chip.small_slices[0]) == 3 else ""
            )
            yield (
                "num_cores",
                f"no {chip.name} slice has {self.num_cores} cores; use {sizes}{more}.",
            )
        elif self._topology_word == "single" and self.hosts_per_slice > 1:
            yield (
                "pod_topology",
                f"single means one host, but tpu.num_cores={self.num_cores} on {chip.name} takes "
                f"{self.hosts_per_slice} hosts; set it to auto.",
            )

    def _compiler_problems(self) -> Iterator[Problem]:
        if self.xla_optimization_level == "experimental" and not self.experimental_features:
            yield "xla_optimization_level", "experimental needs tpu.experimental_features=true."
