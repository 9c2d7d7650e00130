"""What an export keeps, what further training takes from it, and the mean of checkpoints."""

import json
import shutil

import numpy as np
import pytest
import safetensors.numpy

from tests.pretrained.support import read_json
from tests.use.support import BASE, tpuframe
from tpuframe import load_weights
from tpuframe.errors import UserError
from tpuframe.launch.bundle import config_text
from tpuframe.pretrained.input_format import FORMAT_FILE, InputFormat, read_input_format
from tpuframe.run import load_config

FORMAT = {
    "prefix": "007",
    "input_template": "under {context} quiet {input}",
    "truncate_field": "context",
    "target_field": "answer",
    "input_length": 300,
    "target_length": 200,
}


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    folder = tmp_path_factory.mktemp("formatted") / "export"
    tpuframe("export", BASE, folder, *(f"data.{key}={x}" for key, x in FORMAT.items()))
    return folder


def further(export, *words, config="finetune"):
    return load_config(config, [f"model.pretrained={export}", *words]).for_training()


def test_an_export_tells_transformers_its_lengths(export):
    assert read_json(export / "tokenizer_config.json")["model_max_length"] == 300
    assert read_json(export / "generation_config.json")["max_new_tokens"] == 200
    assert 'prefix: "007"' in (export / "README.md").read_text()


def test_the_card_leaves_out_a_field_that_a_template_replaces(tmp_path):
    keys = "data.input_field=input", "data.input_template=Q: {q}", "data.target_field=answer"
    tpuframe("export", BASE, tmp_path / "export", *keys)
    card = (tmp_path / "export" / "README.md").read_text()
    assert "input_field" not in card and "input_template:" in card and "target_field:" in card


def test_an_export_of_an_export_keeps_the_format(export, tmp_path):
    tpuframe("export", export, tmp_path / "again")
    assert read_input_format(str(tmp_path / "again")) == read_input_format(str(export))
    assert read_input_format(str(export)).data == FORMAT


def test_further_training_takes_the_format_and_says_so(export, caplog):
    caplog.set_level("INFO", "tpuframe")
    config = further(export)
    assert {key: getattr(config.data, key) for key in FORMAT} == FORMAT
    assert caplog.text.count("input format from") == 1 and "data.prefix='007'" in caplog.text
    assert config.generate.max_new_tokens is None  # The limit for transformers is no setting.


def test_written_keys_win_even_where_they_equal_a_default(export):
    data = further(export, "data.prefix=", "data.input_length=128", "data.input_field=input").data
    assert (data.prefix, data.input_length, data.input_template) == ("", 128, None)
    assert (data.truncate_field, data.target_field, data.target_length) == (None, "answer", 200)


def test_pretraining_takes_nothing(export):
    data = further(export, config="continue_pretraining").data
    assert (data.prefix, data.input_length, data.input_template) == ("", 512, None)


def test_the_hosts_of_a_launch_take_the_same(export, tmp_path):
    config = load_config("finetune", [f"model.pretrained={export}", "data.target_length=128"])
    (tmp_path / "shipped.yaml").write_text(config_text(config))
    shipped = load_config(tmp_path / "shipped.yaml").for_training().data
    assert (shipped.prefix, shipped.input_length, shipped.target_length) == ("007", 300, 128)


def test_a_prefix_that_every_source_has_is_the_models():
    def of(*entries):
        data = {"objective": "seq2seq", "prefix": "", "input_template": "{a} {b}"}
        return InputFormat.of_config({"data": data | {"train": list(entries)}})

    found = of({"path": "x", "prefix": "p: ", "input_field": "c"})
    assert found.data_config.prefix == "p: "
    assert found.data_config.template("input").fields == ("c",)
    found = of({"path": "x", "prefix": "p: "}, {"path": "y", "prefix": "q: "})
    assert (found.data["prefix"], found.prefixes) == ("", ("p: ", "q: "))


def test_a_model_lists_its_several_prefixes_until_one_is_chosen(export, tmp_path):
    folder = shutil.copytree(export, tmp_path / "mixed")
    mixed = read_json(export / FORMAT_FILE) | {"prefixes": ["p: ", "q: "]}
    (folder / FORMAT_FILE).write_text(json.dumps(mixed))
    assert "several prefixes ('p: ', 'q: ')" in tpuframe("export", folder, tmp_path / "both")[1]
    assert read_input_format(str(tmp_path / "both")).prefixes == ("p: ", "q: ")
    tpuframe("export", folder, tmp_path / "one", "data.prefix=q: ")
    chosen = read_input_format(str(tmp_path / "one"))
    assert (chosen.data["prefix"], chosen.prefixes) == ("q: ", ())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 2}, "a newer tpuframe"),
        ({"data": {"objective": "os:system"}}, "data.objective: is no part of an input format"),
        ({"data": {"input_length": "long"}}, "input_length: expected a whole number"),
    ],
)
def test_a_format_that_cannot_be_read_is_refused(export, tmp_path, change, message):
    folder = shutil.copytree(export, tmp_path / "copy")
    (folder / FORMAT_FILE).write_text(json.dumps(read_json(export / FORMAT_FILE) | change))
    with pytest.raises(UserError, match=message):
        read_input_format(str(folder))


@pytest.mark.slow
def test_a_resume_keeps_the_format_that_the_run_began_with(trained, tmp_path):
    run = shutil.copytree(trained("prefix"), tmp_path / "run")
    source = shutil.copytree(trained("template").parent / "export", tmp_path / "source")
    config = run / "config.yaml"
    config.write_text(config.read_text().replace(str(BASE), str(source)))
    data = further(source, f"run_dir={run}").data
    assert (data.prefix, data.input_template) == ("small yellow: ", None)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["prefix", "lora"])
def test_an_average_is_the_mean_of_its_checkpoints(trained, kind, tmp_path):
    def exported(steps):
        _, log = tpuframe("export", trained(kind), tmp_path / steps, "--checkpoint", steps)
        assert ("the mean of these 3 checkpoints" in log) == ("," in steps)
        return safetensors.numpy.load_file(tmp_path / steps / "model.safetensors")

    each, mean = [exported(step) for step in ("20", "40", "60")], exported("20,40,60")
    assert mean.keys() == each[0].keys()
    for name, found in mean.items():
        expected = np.mean([x[name] for x in each], axis=0, dtype=np.float64)
        np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-6)
    assert not np.allclose(mean["shared.weight"], each[2]["shared.weight"], atol=1e-3)
    if kind == "prefix":
        table = load_weights(trained(kind), checkpoint=20)["embedding.table"]
        np.testing.assert_array_equal(each[0]["shared.weight"], table)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["20,30"], "no checkpoint of step 30; it has 20, 40, 60"),
        (["20,20"], "name each step once"),
        (["20,best"], "model.checkpoint[1]: expected a whole number"),
        (["20,40", "--adapter"], "only a whole text model can be averaged"),
    ],
)
def test_a_bad_average_is_refused(trained, flags, message, tmp_path):
    words = "export", trained("lora"), tmp_path / "out", "--checkpoint", *flags
    assert message in tpuframe(*words, status=2)[1]
    assert not (tmp_path / "out").exists()
