import json

import jax
import pytest

from tests.pods.processes import Processes, child_environment
from tpuframe import cli
from tpuframe.doctor import machine_checks
from tpuframe.kernels.flash import api

ONE = "tpu.simulate=true", "tpu.num_cores=1"


@pytest.fixture
def doctor(capfd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*words, kernels=()):
        monkeypatch.setattr(machine_checks, "KERNELS", kernels)
        status = cli.main(["doctor", *words, "--json"])
        report = json.loads(capfd.readouterr().out)
        assert status == (0 if report["ok"] else 1)
        return {check["name"]: check for check in report["checks"]}

    return run


def failed(checks):
    return [name for name, check in checks.items() if not check["ok"]]


def test_a_sound_machine_and_config_pass_and_nothing_is_left(doctor, tmp_path):
    checks = doctor("quickstart", "tpu.simulate=true", "tpu.tpu_version=v5e", "tpu.num_cores=4")
    assert {check["result"] for check in checks.values()} == {"ok"}, checks
    assert {"versions", "collectives", "storage", "checkpoint", "data", "fit"} <= checks.keys()
    assert list(tmp_path.iterdir()) == []


def test_a_wrong_kernel_fails(doctor, monkeypatch):
    sound = api.backward
    monkeypatch.setattr(api, "backward", lambda *x: jax.tree.map(lambda g: 1.02 * g, sound(*x)))
    api._attend_on_mesh.clear_cache()
    try:
        checks = doctor(*ONE, kernels=("flash_attention", "scaled_masked_softmax"))
    finally:
        api._attend_on_mesh.clear_cache()
    assert failed(checks) == ["kernel flash_attention"]
    assert "model.spec=local" in checks["kernel flash_attention"]["detail"]


def test_one_failure_hides_no_other(doctor, tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "a.jsonl").write_text('{"body": "words"}\n')
    words = "tpu.tpu_version=v2", "model.preset=t5-1.1-xxl", "data.train=a.jsonl"
    checks = doctor("quickstart", *words, "run_dir=file/run")
    assert {"devices", "storage", "data", "fit"} <= set(failed(checks))
    assert "Set run_dir" in checks["storage"]["remedy"]
    assert (checks["collectives"]["result"], checks["checkpoint"]["result"]) == ("ok", "skipped")


def test_a_version_out_of_bounds_is_named(monkeypatch):
    real = machine_checks._version
    monkeypatch.setattr(machine_checks, "_version", lambda n: "0.1" if n == "flax" else real(n))
    with pytest.raises(RuntimeError, match=r"flax\S+ is needed, and 0.1 is installed"):
        machine_checks.check_versions()


@pytest.mark.exhaustive
def test_on_a_pod(tmp_path):
    processes = Processes(tmp_path, child_environment(tmp_path))
    try:
        words = "launch", "doctor", "quickstart", "--on=local", f"run_dir={tmp_path}/run"
        output = processes.start(*words).ends_with(0).output
    finally:
        processes.close()
    assert output.count("No check failed") == 1 and "2 host(s) write and read" in output
    assert output.count("ok      kernel") == len(machine_checks.KERNELS)
