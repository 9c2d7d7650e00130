"""Each objective gives the batches, and without dropout the losses, that the release gave."""

import json
import pathlib

import pytest

from tests.released import results

RELEASED = json.loads(pathlib.Path(__file__).with_name("results-047b8f5.json").read_text())


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("case", results.CASES)
def test_the_batches_are_the_released_ones(case):
    assert results.batch_digests(results.case_config(case)) == RELEASED[case]["batches"]


@pytest.mark.slow
@pytest.mark.parametrize("case", results.CASES)
def test_the_losses_are_the_released_ones(case):
    found = results.losses(results.case_config(case))
    assert found == pytest.approx(RELEASED[case]["losses"], rel=1e-4)
