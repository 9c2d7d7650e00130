"""Trip counts of HLO loops, which the TPU compiler does not record."""

from tpuframe.plan.hlo import Computation, Instruction, Module

_PASS_THROUGH = ("copy", "bitcast", "convert", "copy-start", "copy-done")


def trip_count(module: Module, caller: Computation, loop: Instruction) -> int | None:
    """How often `while i < limit: i += step` runs, as `scan` makes it; None for other loops."""
    if known := loop.backend_config.get("known_trip_count"):
        return int(known.get("n", 0))
    condition, body = (module.called(loop, key)[0] for key in ("condition", "body"))
    test, initial = _source(condition, condition.root), _source(caller, caller.inputs(loop)[0])
    if test.attribute("direction") != "LT" or {initial.opcode, body.root.opcode} != {"tuple"}:
        return None

    def first_value(index: int) -> int | None:
        return _constant(_source(caller, caller.inputs(initial)[index]))

    def next_value(index: int) -> Instruction:
        return _source(body, body.inputs(body.root)[index])

    def invariant(computation: Computation, value: Instruction) -> int | None:
        index = _carried_index(computation, value)
        if index is not None and _carried_index(body, next_value(index)) == index:
            return first_value(index)
        return _constant(value)

    counter, bound = (_source(condition, operand) for operand in condition.inputs(test))
    index = _carried_index(condition, counter)
    if index is None or next_value(index).opcode != "add":
        return None
    terms = [_source(body, operand) for operand in body.inputs(next_value(index))]
    steps = [invariant(body, term) for term in terms if _carried_index(body, term) != index]
    start, limit = first_value(index), invariant(condition, bound)
    if start is None or limit is None or len(steps) != 1 or not steps[0]:
        return None
    return len(range(start, limit, steps[0]))


def _source(computation: Computation, value: Instruction) -> Instruction:
    while value.opcode in _PASS_THROUGH:
        value = computation.inputs(value)[0]
    return value


def _constant(value: Instruction) -> int | None:
    is_integer = value.opcode == "constant" and value.arguments.lstrip("-").isdecimal()
    return int(value.arguments) if is_integer else None


def _carried_index(computation: Computation, value: Instruction) -> int | None:
    """The place of `value` in the loop's state, if it is read straight from there."""
    if value.opcode == "get-tuple-element" and computation.inputs(value)[0].opcode == "parameter":
        return int(value.attribute("index") or 0)
    return None
