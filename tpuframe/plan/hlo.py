"""A reader for the text of an HLO module, as the compiler hands it back or dumps it."""

import dataclasses
import functools
import json
import math
import re
from typing import Any

HBM, VMEM = 0, 1

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) .*\{$", re.MULTILINE)
# An instruction may span lines, as kernel metadata does, but only its first line is indented.
_COMPUTATION_END = re.compile(r'\n\}(, execution_thread="\w+")?\n')
_INSTRUCTION_START = re.compile(r"^  (?=ROOT %|%)", re.MULTILINE)
_INSTRUCTION = re.compile(r"(ROOT )?%(\S+) = (.*?) ([a-z][a-z0-9-]*)\((.*?)\)(?:, |\n|$)")
_ARRAY = re.compile(r"\b([a-z]+[0-9]*[a-z0-9]*)\[([0-9,<=]*)\](?:\{([0-9,]*)(?::([^}]*))?\})?")
_NAME = re.compile(r"%([\w.#-]+)")


@dataclasses.dataclass(frozen=True)
class Array:
    """The type of an array on one device."""

    dtype: str
    shape: tuple[int, ...]
    minor_to_major: tuple[int, ...] = ()
    tile: tuple[int, ...] = ()
    memory_space: int = dataclasses.field(default=HBM, compare=False)

    @property
    def bytes(self) -> int:
        return self._bytes_of(self.shape)

    @property
    def padded_bytes(self) -> int:
        """The size in memory, where the minor dimensions fill whole tiles."""
        shape = list(self.shape)
        for axis, side in zip(self.minor_to_major, reversed(self.tile), strict=False):
            shape[axis] += -shape[axis] % side
        return self._bytes_of(shape)

    def _bytes_of(self, shape: tuple[int, ...] | list[int]) -> int:
        width = re.search(r"\d+", self.dtype)
        bits = int(width[0]) if width else 8 * (self.dtype == "pred")
        return math.prod(shape) * bits // 8

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"


@dataclasses.dataclass
class Instruction:
    name: str
    opcode: str
    type: str
    arguments: str
    attributes: str

    @functools.cached_property
    def results(self) -> list[Array]:
        """The arrays of the result, with tuples flattened."""
        return [_array(*match) for match in _ARRAY.findall(self.type)]

    @functools.cached_property
    def operands(self) -> list[str]:
        return _NAME.findall(self.arguments)

    @property
    def op_name(self) -> str:
        """The path of JAX scopes and transforms that made the instruction."""
        return self.attribute("op_name") or ""

    def attribute(self, key: str) -> str | None:
        """A word, number or quoted string after `key=`."""
        match = re.search(rf'\b{key}=(?:"([^"]*)"|([\w.-]+))', self.attributes)
        return match and (match[1] or match[2])

    def numbers(self, key: str) -> tuple[int, ...]:
        """The integers in braces after `key=`, such as a matmul's contracted axes."""
        match = re.search(rf"\b{key}=\{{([0-9,]*)\}}", self.attributes)
        return integers(match[1]) if match else ()

    def callees(self, *keys: str) -> list[str]:
        """The computations that these attributes name, singly or in braces."""
        values = re.findall(rf"\b(?:{'|'.join(keys)})=(\{{[^}}]*\}}|%[\w.-]+)", self.attributes)
        return _NAME.findall(" ".join(values))

    @functools.cached_property
    def backend_config(self) -> dict[str, Any]:
        start = self.attributes.find("backend_config={")
        if start < 0:
            return {}
        return json.JSONDecoder().raw_decode(self.attributes, start + len("backend_config="))[0]


@dataclasses.dataclass
class Computation:
    name: str
    instructions: dict[str, Instruction]
    root: Instruction

    def inputs(self, instruction: Instruction) -> list[Instruction]:
        return [self.instructions[name] for name in instruction.operands]

    def input_arrays(self, instruction: Instruction) -> list[Array]:
        return [array for operand in self.inputs(instruction) for array in operand.results]

    @functools.cached_property
    def users(self) -> dict[str, list[Instruction]]:
        """For each instruction's name, the instructions that read it, in their order."""
        users: dict[str, list[Instruction]] = {name: [] for name in self.instructions}
        for user in self.instructions.values():
            for operand in dict.fromkeys(user.operands):
                users[operand].append(user)
        return users


@dataclasses.dataclass
class Module:
    computations: dict[str, Computation]
    entry: Computation

    def called(self, instruction: Instruction, *keys: str) -> list[Computation]:
        return [self.computations[name] for name in instruction.callees(*keys)]

    def fused(self, instruction: Instruction) -> list[tuple[Computation, Instruction]]:
        """Everything inside a fusion, nested fusions included."""
        if instruction.opcode != "fusion":
            return []
        (body,) = self.called(instruction, "calls")
        return [
            pair
            for inner in body.instructions.values()
            for pair in ((body, inner), *self.fused(inner))
        ]


def parse(text: str) -> Module:
    """Reads `jax.stages.Compiled.as_text()`. Unknown syntax is an error, never skipped."""
    computations, entry = {}, None
    for header in _COMPUTATION.finditer(text):
        end = _COMPUTATION_END.search(text, header.end())
        if end is None:
            raise ValueError(f"the HLO computation {header[2]} has no end")
        body = text[header.end() : end.start()]
        instructions: dict[str, Instruction] = {}
        root = None
        for line in _INSTRUCTION_START.split(body)[1:]:
            match = _INSTRUCTION.match(line)
            if match is None:
                raise ValueError(f"cannot read this HLO instruction: {line[:200]}")
            is_root, name, type_, opcode, arguments = match.groups()
            instruction = Instruction(name, opcode, type_, arguments, line[match.end() :])
            for operand in instruction.operands:
                _add_tuple_element(instructions, operand)
            instructions[name] = instruction
            root = instructions[name] if is_root else root
        if root is None:
            raise ValueError(f"the HLO computation {header[2]} has no root")
        computations[header[2]] = Computation(header[2], instructions, root)
        entry = computations[header[2]] if header[1] else entry
    if entry is None:
        raise ValueError("the HLO module has no entry computation")
    return Module(computations, entry)


def _add_tuple_element(instructions: dict[str, Instruction], operand: str) -> None:
    """A dump writes `%pair#1` for an element of a tuple; this gives it an instruction."""
    if "#" not in operand or operand in instructions:
        return
    whole, index = operand.rsplit("#", 1)
    _add_tuple_element(instructions, whole)
    type_ = _element_types(instructions[whole].type)[int(index)]
    element = Instruction(operand, "get-tuple-element", type_, f"%{whole}", f"index={index}")
    instructions[operand] = element


@functools.lru_cache(maxsize=64)
def _element_types(tuple_type: str) -> list[str]:
    """Splits a tuple's type at its outermost commas."""
    types, depth, start = [], 0, tuple_type.index("(") + 1
    for mark in re.finditer(r"[(\[{]|[)\]}]|,", tuple_type):
        depth += (mark[0] in "([{") - (mark[0] in ")]}")
        if depth == 0 or (depth == 1 and mark[0] == ","):
            types.append(tuple_type[start : mark.start()].strip())
            start = mark.end()
    return types


def _array(dtype: str, shape: str, minor_to_major: str, details: str) -> Array:
    tile, space = re.search(r"T\(([0-9,]+)\)", details), re.search(r"S\((\d+)\)", details)
    return Array(
        dtype,
        integers(shape),
        integers(minor_to_major),
        integers(tile[1]) if tile else (),
        int(space[1]) if space else HBM,
    )


def integers(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text)))
