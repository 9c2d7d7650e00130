"""docs/pods.md's commands, and jobs over files, with real workers behind the stand-ins."""

import contextlib
import gzip
import json
import pathlib
import re
import shlex
import subprocess
import sys

import pytest

from tests.launch.test_gke import as_kubectl_reads, pod_of
from tests.pods.emulator import BUCKET, Emulator
from tests.pods.processes import ROOT, child_environment, wait_until
from tpuframe import cli
from tpuframe.launch import tpu_vm
from tpuframe.launch.gke import CONFIG_ANNOTATION
from tpuframe.run import load_config

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="workers need flock and setsid")

# Only the tokenizer's place changes: the tests may have no hub.
OFFLINE = "data.tokenizer=bytes"
SLICE = "tpu.tpu_version=v5e", "tpu.pod_topology=1x1", "tpu.simulate=true"
TINY = "model.preset=tiny", "model.num_encoder_layers=1", "model.num_decoder_layers=1"


@pytest.fixture
def storage(cloud, monkeypatch, tmp_path):
    with contextlib.closing(Emulator()) as emulator:
        for name, value in emulator.environment.items():
            monkeypatch.setenv(name, value)
        yield emulator
        assert emulator.strays == []


def documented(start):
    page = (ROOT / "docs/pods.md").read_text().replace("\\\n", " ").replace("BUCKET", BUCKET)
    return shlex.split(re.search(rf"^tpuframe ({start}.*)", page, re.MULTILINE)[1])


def prepare_c4():
    pathlib.Path("c4/en").mkdir(parents=True)
    for shard in range(2):
        record = {"text": f"Shard {shard}.\nSome words. " * 40, "timestamp": "2019", "url": "u"}
        content = gzip.compress(f"{json.dumps(record)}\n".encode() * 20)
        pathlib.Path(f"c4/en/c4-train.0000{shard}-of-01024.json.gz").write_bytes(content)
    assert cli.main([*documented("prepare"), OFFLINE]) == 0


def command_of_pod(cloud):
    """The container's command, with its config where this machine can read it."""
    pod = pod_of(as_kubectl_reads((cloud.folder / "applied.yaml").read_text()))
    config = pod["metadata"].get("annotations", {}).get(CONFIG_ANNOTATION, "")
    pathlib.Path("config.yaml").write_text(config)
    _, *words = pod["spec"]["containers"][0]["command"]
    return [word.replace("$$", "$").removeprefix("/etc/tpuframe/") for word in words]


def test_from_c4_to_a_started_job(cloud, storage, trainer, monkeypatch, capfd):
    trainer('printf "%s\\0" "$@" > ../arguments')
    monkeypatch.setenv("STAND_IN_WORKERS", "4")
    prepare_c4()
    for target in ("tpu-vm", "gke"):
        assert cli.main([*documented(f"launch t5_1_1_base --on {target}"), OFFLINE]) == 0
        assert "left unchecked" not in capfd.readouterr().err
    assert len(cloud.runs()) == 4
    run = cloud.runs()[3]
    wait_until((run / "status").exists, seconds=30)
    _, file, *overrides = (run / "arguments").read_text().split("\0")[:-1]
    on_vm, on_gke = (
        load_config(run / "work" / file, overrides),
        load_config(command_of_pod(cloud)[1]),
    )
    assert on_vm == on_gke and on_vm.data.train == f"gs://{BUCKET}/c4"


def test_a_jobs_local_files_are_shipped_and_its_words_stay_text(launch, cloud, trainer, tmp_path):
    trainer('printf "%s\\0" "$@" > ../arguments')
    (tmp_path / "in.jsonl").write_text("records")
    job = "generate", "gs://b/run", f"--input={tmp_path}/in.jsonl", "data.prefix=$(A) 'b'", *SLICE
    assert "give a gs:// path" in launch(*job, "--out=o.jsonl", "--on=gke", status=2).err
    launch(*job, "--on=tpu-vm", "--zone=z", "--out", "gs://b/o.jsonl", "--watch", "--beams=2")
    run = cloud.runs()[0]
    _, args = cli._parse((run / "arguments").read_text().split("\0")[:-1])
    assert (run / "work" / args.input).read_text() == "records" and not args.input.startswith("/")
    assert (args.model, args.out, args.beams) == ("gs://b/run", "gs://b/o.jsonl", "2")
    assert {"data.prefix=$(A) 'b'", "tpu.enable_pod_coordination=true"} <= set(args.overrides)


@pytest.mark.exhaustive
def test_a_model_trains_on_gke_and_its_jobs_run_on_every_target(
    launch, cloud, storage, tmp_path, monkeypatch
):
    def run_pod():
        subprocess.run([sys.executable, "-m", "tpuframe", *command_of_pod(cloud)], check=True)

    def results(name):
        return [json.loads(line) for line in storage.read(name).splitlines()]

    monkeypatch.setattr(tpu_vm, "POLL_SECONDS", 2)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    for name, value in child_environment(tmp_path).items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    prepare_c4()
    small = (
        *TINY,
        "data.input_length=32",
        *SLICE,
        "train.steps=1",
        "train.global_batch_size=2",
        OFFLINE,
    )
    launch(*documented("launch t5_1_1_base --on gke")[1:], *small)
    run_pod()

    records = [{"id": n, "input": "a" * n, "target": "b"} for n in range(1, 6)]
    storage.put("in.jsonl", "".join(f"{json.dumps(r)}\n" for r in records).encode())
    two_hosts = "tpu.tpu_version=v4", "tpu.pod_topology=2x2x2", "tpu.simulate=true"
    few = "tpu.batch_size_per_core=1", "--max-new-tokens=2"
    launch(*documented("launch generate")[1:], *two_hosts, *few, "--max-restarts=0")
    assert [(r["id"], "output" in r) for r in results("out.jsonl")] == [
        (n, True) for n in range(1, 6)
    ]
    assert not (cloud.folder / "state").exists()

    score = "score", f"gs://{BUCKET}/base", f"gs://{BUCKET}/in.jsonl", few[0]
    gke = f"--out=gs://{BUCKET}/gke.jsonl", "--on=gke", "--image=i", *SLICE
    assert "question" in launch(*score, *gke, "data.input_field=question", status=2).err
    launch(*score, *gke)
    run_pod()
    launch(*score, f"--out=gs://{BUCKET}/local.jsonl", "--on=local", "--max-restarts=0")
    alone, on_pod = ([r["log_prob"] for r in results(f"{n}.jsonl")] for n in ("gke", "local"))
    assert len(alone) == 5 and on_pod == pytest.approx(alone, rel=0.02)
