import importlib
import io
import pathlib
import pydoc
import re
import subprocess
import sys
import tomllib
import zipfile

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

import tpuframe
from tpuframe.cli import COMMANDS, main
from tpuframe.launch.bundle import build_wheel

ROOT = pathlib.Path(__file__).parents[1]
LAZY = {"tpuframe": "Trainer", "tpuframe.data": "DataConfig", "tpuframe.kernels": "flash_attention"}


def python(program):
    return subprocess.check_output([sys.executable, "-c", program], text=True, env={})


def test_help_imports_nothing_heavy():
    program = f"""
import contextlib, sys
from tpuframe.cli import main
for command in [[], *([name] for name in {list(COMMANDS)})]:
    with contextlib.suppress(SystemExit):
        main([*command, "--help"])
print(sorted({{"jax", "numpy", "grain"}} & set(sys.modules)))
"""
    output = python(program)
    assert output.count("usage: tpuframe") == len(COMMANDS) + 1
    assert output.endswith("\n[]\n")


@pytest.mark.parametrize("package", LAZY)
def test_dir_and_help_show_the_lazy_names(package):
    module = importlib.import_module(package)
    page = pydoc.plain(pydoc.render_doc(module))
    assert LAZY[package] in module.__all__
    for name in module.__all__:
        assert name in dir(module) and re.search(rf"\b{name}[( ]", page), name


def test_the_stubs_that_lazy_names_load_from_reach_the_workers():
    files = zipfile.ZipFile(io.BytesIO(build_wheel()[1])).namelist()
    assert {f"{package.replace('.', '/')}/__init__.pyi" for package in LAZY} <= set(files)


def test_mypy_catches_a_misspelt_name(tmp_path):
    program = "".join(f"import {p}; {p}.{name}; {p}.{name}x\n" for p, name in LAZY.items())
    # The stubs alone, since following their imports into JAX takes a minute.
    for stub in ROOT.glob("tpuframe/**/*.pyi"):
        copy = tmp_path / stub.relative_to(ROOT)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_text(stub.read_text())
    flags = ["--no-site-packages", "--ignore-missing-imports", "-c", program]
    command = [sys.executable, "-m", "mypy", *flags]
    output = subprocess.run(command, cwd=tmp_path, env={}, capture_output=True, text=True).stdout
    assert re.findall(r'has no attribute "(\w+)"', output) == [f"{x}x" for x in LAZY.values()]


def test_the_version_is_that_of_the_distribution():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert tpuframe.__version__ == project["version"]


def test_importing_and_checking_a_config_start_no_backend_and_set_no_variable():
    program = """
import os
before = dict(os.environ)
import tpuframe
tpuframe.TPUConfig()
assert dict(os.environ) == before
import jax._src.xla_bridge as bridge
def refuse(): raise AssertionError("a backend was started")
bridge.backends = refuse
from tpuframe.cli import main
raise SystemExit(main("config t5_1_1_base tpu.tpu_version=v4 tpu.num_cores=8".split()))
"""
    config = yaml.safe_load(python(program))
    assert config["mesh"] == {"data": 4, "fsdp": 1, "tensor": 1, "rules": {}, "context": 1}
    assert (config["train"]["global_batch_size"], config["data"]["target_length"]) == (128, 114)


def test_a_misspelt_command_gets_a_suggestion(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["trian"])
    assert "Did you mean 'train'" in capsys.readouterr().err


def test_private_jax_is_in_one_file_that_a_single_host_does_without(tmp_path):
    sources = ROOT.glob("tpuframe/**/*.py")
    private = [
        file.name for file in sources if re.search(r"jax\._|(from|import) jaxlib", file.read_text())
    ]
    assert private == ["private_jax.py"]
    program = f"""
import os, sys
os.environ["JAX_PLATFORMS"] = "cpu"
sys.modules["tpuframe.parallel.private_jax"] = None
import numpy, optax, tpuframe
from flax import nnx
class Task:
    def build(self, rngs): return nnx.Linear(1, 1, rngs=rngs)
    def loss(self, model, batch, key): return tpuframe.Loss(model(batch).sum(), 1)
trainer = tpuframe.Trainer(Task(), optax.sgd(0.1), run_dir={str(tmp_path)!r})
print(len(list(trainer.steps([numpy.ones((2, 1), "float32")] * 2))))
"""
    assert python(program) == "2\n"


def test_ci_runs_the_lower_bound_of_every_dependency_and_each_has_an_upper_one():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = (ROOT / "requirements-oldest.lock").read_text().split()
    oldest = dict(line.split("==") for line in lines)
    for requirement in map(Requirement, project["dependencies"]):
        bounds = {bound.operator: bound.version for bound in requirement.specifier}
        lower = Version(bounds.get(">=") or bounds["=="]).release
        assert Version(oldest[canonicalize_name(requirement.name)]).release[: len(lower)] == lower
        assert requirement.name == "packaging" or bounds.keys() & {"<", "<=", "=="}, requirement
