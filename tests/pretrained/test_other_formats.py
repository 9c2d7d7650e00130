"""PyTorch's pickles, PEFT's adapters and encoders, as those libraries wrote them."""

import json
import os
import pathlib
import pickle
import shutil
import zipfile

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

from tests.models.t5.tiny_checkpoints import FAST_COMPILE
from tpuframe import create_mesh
from tpuframe.errors import UserError
from tpuframe.hub import ModelFiles
from tpuframe.models.loading import load_pretrained
from tpuframe.pretrained import reader
from tpuframe.pretrained.tensor import raw_tensor
from tpuframe.pretrained.tensors import find_tensors
from tpuframe.tasks.text.vocabulary import resolve_tokenizer

PEER = pathlib.Path(__file__).with_name("peer_files")
EXPECTED = json.loads((PEER / "expected.json").read_text())
INPUTS, DECODER_INPUTS = np.array([[9, 20, 17, 38, 5, 1]]), np.array([[0, 44, 3]])
WHOLE = np.arange(24.0).reshape(4, 6)
VIEWS = {
    **dict.fromkeys(("weight", "half", "brain"), WHOLE),
    "rows": WHOLE[1:3],
    "transposed": WHOLE.T,
    "stepped": WHOLE[::2, 1::2],
    "repeated": WHOLE[[1, 1]],
}


def rezipped(target, **replaced):
    with zipfile.ZipFile(PEER / "zip.bin") as old, zipfile.ZipFile(target, "w") as new:
        for name in old.namelist():
            content = replaced.get(name.partition("/")[2], old.read(name))
            new.writestr(name, content, zipfile.ZIP_DEFLATED)


@pytest.mark.parametrize("form", ["zip", "older", "compressed", "shards"])
def test_a_pickle_gives_its_views_whole_and_in_part(tmp_path, form):
    file = "part.bin" if form == "shards" else "pytorch_model.bin"
    shutil.copy(PEER / ("older.bin" if form == "older" else "zip.bin"), tmp_path / file)
    if form == "compressed":
        rezipped(tmp_path / file)
    index = {"weight_map": dict.fromkeys(VIEWS, "part.bin")}
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps(index))
    found = find_tensors(ModelFiles(str(tmp_path)))
    assert found.keys() == VIEWS.keys()
    assert (found["half"]().dtype.name, found["brain"]().dtype.name) == ("float16", "bfloat16")
    for name, view in VIEWS.items():
        np.testing.assert_array_equal(found[name]().astype(float), view)
        part = found[name].read((slice(1, 2), slice(1, 3)))
        np.testing.assert_array_equal(part.astype(float), view[1:2, 1:3])


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_a_pickle_that_names_another_callable_is_refused_unrun(tmp_path, is_zip, protocol):
    class Maker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    content, file = pickle.dumps({"w": Maker()}, protocol), tmp_path / "pytorch_model.bin"
    rezipped(file, **{"data.pkl": content}) if is_zip else file.write_bytes(content)
    with pytest.raises(UserError, match=r"names \w+\.mkdir.*nothing in it was run"):
        find_tensors(ModelFiles(str(tmp_path)))
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("name", ["zip.bin", "older.bin"])
def test_a_pickle_cut_anywhere_is_called_corrupt(tmp_path, name):
    content = (PEER / name).read_bytes()
    for length in range(0, len(content), 37):
        (tmp_path / "pytorch_model.bin").write_bytes(content[:length])
        with pytest.raises(UserError, match="corrupt|nothing in it was run"):
            find_tensors(ModelFiles(str(tmp_path)))


def test_a_view_beyond_its_storage_is_refused(tmp_path):
    rezipped(tmp_path / "pytorch_model.bin", **{"data/0": bytes(8)})
    with pytest.raises(UserError, match="weight lies outside its storage"):
        find_tensors(ModelFiles(str(tmp_path)))


def test_a_host_reads_only_the_rows_of_its_shards(monkeypatch):
    values, ranges = np.arange(64, dtype=np.float32).reshape(16, 4), []

    def read(start, end):
        ranges.append((start, end))
        return values.tobytes()[start:end]

    sharding = NamedSharding(create_mesh(axes={"fsdp": 8}), PartitionSpec(None, "fsdp"))
    own = dict(list(sharding.devices_indices_map((4, 16)).items())[2:4])
    monkeypatch.setattr(NamedSharding, "addressable_devices_indices_map", lambda *_: own)
    shards = []

    def make(shape, sharding, shard):
        shards.extend(map(shard, own.values()))
        return jax.numpy.zeros(shape)

    monkeypatch.setattr(jax, "make_array_from_callback", make)
    reader.read_weights(
        "x",
        {"w": raw_tensor(read, np.float32, values.shape)},
        {"kernel": reader.Stored("w", is_transposed=True)},
        {"kernel": jax.ShapeDtypeStruct((4, 16), np.float32, sharding=sharding)},
    )
    assert ranges == [(4 * 16, 8 * 16)]
    np.testing.assert_array_equal(np.concatenate(shards, axis=1), values[4:8].T)


def test_an_adapter_gives_the_logits_of_peft_and_the_tokenizer_of_its_base():
    forward = jax.jit(lambda model: model(INPUTS, DECODER_INPUTS), compiler_options=FAST_COMPILE)
    logits = forward(load_pretrained(PEER / "adapter"))
    np.testing.assert_allclose(logits[0, :, :4], EXPECTED["adapter"], atol=1e-4)
    assert resolve_tokenizer(None, str(PEER / "adapter"), None).vocab_size == 50


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_dora": True}, "use_dora=True.*merge_and_unload"),
        ({"peft_type": "IA3"}, "peft_type=IA3"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights=pissa"),
        ({"base_model_name_or_path": "/moved/away"}, "mend base_model_name_or_path"),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_refused(tmp_path, changes, message):
    settings = json.loads((PEER / "adapter/adapter_config.json").read_text())
    (tmp_path / "adapter_config.json").write_text(json.dumps(settings | changes))
    with pytest.raises(UserError, match=message):
        load_pretrained(tmp_path)


def test_an_encoder_alone_gives_the_states_of_transformers():
    model = load_pretrained(PEER / "encoder")
    states = jax.jit(lambda model: model.encode(INPUTS), compiler_options=FAST_COMPILE)(model)
    np.testing.assert_allclose(states[0, :, :4], EXPECTED["encoder"], atol=1e-4)
    assert model.config.num_parameters == sum(x.size for x in jax.tree.leaves(model))
    with pytest.raises(UserError, match="only an encoder"):
        model(INPUTS, DECODER_INPUTS)
