"""`data.truncate_field` shortens one field, and keeps all of a template's other text."""

import json
import random

import numpy as np
import pytest

from tests.data.test_tokenizer_forms import texts, write
from tpuframe.data import DataConfig, EvalBatches, TrainingBatches, load_tokenizer
from tpuframe.data.corpus.prepared import prepare
from tpuframe.data.pairs import read_pairs
from tpuframe.data.shortening import Shortening, Surroundings
from tpuframe.errors import ConfigError, DataError
from tpuframe.tasks.text.jobs import TextJobs

BYTES = load_tokenizer("bytes")
RECORDS = [
    {"context": "0123456789" * n, "question": "why" + "?" * n, "target": "x"} for n in range(6)
]


def data_config(tmp_path, **changes):
    (file := tmp_path / "qa.jsonl").write_text("\n".join(map(json.dumps, RECORDS)))
    values = {"train": str(file), "eval": str(file), "objective": "seq2seq", "pack": False}
    values |= {"prefix": "> ", "input_template": "c: {context} q: {question}.", "input_length": 32}
    return DataConfig(**values | {"truncate_field": "context"} | changes)


def expected_inputs():
    """Of 32 ids, the prefix, the template's text and EOS take 11."""
    return [f"> c: {x['context'][: 21 - len(x['question'])]} q: {x['question']}." for x in RECORDS]


def trained_on(config):
    batches = TrainingBatches(config, BYTES, seed=0, global_batch_size=1)
    return sorted(BYTES.decode(next(batches)["input_ids"][0]) for _ in RECORDS)


@pytest.mark.parametrize("overlong", ["truncate", "error"])
@pytest.mark.parametrize("field", ["{context}", "{context?}"])
def test_training_evaluation_and_generation_keep_the_question(tmp_path, overlong, field):
    template = f"c: {field} q: {{question}}."
    config = data_config(tmp_path, overlong=overlong, input_template=template)
    assert trained_on(config) == sorted(expected_inputs())
    held_out = EvalBatches(config, BYTES, batch_size=1).examples()
    assert [BYTES.decode(x.input_ids) for x in held_out] == expected_inputs()
    jobs = TextJobs(config, BYTES, None, None, False)
    generated_from = jobs._inputs(list(read_pairs(config.eval, config)))
    np.testing.assert_equal(generated_from, [x.input_ids for x in held_out])
    summary = TrainingBatches(config, BYTES, seed=0, global_batch_size=1).summary()
    assert "shortened  4 inputs" in summary and "truncated  0 " in summary


def test_a_streamed_file_is_shortened_too(tmp_path, monkeypatch):
    monkeypatch.setattr("tpuframe.data.corpus.opening.SMALL_BYTES", 0)
    assert set(trained_on(data_config(tmp_path))) <= set(expected_inputs())


def test_a_corpus_is_shortened_as_it_is_prepared_and_never_later(tmp_path):
    prepare(data_config(tmp_path), BYTES, folder := str(tmp_path / "prepared"))
    assert trained_on(data_config(tmp_path, train=folder)) == sorted(expected_inputs())
    with pytest.raises(DataError, match="Prepare it again"):
        trained_on(data_config(tmp_path, train=folder, input_length=31))


def test_other_text_that_does_not_fit_is_an_error(tmp_path):
    with pytest.raises(DataError, match=r"line 5: even with an empty 'context'.*data.input_length"):
        trained_on(data_config(tmp_path, input_length=17))


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{contexts} {question}", "has no {context}. Did you mean 'contexts'"),
        (None, "has no {context}"),
        ("{context} {context}", "stands twice"),
    ],
)
def test_the_field_must_stand_once_in_the_template(tmp_path, template, message):
    with pytest.raises(ConfigError, match=message):
        data_config(tmp_path, input_template=template)


@pytest.mark.parametrize("name", ["t5", "keeps-spaces", "byte-level", "gemma", "bytes"])
def test_any_tokenizer_keeps_the_text_on_both_sides(name, tmp_path):
    tokenizer, rng = load_tokenizer(write(name, tmp_path)), random.Random(0)

    def letters(ids):
        return "".join(tokenizer.decode(ids).split())

    for before, field, after in zip(*(texts(150, seed) for seed in range(3)), strict=True):
        text = before + field * 3 + after
        ids, fewest = tokenizer.encode(text), len(tokenizer.encode(before + after))
        if fewest < len(ids) and "⁇" not in letters(ids):
            shortening = Shortening("field", rng.randrange(fewest, len(ids)), tokenizer)
            found = shortening(text, ids, Surroundings(before, after), "here")
            start, end = (letters(tokenizer.encode(side)) for side in (before, after))
            assert len(found) in (shortening.room, fewest)
            assert letters(found).startswith(start) and letters(found).endswith(end)


def test_a_run_that_cuts_a_template_names_the_setting(tmp_path, caplog):
    trained_on(data_config(tmp_path, truncate_field=None))
    assert "data.input_length=32; to cut one field" in caplog.text
