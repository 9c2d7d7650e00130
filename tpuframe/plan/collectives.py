"""The collectives that an HLO instruction starts, in each of the forms the compiler gives them."""

import dataclasses
import math
import re

import numpy as np

from tpuframe.plan.hlo import Computation, Instruction, Module, integers

_KINDS = (
    "all-gather",
    "all-reduce",
    "all-to-all",
    "collective-broadcast",
    "collective-permute",
    "ragged-all-to-all",
    "reduce-scatter",
)
_TRANSFERS = ("send", "recv")
# What the compiler fuses around a collective to start it, end it and pick each device's share.
_PLUMBING = {"bitcast", "constant", "custom-call", "dynamic-slice", "get-tuple-element", "pad"}
_PLUMBING |= {"parameter", "tuple"}
# These give an array another shape, layout or type, and keep its elements.
_REARRANGEMENTS = ("bitcast", "convert", "copy", "reshape", "transpose")
TOP_K = ("topk", "TopK")
# Device numbers as a reshaped and transposed range, as in `[4,2]T(1,0)`.
_DEVICE_ORDER = r"\[([\d,]+)\](?:T\(([\d,]+)\))?"


@dataclasses.dataclass(frozen=True)
class Collective:
    kind: str
    bytes: int
    """The full-size side on one device; twice that for an all-reduce."""
    between_slices: bool = False


def only_communicates(module: Module, instruction: Instruction) -> bool:
    """Whether the instruction is a stage of a collective, with no arithmetic fused into it."""
    inside = [inner for _, inner in module.fused(instruction)] or [instruction]
    stems = {
        op.opcode.removesuffix("-start").removesuffix("-done")
        for op in inside
        if op.opcode not in _PLUMBING and any(math.prod(a.shape) > 1 for a in op.results)
    }
    return bool(stems) and stems <= {*_KINDS, *_TRANSFERS}


def started_by(
    module: Module, computation: Computation, instruction: Instruction
) -> list[Collective]:
    """Counts an asynchronous collective once, at its start."""
    found = (
        _collective(owner, inner)
        for owner, inner in [(computation, instruction), *module.fused(instruction)]
    )
    return [collective for collective in found if collective]


def before_optimization(computation: Computation, instruction: Instruction) -> Collective | None:
    """What the TPU's compiler would make of a collective that the CPU's partitioner wrote."""
    collective = _collective(computation, instruction)
    if collective is None:
        return None
    readers = _readers(computation, instruction)
    if collective.kind == "all-reduce" and readers == {"dynamic-slice"}:
        return Collective("reduce-scatter", collective.bytes // 2)
    if collective.kind == "all-gather" and readers and readers <= set(TOP_K):
        return None  # Only the CPU's partitioner gathers the operand of a `top_k`.
    return collective


def stages(
    instruction: Instruction, collective: Collective, devices_per_slice: int | None
) -> tuple[Collective, ...]:
    """A collective over several slices runs inside each, and then sends each device's share."""
    group = _first_group(instruction) if devices_per_slice else []
    inside = sum(device < (devices_per_slice or 0) for device in group)
    if inside in (0, len(group)):
        return (collective,)
    between = Collective(collective.kind, collective.bytes // inside, between_slices=True)
    return (collective, between) if inside > 1 else (between,)


def _first_group(instruction: Instruction) -> list[int]:
    """The devices of the first replica group, in each of the three ways that XLA writes groups."""
    text = instruction.attributes.partition("replica_groups=")[2]
    if listed := re.match(r"\{\{([\d,]+)\}", text):
        return list(integers(listed[1]))
    if iota := re.match(rf"\[\d+,(\d+)\]<={_DEVICE_ORDER}", text):
        return _device_order(iota[2], iota[3])[: int(iota[1])].tolist()
    if mesh := re.match(rf"mesh\[(.*?)\](?:, device_ids=\({_DEVICE_ORDER}\))? \{{(.*?)\}}", text):
        sizes = {name: int(size) for name, size in re.findall(r"'(\w+)'=(\d+)", mesh[1])}
        devices = _device_order(mesh[2] or str(math.prod(sizes.values())), mesh[3])
        index = tuple(slice(None) if f"'{name}'" in mesh[4] else 0 for name in sizes)
        return np.ravel(devices.reshape(*sizes.values())[index]).tolist()
    return []


def _device_order(shape: str, transposition: str | None) -> np.ndarray:
    sides = integers(shape)
    devices = np.arange(math.prod(sides)).reshape(sides)
    return devices.transpose(
        integers(transposition) if transposition else range(len(sides))
    ).ravel()


def _readers(computation: Computation, instruction: Instruction) -> set[str]:
    """The kinds of operation that read a value, past any that only rearrange it."""
    kinds = {"root"} if instruction is computation.root else set()
    for user in computation.users[instruction.name]:
        if user.opcode in _REARRANGEMENTS:
            kinds |= _readers(computation, user)
        else:
            kinds.add(user.attribute("custom_call_target") or user.opcode)
    return kinds


def _collective(computation: Computation, instruction: Instruction) -> Collective | None:
    if instruction.opcode == "recv" and (
        kind := instruction.attribute("_xla_megascale_transfer_type")
    ):
        return _between_slices(computation, instruction, kind)
    kind = instruction.opcode.removesuffix("-start")
    if kind not in _KINDS or _continues(computation, instruction):
        return None
    size = sum(array.bytes for array in computation.input_arrays(instruction))
    if kind == "all-gather":
        # The result of the asynchronous form repeats the operands before the gathered arrays.
        results = sum(array.bytes for array in instruction.results if array.shape)
        size = results - size if instruction.opcode.endswith("-start") else results
    elif kind == "all-reduce" and computation.name.startswith("all-reduce-scatter"):
        # The compiler writes a reduce-scatter as a fusion of an all-reduce and a slice.
        kind = "reduce-scatter"
    return Collective(kind, 2 * size if kind == "all-reduce" else size)


def _continues(computation: Computation, collective: Instruction) -> bool:
    """A collective that runs behind compute is repeated in every fusion that it overlaps."""
    if "async_collective_fusion_config" not in collective.backend_config:
        return False
    targets = (op.attribute("custom_call_target") for op in computation.instructions.values())
    if "AsyncCollectiveDone" in targets:
        return True
    return computation.name.startswith("async_collective_fusion")


def _between_slices(computation: Computation, receive: Instruction, kind: str) -> Collective:
    """Such a collective is a send and a receive through the host, either of which may be larger."""
    key = "_xla_host_transfer_rendezvous"
    size = max(
        transfer.results[0].bytes
        for transfer in computation.instructions.values()
        if transfer.opcode in _TRANSFERS and transfer.attribute(key) == receive.attribute(key)
    )
    kind = kind.lower().replace("_", "-")
    return Collective(kind, 2 * size if kind == "all-reduce" else size, between_slices=True)
