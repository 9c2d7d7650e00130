"""Reading Hugging Face folders: the right numbers, or an error that names the cause."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx, serialization, traverse_util

from tests.models.t5.tiny_checkpoints import (
    BIAS,
    FAST_COMPILE,
    make_tensors,
    reference_logits,
    write_checkpoint,
)
from tpuframe import create_mesh
from tpuframe.errors import UserError
from tpuframe.hub import ModelFiles
from tpuframe.models.loading import open_pretrained
from tpuframe.models.t5 import T5Config, config_json, load_pretrained
from tpuframe.pretrained.tensors import find_tensors

TENSORS = make_tensors()
INPUTS, DECODER_INPUTS = [9, 200, 17, 383, 5, 1], [0, 44, 3, 120]
WO = "decoder.block.1.layer.2.DenseReluDense.wo.weight"
V5_SCALED = {"tie_word_embeddings": True, "scale_decoder_outputs": True}
V5_UNSCALED = {"tie_word_embeddings": True, "scale_decoder_outputs": False}


def assert_holds(folder, expected):
    found = find_tensors(ModelFiles(str(folder)))
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert found[name]().dtype == tensor.dtype
        np.testing.assert_array_equal(found[name](), tensor)


@pytest.mark.parametrize("original", [True, False], ids=["t5-1.0", "t5-1.1"])
def test_logits_match_the_definition(tmp_path, original):
    tensors = make_tensors(gated=not original, head=not original)
    changes = {"tie_word_embeddings": None, "feed_forward_proj": None} if original else V5_UNSCALED
    spare = {BIAS.format("decoder").replace("0.Self", "1.EncDec"): np.ones((32, 2), np.float32)}
    model = load_pretrained(write_checkpoint(tmp_path, tensors | spare, **changes))
    forward = jax.jit(lambda m, *ids: m(*ids), compiler_options=FAST_COMPILE)
    logits = forward(model, np.array([[*INPUTS, 0, 0]]), np.array([DECODER_INPUTS]))[0]
    # The exact GELU is 1e-3 away.
    expected = reference_logits(tensors, INPUTS, DECODER_INPUTS, scaled=original)
    np.testing.assert_allclose(logits, expected, atol=3e-5)


@pytest.mark.parametrize(
    ("changes", "head", "tied", "scaled"),
    [
        ({"tie_word_embeddings": None}, None, True, True),
        ({"tie_word_embeddings": True}, "copy", True, True),
        ({"tie_word_embeddings": False}, "own", False, False),
        ({"tie_word_embeddings": False}, "copy", False, False),
        (V5_SCALED, None, True, True),
        (V5_SCALED, "own", False, True),
        (V5_UNSCALED, "own", False, False),
        (V5_UNSCALED, None, True, False),
        ({"model_type": "mt5", "tie_word_embeddings": None}, "own", False, False),
        ({"model_type": "mt5", "tie_word_embeddings": True}, "own", False, False),
    ],
)
def test_head_and_scale_follow_the_config_and_the_tensors(tmp_path, changes, head, tied, scaled):
    tensors = make_tensors(head=head == "own")
    if head == "copy":
        tensors["lm_head.weight"] = tensors["shared.weight"]
    config = open_pretrained(str(write_checkpoint(tmp_path, tensors, **changes))).config
    assert (config.tie_embeddings, config.scale_decoder_outputs) == (tied, scaled)


def test_a_head_that_contradicts_its_config_is_reported(tmp_path, caplog):
    config = open_pretrained(
        str(write_checkpoint(tmp_path, TENSORS, tie_word_embeddings=True))
    ).config
    assert config.scale_decoder_outputs and not config.tie_embeddings
    assert "scale_decoder_outputs" in caplog.text


@pytest.mark.parametrize(
    ("changes", "ids"),
    [
        ({"pad_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 0}, (1, 2, 0)),
        ({"pad_token_id": 3, "eos_token_id": [2, 7]}, (3, 2, 3)),
    ],
)
def test_control_ids_come_from_the_config(tmp_path, changes, ids):
    config = open_pretrained(str(write_checkpoint(tmp_path, TENSORS, **changes))).config
    assert config.token_ids[:3] == ids


def test_generation_settings_may_name_more_ids_that_end_an_output(tmp_path):
    (write_checkpoint(tmp_path, TENSORS) / "generation_config.json").write_text(
        '{"eos_token_id": [1, 7]}'
    )
    config = open_pretrained(str(tmp_path)).config
    assert (config.eos_token_id, config.stop_token_ids) == (1, (7,))
    assert config_json.to_json(config)["eos_token_id"] == [1, 7]


def test_omitted_keys_take_the_defaults_of_transformers():
    assert config_json.from_json({"model_type": "t5"}, False, "x") == T5Config.preset("t5-small")
    assert config_json.from_json({"model_type": "mt5"}, True, "x") == T5Config.preset("mt5-small")
    assert config_json.from_json({"num_layers": 3}, False, "x").num_decoder_layers == 3


@pytest.mark.parametrize(
    "dtype", [np.float64, np.float16, jnp.bfloat16, jnp.float8_e4m3fn], ids=lambda t: t.__name__
)
def test_safetensors_shards_in_any_float_type(tmp_path, dtype):
    tensors = {name: tensor.astype(dtype) for name, tensor in TENSORS.items()}
    homes = {name: f"part-{index % 3}.safetensors" for index, name in enumerate(tensors)}
    for file in set(homes.values()):
        shard = {name: tensors[name] for name in tensors if homes[name] == file}
        safetensors.numpy.save_file(shard, tmp_path / file, {"format": "pt"})
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    assert_holds(tmp_path, tensors)
    (tmp_path / "part-1.safetensors").unlink()
    with pytest.raises(UserError, match="lists part-1.safetensors"):
        find_tensors(ModelFiles(str(tmp_path)))


def as_flax(tensors):
    flat = {}
    for name, tensor in tensors.items():
        is_table = name == "shared.weight" or "relative" in name
        leaf = "embedding" if is_table else "kernel" if tensor.ndim == 2 else "weight"
        flat[(*name.split(".")[:-1], leaf)] = tensor.T if leaf == "kernel" else tensor
    return traverse_util.unflatten_dict(flat)


@pytest.mark.parametrize("sharded", [False, True])
def test_flax_files_with_chunked_arrays(tmp_path, monkeypatch, sharded):
    monkeypatch.setattr(serialization, "MAX_CHUNK_SIZE", 4096)
    tensors = {name: tensor.astype(jnp.bfloat16) for name, tensor in TENSORS.items()}
    tree = as_flax(tensors)
    for file, part in ({f"{k}.msgpack": {k: tree[k]} for k in tree} if sharded else {}).items():
        (tmp_path / file).write_bytes(serialization.msgpack_serialize(part))
    if sharded:
        index = {"weight_map": {key: f"{key}.msgpack" for key in tree}}
        (tmp_path / "flax_model.msgpack.index.json").write_text(json.dumps(index))
    else:
        (tmp_path / "flax_model.msgpack").write_bytes(serialization.msgpack_serialize(tree))
    assert_holds(tmp_path, tensors)


def test_weights_land_on_their_shards_in_float32(tmp_path):
    tensors = {name: tensor.astype(np.float16) for name, tensor in TENSORS.items()}
    table = tensors.pop("shared.weight")
    tensors |= {f"{stack}.embed_tokens.weight": table for stack in ("encoder", "decoder")}
    mesh = create_mesh(axes={"fsdp": 4, "tensor": 2})
    model = load_pretrained(write_checkpoint(tmp_path, tensors), mesh=mesh)
    kernel = model.decoder.layers[1].mlp.linear_fc2.kernel[...]
    assert kernel.addressable_data(0).shape == (24 // 2, 16 // 4)
    np.testing.assert_array_equal(kernel, tensors[WO].T)
    np.testing.assert_array_equal(model.embedding.table[...], table)
    assert {x.dtype.name for x in jax.tree.leaves(nnx.state(model))} == {"float32"}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({WO: None}, f"missing: {WO}"),
        ({"lm_head.weight": None}, "missing: lm_head.weight"),
        ({"decoder.block.2.x": TENSORS[WO]}, "unused: decoder.block.2.x"),
        ({WO: TENSORS[WO].T.copy()}, rf"{WO} has shape \(24, 16\), not \(16, 24\)"),
        ({WO: TENSORS[WO] * np.nan}, f"{WO} holds NaN"),
        ({WO: TENSORS[WO].astype(np.int8)}, f"{WO} holds I8"),
    ],
)
def test_a_bad_tensor_is_named(tmp_path, changes, message):
    tensors = {name: x for name, x in (TENSORS | changes).items() if x is not None}
    with pytest.raises(UserError, match=message):
        load_pretrained(write_checkpoint(tmp_path, tensors))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "longt5"}, "model_type 'longt5'"),
        ({"architectures": ["T5ForQuestionAnswering"]}, "T5ForQuestionAnswering"),
        ({"quantization_config": {"bits": 4}}, "quantised"),
        ({"dense_act_fn": "gelu"}, "gated 'gelu'"),
        ({"num_layers": "six"}, "num_layers: expected a whole number"),
    ],
)
def test_another_architecture_is_refused_by_name(tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        load_pretrained(write_checkpoint(tmp_path, TENSORS, **changes))


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("pytorch_model.bin", b"", "pytorch_model.bin is corrupt"),
        ("tf_model.h5", b"", "from_tf=True"),
        ("t5.gguf", b"", "gguf_file='t5.gguf'"),
        ("notes.txt", b"", "none of model.safetensors, pytorch_model.bin, flax_model.msgpack"),
        ("config.json", b"{", "config.json is not JSON"),
        ("model.safetensors", b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("model.safetensors", b"", "corrupt"),
        ("model.safetensors", safetensors.numpy.save(TENSORS)[:-9], "cut short"),
        ("flax_model.msgpack", b"", "corrupt"),
        ("flax_model.msgpack", serialization.msgpack_serialize(as_flax(TENSORS))[:-9], "cut short"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "",
)
def test_an_unreadable_file_comes_with_a_remedy(tmp_path, file, content, message):
    (write_checkpoint(tmp_path, None, tie_word_embeddings=None) / file).write_bytes(content)
    with pytest.raises(UserError, match=message):
        load_pretrained(tmp_path)


def test_a_path_that_is_no_model(tmp_path):
    write_checkpoint(tmp_path / "model", TENSORS)
    for path, message in [
        ("absent", "there is no folder"),
        (".", "neither a run's run.json nor a config.json"),
        ("model/model.safetensors", "give the folder"),
    ]:
        with pytest.raises(UserError, match=message):
            load_pretrained(tmp_path / path)
    with pytest.raises(UserError, match="only a run directory has checkpoints"):
        load_pretrained(tmp_path / "model", checkpoint="best")
