import base64
import json
import sys

import pytest
from ruamel.yaml import YAML

from tpuframe import cli
from tpuframe.config.sources import bundled_configs
from tpuframe.launch.bundle import config_text
from tpuframe.launch.gke import CONFIG_ANNOTATION
from tpuframe.run import load_config

GKE = "quickstart", "--on=gke", "run_dir=gs://b/run", "--no-check"
V5E = "tpu.tpu_version=v5e", "tpu.pod_topology=4x4"


def as_kubectl_reads(text):
    return YAML(typ="safe", pure=True).load(f"%YAML 1.1\n---\n{text}")


def pod_of(manifest):
    return manifest["spec"]["replicatedJobs"][0]["template"]["spec"]["template"]


@pytest.mark.parametrize(
    ("version", "shape", "slices", "label", "hosts", "chips"),
    [
        ("v5e", "2x4", 1, "tpu-v5-lite-podslice", 1, 8),
        ("v5e", "16x16", 1, "tpu-v5-lite-podslice", 64, 4),
        ("v6e", "4x4", 3, "tpu-v6e-slice", 4, 4),
        ("v4", "2x2x4", 1, "tpu-v4-podslice", 4, 4),
        ("v7x", "4x4x4", 2, "tpu7x", 16, 4),
    ],
)
def test_the_jobset_fits_the_slice(launch, cloud, version, shape, slices, label, hosts, chips):
    words = f"tpu.tpu_version={version}", f"tpu.pod_topology={shape}", f"tpu.num_slices={slices}"
    manifest = as_kubectl_reads(launch(*GKE, "--dry-run", *words).out)
    (replicated,) = manifest["spec"]["replicatedJobs"]
    job = replicated["template"]["spec"]
    pod = job["template"]["spec"]

    assert replicated["replicas"] == slices
    assert (job["parallelism"], job["completions"], job["backoffLimit"]) == (hosts, hosts, 0)
    assert manifest["spec"]["failurePolicy"]["maxRestarts"] > 0
    assert pod["containers"][0]["resources"]["limits"] == {"google.com/tpu": chips}
    assert pod["nodeSelector"]["cloud.google.com/gke-tpu-accelerator"] == label
    assert pod["nodeSelector"]["cloud.google.com/gke-tpu-topology"] == shape
    assert ("cloud.google.com/placement-policy-name" in pod["nodeSelector"]) == (version == "v7x")
    assert cloud.calls("kubectl") == []


@pytest.mark.parametrize(
    "text", ['it\'s "$HOME" $(TPU_WORKER_ID) `id` $$ \\', "a: #b\n- é ", "1e3"]
)
def test_the_pod_reads_the_users_values_as_text(launch, tmp_path, text):
    manifest = as_kubectl_reads(launch(*GKE, *V5E, "--dry-run", f"data.prefix={text}").out)
    pod = pod_of(manifest)
    (tmp_path / "mounted.yaml").write_text(pod["metadata"]["annotations"][CONFIG_ANNOTATION])
    config = load_config(tmp_path / "mounted.yaml")
    assert config.data.prefix == text
    assert config.tpu.enable_pod_coordination and config.run_dir == "gs://b/run"


@pytest.mark.parametrize("name", [name for name in bundled_configs() if "/" not in name])
def test_the_hosts_get_the_config_as_it_was_written(tmp_path, name):
    config = load_config(name, ["tpu.enable_pod_coordination=true", "train.epochs=2"])
    (tmp_path / "shipped.yaml").write_text(config_text(config))
    shipped = load_config(tmp_path / "shipped.yaml")
    assert shipped == config
    if hasattr(config, "generate"):  # Only keys that are not given come from the model.
        assert shipped.generate.given_keys == config.generate.given_keys


def test_a_launch_submits_what_the_dry_run_prints(launch, cloud):
    words = *GKE, *V5E, "--image=r/i:1", "--name=mine", "--namespace=ml", "--spot"
    printed = launch(*words, "--service-account=sa", "--max-restarts=7", "--dry-run").out
    launch(*words, "--service-account=sa", "--max-restarts=7")
    assert (cloud.folder / "applied.yaml").read_text() == printed
    for line in ("image: r/i:1", "serviceAccountName: sa", "maxRestarts: 7"):
        assert line in printed
    assert (
        pod_of(as_kubectl_reads(printed))["spec"]["nodeSelector"]["cloud.google.com/gke-spot"]
        == "true"
    )
    for action in ("--status", "--logs", "--stop"):
        launch(*words, action)
    assert [call[0] for call in cloud.calls("kubectl")] == ["create", "get", "logs", "delete"]
    assert all(call[-1] == "--namespace=ml" for call in cloud.calls("kubectl"))


@pytest.mark.parametrize("word", ["on", "no", "y", "1e3", "010", "null", "2026-01-01", "0x1F"])
def test_a_real_clusters_settings_stay_text(launch, word):
    queue, reservation = "kueue.x-k8s.io/queue-name", "cloud.google.com/reservation-name"
    flags = f"--label={queue}={word}", f"--label={word}=a", f"--node-selector={reservation}={word}"
    words = "tpu.tpu_version=v5e", "--chips-per-host=4", "--delete-when-done", "--dry-run"
    manifest = as_kubectl_reads(launch(*GKE, *flags, f"--env=A={word}", *words).out)
    pod = pod_of(manifest)
    (container,) = pod["spec"]["containers"]
    assert manifest["metadata"]["labels"] == {queue: word, word: "a"}
    assert pod["metadata"]["labels"] == {word: "a"}
    assert pod["spec"]["nodeSelector"][reservation] == word
    assert {"name": "A", "value": word} in container["env"]
    assert container["resources"]["limits"] == {"google.com/tpu": 4}
    assert manifest["spec"]["replicatedJobs"][0]["template"]["spec"]["parallelism"] == 2
    assert manifest["spec"]["ttlSecondsAfterFinished"] > 0


def test_secrets_travel_in_a_secret_that_the_jobset_owns(launch, cloud, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_hidden")
    monkeypatch.setenv("STAND_IN_LOG", "token hf_hidden")
    words = *GKE, *V5E, "--image=i", "--name=n", "--env=HF_TOKEN", "--env=A=$(HF_TOKEN)"
    words += ("--env=INDEX=https://me:pw_hidden@host/simple",)
    shown = "".join([*launch(*words, "--dry-run"), *launch(*words), *launch(*words, "--logs")])
    manifest = (cloud.folder / "applied.yaml").read_text()
    assert "_hidden" not in shown + manifest + (cloud.folder / "calls.jsonl").read_text()
    secret = json.loads((cloud.folder / "secret.yaml").read_text())
    assert base64.b64decode(secret["data"]["HF_TOKEN"]) == b"hf_hidden"
    variables = pod_of(as_kubectl_reads(manifest))["spec"]["containers"][0]["env"]
    reference = {"secretKeyRef": {"name": secret["metadata"]["name"], "key": "HF_TOKEN"}}
    assert {"name": "HF_TOKEN", "valueFrom": reference} in variables
    assert {"name": "A", "value": "$$(HF_TOKEN)"} in variables
    (patch,) = (call for call in cloud.calls("kubectl") if call[0] == "patch")
    assert '"uid": "the-uid"' in patch[-1]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ((), "name the slice"),
        (V5E, "--image is required"),
        ((*V5E, "run_dir=runs/here"), "set run_dir=gs://"),
        ((*V5E, "--name=My_Run"), "lower-case letters"),
        ((*V5E, "--watch"), "--watch is for --on tpu-vm"),
        ((*V5E, "--chips-per-host=3"), "use 1, 2, 4, 8"),
        ((*V5E, "--label=a b=c"), "--label a b=c"),
        ((*V5E, "--node-selector=cloud.google.com/gke-tpu-topology=2x4"), "is 4x4, not 2x4"),
        ((*V5E, "--image=https://host/i:1"), "is no image's name"),
        ((*V5E, "--env=hf-secret"), "--env number 1"),
        (("tpu.tpu_version=v2",), "use --on tpu-vm"),
    ],
)
def test_refusals(launch, cloud, words, message):
    assert message in launch(*GKE, *words, status=2).err
    assert cloud.calls("kubectl") == []


@pytest.mark.parametrize(
    "slip",
    [
        "--env HF_TOKEN hf_hidden",
        "--env=HF_TOKEN hf_hidden",
        "--env KEY Ab/hidden==",
        "--evn HF_TOKEN=hf_hidden",
        "--env A=1 HF_TOKEN=hf_hidden",
        "--env hf_hidden",
        "--env AKIA7HIDDEN4EXAMPLE2",
    ],
)
def test_a_slip_with_a_secret_does_not_print_it(capfd, slip):
    with pytest.raises(SystemExit, match="2"):
        sys.exit(cli.main(["launch", *GKE, *V5E, "--dry-run", *slip.split()]))
    shown = "".join(capfd.readouterr())
    assert "--env" in shown.splitlines()[-1] and "hidden" not in shown.lower()


def test_the_config_or_an_override_may_follow_a_variables_name(launch, monkeypatch):
    monkeypatch.setenv("A", "1")
    monkeypatch.setenv("B", "2")
    manifest = launch("--env", "A", *GKE, "--env", "B", *V5E, "--label", "TEAM=x", "--dry-run").out
    assert "key: A" in manifest and "key: B" in manifest
