"""One model's weights in each layout that T5X writes."""

import json

import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
import tensorstore
from flax import serialization, traverse_util

from tests.models.t5.tiny_checkpoints import BIAS, make_tensors, write_checkpoint
from tpuframe.errors import DataError, UserError
from tpuframe.models.loading import load_pretrained, open_pretrained
from tpuframe.pretrained.sources import open_files
from tpuframe.pretrained.tensors import find_tensors
from tpuframe.tasks.text.vocabulary import resolve_tokenizer

TENSORS = {name: x.astype(jnp.bfloat16).astype(np.float32) for name, x in make_tensors().items()}
PARTS = {
    "encoder": [("attention", "attention", "SelfAttention"), ("mlp", "mlp", "DenseReluDense")],
    "decoder": [
        ("self_attention", "self_attention", "SelfAttention"),
        ("cross_attention", "encoder_decoder_attention", "EncDecAttention"),
        ("mlp", "mlp", "DenseReluDense"),
    ],
}
MATRICES = {"query": "q", "key": "k", "value": "v", "out": "o"}


def t5x_weights(scanned=False):
    w = {name.removesuffix(".weight"): x for name, x in TENSORS.items()}
    flat = {"token_embedder.embedding": w["shared"], "decoder.logits_dense.kernel": w["lm_head"].T}
    for stack, depth in (("encoder", 1), ("decoder", 2)):
        flat[f"{stack}.{stack}_norm.scale"] = w[f"{stack}.final_layer_norm"]
        bias, layers = TENSORS[BIAS.format(stack)].T, [{} for _ in range(depth)]
        for n, layer in enumerate(layers):
            for index, (norm, part, theirs) in enumerate(PARTS[stack]):
                at = f"{stack}.block.{n}.layer.{index}"
                layer[f"pre_{norm}_layer_norm.scale"] = w[f"{at}.layer_norm"]
                names = {m: m for m in ("wi_0", "wi_1", "wo")} if part == "mlp" else MATRICES
                for name, short in names.items():
                    kernel = w[f"{at}.{theirs}.{short}"].T
                    if scanned and part != "mlp":
                        kernel = kernel.reshape((2, 6, 16) if name == "out" else (16, 2, 6))
                    layer[f"{part}.{name}.kernel"] = kernel
            if scanned:
                layer["relpos_bias.rel_embedding"] = bias * 2**n
        if scanned:
            flat |= {f"{stack}.{stack}.{k}": np.stack([x[k] for x in layers], 1) for k in layers[0]}
        else:
            flat[f"{stack}.relpos_bias.rel_embedding"] = bias
            for n, layer in enumerate(layers):
                flat |= {f"{stack}.layers_{n}.{key}": x for key, x in layer.items()}
    return {name: np.ascontiguousarray(x) for name, x in flat.items()}


def tree_of(flat):
    return traverse_util.unflatten_dict(flat, sep=".")


def write(folder, form, flat):
    folder.mkdir(parents=True)
    state = {"step": np.array(7)}
    if form in ("orbax", "orbax-folders"):
        handler = ocp.PyTreeCheckpointHandler(use_ocdbt=form == "orbax")
        ocp.Checkpointer(handler).save(folder / "state", {"target": tree_of(flat), "state": state})
        return
    for name in [name for name in flat if flat[name].ndim > 1 and form.startswith("zarr")]:
        values, path = flat[name], f"target.{name}"
        if form == "zarr-2":
            values = values.astype(jnp.bfloat16).view(np.uint16)
        metadata = {"compressor": {"id": "gzip"}, "chunks": [max(n // 2, 1) for n in values.shape]}
        spec = {"driver": "zarr", "kvstore": f"file://{folder}/{path}", "metadata": metadata}
        store = tensorstore.open(spec, create=True, dtype=values.dtype, shape=values.shape).result()
        store.write(values).result()
        saved_to = {"driver": "gcs", "bucket": "gone"}
        place = {"kvstore": saved_to, "path": path}
        if form == "zarr":
            place = {"kvstore": saved_to | {"path": f"old/checkpoint_7/{path}"}}
        flat[name] = {"driver": "zarr", **place}
    tree = {"target": tree_of(flat), "state": state}
    tree = tree if form == "flax" else {"version": 3, "optimizer": tree}
    (folder / "checkpoint").write_bytes(serialization.msgpack_serialize(tree))


@pytest.mark.parametrize("scanned", [False, True])
@pytest.mark.parametrize("form", ["inline", "flax", "zarr", "zarr-2", "orbax", "orbax-folders"])
def test_each_layout_gives_the_same_tensors(tmp_path, form, scanned):
    write(tmp_path / "checkpoint_7", form, t5x_weights(scanned))
    files, expected = open_files(str(tmp_path / "checkpoint_7")), dict(TENSORS)
    if scanned:
        table = BIAS.format("decoder")
        expected[table.replace("block.0", "block.1")] = TENSORS[table] * 2
    found = find_tensors(files)
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        np.testing.assert_array_equal(found[name]().astype(np.float32), tensor)
        box = (slice(1, 7), slice(1, 2))[: tensor.ndim]
        np.testing.assert_array_equal(found[name].read(box).astype(np.float32), tensor[box])
    assert files.config["model_type"] == ("umt5" if scanned else "t5")


def test_a_scanned_checkpoint_loads_as_a_umt5(tmp_path):
    write(tmp_path / "checkpoint_7", "inline", t5x_weights(scanned=True))
    layer = load_pretrained(tmp_path).decoder.layers[1]
    expected = TENSORS[BIAS.format("decoder")] * 2
    np.testing.assert_array_equal(layer.self_attention.relative_bias[...], expected)


def test_the_shapes_give_the_config_and_a_config_json_gives_the_rest(tmp_path):
    write(tmp_path / "run/checkpoint_10", "inline", t5x_weights())
    (tmp_path / "run/checkpoint_9").mkdir()
    expected = open_pretrained(str(write_checkpoint(tmp_path / "folder", TENSORS))).config
    for name in ("run", "run/checkpoint_10", "run/checkpoint_10/checkpoint"):
        assert open_pretrained(str(tmp_path / name)).config == expected
        with pytest.raises(DataError, match="holds no tokenizer; set data.tokenizer to the"):
            resolve_tokenizer(None, str(tmp_path / name), None)
    (tmp_path / "run/config.json").write_text(json.dumps({"relative_attention_max_distance": 64}))
    assert open_pretrained(str(tmp_path / "run")).config.relative_max_distance == 64


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"model_checkpoint_path: 1", "corrupt"), (b"\x80", "no T5X checkpoint of a T5")],
)
def test_another_file_by_that_name_is_refused(tmp_path, content, message):
    (tmp_path / "checkpoint").write_bytes(content)
    with pytest.raises(UserError, match=message):
        open_pretrained(str(tmp_path))


def test_a_missing_chunk_is_an_error_and_not_zeros(tmp_path):
    write(tmp_path / "checkpoint_7", "zarr", t5x_weights())
    (tmp_path / "checkpoint_7/target.token_embedder.embedding/1.0").unlink()
    with pytest.raises(UserError, match="token_embedder.embedding.*copy"):
        find_tensors(open_files(str(tmp_path)))["shared.weight"]()
