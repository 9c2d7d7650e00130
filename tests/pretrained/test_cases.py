"""Models with unusual tokenizers and settings. The right values are from transformers 5.27.1."""

import json
import shutil

import pytest

from tests.pretrained.support import CASES, QUICK, evaluate, read_json, tpuframe
from tpuframe.data import load_tokenizer
from tpuframe.pretrained.generation_settings import read_generation_settings, their_settings

RIGHT = {
    "sentinels-first": {"loss": 0.00431, "exact_match": 100},
    "no-sentinels": {"loss": 0.17756, "exact_match": 100},
    "added-tokens": {"loss": 0.00123, "tokens": 32},
    "byte-level-bpe": {"loss": 0.22385, "exact_match": 75},
}
SETTINGS = {"num_beams": 3, "no_repeat_ngram_size": 2, "repetition_penalty": 1.3}


def slow_but(first, names):
    return [pytest.param(n, marks=() if n == first else pytest.mark.slow) for n in names]


@pytest.mark.parametrize("case", slow_but("byte-level-bpe", RIGHT))
def test_eval_is_right_before_and_after_an_export(case, tmp_path):
    source = CASES / case / "model"
    tpuframe("export", source, tmp_path)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        assert (tmp_path / name).read_bytes() == (source / name).read_bytes()
    for model in (source, tmp_path):
        found = evaluate(model, CASES / case / "eval.jsonl", "--metrics", "exact_match")
        assert {key: found[key] for key in RIGHT[case]} == pytest.approx(RIGHT[case], abs=1e-5)


@pytest.mark.slow
def test_generation_settings_are_defaults_that_survive_tuning_and_export(tmp_path):
    source, run, out = CASES / "generation-settings/model", tmp_path / "run", tmp_path / "out"
    text, log = tpuframe("generate", source, "--text", "river", *QUICK)
    assert text == "river river bright river\n"
    assert "beams=3" in log and "repetition_penalty=1.3" in log
    plain = "--beams=1", "generate.repetition_penalty=1", "generate.no_repeat_ngram_size=0"
    assert tpuframe("generate", source, "--text", "river", *plain, *QUICK)[0] != text

    words = f"model.pretrained={source}", f"data.train={CASES}/no-sentinels/eval.jsonl"
    words += f"run_dir={run}", "train.steps=1", "optimizer.learning_rate=1e-9"
    tpuframe("train", "finetune", *words, "generate.length_penalty=1.001", *QUICK)
    tpuframe("export", run, out)
    expected = SETTINGS | {"max_new_tokens": 11, "length_penalty": 1.001}
    assert expected.items() <= read_json(out / "generation_config.json").items()
    assert tpuframe("generate", out, "--text", "river", *QUICK)[0] == text


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"max_length": 20, "num_beams": 1, "top_k": 50, "temperature": 0.7}, {}),
        ({"max_length": 9, "min_length": 4}, {"max_new_tokens": 8, "min_new_tokens": 3}),
        ({"max_length": 9, "max_new_tokens": 30}, {"max_new_tokens": 30}),
        ({"do_sample": True}, {"temperature": 1.0, "top_k": 50}),
        ({"do_sample": True, "top_k": 0, "top_p": 0.9}, {"temperature": 1.0, "top_p": 0.9}),
    ],
)
@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
def test_settings_are_translated(tmp_path, file, theirs, ours, caplog):
    (tmp_path / file).write_text(json.dumps(theirs))
    assert read_generation_settings(str(tmp_path)) == ours
    assert not caplog.text


def test_a_setting_that_is_not_applied_is_named_and_handed_on(tmp_path, caplog):
    from tpuframe.models.t5 import GenerationConfig

    (tmp_path / "generation_config.json").write_text('{"bad_words_ids": [[5]]}')
    assert read_generation_settings(str(tmp_path)) == {}
    assert "bad_words_ids=[[5]]" in caplog.text
    written = their_settings(GenerationConfig(top_p=0.5).to_mapping(), str(tmp_path))
    sampling = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 0.5}
    assert written == {"bad_words_ids": [[5]], **sampling}


@pytest.mark.slow
def test_a_run_from_scratch_takes_its_tokenizers_ids_and_resumes_without_it(tmp_path):
    vocabulary = shutil.copytree(CASES / "byte-level-bpe/model", tmp_path / "vocabulary")
    words = "train", "finetune", "model.preset=tiny", f"data.tokenizer={vocabulary}", *QUICK
    words += f"run_dir={tmp_path / 'run'}", f"data.train={CASES}/byte-level-bpe/eval.jsonl"
    words += "model.num_encoder_layers=1", "model.num_decoder_layers=1"
    tpuframe(*words, "train.steps=1")
    expected = load_tokenizer(vocabulary).fingerprint
    shutil.rmtree(vocabulary)
    tpuframe(*words, "train.steps=2")
    tpuframe("export", tmp_path / "run", tmp_path / "out")
    assert read_json(tmp_path / "out/config.json")["eos_token_id"] == 2
    assert load_tokenizer(tmp_path / "out").fingerprint == expected
