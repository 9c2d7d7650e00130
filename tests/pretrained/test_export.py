"""Exports, read back here. test_transformers.py gives them to the real library."""

import json

import numpy as np
import pytest
import safetensors.numpy
from etils import epath
from flax import nnx

from tests.models.t5.tiny_checkpoints import make_tensors, reference_logits, write_checkpoint
from tpuframe.data import load_tokenizer
from tpuframe.models.loading import open_pretrained
from tpuframe.models.t5 import load_pretrained
from tpuframe.models.t5.weights import to_transformers
from tpuframe.pretrained.writer import write_model
from tpuframe.training.weights import named_leaves


@pytest.mark.parametrize("scaled", [True, False])
@pytest.mark.parametrize("tied", [True, False])
def test_an_export_means_the_same_to_transformers_4(tmp_path, tied, scaled):
    tensors, out = make_tensors(head=not tied), tmp_path / "out"
    changes = {"tie_word_embeddings": True, "scale_decoder_outputs": scaled}
    model = load_pretrained(write_checkpoint(tmp_path / "in", tensors, **changes))
    weights = named_leaves(nnx.state(model))
    write_model(
        epath.Path(out),
        to_transformers(model.config, weights),
        load_tokenizer("bytes"),
        shard_bytes=30_000,
    )

    homes = json.loads((out / "model.safetensors.index.json").read_text())["weight_map"]
    written = {name: safetensors.numpy.load_file(out / file)[name] for name, file in homes.items()}
    says_tied = json.loads((out / "config.json").read_text())["tie_word_embeddings"]
    assert says_tied == ("lm_head.weight" not in written) == (tied and scaled)
    np.testing.assert_allclose(
        reference_logits(written, [5, 6, 1], [0, 7], scaled=says_tied),
        reference_logits(tensors, [5, 6, 1], [0, 7], scaled=scaled),
        atol=1e-6,
    )
    assert open_pretrained(str(out)).config.scale_decoder_outputs == says_tied
    assert load_tokenizer(out).kind == "bytes"
