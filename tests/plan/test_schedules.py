import pytest

from tpuframe.plan.schedules import parse_schedule

SUMMARY = "Schedule analysis:\n\ttotal scheduled bundles:    20\n"
UTILIZATION = "== CAPACITY:\nMXU, VALU\n 4 2\n== UTILIZATION:\n1 2\n1 0\n"


def listing():
    """A grid loop from bundle 1, around a loop from bundle 3 to its branch's last delay slot, 9."""
    labels = {1: "LB", 3: "LB"}
    branches = {
        5: "sbr.rel (!%p40_p0) target = $region9",
        15: "sbr.rel (!%p7_p1) target = $region2",
    }
    return "".join(
        f"{i:#6x} {labels.get(i, '  ')}: > {{ {branches.get(i, '')} }}\n" for i in range(20)
    )


def loops(limit, predicate="p40"):
    return (
        "loop: start=0, step=1, limit=17\n"
        "%s6 = sphi 0, %s8 /* iteration index, stage = 0 */\n"
        "%p7 = scmp.ge.s32.totalorder %s6, 17 /* loop exit test */\n"
        f"loop: start=0, step=2, limit={limit}\n"
        f"%{predicate} = scmp.ge.s32.totalorder %s39, {limit} /* loop exit test */\n"
    )


def test_a_loop_is_weighted_by_its_trip_count():
    schedule = parse_schedule(SUMMARY, listing(), loops(10), UTILIZATION)
    assert (schedule.bundles, schedule.bundles_per_step) == (20, 13 + 5 * 7)
    assert schedule.unbounded_loops == 0
    assert schedule.utilization == {"MXU": 0.25, "VALU": 0.5}


@pytest.mark.parametrize("original", [loops("%s12"), loops(10, predicate="p99")])
def test_a_loop_whose_trip_count_cannot_be_read_is_reported(original):
    schedule = parse_schedule(SUMMARY, listing(), original, UTILIZATION)
    assert (schedule.bundles_per_step, schedule.unbounded_loops) == (20, 1)


@pytest.mark.parametrize("summary", ["", SUMMARY.replace("20", "21")])
def test_a_changed_format_is_refused(summary):
    with pytest.raises(ValueError, match="do not add up"):
        parse_schedule(summary, listing(), loops(10), UTILIZATION)
