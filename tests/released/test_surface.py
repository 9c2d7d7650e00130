"""What a release offered is still offered. Each release wrote its own record, with surface.py."""

import json
import pathlib

import pytest

from tests.released import surface
from tpuframe.errors import ConfigError, DataError, RunError, UserError
from tpuframe.run import load_config

ROOT = pathlib.Path(__file__).parents[2]
RELEASES = {
    file.stem.removeprefix("surface-"): json.loads(file.read_text())
    for file in sorted(pathlib.Path(__file__).parent.glob("surface-*.json"))
}


def in_any_release(entries):
    return sorted({entry for release in RELEASES.values() for entry in entries(release)})


def by_release(section):
    return [(commit, name) for commit, release in RELEASES.items() for name in release[section]]


def accepts_the_same_calls(released, current):
    """Positional parameters keep their places, the others stay, and new ones are optional."""
    old, new = ([p for p in x if p.startswith("POSITIONAL")] for x in (released, current))
    added = set(current) - set(released)
    return (
        new[: len(old)] == old
        and set(released) <= set(current)
        and all("=" in parameter or parameter.startswith("VAR") for parameter in added)
        and (new == old or not any(p.startswith("VAR_POSITIONAL") for p in released))
    )


@pytest.mark.parametrize(
    ("current", "expected"),
    [
        (lambda a, b=1, *, c=2: 0, True),
        (lambda a, b=1, d=3, *, e=4, c=2: 0, True),
        (lambda a, d=3, b=1, *, c=2: 0, False),
        (lambda a, b=5, *, c=2: 0, False),
        (lambda x, b=1, *, c=2: 0, False),
        (lambda a, *, b=1, c=2: 0, False),
        (lambda a, b=1, *, c=2, d: 0, False),
        (lambda a, b=1: 0, False),
    ],
)
def test_only_optional_additions_pass(current, expected):
    current.__module__ = "tpuframe"
    released = ["POSITIONAL_OR_KEYWORD a", "POSITIONAL_OR_KEYWORD b=1", "KEYWORD_ONLY c=2"]
    assert accepts_the_same_calls(released, surface.parameters(current)) == expected


@pytest.mark.parametrize("module", in_any_release(lambda r: (x.split(":")[0] for x in r["names"])))
def test_names_keep_their_parameters(module):
    for commit, path in by_release("names"):
        if path.startswith(f"{module}:"):
            released, current = RELEASES[commit]["names"][path], surface.describe(path)
            assert released is None or accepts_the_same_calls(released, current or []), path


def test_errors_keep_their_bases():
    assert issubclass(ConfigError, UserError) and issubclass(DataError, UserError)
    assert issubclass(UserError, ValueError) and issubclass(RunError, RuntimeError)


@pytest.mark.parametrize(("commit", "command"), by_release("commands"))
def test_commands_keep_their_arguments(commit, command):
    released, current = RELEASES[commit]["commands"][command], surface.arguments(command)
    for name, old in released.items():
        new = current[name]
        assert new["nargs"] == old["nargs"] or (old["nargs"], new["nargs"]) == (None, "?"), name
        assert not new["choices"] or set(old["choices"] or [None]) <= set(new["choices"]), name
    assert all(released[name]["required"] for name, new in current.items() if new["required"])


@pytest.mark.parametrize(("commit", "name"), by_release("keys"))
def test_configs_keep_their_keys(commit, name, monkeypatch):
    monkeypatch.chdir(ROOT)
    assert set(RELEASES[commit]["keys"][name]) - set(surface.config_keys(name)) == set()


@pytest.mark.parametrize("name", in_any_release(lambda r: r["configs"]["configs"]))
def test_bundled_configs_keep_their_names(name):
    given = ["model.pretrained=source"] if name == "finetune" else []
    assert load_config(name, [*given, "data.train=train.jsonl"]).run_dir == f"runs/{name}"


@pytest.mark.parametrize("name", in_any_release(lambda r: r["configs"]["tpu"]))
def test_bundled_slices_keep_their_names(name, tmp_path):
    (tmp_path / "run.yaml").write_text(f"extends: [t5_1_1_base, tpu/{name}]")
    assert load_config(tmp_path / "run.yaml").tpu.tpu_version == name.split("-")[0]
