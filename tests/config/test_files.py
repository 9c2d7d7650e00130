"""Config files as people save them, and hostile ones."""

import codecs
import json
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tpuframe.config import yaml_text
from tpuframe.config.sources import bundled_configs, read_values
from tpuframe.config.values import untyped
from tpuframe.errors import ConfigError
from tpuframe.run import load_config

CLEAN = "run_dir: café\ntpu:\n  tpu_version: v5e\noptimizer:\n  learning_rate: 0.0001\ntrain:\n  steps: 10000\n"  # noqa: E501
AS_JSON = {
    "run_dir": "café",
    "tpu": {"tpu_version": "v5e"},
    "optimizer": {"learning_rate": 1e-4},
    "train": {"steps": 10000},
}
FORMS = {
    "bom": codecs.BOM_UTF8 + CLEAN.encode(),
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-le"),
    "big-endian utf-16": CLEAN.encode("utf-16-be"),
    "windows-1252": CLEAN.encode("cp1252"),
    "exponent": CLEAN.replace("0.0001", "1e-4").replace("10000", "1e4").encode(),
    "capitals": CLEAN.replace("v5e", "V5e").encode(),
    "underscores": CLEAN.replace("10000", "10_000").encode(),
    "tabs": CLEAN.replace("  ", "\t").replace(": ", ":\t").replace("\n", "\t\n").encode(),
    "quoted numbers": CLEAN.replace("10000", '"10000"').encode(),
    "dotted keys": CLEAN.replace("train:\n  steps", "train.steps").encode(),
    "an empty section": (CLEAN + "mesh:\n").encode(),
    "a key without a value in braces": (CLEAN + "data: {eval:}\n").encode(),
    "compact json": json.dumps(AS_JSON, separators=(",", ":")).encode(),
    "json with tabs": json.dumps(AS_JSON, indent="\t").encode(),
}


def load(folder, content, *overrides):
    path = folder / "run.yaml"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return load_config(path, overrides)


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_clean_config(tmp_path, form):
    clean = load(tmp_path, CLEAN)
    assert (clean.run_dir, clean.optimizer.learning_rate) == ("café", 1e-4)
    assert load(tmp_path, FORMS[form]) == clean


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(28))
REFUSED = {
    "seed: 1\ntrain:\n  steps: 1\nseed: 2\n": r"run.yaml, line 4: duplicate key 'seed', first on line 1",  # noqa: E501
    "train:\n  steps: 1\n\tlog_every: 2\n": "line 3: .*tabs and spaces",
    "train:\n  steps: [1\n": r"run.yaml, line \d",
    "train.steps: 1\ntrain:\n  steps: 2\n": "train.steps is set twice",
    "train: {<<: {}, steps: 1, steps: 2}": "duplicate key 'steps'",
    "%YAML 1.7\n---\nseed: 1": "run.yaml",
    "- seed\n": "key: value",
    "seed: !!python/object/apply:os.getcwd []\n": "line 1: the tag",
    "seed: 1\n---\nseed: 2\n": "line 2",
    "seed: \x01\n": "line 1: remove the control character",
    'run_dir: "\\ud800"\n': "escape",
    "extends: run.yaml\n": "cycle",
    "extends: quikstart\n": "Did you mean 'quickstart'",
    "extends: {a: b}\n": "expected a path",
    "seed: " + "[" * 5000: "nested more than 32",
    "seed: &a [*a]\n": "nested more than 32",
    BOMB: "once aliases are expanded",
    "#" * 300_000: "at most 256 KiB",
}


@pytest.mark.parametrize(("text", "message"), REFUSED.items(), ids=range(len(REFUSED)))
def test_a_bad_file_is_refused_quickly_with_its_cause(tmp_path, text, message):
    began = time.process_time()
    with pytest.raises(ConfigError, match=message):
        load(tmp_path, text)
    assert time.process_time() - began < 3


def test_later_sources_win_key_by_key(tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/a.yaml").write_text("extends: b.yaml\nseed: 1\ntrain: {log_every: 1}")
    (tmp_path / "sub/b.yaml").write_text("seed: 9\ntrain: {steps: 7, eval_every: 3}")
    text = "extends: [quickstart, sub/a.yaml, tpu/v5e-8]\ntrain: {eval_every: 4, steps: 8}"
    config = load(tmp_path, text, "train.steps=2", "train.steps=5")
    assert (config.seed, config.model.preset, config.tpu.cores_per_slice) == (1, "tiny", 8)
    assert (config.train.steps, config.train.log_every, config.train.eval_every) == (5, 1, 4)
    assert config.run_dir == "runs/run"


def test_aliases_and_merges_give_separate_values(tmp_path):
    text = "a: &a {x: 1, null: 2}\nb: *a\nb.y: 3\nc: {<<: [*a, {x: 4, z: 5}], null: 6}"
    (tmp_path / "run.yaml").write_text(text)
    assert untyped(read_values(tmp_path / "run.yaml")) == {
        "a": {"x": 1, "null": 2},
        "b": {"x": 1, "null": 2, "y": 3},
        "c": {"x": 1, "null": 6, "z": 5},
    }


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.text(st.characters(codec="utf-8", exclude_characters="\r")))
def test_utf_8_is_never_taken_for_another_encoding(text):
    text = f"# coding: cp1252\nprefix: {text}"
    assert yaml_text.decode(text.encode(), "test") == text


def test_a_longer_cycle_is_spelled_out(tmp_path):
    (tmp_path / "other.yaml").write_text("extends: run.yaml")
    with pytest.raises(ConfigError, match=r"run.yaml -> .*other.yaml -> .*run.yaml"):
        load(tmp_path, "extends: other.yaml")


@pytest.mark.parametrize(
    "text", ["007", "1.10", "off", "translate: ", "a #b", "*.txt", "a=b", "[x"]
)
def test_an_override_of_a_text_key_stays_as_typed(text):
    assert load_config("quickstart", [f"data.prefix={text}"]).data.prefix == text


def test_overrides_take_lists_and_null():
    config = load_config("quickstart", ["data.eval=null", "data.train=[{path: a, weight: 2}, b]"])
    assert config.data.eval is None
    assert (config.data.train[0].weight, config.data.train[1]) == (2.0, "b")


@pytest.mark.parametrize("name", bundled_configs())
def test_a_bundled_config_survives_being_printed(tmp_path, name):
    config = load_config(name).resolved()
    assert load(tmp_path, yaml_text.dump(config.to_mapping())) == config


YAML_LIKE = st.lists(
    st.sampled_from([*" \t\n\n:-[]{},#&*!|>'\"?%\\.<\0é", ": ", "<<", "a", "seed", "extends", "1"]),
    max_size=25,
).map("".join)


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(st.one_of(YAML_LIKE.map(str.encode), st.binary(max_size=20)))
def test_any_bytes_give_values_or_a_config_error(tmp_path_factory, content):
    path = tmp_path_factory.getbasetemp() / "fuzz.yaml"
    path.write_bytes(content)
    try:
        values = read_values(path)
    except ConfigError as error:
        values = {"error": str(error)}
    assert isinstance(values, dict)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.one_of(st.text(), YAML_LIKE, st.sampled_from(["null", "1e-4", "true", "1_0", "a " * 90])))
def test_any_text_survives_a_round_trip(text):
    values = {"section": {"key": text, "list": [text, 1e-5]}}
    assert untyped(yaml_text.parse(yaml_text.dump(values), "test")) == values
