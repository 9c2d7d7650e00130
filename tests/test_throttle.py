import types

import pytest

from tpuframe import throttle


@pytest.mark.parametrize(("at_once", "expected"), [(False, [6, 12]), (True, [0, 6, 12])])
def test_a_line_is_due_once_in_five_seconds(at_once, expected, monkeypatch):
    clock = types.SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(throttle, "time", clock)
    pace, due = throttle.Throttle(at_once=at_once), []
    for clock.now in range(0, 17, 2):
        due += [clock.now] * pace.is_due()
    assert due == expected
    assert pace.per_second(80) == 5
