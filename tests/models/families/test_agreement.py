"""umT5, T5Gemma and T5Gemma 2 against what transformers 5.27.1 gave for the same weights."""

import copy
import json
import os
import pathlib
import subprocess

import jax
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

from tests.models.families import seeded
from tpuframe import TPUConfig, create_mesh, generate, load_pretrained
from tpuframe.errors import UserError
from tpuframe.generation.decoding import GenerationConfig
from tpuframe.layers import Execution
from tpuframe.models.config import ModelConfig
from tpuframe.models.loading import open_pretrained
from tpuframe.models.registry import family_of
from tpuframe.parallel.sharding import batch_sharding
from tpuframe.training.weights import named_leaves

HERE = pathlib.Path(__file__).parent
GOLDEN = json.loads((HERE / "golden.json").read_text())
PYTHON = os.environ.get("TPUFRAME_TRANSFORMERS_PYTHON")
FAST_COMPILE = {"xla_backend_optimization_level": 0}
every_family = pytest.mark.parametrize("family", GOLDEN)


def write_folder(folder, family, config=None, rename=lambda name: name):
    golden = GOLDEN[family]
    tensors = {rename(n): seeded.weight(n, x) for n, x in golden["shapes"].items() if rename(n)}
    folder.mkdir(exist_ok=True)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config or golden["config"]))
    return folder


def export(folder, out):
    model = load_pretrained(folder, "local")
    exported = family_of(model.config).to_transformers(model.config, named_leaves(nnx.state(model)))
    out.mkdir()
    tensors = {x.name: exported.tensor(name).copy() for name, x in exported.names.items()}
    safetensors.numpy.save_file(tensors, out / "model.safetensors", {"format": "pt"})
    (out / "config.json").write_text(json.dumps(exported.config_json))
    return tensors


def packed(examples, rows):
    """The first row holds both examples and some padding, and the others nothing."""
    ids, segment_ids = np.zeros((2, rows, sum(map(len, examples)) + 2), np.int32)
    ids[0, :-2] = np.concatenate(examples)
    segment_ids[0, :-2] = np.repeat([1, 2], list(map(len, examples)))
    return ids, segment_ids


def check_forward_and_backward(model, family, rows=1, place=lambda x: x):
    start, golden = model.config.token_ids.start, GOLDEN[family]
    inputs, input_segments = packed(seeded.INPUTS, rows)
    shifted, segments = packed([[start, *ids[:-1]] for ids in seeded.TARGETS], rows)
    labels = (
        jax.nn.one_hot(packed(seeded.TARGETS, rows)[0], seeded.VOCAB) * (segments > 0)[..., None]
    )
    graph, params, rest = nnx.split(model, nnx.Param, ...)

    def loss(params, rest, batch):
        logits = nnx.merge(graph, params, rest)(*batch)
        return -(labels * jax.nn.log_softmax(logits)).sum(), logits

    step = jax.jit(jax.grad(loss, has_aux=True), compiler_options=FAST_COMPILE)
    gradients, logits = step(params, rest, place((inputs, shifted, input_segments, segments)))
    expected = np.concatenate(golden["logits"])
    np.testing.assert_allclose(np.asarray(logits)[0, :-2, ::8], expected, atol=1e-4)
    assert np.isfinite(np.asarray(logits)).all()
    gradients = named_leaves(gradients)
    names = family_of(model.config).to_transformers(model.config, gradients).names
    norms = {names[name].name: np.linalg.norm(np.asarray(x)) for name, x in gradients.items()}
    assert norms == pytest.approx(golden["gradient_norms"], rel=1e-3)
    assert sum(x.size for x in gradients.values()) == model.config.num_parameters


@pytest.mark.slow
@every_family
def test_a_packed_row_has_the_logits_and_gradients_of_its_examples(family, tmp_path):
    model = load_pretrained(write_folder(tmp_path, family), "local", Execution(scan_layers=True))
    check_forward_and_backward(model, family)


@pytest.mark.exhaustive
@every_family
def test_so_it_has_with_flash_attention_and_remat_on_8_devices(family, tmp_path):
    mesh = create_mesh(TPUConfig(), {"data": 2, "fsdp": 2, "tensor": 2})
    execution = Execution(remat="minimal", scan_layers=True)
    model = load_pretrained(write_folder(tmp_path, family), "flash", execution, mesh=mesh)
    with jax.set_mesh(mesh):
        check_forward_and_backward(
            model, family, 4, lambda batch: jax.device_put(batch, batch_sharding(mesh))
        )


@pytest.mark.slow
@every_family
def test_greedy_ids(family, tmp_path):
    model = load_pretrained(write_folder(tmp_path, family), "local")
    config = GenerationConfig(max_new_tokens=seeded.NEW_TOKENS)
    outputs = generate(model, seeded.INPUTS, config, compiler_options=FAST_COMPILE)
    assert outputs == GOLDEN[family]["greedy"]


@every_family
def test_an_export_gives_back_every_tensor_and_the_same_model(family, tmp_path):
    tensors = export(write_folder(tmp_path / "in", family), tmp_path / "out")
    expected = {name: seeded.weight(name, x) for name, x in GOLDEN[family]["shapes"].items()}
    np.testing.assert_equal(tensors, expected)
    source, again = (open_pretrained(str(tmp_path / name)).config for name in ("in", "out"))
    assert source == again
    # A file that leaves out what it can gets transformers' defaults.
    brief = open_pretrained(str(write_folder(tmp_path, family, seeded.CONFIGS[family]))).config
    assert brief.to_mapping() | {"vision": None} == source.to_mapping() | {"vision": None}


@pytest.mark.slow
@pytest.mark.skipif(not PYTHON, reason="set TPUFRAME_TRANSFORMERS_PYTHON")
def test_transformers_loads_the_exports_with_the_same_results(tmp_path):
    for family in GOLDEN:
        source = write_folder(tmp_path / f"{family}.in", family)
        export(source, tmp_path / family)
    script = [PYTHON, HERE / "transformers_side.py", tmp_path / "answers", tmp_path]
    subprocess.run(script, check=True, timeout=900)
    for family, found in json.loads((tmp_path / "answers").read_text()).items():
        assert (found["faults"], found["greedy"]) == ([], GOLDEN[family]["greedy"])
        logits = [np.concatenate(side["logits"]) for side in (found, GOLDEN[family])]
        np.testing.assert_allclose(*logits, atol=1e-4)


def test_an_encoder_only_t5gemma_opens(tmp_path):
    config = GOLDEN["t5gemma"]["config"] | {"architectures": ["T5GemmaEncoderModel"]}
    folder = write_folder(
        tmp_path / "in", "t5gemma", config, lambda n: ".encoder." in n and n.removeprefix("model.")
    )
    whole = load_pretrained(write_folder(tmp_path, "t5gemma")).without_decoder()
    encoder = load_pretrained(folder)
    np.testing.assert_equal(*(jax.device_get(named_leaves(nnx.state(x))) for x in (encoder, whole)))
    with pytest.raises(UserError, match="only an encoder"):
        encoder(np.ones((1, 2), int), np.ones((1, 2), int))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"attention_bias": True}, "attention_bias=True"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "rope_type='yarn'"),
        ({"hidden_activation": "gelu"}, "hidden_activation='gelu'"),
        ({"layer_types": ["chunked_attention"] * 4}, "layer_types="),
        ({"num_key_value_heads": 3}, "num_key_value_heads: is 3"),
        ({"vocab_size": 50}, "vocabularies of 48 and 50"),
    ],
)
def test_what_we_would_compute_differently_is_refused(change, message, tmp_path):
    config = copy.deepcopy(GOLDEN["t5gemma"]["config"])
    config["decoder"] |= change
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match=message):
        open_pretrained(str(tmp_path))


# As KerasHub's presets list them.
@pytest.mark.parametrize(
    ("preset", "count"), [("t5gemma-s-s", 312_517_632), ("t5gemma-b-b", 591_490_560)]
)
def test_presets_have_their_published_size(preset, count):
    assert ModelConfig.from_mapping({"preset": preset}).architecture().num_parameters == count
