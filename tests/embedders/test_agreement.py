"""Vectors, scores and losses beside sentence-transformers and PyTorch, if a Python has them."""

import json
import os
import pathlib
import shutil
import subprocess

import numpy as np
import pytest

from tests.embedders.support import CASES, DENSE, RECORDS, embed, logged, write_records
from tests.models.families.test_agreement import write_folder
from tests.models.t5.tiny_checkpoints import make_tensors, write_checkpoint
from tests.pretrained.support import CASES as TOKENIZER_CASES
from tests.pretrained.support import QUICK, evaluate, tpuframe
from tpuframe import load_pretrained
from tpuframe.data import DataConfig, load_tokenizer
from tpuframe.data.shapes import FREE_COMPILES
from tpuframe.tasks.text import job
from tpuframe.tasks.text.reranker import Reranker

PYTHON = os.environ.get("TPUFRAME_TRANSFORMERS_PYTHON")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not PYTHON, reason="set TPUFRAME_TRANSFORMERS_PYTHON"),
]

TEXTS = ["river", "a bright river stone", "", "small stone " * 9]
PROMPTS = {"query": "river ", "document": "small sto", "other": "bright: "}
ALL_MODES = ["lasttoken", "cls", "weightedmean", "max", "mean_sqrt_len_tokens", "mean"]
STEPS, RATE = 4, 0.003
SEVERAL = ["tpu.num_cores=4", "mesh.fsdp=2", "train.microbatches=2"]


@pytest.fixture(scope="module")
def ask():
    command = [PYTHON, pathlib.Path(__file__).with_name("torch_side.py")]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as peer:

        def ask(name, **arguments):
            print(json.dumps([name, arguments], default=str), file=peer.stdin, flush=True)
            # The libraries print their own notes too, even as they are imported.
            answers = (line for line in peer.stdout if line.startswith("answer: "))
            return json.loads(next(answers).removeprefix("answer: "))

        yield ask


@pytest.fixture(autouse=True)
def _packs_tiny_models_too(monkeypatch):
    monkeypatch.setattr(job, "compile_cost", lambda *_: FREE_COMPILES)


def assert_same_vectors(ask, theirs, ours, folder, method="encode", *words):
    expected = ask("encode", folder=theirs, texts=TEXTS, method=method)
    np.testing.assert_allclose(embed(ours, TEXTS, folder, *words), expected, atol=1e-4)


@pytest.mark.exhaustive
def test_a_folder_with_every_kind_of_module_comes_in_and_goes_out(ask, tmp_path):
    source, out = tmp_path / "source", tmp_path / "out"
    head = [
        {"out_features": 12, "activation": "Tanh", "use_residual": True},
        None,
        {"out_features": 12, "activation": "GELU", "bias": False, "use_residual": True},
        None,
    ]
    ask(
        "save",
        source=TOKENIZER_CASES / "byte-level-bpe/model",
        folder=source,
        pooling={"pooling_mode": ALL_MODES, "include_prompt": False},
        head=head,
        max_length=12,
        prompts=PROMPTS,
        default_prompt_name="other",
        truncate_dim=10,
    )
    tpuframe("export", source, out)
    assert_same_vectors(ask, source, source, tmp_path)
    assert_same_vectors(ask, out, source, tmp_path)
    assert_same_vectors(ask, source, out, tmp_path, "encode_document", "--prompt=document")


def family_folder(family, folder):
    write_folder(folder, family)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(CASES / "t5gemma2-encoder/model" / name, folder)
    return folder


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["umt5", "t5gemma", "t5gemma2"])
def test_each_family_comes_in_trains_and_goes_out(family, ask, tmp_path):
    base, saved, run = (
        family_folder(family, tmp_path / "base"),
        tmp_path / "saved",
        tmp_path / "run",
    )
    settings = json.loads((base / "tokenizer_config.json").read_text())
    without_images = json.dumps(settings | {"processor_class": "AutoTokenizer"})
    shutil.copytree(base, source := tmp_path / "source")
    (source / "tokenizer_config.json").write_text(without_images)
    head = [{"out_features": 8, "activation": "Identity"}]
    ask("save", source=source, folder=saved, pooling={}, head=head, prompts=PROMPTS)
    assert_same_vectors(ask, saved, saved, tmp_path, "encode_query", "--prompt=query")
    # The case's own file lacks the rule for spaces that GemmaTokenizer adds as it loads.
    shutil.copy(saved / "tokenizer.json", base)
    train("embedder", base, run, "model.embedder.dense=[{size: 8}]", "data.prefix=a ")
    tpuframe("export", run, tmp_path / "out")
    assert_same_vectors(ask, tmp_path / "out", run, tmp_path)


def train(config, model, run, *words):
    data = write_records(run.with_name("records.jsonl"))
    words = [*QUICK, f"model.pretrained={model}", f"run_dir={run}", *words]
    words += [f"data.train={data}", f"data.eval={data}", "data.negative_field=negatives"]
    words += ["data.max_negatives=3", "model.dropout_rate=0", "train.global_batch_size=8"]
    words += [f"train.steps={STEPS}", "train.log_every=1", f"optimizer.learning_rate={RATE}"]
    return tpuframe("train", config, *words)[1]


@pytest.mark.parametrize("devices", [[], SEVERAL], ids=["one", "several"])
def test_contrastive_losses_and_the_export(devices, ask, tmp_path):
    source, run, out = tmp_path / "source", tmp_path / "run", tmp_path / "out"
    head = [{"out_features": 8, "activation": "Tanh"}]
    prompts = {"query": "q: ", "document": "doc: "}
    pooling = {"include_prompt": False}
    ask("save", source=DENSE, folder=source, pooling=pooling, head=head, prompts=prompts)
    log = train(
        "embedder", source, run, "data.input_length=32", "contrastive.temperature=0.1", *devices
    )
    assert "cut to fit data.target_length=32" in log
    assert devices or "the texts of each step's 8 examples are packed" in log

    settings = {"folder": source, "records": RECORDS, "prefixes": list(prompts.values())}
    settings |= {"max_length": 32, "temperature": 0.1, "rate": RATE}
    losses = ask("contrastive", steps=STEPS + 1, **settings)
    assert logged(run, "loss") + logged(run, "eval_loss") == pytest.approx(losses, abs=1e-4)
    assert losses[-1] < losses[0] - 0.1
    if not devices:
        tpuframe("export", run, out)
        assert_same_vectors(ask, out, run, tmp_path)
        assert_same_vectors(ask, out, run, tmp_path, "encode_document", "--prompt=document")
        found = evaluate(run, tmp_path / "records.jsonl")
        assert found["loss"] == pytest.approx(losses[-1], abs=1e-4)


@pytest.mark.parametrize(
    "devices", [[], pytest.param(SEVERAL, marks=pytest.mark.exhaustive)], ids=["one", "several"]
)
def test_rerank_losses_and_the_export(devices, ask, tmp_path):
    source, run, out = tmp_path / "source", tmp_path / "run", tmp_path / "out"
    tpuframe("export", write_checkpoint(tmp_path / "base", make_tensors()), source)
    train("reranker", source, run, "data.input_length=96", *devices)
    losses = ask("rerank", folder=source, records=RECORDS, steps=STEPS + 1, rate=RATE)
    assert logged(run, "loss") + logged(run, "eval_loss") == pytest.approx(losses, abs=1e-4)
    assert losses[-1] < losses[0]
    if not devices:
        tpuframe("export", run, out)
        assert "Query: QUERY Document: DOCUMENT Relevant:" in (out / "README.md").read_text()
        reranker = Reranker(DataConfig(), load_tokenizer(run), batch_size=2)
        ours = reranker.scores(load_pretrained(run), ["a kite"] * len(TEXTS), TEXTS)
        theirs = ask("monot5", folder=out, query="a kite", documents=TEXTS)
        np.testing.assert_allclose(ours, theirs, atol=1e-4)
