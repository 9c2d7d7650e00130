"""The check before renting meets what a host would: only the bundle, its packages and `--env`."""

import contextlib
import json
import pathlib
import re
import sys
import tarfile
import tomllib

import pytest

from tests.hub_stand_in import serving
from tests.models.t5.tiny_checkpoints import make_tensors, write_checkpoint
from tests.pods.emulator import BUCKET, Emulator
from tests.pods.processes import ROOT, figures
from tests.pretrained.test_t5x import t5x_weights, write
from tpuframe.launch import bundle, packages, tpu_vm
from tpuframe.launch.local_files import find_local_files
from tpuframe.run import load_config

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="workers need flock and setsid")

SLICE = "tpu.tpu_version=v5e", "tpu.pod_topology=1x1"
VM = "--on=tpu-vm", "--zone=z", *SLICE
PAIRS = "data.train=pairs.jsonl", "data.input_length=8", "data.target_length=8"
FINETUNE = "finetune", *PAIRS, "data.tokenizer=bytes"


@pytest.fixture
def quick_check():
    """Takes the place of conftest's, so that the check has a process of its own."""


@pytest.fixture(autouse=True)
def pairs(cloud):
    pathlib.Path("pairs.jsonl").write_text('{"input": "ab", "target": "ba"}\n' * 8)


def bundled(*words):
    """The text files in the bundle of a config."""
    config = load_config(words[0], words[1:])
    local, path = find_local_files(config), pathlib.Path("bundle.tar.gz")
    extras = list(config.named_extras())
    bundle.write_bundle(path, config, local.files, [], extras=extras, rewritten=local.rewritten)
    with tarfile.open(path) as archive:
        return {x.name: archive.extractfile(x).read().decode(errors="replace") for x in archive}


@pytest.mark.slow
def test_a_fresh_worker_trains_with_a_tracker_from_a_local_t5x_checkpoint(
    launch, cloud, tmp_path, monkeypatch
):
    pytest.importorskip("mlflow")
    monkeypatch.setenv("STAND_IN_WORKERS", "1")
    monkeypatch.setenv("STAND_IN_FRESH", "1")
    monkeypatch.setattr(tpu_vm, "POLL_SECONDS", 2)
    write(tmp_path / "t5x/checkpoint_7", "zarr", t5x_weights())
    pathlib.Path("own_objective.py").write_text("from own_helper import Objective")
    pathlib.Path("own_helper.py").write_text("from tpuframe.objectives import Objective")
    objective = "data.objective=own_objective:Objective"
    words = f"model.pretrained={tmp_path}/t5x", objective, "train.steps=2"
    options = "tpu.simulate=true", "train.trackers=[mlflow]", "--watch", "--max-restarts=0"
    with contextlib.closing(Emulator()) as storage:
        for name, value in storage.environment.items():
            monkeypatch.setenv(name, value)
        messages = launch(*FINETUNE, *VM, *words, *options, f"run_dir=gs://{BUCKET}/run").err
    assert "left unchecked" not in messages and "--env MLFLOW_TRACKING_URI" in messages
    losses = figures(storage.read("run/metrics.jsonl").decode(), "loss")
    assert [step for step, _ in losses] == [1, 2] and storage.strays == []
    (run,) = cloud.runs()
    (tracked,) = run.glob("work/mlruns/*/*/metrics/loss")
    assert [float(line.split()[1]) for line in tracked.open()] == [loss for _, loss in losses]
    assert not any(run.glob("venv/lib/*/site-packages/pytest"))


@pytest.mark.exhaustive
def test_a_package_that_only_this_machine_has_is_missed(launch, cloud):
    pathlib.Path("needy.py").write_text("import psutil, iniconfig\nfrom optax import sgd")
    messages = launch("quickstart", *VM, "optimizer.name=needy:sgd", status=2).err
    assert "No module named" in messages and "--requirement" in messages
    assert "--no-check" in messages and cloud.calls("gcloud") == []


@pytest.mark.exhaustive
def test_a_requirement_and_an_include_mend_what_the_check_missed(launch):
    pathlib.Path("mine.py").write_text("import iniconfig\nopen('.rates')\nfrom optax import sgd")
    pathlib.Path(".rates").touch()
    words = "quickstart", *VM, "optimizer.name=mine:sgd", "--requirement=iniconfig", "--dry-run"
    assert "would not find .rates; send it with --include" in launch(*words, status=2).err
    assert "the data as `train` opens it" in launch(*words, "--include=.rates").err


@pytest.mark.exhaustive
@pytest.mark.parametrize("target", [VM, ("--on=gke", *SLICE, "run_dir=gs://b/r")])
def test_only_a_token_that_the_hosts_get_opens_a_gated_model(
    launch, cloud, tmp_path, monkeypatch, target
):
    stored = cloud.folder / ".cache/huggingface/token"
    stored.parent.mkdir(parents=True)
    stored.write_text("hf_of_the_laptop")
    monkeypatch.setenv("HF_TOKEN", "hf_of_the_laptop")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    words = *FINETUNE, *target, "model.pretrained=a/gated", "--dry-run"
    with serving(write_checkpoint(tmp_path / "m", make_tensors()), "hf_of_the_laptop") as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        assert "only with --env HF_TOKEN" in launch(*words, status=2).err
        assert "; the model; the fit" in launch(*words, "--env=HF_TOKEN").err


def test_the_extras_that_a_config_needs_are_installed_and_pinned():
    sparse = "model.backend=sparsecore", "tpu.experimental_features=true"
    lines = bundled("recommender", *sparse, "train.trackers=[wandb]")["requirements.txt"].split()
    assert lines[0].endswith(".whl[tpu,wandb,sparsecore]")
    pins = {line.partition("==")[0] for line in lines}
    assert "mlflow-skinny" not in pins and ("wandb" in pins) != bool(absent("wandb"))
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    in_image = re.search("ARG EXTRAS=(.*)", (ROOT / "Dockerfile").read_text())[1].split(",")
    assert set(in_image) == extras.keys() - {"dev", "plots"}


def absent(name):
    return name in packages.needed_by([name]).absent


def test_a_requirement_that_contradicts_a_pin_is_refused(launch, cloud):
    words = "quickstart", *VM, "--requirement=numpy<2"
    assert "this machine's numpy" in launch(*words, status=2).err and cloud.calls("gcloud") == []


def test_an_adapters_base_and_a_modules_imports_travel_and_secrets_stay(tmp_path):
    base = write_checkpoint(tmp_path / "base", make_tensors())
    files = {
        "adapter/adapter_config.json": json.dumps({"base_model_name_or_path": str(base)}),
        "adapter/.env": "KEY=secret",
        "own_rule.py": "from optax import sgd\ndef later():\n    import tools.text",
        "tools/text.py": "import own_rule, constants",
        "constants.py": "",
        "unused.py": "",
    }
    for name, text in files.items():
        pathlib.Path(name).parent.mkdir(exist_ok=True)
        pathlib.Path(name).write_text(text)
    found = bundled(*FINETUNE, "model.pretrained=adapter", "optimizer.name=own_rule:sgd")
    assert {name for name in files if f"work/{name}" not in found} == {"adapter/.env", "unused.py"}
    moved = json.loads(found["work/adapter/adapter_config.json"])["base_model_name_or_path"]
    assert f"work/{moved}/config.json" in found
