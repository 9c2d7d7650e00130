"""An unfinished job's output and notes, in version 1, go on where they stopped."""

import json
import pathlib
import shutil

from tpuframe.file_jobs.result_files import Position, open_results


def test_an_unfinished_output_resumes(tmp_path):
    shutil.copytree(pathlib.Path(__file__).with_name("v1_job"), tmp_path, dirs_exist_ok=True)
    with open_results(f"{tmp_path}/out.jsonl", {"command": "generate"}) as results:
        assert results.position == Position(2, 7)
        results.add([{"output": "c"}], Position(3, 9))
        results.complete()
    lines = (tmp_path / "out.jsonl").read_text().splitlines()
    assert [json.loads(line)["output"] for line in lines] == ["a", "b", "c"]
