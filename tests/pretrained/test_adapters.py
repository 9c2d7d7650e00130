"""PEFT's adapters. The right scores are those of the unmerged model in PEFT 0.22."""

import json
import shutil

import numpy as np
import pytest
import safetensors.numpy

from tests.pretrained.support import CASES, QUICK, read_json, tpuframe
from tpuframe.errors import UserError
from tpuframe.hub import ModelFiles
from tpuframe.models.loading import load_pretrained, open_pretrained
from tpuframe.pretrained.adapters import adapter_settings, base_of
from tpuframe.pretrained.sources import open_files
from tpuframe.pretrained.tensors import find_tensors

T5, GEMMA = CASES / "adapter-t5-saved-embedding", CASES / "adapter-t5gemma-lora-embedding"
RIGHT = {T5: [-140.648, -9.688, -36.194], GEMMA: [-124.356, -8.371, -29.300]}


def changed(folder, tensors=None, **settings):
    """A copy of the T5 case's adapter, with other settings and perhaps other tensors."""
    shutil.copytree(T5 / "adapter", folder, dirs_exist_ok=True)
    values = read_json(folder / "adapter_config.json")
    values |= {"base_model_name_or_path": str(T5 / "base"), **settings}
    (folder / "adapter_config.json").write_text(json.dumps(values))
    if tensors:
        named = {f"base_model.model.{name}": x for name, x in tensors.items()}
        safetensors.numpy.save_file(named, folder / "adapter_model.safetensors")
    return str(folder)


@pytest.mark.parametrize("case", RIGHT, ids=lambda case: case.name)
def test_an_adapter_that_unties_tables_gives_pefts_scores_and_exports_them(case, tmp_path):
    out, _ = tpuframe("score", case / "adapter", case / "pairs.jsonl", *QUICK)
    found = [json.loads(line)["log_prob"] for line in out.splitlines()]
    assert found == pytest.approx(RIGHT[case], abs=1e-3)
    tpuframe("export", case / "adapter", tmp_path)
    assert tpuframe("score", tmp_path, case / "pairs.jsonl", *QUICK)[0] == out


@pytest.mark.parametrize("saved", [["shared"], None])
def test_a_copy_of_shared_is_read_by_nothing_but_an_overwrite_is_read_by_both_stacks(
    tmp_path, saved
):
    table = np.ones((384, 16), np.float32)
    name = changed(tmp_path, {"shared.weight": table}, modules_to_save=saved)
    old = safetensors.numpy.load_file(T5 / "base/model.safetensors")["shared.weight"]
    model = load_pretrained(name)
    assert not model.config.separate_decoder_embedding
    np.testing.assert_array_equal(model.embedding.table[...], old if saved else table)


@pytest.mark.parametrize(
    "option",
    [
        {"velora_config": {"num_groups": 2}},
        {"monteclora_config": {"num_samples": 8}},
        {"target_parameters": ["q.weight"]},
        {"task_type": "SEQ_CLS"},
        {"use_a_later_variant": True},
    ],
)
def test_an_option_that_merging_does_not_apply_is_refused_by_name(tmp_path, option):
    with pytest.raises(UserError, match=f"has {next(iter(option))}=.*merge_and_unload"):
        open_pretrained(changed(tmp_path, **option))


def test_an_alpha_that_is_no_number_is_refused(tmp_path):
    with pytest.raises(UserError, match="has '8' as an alpha"):
        open_pretrained(changed(tmp_path, lora_alpha="8"))


def test_tying_that_peft_does_not_restore_is_refused(tmp_path):
    tensors = {"shared.weight": np.ones((384, 16), np.float32)}
    name = changed(tmp_path, tensors, modules_to_save=["shared"], ensure_weight_tying=True)
    with pytest.raises(UserError, match="ensure_weight_tying=True"):
        open_pretrained(name)


def test_a_tensor_that_merging_does_not_apply_is_refused_by_name(tmp_path):
    name = "encoder.block.0.layer.0.SelfAttention.q.lora_gate"
    with pytest.raises(UserError, match=f"{name}, which is neither plain LoRA"):
        load_pretrained(changed(tmp_path, {name: np.ones(2, np.float32)}))


def test_a_revision_chooses_the_base_on_the_hub_and_is_written_again(tmp_path, monkeypatch):
    asked = set()

    def download(repository, file, revision=None):
        from huggingface_hub.errors import EntryNotFoundError

        asked.add((repository, revision))
        if not (T5 / "base" / file).exists():
            raise EntryNotFoundError(file)
        return T5 / "base" / file

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    name = changed(tmp_path / "in", base_model_name_or_path="someone/base", revision="refs/pr/2")
    tpuframe("export", name, tmp_path / "out")
    assert asked == {("someone/base", "refs/pr/2")}
    written = adapter_settings(base_of(ModelFiles(name)), ["q"], [], 2, 4)
    assert (written["base_model_name_or_path"], written["revision"]) == next(iter(asked))


def test_the_weights_beside_an_adapter_are_its_base(tmp_path):
    shutil.copytree(T5 / "base", tmp_path, dirs_exist_ok=True)
    merged = find_tensors(open_files(changed(tmp_path, base_model_name_or_path="/moved/away")))
    for name, tensor in find_tensors(open_files(str(T5 / "adapter"))).items():
        np.testing.assert_array_equal(merged[name](), tensor())
