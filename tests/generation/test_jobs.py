"""The engine of jobs over files, with a function in place of a model."""

import datetime
import json
import os
import signal

import numpy as np
import pyarrow.parquet as pq
import pytest

from tpuframe.errors import Preempted, UserError
from tpuframe.file_jobs import result_files
from tpuframe.file_jobs.job import FileJob

RECORDS = [{"id": n, "text": "é\u2028" * (n % 3), "late": n if n > 9 else None} for n in range(21)]
EXPECTED = [record | {"output": n * n} for n, record in enumerate(RECORDS)]


class Killed(BaseException):
    pass


def run(out, records=RECORDS, on_chunk=lambda first: None, **settings):
    """The first record of each chunk that was processed."""
    firsts = []

    def process(numbers, first):
        on_chunk(first)
        firsts.append(first)
        return [{"output": np.int64(n * n)} for n in numbers]

    pairs = ((record, n) for n, record in enumerate(records))
    FileJob(pairs, process, lambda: settings, batch_size=2).run(out and str(out))
    return firsts


def read(out):
    if out.suffix == ".parquet":
        return pq.read_table(out).to_pylist()
    return list(map(json.loads, out.read_text().splitlines()))


@pytest.fixture(params=["jsonl", "parquet"])
def out(request, tmp_path):
    return tmp_path / "new" / f"out.{request.param}"


def test_a_finished_job_is_left_as_it_is(out):
    assert run(out) == [0, 2, 4, 8, 16] and read(out) == EXPECTED
    written_at = out.stat().st_mtime_ns
    assert run(out) == [] and out.stat().st_mtime_ns == written_at
    assert sorted(os.listdir(out.parent)) == [f".{out.name}.job", out.name]
    out.unlink()
    assert run(out, beams=2) and read(out) == EXPECTED


@pytest.mark.parametrize("is_after", [False, True])
def test_a_kill_around_any_write_loses_at_most_a_chunk(out, monkeypatch, is_after):
    run(out)
    write = result_files.write_atomically
    for fatal in range(7):
        writes, broken = iter(range(99)), out.with_stem(f"broken{fatal}")

        def dying(*arguments, writes=writes, fatal=fatal):
            is_fatal = next(writes) == fatal
            if is_after or not is_fatal:
                write(*arguments)
            if is_fatal:
                raise Killed

        monkeypatch.setattr(result_files, "write_atomically", dying)
        try:
            run(broken)
        except Killed:
            assert len(run(broken)) <= 6 - fatal
        assert broken.read_bytes() == out.read_bytes()


def test_a_file_cut_at_any_byte_is_completed(tmp_path):
    run(out := tmp_path / "out.jsonl")
    whole = out.read_bytes()
    for size in range(0, len(whole), 97):
        os.truncate(out, size)
        run(out)
        assert out.read_bytes() == whole


def test_other_files_settings_and_records_are_refused_untouched(out):
    def stop(first):
        if first == 4:
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(Preempted):
        run(out, on_chunk=stop, beams=1)
    with pytest.raises(UserError, match="beams was 1 and is 4"):
        run(out, beams=4)
    with pytest.raises(UserError, match="other records than the first 4"):
        run(out, RECORDS[1:], beams=1)
    assert run(out, beams=1) == [4, 8, 16]
    for content in (b"mine\n", out.read_bytes() + b"mine\n", out.read_bytes()[:-2] + b"!\n"):
        out.write_bytes(content)
        with pytest.raises(UserError, match="has changed"):
            run(out, beams=1)
        assert out.read_bytes() == content
    with pytest.raises(UserError, match="not a job's output"):
        run(out.rename(out.with_stem("mine")))


def test_an_output_cannot_lie_among_its_inputs(tmp_path):
    for source in ("a", "a/*.jsonl", "**/*.jsonl", "*"):
        with pytest.raises(UserError, match="would be read"):
            result_files.check_unused(f"{tmp_path}/a/out.jsonl", f"{tmp_path}/{source}")
    for source in ("b", "*.jsonl", "a/*.csv", "a/in.jsonl"):
        result_files.check_unused(f"{tmp_path}/a/out.jsonl", f"{tmp_path}/{source}")


def test_two_jobs_cannot_share_a_file(out):
    with pytest.raises(UserError, match="another job"):
        run(out, on_chunk=lambda first: run(out))


def test_own_fields_survive_whatever_their_name_and_type(capsys):
    run(None, [{"output": "mine", "day": datetime.date(2020, 1, 2), "raw": b"\xff", "x": np.nan}])
    expected = {"original_output": "mine", "day": "2020-01-02", "raw": "/w==", "x": None}
    assert json.loads(capsys.readouterr().out) == expected | {"output": 0}


def test_no_records_and_unfit_outputs(tmp_path, out):
    assert run(out, []) == [] and read(out) == []
    with pytest.raises(UserError, match="values of 'id'"):
        run(tmp_path / "mixed.parquet", [{"id": 1}, {"id": 2}, {"id": "three"}])
    for name, message in ((tmp_path, "is a folder"), (tmp_path / "a.csv", r"use \.jsonl")):
        with pytest.raises(UserError, match=message):
            run(name)
