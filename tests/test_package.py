import subprocess
import sys

import pytest
import yaml

from tpuframe.cli import COMMANDS, main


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
    assert config["mesh"] == {"data": 4, "fsdp": 1, "tensor": 1}
    assert (config["train"]["global_batch_size"], config["data"]["target_length"]) == (128, 114)


def test_a_misspelt_command_gets_a_suggestion(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["trian"])
    assert "Did you mean 'train'" in capsys.readouterr().err
