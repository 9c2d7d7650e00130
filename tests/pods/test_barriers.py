"""A step that neither logs nor saves leaves the coordinator alone."""

import json

import numpy as np
import pytest

from tests.pods.barriers import STEPS, pairs
from tpuframe.launch.local import worker_settings

pytestmark = pytest.mark.slow


@pytest.mark.exhaustive
def test_plain_steps_on_four_hosts_pass_no_barrier(processes, tmp_path):
    words = ["x" * n for n in np.random.default_rng(0).geometric(0.1, 400).clip(1, 60)]
    (tmp_path / "text.txt").write_text("".join(f"{word} and {word}\n" for word in words))
    lines = (json.dumps({"input": word, "target": word}) + "\n" for word in words)
    (tmp_path / "pairs.jsonl").write_text("".join(lines))
    hosts = [
        processes.start(tmp_path, module="tests.pods.barriers", **settings)
        for settings in worker_settings(4)
    ]
    for host in hosts:
        host.ends_with(0)

    found = json.loads((tmp_path / "found.json").read_text())
    for kind in ("pretraining", "repacked", "own"):
        barriers = [count for count, _ in found[kind]]
        assert len(barriers) == STEPS
        assert barriers[0] > 0, "the start of a run passes some, so the count is not working"
        assert barriers[-2] == barriers[0], f"{kind} steps pass barriers: {barriers}"
    on_one_host = pairs(tmp_path)
    expected = [next(on_one_host)["target_ids"].sum() for _ in range(STEPS)]
    assert [total for _, total in found["repacked"]] == expected
