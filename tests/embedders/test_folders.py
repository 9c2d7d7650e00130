"""sentence-transformers folders and encoder-only ones, with no PyTorch at hand."""

import json
import shutil

import numpy as np
import pytest
import safetensors.numpy

from tests.embedders.support import CASES, DENSE, embed, write_records
from tests.pretrained.support import QUICK, read_json, tpuframe
from tpuframe import load_pretrained, pipeline, save_pretrained
from tpuframe.data import DataConfig
from tpuframe.errors import UserError
from tpuframe.models.loading import open_pretrained
from tpuframe.run import load_config
from tpuframe.tasks.resolution import Reading, resolve

SENTENCES = (DENSE.parent / "sentences.txt").read_text().splitlines()
EXPECTED = read_json(DENSE.with_name("dense.expected.json"))


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(DENSE, tmp_path / "model")


def change(file, **values):
    file.write_text(json.dumps(read_json(file) | values))


def test_the_vectors_are_sentence_transformers_own_before_and_after_an_export(tmp_path):
    tpuframe("export", DENSE, tmp_path / "out")
    for model in (DENSE, tmp_path / "out"):
        np.testing.assert_allclose(embed(model, SENTENCES, tmp_path), EXPECTED, atol=1e-5)
    assert embed(DENSE, SENTENCES, tmp_path, "--pool=mean").shape == (2, 16)


def test_an_embedder_is_saved_and_used_from_python(tmp_path):
    data = DataConfig(objective="contrastive", prefix="A red ", document_prefix="Prices ")
    save_pretrained(load_pretrained(DENSE), DENSE, tmp_path, data=data)
    model = pipeline(tmp_path, overrides=QUICK)
    query = model.embed(SENTENCES[0].removeprefix("A red "))
    document = model.embed(SENTENCES[1].removeprefix("Prices "), prompt="document")
    np.testing.assert_allclose([query, document], EXPECTED, atol=1e-5)
    assert "SentenceTransformer(" in (tmp_path / "README.md").read_text()
    config = resolve(load_config("embedder", [f"model.pretrained={tmp_path}"]), Reading.EVERYTHING)
    assert (config.data.prefix, config.data.document_prefix) == ("A red ", "Prices ")


def test_the_layout_of_the_first_releases_is_read(folder, tmp_path):
    (nested := folder / "0_Transformer").mkdir()
    for file in folder.glob("*.*"):
        if file.name not in ("modules.json", "config_sentence_transformers.json"):
            file.rename(nested / file.name)
    modules = read_json(folder / "modules.json")
    for module in modules:
        module["type"] = "sentence_transformers.models." + module["type"].rpartition(".")[2]
    modules[0]["path"] = nested.name
    (folder / "modules.json").write_text(json.dumps(modules))
    flags = {"pooling_mode_cls_token": False, "pooling_mode_mean_tokens": True}
    (folder / "1_Pooling/config.json").write_text(json.dumps(flags))
    shutil.rmtree(folder / "3_Normalize")
    np.testing.assert_allclose(embed(folder, SENTENCES, tmp_path), EXPECTED, atol=1e-5)


def test_prompts_and_the_length_limit_apply(folder, tmp_path):
    prompts = {"query": "A red ", "passage": "Prices "}
    change(folder / "config_sentence_transformers.json", prompts=prompts)
    change(folder / "sentence_bert_config.json", max_seq_length=len(SENTENCES[0]) + 1)
    kite, prices = SENTENCES[0].removeprefix("A red "), SENTENCES[1].removeprefix("Prices ")
    for texts, words, index in [
        ([SENTENCES[0] + " This is cut.", ""], [], 0),
        ([kite, ""], ["--prompt=query"], 0),
        ([kite, ""], ["data.prefix=A red "], 0),
        ([prices, SENTENCES[0]], ["--prompt=document"], 1),
    ]:
        found = embed(folder, texts, tmp_path, *words)[0]
        np.testing.assert_allclose(found, EXPECTED[index], atol=1e-5)
    file = write_records(tmp_path / "long.jsonl", [{"input": "x"}, {"input": "x" * 99}])
    words = "embed", folder, file, "--out", tmp_path / "refused.jsonl", *QUICK
    assert "Did you mean 'query'?" in tpuframe(*words, "--prompt=qeury", status=2)[1]
    assert "does not apply" in tpuframe(*words, "data.truncate_field=input", status=2)[1]
    assert "long.jsonl, line 2" in tpuframe(*words, "data.overlong=error", status=2)[1]


def test_a_run_takes_the_folders_prompts_and_modules_unless_it_sets_its_own(folder):
    prompts = {"query": "q: ", "document": "d: "}
    change(folder / "config_sentence_transformers.json", prompts=prompts, similarity_fn_name="dot")

    def resolved(*words):
        config = load_config("embedder", [f"model.pretrained={folder}", *words])
        return resolve(resolve(config, Reading.EVERYTHING), Reading.EVERYTHING)

    taken, own = resolved(), resolved("data.prefix=mine", "model.embedder.pooling=cls")
    assert (taken.data.prefix, taken.data.document_prefix) == ("q: ", "d: ")
    assert (own.data.prefix, own.data.document_prefix) == ("mine", None)
    assert own.model.embedder.modes == ("cls",)
    assert own.model.embedder.dense == taken.model.embedder.dense != ()
    assert taken.model.embedder.similarity == "cosine"


@pytest.mark.parametrize(
    ("types", "message"),
    [
        ({3: "sentence_transformers.models.LayerNorm"}, "has a LayerNorm module"),
        ({1: "InstructorEmbedding.Pooling"}, "has a InstructorEmbedding.Pooling module"),
        ({1: "sentence_transformers.models.Normalize"}, "lists Transformer, Normalize, Dense"),
        ({0: None}, "does not list modules"),
    ],
)
def test_any_other_module_is_refused_by_name(folder, types, message):
    modules = read_json(folder / "modules.json")
    changed = [x | {"type": types.get(i, x["type"])} for i, x in enumerate(modules)]
    (folder / "modules.json").write_text(json.dumps(changed))
    with pytest.raises(UserError, match=message):
        open_pretrained(str(folder))


@pytest.mark.parametrize(
    ("file", "values", "message"),
    [
        ("sentence_bert_config.json", {"do_lower_case": True}, "do_lower_case=True"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "median"),
        ("2_Dense/config.json", {"activation_function": "torch.nn.Mish"}, "torch.nn.Mish"),
        ("2_Dense/config.json", {"module_input_name": "token_embeddings"}, "token_embeddings"),
    ],
)
def test_a_setting_that_we_lack_is_refused_by_name(folder, file, values, message):
    change(folder / file, **values)
    with pytest.raises(UserError, match=message):
        open_pretrained(str(folder))


def test_an_encoder_only_t5gemma_2_comes_in_and_goes_out(tmp_path):
    case, out = CASES / "t5gemma2-encoder", tmp_path / "out"
    texts = (case / "lower.txt").read_text().splitlines()
    found = embed(case / "model", texts, tmp_path)
    np.testing.assert_allclose(found, read_json(case / "expected.json"), atol=1e-5)
    tpuframe("export", case / "model", out)
    ours, theirs = (
        safetensors.numpy.load_file(x / "model.safetensors") for x in (out, case / "model")
    )
    np.testing.assert_equal(ours, theirs)
    assert open_pretrained(str(out)).config == open_pretrained(str(case / "model")).config
