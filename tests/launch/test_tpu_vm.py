"""The tpu-vm route against a stand-in gcloud. A shell script plays the trainer, but in the last."""

import contextlib
import importlib.metadata
import io
import os
import pathlib
import shlex
import shutil
import subprocess
import sys
import threading
import zipfile

import pytest

from tests.pods import toy
from tests.pods.emulator import BUCKET, Emulator
from tests.pods.processes import TOY, child_environment, faults, figures, wait_until
from tpuframe.launch import bundle, tpu_vm
from tpuframe.run import load_config

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="workers need flock and setsid")

TWO_HOSTS = "tpu.tpu_version=v4", "tpu.num_cores=16"
CHECKED = "quickstart", "--on=tpu-vm", "--zone=z", "--name=n", "run_dir=gs://b/r", *TWO_HOSTS
RUN = *CHECKED, "--no-check"
HOSTILE = 'it\'s "$HOME" $(touch x) `id`; \\ \n&'


def config_on(run):
    """The config that the trainer of `record_arguments` was started with."""
    wait_until((run / "status").exists, seconds=30)
    _, config, *overrides = (run / "arguments").read_text().split("\0")[:-1]
    return load_config(run / "work" / config, overrides)


RECORD_ARGUMENTS = 'printf "%s\\0" "$@" > ../arguments'


@pytest.mark.parametrize(
    ("words", "start", "flags"),
    [
        ((), "compute tpus tpu-vm", "--accelerator-type=v4-16 --version=tpu-ubuntu2204-base"),
        (
            ("tpu.tpu_version=v5e", "--queued", "--spot", "--service-account=a", "--project=p"),
            "compute tpus queued-resources",
            "--accelerator-type=v5litepod-16 --node-id=n --runtime-version=v2-alpha-tpuv5-lite "
            "--spot --service-account=a --project=p",
        ),
        (("tpu.num_slices=2",), "compute tpus queued-resources", "--node-count=2"),
        (
            ("tpu.tpu_version=v5p", "tpu.num_cores=null", "tpu.pod_topology=4x4x16"),
            "compute tpus tpu-vm",
            "--type=v5p --topology=4x4x16",
        ),
    ],
)
def test_a_dry_run_prints_commands_that_reach_every_worker(launch, cloud, words, start, flags):
    create, *others = launch(*RUN, *words, "--dry-run").out.splitlines()
    assert create.startswith(f"gcloud alpha {start} create n ")
    assert {*flags.split(), "--autocheckpoint-enabled"} <= set(create.split())
    assert [shlex.split(line)[4] for line in others] == ["scp", "ssh", "ssh"]
    assert all("--worker=all" in line for line in others)
    assert all(("--node=all" in line) == ("queued" in start) for line in others)
    assert cloud.calls("gcloud") == []


def test_the_printed_commands_work_in_a_shell_and_keep_values_as_text(launch, cloud, trainer):
    trainer(RECORD_ARGUMENTS)
    script = launch(*RUN, f"data.prefix={HOSTILE}", f"run_dir=gs://b/{HOSTILE}", "--dry-run").out
    bundle.write_bundle(pathlib.Path("n.tar.gz"), load_config("quickstart"), {}, [])
    subprocess.run(["sh", "-ec", script], check=True)
    assert len(cloud.runs()) == 2
    for config in map(config_on, cloud.runs()):
        assert (config.data.prefix, config.run_dir) == (HOSTILE, f"gs://b/{HOSTILE}")


def test_local_files_are_shipped(launch, cloud, trainer, tmp_path):
    trainer(RECORD_ARGUMENTS)
    os.mkdir("corpus")
    for name in ("corpus/a.txt", "corpus/b.md", "../held out.txt", "notes.txt"):
        pathlib.Path(name).write_text(name)
    data = "data.train=corpus/*.txt", f"data.eval=[{{path: {tmp_path}/held*.txt}}]"
    launch(*RUN, *data, "--include=notes.txt", "--requirement=extra==1")
    run = cloud.runs()[1]
    config, work = config_on(run).data, run / "work"
    assert [file.read_text() for file in work.glob(config.train)] == ["corpus/a.txt"]
    assert [file.read_text() for file in work.glob(config.eval[0].path)] == ["../held out.txt"]
    assert (work / "notes.txt").exists() and not (work / "corpus/b.md").exists()
    requirements = (run / "requirements.txt").read_text().split()
    assert "extra==1" in requirements
    for name in ("flax", "jaxlib", "ml-dtypes", "aiohttp"):  # Direct, and at each depth below.
        assert f"{name}=={importlib.metadata.version(name)}" in requirements
    assert not any(line.startswith("pytest") for line in requirements)


@pytest.mark.parametrize("route", [(), ("--queued",)])
def test_status_logs_stop_and_delete(launch, cloud, trainer, route):
    trainer("trap 'echo saved; exit 143' TERM; echo training; while :; do sleep 0.1; done")
    assert launch(*RUN, *route, "--status").out == "n: does not exist\n"
    launch(*RUN, *route)
    assert launch(*RUN, *route, "--status").out.count(": running") == 2
    assert "running already" in launch(*RUN, *route, status=2).err
    launch(*RUN, *route, "--stop")
    assert launch(*RUN, *route, "--status").out.count(": stopped") == 2
    assert launch(*RUN, *route, "--logs").out.count("] saved") == 2
    launch(*RUN, *route, "--delete")
    assert cloud.runs() == []


@pytest.mark.parametrize(
    ("exit_status", "status", "starts", "message"),
    [(0, 0, 1, "billed"), (2, 2, 1, "refused its config"), (1, 1, 2, "giving up after 1 restart")],
)
def test_the_watch_restarts_up_to_a_limit(
    launch, cloud, trainer, exit_status, status, starts, message
):
    trainer(f"echo started; exit {exit_status}")
    assert message in launch(*RUN, "--watch", "--max-restarts=1", status=status).err
    assert (cloud.runs()[0] / "log").read_text() == "started\n" * starts


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("run_dir=runs/here",), "2 hosts share no disk"),
        (("tpu.tpu_version=v7x",), "use --on gke"),
        (("data.train=absent/*.txt",), "no file here matches"),
        (("data.train=null",), "data.train: is not set"),
        (("tpu.num_cores=8", "run_dir=gs:/b/r"), "is not in a bucket"),
        (("--zone=us-east5",), "is a region"),
        (("--include=../up",), "--include"),
        (("--max-restarts=1",), "needs --watch"),
        (("--label=Team=a,b",), "lower-case letters"),
        (("--label=a=1", "--label=a=2"), "given twice"),
        (("--gcloud-flag=--zone=y",), "use --zone"),
        (("--gcloud-flag=reserved",), "expected --NAME"),
        (("--env=NOT_EXPORTED",), "NOT_EXPORTED is not set"),
        (("--node-selector=a=b",), "is for --on gke"),
        (("tpu.num_cores=8", "run_dir=here", "--delete-when-done"), "deletes the slice's disk"),
    ],
)
def test_refusals_come_before_anything_is_created(launch, cloud, words, message):
    assert message in launch(*CHECKED, *words, status=2).err
    assert cloud.calls("gcloud") == []


def test_a_run_on_the_slices_own_disk_is_warned_of(launch):
    words = *RUN, "tpu.num_cores=8", "--dry-run"
    assert "copy it off" in launch(*words, "run_dir=runs/here").err
    assert "copy it off" not in launch(*words).err


def test_the_workers_find_a_family_of_the_users_own(launch, cloud, trainer, tmp_path, monkeypatch):
    package = tmp_path / "site" / "mine-1.dist-info"
    package.mkdir(parents=True)
    (package / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (package / "entry_points.txt").write_text("[tpuframe.families]\nmine = my_family:FAMILY\n")
    (package.parent / "my_family.py").write_text("FAMILY = 'found'")
    monkeypatch.syspath_prepend(package.parent)
    entry = "importlib.metadata.entry_points(group='tpuframe.families')['mine']"
    code = f"import importlib.metadata; print({entry}.load())"
    trainer(shlex.join([sys.executable, "-P", "-c", code]))
    launch(*RUN, "--watch", "--max-restarts=0")
    assert [(run / "log").read_text() for run in cloud.runs()] == ["found\n"] * 2


def test_gcloud_flags_reach_the_commands_that_take_them(launch, cloud, trainer):
    trainer("true")
    own = "--reserved", "--network=net", "--internal-ips", "--version=mine"
    launch(*RUN, *(word for flag in own for word in ("--gcloud-flag", flag)), "--label=team=ml")
    (create,) = (call for call in cloud.calls("gcloud") if "create" in call)
    assert {*own, "--labels=team=ml"} <= set(create)
    assert sum(word.startswith("--version") for word in create) == 1
    for call in cloud.calls("gcloud"):
        assert ("--internal-ip" in call) == (call[3] in ("ssh", "scp"))
    assert launch(*RUN, "--gcloud-flag=--tunnel-through-iap", "--status").out.count("worker") == 2
    printed = launch(*RUN, "--gcloud-flag=--no-autocheckpoint-enabled", "--dry-run").out
    assert " --autocheckpoint-enabled" not in printed


def test_secrets_reach_the_workers_and_appear_nowhere(launch, cloud, trainer, monkeypatch):
    trainer('printf %s "$HF_TOKEN|$MY_API_KEY|$GREETING" > ../seen; echo "using $MY_API_KEY"')
    token = f"hf_secret {HOSTILE}"
    words = *RUN, "--env=HF_TOKEN", "--env=MY_API_KEY=key_secret", f"--env=GREETING={HOSTILE}"
    monkeypatch.setenv("HF_TOKEN", token)
    monkeypatch.setenv("STAND_IN_HIDES", "HF_TOKEN")
    shown = [*launch(*words, "--dry-run"), *launch(*words, "--watch")]
    monkeypatch.delenv("HF_TOKEN")
    shown += launch(*words, "--logs")
    for run in cloud.runs():
        assert (run / "seen").read_text() == f"{token}|key_secret|{HOSTILE}"
        assert (run / bundle.SECRETS).stat().st_mode & 0o077 == 0
    assert "using <MY_API_KEY>" in shown[-2]
    assert "_secret" not in "".join(shown) + (cloud.folder / "calls.jsonl").read_text()
    assert list(cloud.folder.glob("workers/*/*.tar.gz")) == []


@pytest.mark.parametrize(("exit_status", "shown"), [(0, "deleting n"), (2, "last words")])
def test_the_slice_is_given_back_however_the_run_ends(launch, cloud, trainer, exit_status, shown):
    trainer(f"echo last words; exit {exit_status}")
    assert shown in "".join(launch(*RUN, "--delete-when-done", status=exit_status))
    assert not (cloud.folder / "state").exists()


@pytest.mark.parametrize(("command", "message"), [("uname", "only 1 of"), ("nohup", "skipped 1")])
def test_a_host_that_gcloud_skips_is_noticed(launch, cloud, trainer, monkeypatch, command, message):
    trainer("exec sleep 60")
    monkeypatch.setenv("STAND_IN_SKIPS", command)
    monkeypatch.setattr(tpu_vm, "_ROLL_CALLS", 2)
    messages = launch(*RUN, "--queued", status=1).err
    assert message in messages and "n is billed until you add --delete" in messages
    monkeypatch.delenv("STAND_IN_SKIPS")
    assert "running" not in launch(*RUN, "--queued", "--status").out


@pytest.mark.skipif(not shutil.which("ssh-keygen"), reason="ssh-keygen is not installed")
def test_the_ssh_key_is_made_usable_or_refused_first(launch, cloud, trainer):
    trainer("true")
    key = cloud.folder / "locked"
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-a1", "-N", "phrase", "-f", key])
    assert "ssh-agent" in launch(*RUN, f"--gcloud-flag=--ssh-key-file={key}", status=2).err
    assert cloud.calls("gcloud") == []
    (cloud.folder / "agent").write_text("")
    assert "started n on 2 host(s)" in launch(*RUN).err


def test_a_grain_source_ships_its_module(launch, cloud, trainer):
    trainer(RECORD_ARGUMENTS)
    pathlib.Path("own_source.py").write_text("rows = [{'text': 'one'}]")
    assert (
        "own_source has no 'r'" in launch(*CHECKED, "data.train=grain:own_source:r", status=2).err
    )
    launch(*CHECKED, "data.train=grain:own_source:rows")
    assert config_on(cloud.runs()[0]).data.train == "grain:own_source:rows"
    assert (cloud.runs()[0] / "work/own_source.py").exists()


def test_large_files_are_refused(launch, monkeypatch):
    monkeypatch.setattr(bundle, "MAX_BYTES", 3)
    pathlib.Path("big.txt").write_text("four")
    assert "copy them to gs://" in launch(*RUN, "data.train=big.txt", status=2).err


@pytest.mark.slow
def test_an_installed_wheel_ships_what_a_checkout_does(tmp_path):
    shipped = zipfile.ZipFile(io.BytesIO(bundle.build_wheel()[1]))
    shipped.extractall(tmp_path / "site")
    program = (
        "from tpuframe.launch import bundle; print(bundle.__file__); "
        "open('again.whl', 'wb').write(bundle.build_wheel()[1])"
    )
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    location = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert location.startswith(str(tmp_path / "site"))
    assert sorted(zipfile.ZipFile("again.whl").namelist()) == sorted(shipped.namelist())
    assert "tpuframe/bundled_configs/quickstart.yaml" in shipped.namelist()


@pytest.mark.exhaustive
def test_a_preempted_spot_slice_is_replaced_and_resumes(launch, cloud, tmp_path, monkeypatch):
    monkeypatch.setattr(tpu_vm, "POLL_SECONDS", 2)
    shutil.copy(toy.__file__, "own_task.py")
    with contextlib.closing(Emulator()) as emulator:
        monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", os.environ.get("PYTHONDONTWRITEBYTECODE", ""))
        for name, value in (child_environment(tmp_path) | emulator.environment).items():
            monkeypatch.setenv(name, value)
        monkeypatch.delenv("PYTHONDONTWRITEBYTECODE")

        def preempt():
            wait_until((tmp_path / "fault-0").exists)
            (cloud.folder / "state").write_text("STOPPING")
            cloud.kill_workers()
            wait_until(lambda: all((run / "status").exists() for run in cloud.runs()))
            (cloud.folder / "state").write_text("PREEMPTED")

        threading.Thread(target=preempt, daemon=True).start()
        words = "task=own_task:job", "tpu.simulate=true", "train.steps=15", *TWO_HOSTS
        options = "--on=tpu-vm", "--zone=z", "--spot", "--watch", "--max-restarts=0"
        pause = faults(tmp_path, ("pause", 1, 12))
        messages = launch(TOY, *options, *words, *pause, f"run_dir=gs://{BUCKET}/run").err

    assert "is PREEMPTED; replacing it" in messages
    assert sum("create" in call for call in cloud.calls("gcloud")) == 2
    assert "resuming from the checkpoint of step" in (cloud.runs()[0] / "log").read_text()
    losses = figures(emulator.read("run/metrics.jsonl").decode(), "loss")
    assert [step for step, _ in losses] == list(range(1, 16))
    assert "15/record.json" in emulator.names("run/checkpoints/")
    assert emulator.strays == []
