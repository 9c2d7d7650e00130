"""`data.added_tokens` with LoRA, from training to each kind of export."""

import json
import shutil
import types

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

from tests.pretrained.support import CASES, QUICK, evaluate, read_json, tpuframe
from tpuframe.checkpoint import reader
from tpuframe.hub import ModelFiles
from tpuframe.pretrained.sources import open_files
from tpuframe.pretrained.tensors import find_tensors

pytestmark = pytest.mark.slow

SOURCE = CASES / "no-sentinels/model"
PAIRS = [{"input": word, "target": word + "{\n}"} for word in ("river", "carry", "quiet")]


def tensors_of(files):
    return {name: read() for name, read in find_tensors(files).items()}


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """Resumed once, while its source was out of reach."""
    home = tmp_path_factory.mktemp("added")
    pairs, run, base = home / "pairs.jsonl", home / "run", shutil.copytree(SOURCE, home / "base")
    pairs.write_text("\n".join(map(json.dumps, PAIRS)))
    words = f"train finetune model.pretrained={base} run_dir={run} data.train={pairs}".split()
    words += ['data.added_tokens=["{", "}", "\\n"]', "lora.rank=4", "optimizer.learning_rate=0.02"]
    words += ["data.input_length=8", "data.target_length=8", "train.global_batch_size=3", *QUICK]
    words += ["model.dropout_rate=0", "optimizer.schedule=cosine", "optimizer.decay_steps=80"]
    tpuframe(*words, "train.steps=1")
    tpuframe("export", run, home / "first")
    base.rename(home / "away")
    tpuframe(*words, "train.steps=80")
    (home / "away").rename(base)
    tpuframe("export", run, home / "out")
    first, last = (tensors_of(ModelFiles(str(home / name))) for name in ("first", "out"))
    return types.SimpleNamespace(home=home, run=run, pairs=pairs, first=first, last=last)


def test_only_the_new_rows_learn_and_the_model_writes_them(tuned):
    before = safetensors.numpy.load_file(SOURCE / "model.safetensors")["shared.weight"]
    first, last = tuned.first["shared.weight"], tuned.last["shared.weight"]
    assert last.shape == (128, 32)
    np.testing.assert_array_equal(last[:50], before)
    assert np.flatnonzero((first != last).any(axis=1)).tolist() == [50, 51, 52]
    out, _ = tpuframe("generate", tuned.home / "out", "--text", "carry", "--json", *QUICK)
    assert json.loads(out)["output"] == "carry{\n}"
    losses = [evaluate(model, tuned.pairs)["loss"] for model in (tuned.run, tuned.home / "out")]
    assert losses[0] == pytest.approx(losses[1], abs=1e-6)


def test_the_adapter_alone_comes_back_as_the_merged_model(tuned, tmp_path):
    _, log = tpuframe("export", tuned.run, tmp_path, "--adapter")
    assert "resize_token_embeddings(128)" in log
    assert read_json(tmp_path / "adapter_config.json")["r"] == 4
    merged = tensors_of(open_files(str(tmp_path)))
    tied = ("encoder.embed_tokens.weight", "decoder.embed_tokens.weight", "lm_head.weight")
    wanted = tuned.last | dict.fromkeys(tied, tuned.last["shared.weight"])
    assert merged.keys() == wanted.keys()
    for name, tensor in wanted.items():
        np.testing.assert_allclose(merged[name], tensor, atol=1e-5)
    _, log = tpuframe("export", SOURCE, tmp_path / "none", "--adapter", status=2)
    assert "has no adapter" in log


def test_bfloat16_is_the_float32_export_rounded(tuned, tmp_path):
    tpuframe("export", tuned.run, tmp_path, "--dtype", "bfloat16")
    assert read_json(tmp_path / "config.json")["dtype"] == "bfloat16"
    for name, tensor in tensors_of(ModelFiles(str(tmp_path))).items():
        assert tensor.tobytes() == tuned.last[name].astype(jnp.bfloat16).tobytes()


def test_an_export_moves_on_when_its_checkpoint_is_pruned(tuned, tmp_path, monkeypatch):
    run = shutil.copytree(tuned.run, tmp_path / "run")
    newer = (run / "checkpoints/80").rename(tmp_path / "80")
    read_arrays = reader._read_arrays

    def pruned_first(*args, **options):
        if newer.exists():
            newer.rename(run / "checkpoints/80")
            shutil.rmtree(run / "checkpoints/1")
        return read_arrays(*args, **options)

    monkeypatch.setattr(reader, "_read_arrays", pruned_first)
    assert "step 80" in tpuframe("export", run, tmp_path / "out")[1]
    found = tensors_of(ModelFiles(str(tmp_path / "out")))
    np.testing.assert_array_equal(found["shared.weight"], tuned.last["shared.weight"])
