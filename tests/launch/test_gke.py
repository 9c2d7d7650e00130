import pytest
import yaml

from tpuframe.launch.gke import CONFIG_ANNOTATION
from tpuframe.run import load_config

GKE = "quickstart", "--on=gke", "run_dir=gs://b/run"
V5E = "tpu.tpu_version=v5e", "tpu.pod_topology=4x4"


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
    manifest = yaml.safe_load(launch(*GKE, "--dry-run", *words).out)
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
    manifest = yaml.safe_load(launch(*GKE, *V5E, "--dry-run", f"data.prefix={text}").out)
    pod = manifest["spec"]["replicatedJobs"][0]["template"]["spec"]["template"]
    (tmp_path / "mounted.yaml").write_text(pod["metadata"]["annotations"][CONFIG_ANNOTATION])
    config = load_config(tmp_path / "mounted.yaml")
    assert config.data.prefix == text
    assert config.tpu.enable_pod_coordination and config.run_dir == "gs://b/run"


def test_a_launch_submits_what_the_dry_run_prints(launch, cloud):
    words = *GKE, *V5E, "--image=r/i:1", "--name=mine", "--namespace=ml", "--spot"
    printed = launch(*words, "--service-account=sa", "--max-restarts=7", "--dry-run").out
    launch(*words, "--service-account=sa", "--max-restarts=7")
    assert (cloud.folder / "applied.yaml").read_text() == printed
    for line in ("image: r/i:1", "gke-spot: 'true'", "serviceAccountName: sa", "maxRestarts: 7"):
        assert line in printed
    for action in ("--status", "--logs", "--stop"):
        launch(*words, action)
    assert [call[0] for call in cloud.calls("kubectl")] == ["create", "get", "logs", "delete"]
    assert all(call[-1] == "--namespace=ml" for call in cloud.calls("kubectl"))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ((), "name the slice"),
        (V5E, "--image is required"),
        ((*V5E, "run_dir=runs/here"), "set run_dir=gs://"),
        ((*V5E, "--name=My_Run"), "lower-case letters"),
        ((*V5E, "--watch"), "--watch is for --on tpu-vm"),
        (("tpu.tpu_version=v2",), "use --on tpu-vm"),
    ],
)
def test_refusals(launch, cloud, words, message):
    assert message in launch(*GKE, *words, status=2).err
    assert cloud.calls("kubectl") == []
