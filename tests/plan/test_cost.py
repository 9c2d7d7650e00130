"""The estimate of small modules, written in the forms that the TPU compiler prints."""

import math

import pytest

from tpuframe.parallel.chips import CHIPS
from tpuframe.plan import estimate, hlo, profile

V5E_BYTES_A_CYCLE = 546
X = "f32[8,128]{1,0:T(8,128)}"
X_BYTES = 8 * 128 * 4


def computation(name, *lines):
    *body, root = lines
    head = f"ENTRY %{name}" if name == "main" else f"%{name}"
    return "\n  ".join([f"{head} () -> () {{", *body, f"ROOT {root}"]) + "\n}\n\n"


def timed(name, cycles, scope="add", calls="square"):
    config = f'{{"window_config":{{"estimated_cycles":"{cycles}"}}}}'
    return (
        f"%{name} = {X} fusion(%x), kind=kLoop, calls=%{calls}, "
        f'metadata={{op_name="jit(step)/{scope}"}}, backend_config={config}'
    )


PARAMETER = f"%x = {X} parameter(0)"
SQUARE = computation("square", PARAMETER, f"%y = {X} multiply(%x, %x)")


def cost(*lines, callees=""):
    return estimate(SQUARE + callees + computation("main", PARAMETER, *lines), CHIPS["v5e"])


def loop(name, start, limit, step, *body):
    """The computations of a loop, and the instructions that run it."""
    state = ["%p = (s32[], s32[]) parameter(0)", "%i = s32[] get-tuple-element(%p), index=0"]
    state += ["%n = s32[] get-tuple-element(%p), index=1"]
    callees = computation(f"{name}.cond", *state, "%lt = pred[] compare(%i, %n), direction=LT")
    callees += computation(
        f"{name}.body",
        *state,
        f"%x = {X} constant(0)",
        *body,
        f"%step = s32[] constant({step})",
        "%next = s32[] add(%i, %step)",
        "%t = (s32[], s32[]) tuple(%next, %n)",
    )
    return callees, [
        f"%start = s32[] constant({start})",
        "%copied = s32[] copy(%start)",
        f"%limit = s32[] {limit}",
        "%init = (s32[], s32[]) tuple(%copied, %limit)",
        f"%{name} = (s32[], s32[]) while(%init), condition=%{name}.cond, body=%{name}.body",
    ]


def test_nested_loops_multiply_cycles_and_collectives():
    reduce = f"%sum = {X} all-reduce(%x), to_apply=%square"
    inner_callees, inner = loop("inner", 2, "constant(9)", 3, timed("a", 100), reduce)
    outer_callees, outer = loop("outer", 0, "constant(5)", 1, timed("b", 7), *inner)
    found = cost(*outer, callees=inner_callees + outer_callees)
    assert found.cycles["xla"] == 5 * (7 + 3 * 100)
    assert found.collective_bytes == 5 * 3 * 2 * X_BYTES
    assert not found.warnings


def test_a_loop_of_unknown_length_is_named():
    callees, lines = loop("search", 0, "parameter(1)", 1, timed("a", 100))
    found = cost(*lines, callees=callees)
    assert found.cycles["xla"] == 100
    assert "search has no fixed trip count" in found.warnings[0]


def test_a_conditional_costs_its_costlier_branch():
    callees = "".join(computation(f"b{n}", PARAMETER, timed("f", n)) for n in (30, 50, 40))
    choice = f"%c = {X} conditional(%x, %x, %x, %x), branch_computations={{%b30, %b50, %b40}}"
    assert cost(choice, callees=callees).cycles["total"] == 50


def test_operations_without_an_estimate_cost_their_padded_bytes():
    found = cost(
        timed("unknown", 2**63 - 1),
        "%narrow = bf16[3,100]{0,1:T(8,128)(2,1)} bitcast(%x)",
        "%sorted = bf16[3,100]{0,1:T(8,128)(2,1)} sort(%narrow), dimensions={0}",
    )
    sizes = (2 * X_BYTES, 2 * 128 * 104 * 2)
    expected = sum(math.ceil(size / V5E_BYTES_A_CYCLE) for size in sizes)
    assert found.cycles == {"xla": 0, "kernels": 0, "unestimated": expected, "total": expected}


def test_a_matmul_costed_by_its_bytes_is_called_a_lower_bound():
    (warning,) = cost(f"%m = {X} convolution(%x, %x)").warnings
    assert "lower bound" in warning


def test_prefetches_are_reported_apart():
    found = cost(f"%s = ({X}, {X}, u32[]) copy-start(%x)", f"%d = {X} copy-done(%s)")
    assert (found.cycles["total"], found.background_bytes) == (0, X_BYTES)


FULL = "f32[32,128]{1,0:T(8,128)}"
GATHER = f"%g = {FULL} all-gather(%x), dimensions={{0}}"
FUSED_GATHER = GATHER + ', backend_config={"async_collective_fusion_config":{}}'
BETWEEN_SLICES = (
    'frontend_attributes={_xla_host_transfer_rendezvous="r",'
    '_xla_megascale_transfer_type="ALL_REDUCE"}'
)
COLLECTIVE_CALLEES = "".join(
    [
        *(
            computation(
                f"fused_{stage}",
                PARAMETER,
                FUSED_GATHER,
                f'%c = {FULL} custom-call(%g), custom_call_target="AsyncCollective{stage}"',
            )
            for stage in ("Start", "Done")
        ),
        computation("async_collective_fusion.1", PARAMETER, FUSED_GATHER),
        computation("all-reduce-scatter.1", PARAMETER, f"%r = {X} all-reduce(%x)"),
        computation("offloaded", PARAMETER, GATHER),
    ]
)


@pytest.mark.parametrize(
    ("lines", "kind", "multiple"),
    [
        ([GATHER], "all-gather", 4),
        ([f"%r = ({X}, {X}) all-reduce(%x, %x)"], "all-reduce", 4),
        (["%r = f32[2,128]{1,0} reduce-scatter(%x)"], "reduce-scatter", 1),
        (["%r = f32[2,128]{1,0} fusion(%x), calls=%all-reduce-scatter.1"], "reduce-scatter", 1),
        (
            [f"%s = ({X}, {FULL}) all-gather-start(%x)", f"%d = {FULL} all-gather-done(%s)"],
            "all-gather",
            4,
        ),
        (
            [
                f"%s = ({X}, {X}, u32[], u32[]) collective-permute-start(%x)",
                f"%d = {X} collective-permute-done(%s)",
            ],
            "collective-permute",
            1,
        ),
        (
            [
                f"%{name} = {FULL} fusion(%x), kind=kCustom, calls=%{name}"
                for name in ("fused_Start", "async_collective_fusion.1", "fused_Done")
            ],
            "all-gather",
            4,
        ),
        (
            [
                "%s = () custom-call-start(), called_computations={%offloaded}",
                f"%u = ({X}, {FULL}) custom-call-update(%s, %x)",
                f"%d = {FULL} custom-call-done(%u)",
            ],
            "all-gather",
            4,
        ),
        (
            [
                f"%{op} = ({X}, u32[], token[]) {op}(%x), {BETWEEN_SLICES}"
                for op in ("send", "recv")
            ],
            "all-reduce",
            2,
        ),
    ],
)
def test_each_form_of_collective_counts_once_and_takes_no_cycles(lines, kind, multiple):
    found = cost(*lines, callees=COLLECTIVE_CALLEES)
    assert found.collective_bytes_by_kind == {kind: multiple * X_BYTES}
    assert found.cycles["total"] == 0


def test_arithmetic_fused_with_a_collective_is_not_free():
    mixed = computation("mixed", PARAMETER, f"%y = {X} tanh(%x)", f"%r = {X} all-reduce(%y)")
    found = cost(f"%f = {X} fusion(%x), calls=%mixed", callees=mixed)
    assert found.collective_bytes == 2 * X_BYTES
    assert found.cycles["unestimated"] == math.ceil(2 * X_BYTES / V5E_BYTES_A_CYCLE)


def test_collective_time_is_given_hidden_and_exposed():
    found = cost(timed("a", 1500), GATHER)
    gather_seconds = 4 * X_BYTES / 90e9
    assert found.seconds_hidden == pytest.approx(1e-6)
    assert found.seconds_exposed == pytest.approx(1e-6 + gather_seconds)


def test_cycles_go_to_the_innermost_scope_or_the_fused_matmul():
    matmul = f'%m = {X} convolution(%x, %x), metadata={{op_name="transpose(jvp(mlp))/dot_general"}}'
    found = cost(
        timed("a", 1, "jvp(encoder)/mlp/norm/mul"),
        timed("b", 20, "optimizer/add", calls="update"),
        timed("c", 300, "normalise"),
        callees=computation("update", PARAMETER, matmul),
    )
    assert found.cycles_by(lambda op: op.part) == {"other": 300, "mlp": 20, "norm": 1}
    assert "jit(step)/normalise" in profile(found)


def test_an_instruction_may_span_lines():
    line = f'%k = {X} negate(%x), frontend_attributes={{kernel_metadata={{\n"a":"b"\n}}}}, id=3'
    assert hlo.parse(computation("main", PARAMETER, line)).entry.root.attribute("id") == "3"


@pytest.mark.parametrize("text", ["", computation("main", "%x is not an instruction")])
def test_unknown_syntax_is_refused(text):
    with pytest.raises(ValueError, match="HLO"):
        hlo.parse(text)


def test_a_computation_may_end_with_its_execution_thread():
    other = computation("on_sparsecore", PARAMETER, "%a = f32[] negate(%x)")
    other = other.replace("\n}\n", '\n}, execution_thread="sparsecore"\n')
    module = hlo.parse(other + computation("main", PARAMETER, "%b = f32[] abs(%x)"))
    assert list(module.computations["on_sparsecore"].instructions) == ["x", "a"]
