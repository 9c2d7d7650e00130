"""The trip from a Hugging Face folder through `train`, `eval` and `generate` to `export`."""

import contextlib
import io
import json
import os
import re
import shutil
import subprocess
import sys
import types

import numpy as np
import pytest
import safetensors.numpy
import yaml

from tests.models.t5.tiny_checkpoints import (
    byte_ids,
    make_tensors,
    reference_greedy,
    reference_loss,
    write_checkpoint,
)
from tpuframe.checkpoint.metrics_log import read_metrics
from tpuframe.cli import main
from tpuframe.data import load_tokenizer
from tpuframe.data.tokenizers.training import train_tokenizer
from tpuframe.errors import UserError
from tpuframe.parallel import pod
from tpuframe.run import load_config
from tpuframe.tasks.text.config import TextRunConfig
from tpuframe.tasks.text.metrics import chrf

TENSORS = make_tensors()
PAIRS = [("abcdefghijklm"[: n + 1], "ok" + "!" * (n % 3)) for n in range(13)]
FAST = "tpu.xla_optimization_level=none"
ONE_DEVICE = (FAST, "tpu.simulate=true", "tpu.num_cores=1")


def tpuframe(*words, status=0):
    """A command's stdout and stderr."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        assert main(list(map(str, words))) == status, err.getvalue()
    return out.getvalue(), err.getvalue()


def write_pairs(path, pairs):
    path.write_text("".join(json.dumps({"input": a, "target": b}) + "\n" for a, b in pairs))
    return path


def mean_loss(tensors, pairs, prefix=""):
    ids = [(byte_ids(prefix + text), byte_ids(target)) for text, target in pairs]
    return sum(reference_loss(tensors, *pair) for pair in ids) / sum(len(b) for _, b in ids)


@pytest.fixture
def source(tmp_path):
    return write_checkpoint(tmp_path / "source", TENSORS)


@pytest.fixture
def pairs(tmp_path):
    return write_pairs(tmp_path / "pairs.jsonl", PAIRS)


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A LoRA run, since moved and claiming a pod, whose source and data are gone."""
    home = tmp_path_factory.mktemp("tuned")
    source, pairs = write_checkpoint(home / "source", TENSORS), write_pairs(home / "a.jsonl", PAIRS)
    settings = (
        f"model.pretrained={source} data.train={pairs} data.eval={pairs} data.prefix=> "
        "model.dropout_rate=0 data.input_length=16 data.target_length=8 tpu.mixed_precision=false "
        "lora.rank=2 lora.alpha=6 lora.targets=[q,o,mlp] optimizer.learning_rate=0.05 "
        "train.steps=12 train.global_batch_size=13 train.eval_every=6 train.keep_best=exact_match "
        "eval.metrics=exact_match,chrf eval.samples=2 generate.max_new_tokens=5 "
        "tpu.memory_optimization=speed"
    ).split()
    out, err = tpuframe("train", "finetune", f"run_dir={home / 'run'}", *settings, *ONE_DEVICE)
    shutil.rmtree(source)
    pairs.unlink()
    run = (home / "run").rename(home / "moved")
    config = yaml.safe_load((run / "config.yaml").read_text())
    config["tpu"] |= {"tpu_version": "v5e", "num_cores": 256, "simulate": False}
    config["tpu"]["enable_pod_coordination"] = True
    config["mesh"]["data"] = config["train"]["global_batch_size"] = 256
    (run / "config.yaml").write_text(yaml.safe_dump(config))
    tpuframe("export", run, home / "export")
    return types.SimpleNamespace(
        run=run,
        settings=settings,
        out=out,
        err=err,
        lines=read_metrics(run),
        tensors=safetensors.numpy.load_file(home / "export" / "model.safetensors"),
    )


@pytest.mark.slow
def test_training_starts_from_the_pretrained_weights_and_learns(tuned):
    assert tuned.lines[0]["loss"] == pytest.approx(mean_loss(TENSORS, PAIRS, ">"), rel=1e-5)
    assert tuned.lines[-1]["eval_loss"] < 0.7 * tuned.lines[0]["loss"]


def test_export_merges_the_adapters_and_nothing_else_has_moved(tuned):
    assert mean_loss(tuned.tensors, PAIRS, ">") == pytest.approx(tuned.lines[-1]["eval_loss"], 1e-4)
    assert tuned.tensors.keys() == TENSORS.keys()
    for name, before in TENSORS.items():
        is_adapted = name.split(".")[-2] in ("q", "o", "wi_0", "wi_1", "wo")
        change = np.atleast_2d(tuned.tensors[name] - before)
        assert np.linalg.matrix_rank(change, tol=1e-5) == 2 * is_adapted, name


def test_training_scores_and_shows_outputs(tuned):
    found = [reference_greedy(tuned.tensors, byte_ids(f">{text}"), 5) for text, _ in PAIRS]
    decode = load_tokenizer("bytes").decode
    outputs = [decode(ids, sentinels=False) for ids in found]
    assert tuned.lines[-1]["eval_chrf"] == pytest.approx(chrf(outputs, [b for _, b in PAIRS]))
    samples = (tuned.run / "samples" / "12.jsonl").read_text().splitlines()
    assert json.loads(samples[1]) == {"input": "ab", "target": "ok!", "output": decode(found[1])}
    assert "samples at step 6" in tuned.err
    assert "Samples at step 12" in tuned.out and tuned.out.count("target: ok") == 2


def test_eval_needs_only_the_run_and_repeats_its_figures(tuned, pairs):
    figures = json.loads(tpuframe("eval", tuned.run, pairs, "--json", *ONE_DEVICE)[0])
    logged = {key[5:]: value for key, value in tuned.lines[-1].items() if key != "step"}
    tokens = sum(len(target) + 1 for _, target in PAIRS)
    assert figures == pytest.approx(logged | {"examples": 13, "tokens": tokens}, rel=1e-4)


def test_eval_on_another_mesh_keeps_a_long_target_whole(tuned, tmp_path):
    pairs = [*PAIRS[:-1], ("a", "far more than eight bytes")]
    words = "mesh.tensor=2", "mesh.fsdp=2", "train.global_batch_size=3", "--metrics", "", FAST
    out, _ = tpuframe("eval", tuned.run, write_pairs(tmp_path / "a.jsonl", pairs), *words)
    figures = dict(map(str.split, out.splitlines()))
    assert float(figures["loss"]) == pytest.approx(mean_loss(tuned.tensors, pairs, ">"), abs=1e-4)
    assert figures.keys() == {"loss", "examples", "tokens"}


def test_metrics_can_cover_the_first_examples_only(tuned, tmp_path):
    ids = reference_greedy(tuned.tensors, byte_ids(">a"), 5)
    pairs = [("a", load_tokenizer("bytes").decode(ids, sentinels=False))] * 9 + [("b", "no")] * 4
    words = write_pairs(tmp_path / "a.jsonl", pairs), "eval.max_examples=10", "--json", *ONE_DEVICE
    figures = json.loads(tpuframe("eval", tuned.run, *words)[0])
    assert [figures[key] for key in ("examples", "scored_examples", "exact_match")] == [13, 10, 90]


def test_generate_adds_the_prefix_and_reports_a_cut_input(tuned, pairs):
    words = "generate", tuned.run, "--text", "z" * 20, "--input", pairs, *ONE_DEVICE
    out, err = tpuframe(*words, "--json", "--max-new-tokens", 4)
    texts = ["z" * 20, *(text for text, _ in PAIRS)]
    for line, text in zip(out.splitlines(), texts, strict=True):
        ids = reference_greedy(tuned.tensors, byte_ids(f">{text[:14]}"), 4)
        output = load_tokenizer("bytes").decode(ids)
        assert json.loads(line) == {"input": text, "output": output, "output_ids": ids}
    assert "1 of 14 inputs are cut" in err
    assert "--text 1: 21 tokens" in tpuframe(*words, "data.overlong=error", status=2)[1]


def test_choosing_a_checkpoint(tuned, tmp_path):
    evals = {line["step"]: line for line in tuned.lines if "eval_loss" in line}
    assert max(evals, key=lambda step: evals[step]["eval_exact_match"]) == 6
    tpuframe("export", tuned.run, tmp_path / "best", "--checkpoint", "best")
    tpuframe("export", tuned.run / "checkpoints" / "6", tmp_path / "six")
    for name in ("best", "six"):
        tensors = safetensors.numpy.load_file(tmp_path / name / "model.safetensors")
        assert mean_loss(tensors, PAIRS, ">") == pytest.approx(evals[6]["eval_loss"], rel=1e-4)
    _, err = tpuframe("export", tuned.run, tmp_path / "none", "--checkpoint", 7, status=2)
    assert "no checkpoint of step 7; it has 6, 12" in err
    assert "is in use" in tpuframe("export", tuned.run, tmp_path / "six", status=2)[1]


def test_a_run_resumes_without_its_source_but_not_with_another(tuned, pairs, source, tmp_path):
    run = shutil.copytree(tuned.run, tmp_path / "copy")
    files = f"run_dir={run}", f"data.train={pairs}", f"data.eval={pairs}", "eval.samples=0"
    words = "train", "finetune", *tuned.settings, *files, *ONE_DEVICE
    assert "is at step 12" in tpuframe(*words)[1]
    assert "model.pretrained was" in tpuframe(*words, f"model.pretrained={source}", status=2)[1]


def test_a_run_is_a_pretrained_model_too(tuned, tmp_path):
    settings = [f"model.pretrained={tuned.run}", f"run_dir={tmp_path}", "model.dropout_rate=0.3"]
    model = load_config("quickstart", settings).with_sources_read().model
    assert (model.d_model, model.num_encoder_layers, model.dropout_rate) == (16, 1, 0.3)


def test_checking_a_config_reads_no_model():
    out, _ = tpuframe("config", "finetune", "model.pretrained=/no/such/folder")
    assert yaml.safe_load(out)["model"]["d_model"] is None


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("model.pretrained=null", "model.pretrained: is not set"),
        ("model.pretrained=/no/such/folder", "model.pretrained: there is no folder"),
        ("model.d_model=64", "model.d_model: is 64, but .* has 16"),
        ("mesh.tensor=4", "valid sizes are 1, 2"),
        ("lora.alpha=2", "lora.rank: is not set"),
        ("eval.metrics=blue", "Did you mean 'bleu'"),
        ("train.keep_best=bleu", "add to eval.metrics"),
    ],
)
def test_bad_settings(source, tmp_path, setting, message):
    settings = [f"model.pretrained={source}", f"run_dir={tmp_path / 'run'}", setting]
    with pytest.raises(UserError, match=message):
        load_config("finetune", settings).with_sources_read()


def test_the_tokenizer_comes_with_the_model(tmp_path, source):
    pieces = train_tokenizer(map(" ".join, PAIRS), 22, max_sentences=99, character_coverage=1.0)
    pieces.save(tmp_path / "pieces")

    def tokenizer(*settings):
        settings = f"model.pretrained={source}", f"run_dir={tmp_path / 'run'}", *settings
        return TextRunConfig.open_tokenizer(load_config("finetune", settings)).kind

    assert tokenizer() == "bytes"
    with pytest.raises(UserError, match="is not the tokenizer that"):
        tokenizer(f"data.tokenizer={tmp_path / 'pieces'}")
    write_checkpoint(source, None, tokenizer_class=None)
    with pytest.raises(UserError, match="set data.tokenizer"):
        tokenizer()
    assert tokenizer("data.tokenizer=bytes") == "bytes"
    pieces.save(source)
    assert tokenizer("data.tokenizer=bytes") == "sentencepiece"


def test_a_tokenizer_larger_than_the_model_is_refused(tmp_path):
    folder = write_checkpoint(tmp_path, make_tensors(vocab_size=300), vocab_size=300)
    assert "tokenizer has 384 ids" in tpuframe("generate", folder, "--text", "a", status=2)[1]


@pytest.mark.exhaustive
def test_two_hosts_evaluate_together_and_one_prints(tuned, pairs):
    command = [sys.executable, "-m", "tpuframe", "eval", tuned.run, pairs, "--json", FAST]
    command += ["tpu.simulate=true", "tpu.num_cores=4", "tpu.enable_pod_coordination=true"]
    command += ["mesh.fsdp=2", "train.global_batch_size=8"]
    shared = os.environ | {pod.COORDINATOR: f"127.0.0.1:{pod.free_port()}", pod.NUM_PROCESSES: "2"}
    with contextlib.ExitStack() as cleanup:
        hosts = []
        for number in "01":
            environment = shared | {pod.PROCESS_ID: number}
            hosts.append(subprocess.Popen(command, env=environment, stdout=subprocess.PIPE))
            cleanup.callback(hosts[-1].kill)
        outputs = [host.communicate(timeout=500)[0] for host in hosts]
    assert [host.returncode for host in hosts] == [0, 0]
    # The CPU's collectives library greets on stdout too.
    printed = [re.findall(rb"\{.*\}", output) for output in outputs]
    assert list(map(len, printed)) == [1, 0]
    figures = json.loads(printed[0][0])
    for name in ("loss", "chrf"):
        assert figures[name] == pytest.approx(tuned.lines[-1][f"eval_{name}"], rel=1e-4)
