"""`generate`, `score` and `embed` over files, from the command line."""

import contextlib
import json
import signal

import numpy as np
import pyarrow.parquet as pq
import pytest

from tests.models.t5.tiny_checkpoints import (
    byte_ids,
    reference_greedy,
    reference_loss,
    write_checkpoint,
)
from tests.pods.emulator import BUCKET, Emulator
from tests.pods.processes import Processes, child_environment, wait_until
from tests.tasks.text.test_fine_tuning import ONE_DEVICE, PAIRS, TENSORS, tpuframe, write_pairs
from tpuframe import load_pretrained
from tpuframe.data import load_tokenizer
from tpuframe.launch.local import worker_settings

EXACT = (*ONE_DEVICE, "tpu.mixed_precision=false", "train.global_batch_size=4")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), TENSORS)


@pytest.fixture
def pairs(tmp_path):
    return write_pairs(tmp_path / "pairs.jsonl", PAIRS[:8])


@pytest.fixture
def processes(tmp_path):
    with contextlib.closing(Processes(tmp_path, child_environment(tmp_path))) as started:
        yield started


def rows(text):
    return list(map(json.loads, text.splitlines()))


def test_generate_gives_a_result_for_each_line_and_keeps_to_its_settings(model, tmp_path):
    lines = ["ab", "", "c", " ", "def"]
    (tmp_path / "in.txt").write_text("\n".join(lines) + "\n")
    command = "generate", model, "--input", tmp_path / "in.txt", "--out", tmp_path / "out.jsonl"
    tpuframe(*command, "--max-new-tokens=3", *EXACT)
    outputs = [reference_greedy(TENSORS, byte_ids(line), 3) for line in lines]
    texts = map(load_tokenizer("bytes").decode, outputs)
    expected = [{"input": x, "output": y} for x, y in zip(lines, texts, strict=True)]
    assert rows((tmp_path / "out.jsonl").read_text()) == expected
    message = tpuframe(*command, "--max-new-tokens=4", *EXACT, status=2)[1]
    assert "generate.max_new_tokens was 3 and is 4" in message


def test_scores_of_targets_and_of_choices(model, pairs):
    def log_prob(text, target):
        return pytest.approx(-reference_loss(TENSORS, byte_ids(text), byte_ids(target)), rel=1e-4)

    found = rows(tpuframe("score", model, pairs, *EXACT)[0])
    assert found == [{"input": x, "target": y, "log_prob": log_prob(x, y)} for x, y in PAIRS[:8]]
    choices = ["a, b", "no", *"cdefghijklmnopqr"]
    listed = ", ".join(['"a, b"', *choices[1:]])
    for row in rows(tpuframe("score", model, pairs, "--choices", listed, *EXACT)[0])[::4]:
        assert row["log_probs"] == [log_prob(row["input"], choice) for choice in choices]
        assert row["choice"] == choices[np.argmax(row["log_probs"])]


def test_embeddings_are_the_encoders_outputs(model, pairs, tmp_path):
    encoded = np.asarray(load_pretrained(model).encode(np.array([byte_ids(PAIRS[1][0])]))[0])
    for pool, expected in (("mean", encoded.mean(0)), ("first", encoded[0]), ("none", encoded)):
        out = tmp_path / f"{pool}.parquet"
        tpuframe("embed", model, pairs, "--out", out, "--pool", pool, *EXACT)
        table = pq.read_table(out)
        assert table["input"].to_pylist() == [text for text, _ in PAIRS[:8]]
        np.testing.assert_allclose(table["embedding"][1].as_py(), expected, atol=1e-4)


def test_bad_requests_are_refused_before_the_model_loads(model, pairs):
    for words, message in (
        (("score", model, pairs, "--choices=a,,b"), "empty choice"),
        (("score", model, pairs, "--choices=a,a"), "the same to the tokenizer"),
        (("score", model, "other.jsonl", "--out", pairs), "not a job's output"),
        (("score", model, pairs.parent, "--out", pairs.with_stem("out")), "read as part of"),
        (("score", model, pairs, "data.target_field=label"), "no field 'label'"),
        (("generate", model, "--text=a", "--n-best=2"), "at least 2 beams"),
    ):
        assert message in tpuframe(*words, status=2)[1]


@pytest.mark.exhaustive
def test_a_job_killed_again_and_again_writes_what_an_unbroken_one_does(model, tmp_path, processes):
    source = write_pairs(tmp_path / "in.jsonl", PAIRS * 150)
    command = "generate", model, "--input", source, "--temperature=1", "--max-new-tokens=8", *EXACT
    tpuframe(*command, "--out", whole := tmp_path / "whole.jsonl")
    out = tmp_path / "out.jsonl"
    for share, number, status in (
        (0, signal.SIGKILL, -9),
        (0.3, signal.SIGKILL, -9),
        (0.6, 15, 143),
    ):
        job, size = processes.start(*command, "--out", out), share * whole.stat().st_size
        wait_until(lambda size=size: out.exists() and out.stat().st_size > size)
        job.popen.send_signal(number)
        job.ends_with(status)
    assert "results already" in tpuframe(*command, "--out", out)[1]
    assert out.read_bytes() == whole.read_bytes()


@pytest.mark.exhaustive
def test_a_pod_stops_together_and_resumes_in_a_bucket(model, tmp_path, processes):
    source = write_pairs(tmp_path / "in.jsonl", PAIRS * 30)
    command = "generate", model, "--input", source, "--beams=2", "--max-new-tokens=4", *EXACT
    tpuframe(*command, "--out", whole := tmp_path / "whole.jsonl")
    words = f"--out=gs://{BUCKET}/out.jsonl", "tpu.num_cores=2", "tpu.enable_pod_coordination=true"
    with contextlib.closing(Emulator(delay=0.02)) as bucket:
        for status in (143, 0):
            settings = [host | bucket.environment for host in worker_settings(2)]
            hosts = [processes.start(*command, *words, **host) for host in settings]
            if status:
                wait_until(lambda h=hosts[0]: bucket.names("out.jsonl.parts/") or h.popen.poll())
                hosts[1].popen.terminate()
            for host in hosts:
                host.ends_with(status)
        assert bucket.read("out.jsonl") == whole.read_bytes()
        assert bucket.names("") == [".out.jsonl.job", "out.jsonl"] and not bucket.strays
