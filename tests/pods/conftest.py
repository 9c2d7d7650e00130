import contextlib

import pytest

from tests.pods.processes import TOY, Processes, child_environment


@pytest.fixture(scope="session")
def environment(tmp_path_factory):
    return child_environment(tmp_path_factory.mktemp("bytecode"))


@pytest.fixture
def processes(tmp_path, environment):
    with contextlib.closing(Processes(tmp_path, environment)) as started:
        yield started


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory, environment):
    """The run directory and the weights of the toy task on two processes, with no fault."""
    folder = tmp_path_factory.mktemp("unbroken")
    words = [f"run_dir={folder / 'run'}", "--max-restarts=0"]
    for name, count in (("five", 5), ("one", 1)):
        (folder / f"{name}.jsonl").write_text('{"input": "a", "target": "b"}\n' * count)
        words.append(f"task_args.held_out.{name}={folder}/{name}.jsonl")
    with contextlib.closing(Processes(folder, environment)) as processes:
        run = processes.launch(TOY, 2, *words)
        return folder / "run", run.ends_with(0).weights
