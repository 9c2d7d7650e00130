"""The check before renting."""

import contextlib
import json
import pathlib
import shutil

import pytest

from tests.pods.emulator import BUCKET, Emulator

SLICE = "tpu.tpu_version=v5e", "tpu.num_cores=4", f"run_dir=gs://{BUCKET}/run"
VM, GKE = ("--on=tpu-vm", "--zone=z", *SLICE), ("--on=gke", "--image=i", *SLICE)
PAIRS = "quickstart", "data.objective=seq2seq", "data.train=pairs.jsonl", "data.eval=null"
XXL = "model.preset=t5-1.1-xxl", "tpu.tpu_version=v2", "tpu.num_cores=8"


@pytest.fixture(autouse=True)
def storage(cloud, monkeypatch):
    pathlib.Path("pairs.jsonl").write_text('{"input": "a", "target": "b"}\n' * 4)
    with contextlib.closing(Emulator()) as emulator:
        for name, value in emulator.environment.items():
            monkeypatch.setenv(name, value)
        yield emulator


@pytest.fixture
def no_storage(monkeypatch):
    """Fails a test that so much as makes a `gs://` client."""
    reached = []
    monkeypatch.setattr("tpuframe.storage._configure_clients", lambda: reached.append(1) / 0)
    yield
    assert not reached


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("finetune", *VM, "data.train=pairs.jsonl"), "model.pretrained: is not set"),
        (("finetune", *GKE, "data.train=gs://b/pairs.jsonl"), "model.pretrained: is not set"),
        ((*PAIRS, *VM, "data.input_field=question"), "question"),
        ((*PAIRS, *GKE, "data.input_field=question", "data.eval=gs://b/e.jsonl"), "question"),
        ((*PAIRS, *VM, "data.train=[gs://b/a.jsonl, pairs.jsonl]", "data.target_field=z"), "'z'"),
        (("t5_1_1_base", *VM, *XXL, "data.train=gs://b/c4"), "does not fit in HBM"),
        (("finetune", *VM, "model.pretrained=gs://b/m", *PAIRS[2:], "data.input_field=q"), "'q'"),
        (("quickstart", *VM, "data.train=gs://b/c4", "data.eval=pairs.jsonl"), "'text'"),
        (("t5_1_1_base", *GKE), "data.train: is not set"),
        (("quickstart", *VM, "model.vocab_size=128", "data.train=gs://b/c4"), "model.vocab_size"),
        (("recommender", *VM, "data.train=pairs.jsonl"), "pairs.jsonl"),
        ((*PAIRS, "--on=local", "data.input_field=question"), "question"),
    ],
)
def test_a_dry_run_refuses_what_train_would(launch, no_storage, words, message):
    printed = launch(*words, "--dry-run", status=2)
    assert message in printed.err and "--no-check" in printed.err and printed.out == ""
    assert launch(*words, "--dry-run", "--no-check").out


def test_a_models_weight_files_are_checked(launch):
    shape = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2, "vocab_size": 384}
    values = {"model_type": "t5", "tie_word_embeddings": False, **shape}
    pathlib.Path("model").mkdir()
    pathlib.Path("model/config.json").write_text(json.dumps(values))
    pathlib.Path("model/model.safetensors").write_text("version https://git-lfs.github.com/spec")
    words = "finetune", *VM, "model.pretrained=model", "data.train=pairs.jsonl", "--dry-run"
    assert "git lfs pull" in launch(*words, status=2).err


def test_a_dry_run_says_what_it_left_unchecked_and_what_is_billed(launch, no_storage):
    words = "quickstart", *VM, "data.train=gs://b/c4/*.json.gz", "--name=n", "--dry-run"
    messages = launch(*words).err
    assert "left unchecked: data.train, since a dry run does not read gs://b/c4/" in messages
    assert "run `tpuframe prepare`" in messages
    assert "billing: 1 x v5litepod-4" in messages and "tpu-vm delete n --zone=z" in messages


@pytest.mark.parametrize(
    "words",
    [
        ("sequential", "data.train=gs://b/events.csv"),
        ("recommender", "data.train=gs://b/clicks.csv"),
        ("generate", "gs://b/run", "--input=pairs.jsonl", "--out=gs://b/out.jsonl"),
    ],
)
def test_no_dry_run_reads_a_bucket(launch, no_storage, words):
    where = [word for word in VM if not word.startswith("run_dir=")]
    run_dir = [] if words[0] == "generate" else [VM[-1]]
    assert "a dry run does not read gs://b/" in launch(*words, *where, *run_dir, "--dry-run").err


def test_epochs_and_a_users_optimizer_pass_and_the_module_is_shipped(launch, no_storage):
    pathlib.Path("own_optimizer.py").write_text("from optax import sgd")
    words = *PAIRS, *VM, "train.epochs=2", "optimizer.name=own_optimizer:sgd", "--dry-run"
    messages = launch(*words).err
    assert "shipping 2 local" in messages and messages.count("left unchecked") == 1, messages


def test_a_real_launch_reads_the_bucket_before_it_rents(launch, cloud, storage):
    storage.put("pairs.jsonl", pathlib.Path("pairs.jsonl").read_bytes())
    words = *PAIRS, *GKE, f"data.train=gs://{BUCKET}/pairs.jsonl"
    assert "question" in launch(*words, "data.input_field=question", status=2).err
    storage.put("mine/metrics.jsonl", b"my own")
    assert "run_dir" in launch(*words, f"run_dir=gs://{BUCKET}/mine", status=2).err
    assert cloud.calls("kubectl") == []
    assert "left unchecked" not in launch(*words).err
    assert storage.names("") == ["mine/metrics.jsonl", "pairs.jsonl"] and storage.strays == []


def test_without_credentials_the_bucket_is_left_alone(launch, no_storage, monkeypatch):
    monkeypatch.delenv("STORAGE_EMULATOR_HOST")
    assert "application-default login" in launch(*PAIRS, *GKE, "data.train=gs://b/a.jsonl").err


def test_what_only_the_hosts_have_is_no_reason_to_refuse(launch, no_storage):
    shutil.move("pairs.jsonl", "elsewhere.jsonl")
    assert "must be on the hosts" in launch(*PAIRS, *GKE, "--dry-run").err
    assert "must be on the hosts" in launch(*PAIRS, *VM, "data.train=/mnt/a.jsonl", "--dry-run").err
    pathlib.Path("needs_more.py").write_text("import only_on_the_hosts")
    pathlib.Path("own.yaml").write_text("task: needs_more:job")
    words = "own.yaml", *VM, "--dry-run"
    assert "Add --requirement" in launch(*words, status=2).err
    messages = launch(*words, "--requirement=only-on-the-hosts").err
    assert "No module named 'only_on_the_hosts'" in messages and "left unchecked" in messages
