"""A T5X checkpoint, presented as the Hugging Face folder that it corresponds to."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import jax.numpy as jnp
import msgpack
import numpy as np
import tensorstore
from etils import epath
from flax import serialization

from tpuframe.errors import RunError, UserError
from tpuframe.pretrained.tensor import Box, Tensor, Tensors, corrupt
from tpuframe.pretrained.tensors import TranslatedFiles
from tpuframe.storage import is_remote, names_in

_STEP = re.compile(r"checkpoint_(\d+)")
_ORBAX_MARKS = {"_METADATA", "manifest.ocdbt"}
_WEIGHT = re.compile(r"(?:_?optimizer\.)?(?:target\.|params\.)+(.+)")
_LAYER = re.compile(r"(encoder|decoder)\.(?:layers_(\d+)|layers|\1)\.(.+)")
_BIAS = "0.SelfAttention.relative_attention_bias"
_OUTSIDE_LAYERS = {
    "token_embedder.embedding": "shared",
    "decoder.logits_dense.kernel": "lm_head",
    "encoder.encoder_norm.scale": "encoder.final_layer_norm",
    "decoder.decoder_norm.scale": "decoder.final_layer_norm",
    "encoder.relpos_bias.rel_embedding": f"encoder.block.0.layer.{_BIAS}",
    "decoder.relpos_bias.rel_embedding": f"decoder.block.0.layer.{_BIAS}",
}
# What the shapes of the weights leave open: the key in config.json, and that in `model`.
_GUESSED = {
    "feed_forward_proj": "feed_forward",
    "relative_attention_max_distance": "relative_max_distance",
    "layer_norm_epsilon": "norm_epsilon",
    "scale_decoder_outputs": "scale_decoder_outputs",
    "decoder_start_token_id": "decoder_start_token_id",
}
_ATTENTION = {
    "attention": "0.SelfAttention",
    "self_attention": "0.SelfAttention",
    "encoder_decoder_attention": "1.EncDecAttention",
}
# {mlp} is 1 in the encoder and 2 in the decoder.
_IN_LAYERS = {
    "pre_attention_layer_norm.scale": "0.layer_norm",
    "pre_self_attention_layer_norm.scale": "0.layer_norm",
    "pre_cross_attention_layer_norm.scale": "1.layer_norm",
    "pre_mlp_layer_norm.scale": "{mlp}.layer_norm",
    "relpos_bias.rel_embedding": _BIAS,
    "relative_posemb.rel_embedding": _BIAS,
    **{f"mlp.{m}.kernel": "{mlp}.DenseReluDense." + m for m in ("wi", "wi_0", "wi_1", "wo")},
    **{
        f"{theirs}.{matrix}.kernel": f"{ours}.{matrix[0]}"
        for theirs, ours in _ATTENTION.items()
        for matrix in ("query", "key", "value", "out")
    },
}


def find_t5x(path: epath.Path) -> epath.Path | None:
    """The checkpoint that a path is or, if it is a model's folder, the newest one in it."""
    if not path.is_dir():
        return path if "checkpoint" in path.name and path.is_file() else None
    names = set(names_in(path))
    if any(re.match(r"(flax_|pytorch_|tf_|adapter_)?model[.-]", name) for name in names):
        return None
    if "state" in names and (found := find_t5x(path / "state")):
        return found
    if names & _ORBAX_MARKS or ("checkpoint" in names and (path / "checkpoint").is_file()):
        return path
    steps = sorted(filter(None, map(_STEP.fullmatch, names)), key=lambda match: int(match[1]))
    return find_t5x(path / steps[-1][0]) if steps else None


def open_t5x(name: str, path: epath.Path) -> TranslatedFiles:
    """A config.json in the folder `name` may give what the shapes do not."""
    try:
        arrays = {m[1]: x for key, x in _arrays(path) if (m := _WEIGHT.fullmatch(key))}
    except (ValueError, LookupError, TypeError, msgpack.UnpackException) as error:
        raise corrupt(path, error) from None
    tensors = {f"{ours}.weight": x for key in arrays for ours, x in _translated(key, arrays[key])}
    try:
        config = _config(tensors)
    except KeyError as error:
        raise UserError(f"{path} is no T5X checkpoint of a T5: it lacks {error}.") from None
    files = TranslatedFiles(name, config, lambda: Tensors(tensors))
    given = files.read_json("config.json") or {}
    files.config = config | given
    files.guessed = tuple(ours for theirs, ours in _GUESSED.items() if theirs not in given)
    return files


def _arrays(path: epath.Path) -> Iterator[tuple[str, Any]]:
    """Each array under its dotted name: a NumPy one, or a TensorStore that is not read yet."""
    folder, file = (path, path / "checkpoint") if path.is_dir() else (path.parent, path)
    names = set(names_in(folder))
    store: dict[str, Any] = {"driver": "file", "path": f"{folder}/"}
    if is_remote(folder):
        bucket, _, prefix = str(folder).removeprefix("gs://").partition("/")
        store = {"driver": "gcs", "bucket": bucket, "path": f"{prefix}/"}
    if "manifest.ocdbt" in names:
        store = {"driver": "ocdbt", "base": store}
    opened = tensorstore.KvStore.open(store).result()

    def stored(name: str) -> Any:
        is_third = (opened / f"{name}/").read("zarr.json").result().state == "value"
        # A chunk that a copy has missed must not read as zeros. Zarr 3 leaves such chunks out.
        spec = {"driver": "zarr3" if is_third else "zarr", "fill_missing_data_reads": is_third}
        return tensorstore.open(spec, kvstore=opened / f"{name}/", read=True).result()

    tree = serialization.msgpack_restore(file.read_bytes()) if file.exists() else {}
    leaves = dict(_leaves(tree if "optimizer" in tree or "target" in tree else {"params": tree}))
    if path.is_dir() and names & _ORBAX_MARKS:
        if "manifest.ocdbt" in names:
            names = {key.decode().partition("/")[0] for key in opened.list().result()}
        leaves = {key: x for key, x in leaves.items() if isinstance(x, np.ndarray)}
        leaves |= {name: name for name in names}
    for key, leaf in leaves.items():
        if not _WEIGHT.fullmatch(key):
            continue
        if isinstance(leaf, Mapping):  # The driver and the bucket are those that it was saved to.
            leaf = (leaf.get("path") or leaf["kvstore"]["path"]).rstrip("/").rpartition("/")[2]
        yield key, stored(leaf.removeprefix("PLACEHOLDER://")) if isinstance(leaf, str) else leaf


def _leaves(tree: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    if not isinstance(tree, Mapping) or "kvstore" in tree:
        yield name, tree
        return
    for key, child in tree.items():
        yield from _leaves(child, f"{name}.{key}".lstrip("."))


def _translated(name: str, array: Any) -> Iterator[tuple[str, Tensor]]:
    """A scanned array, which has its layers on axis 1, gives a tensor for each."""
    match = _LAYER.fullmatch(name)
    if not match or match[3] not in _IN_LAYERS:
        yield _OUTSIDE_LAYERS.get(name, name), _tensor(name, array)
        return
    stack, number, part = match.groups()
    ours = _IN_LAYERS[part].format(mlp=1 if stack == "encoder" else 2)
    layers = [(number, array)] if number else [(n, array[:, n]) for n in range(array.shape[1])]
    for layer, values in layers:
        yield f"{stack}.block.{layer}.layer.{ours}", _tensor(name, values)


def _tensor(name: str, array: Any) -> Tensor:
    def floats(part: Any) -> np.ndarray:
        try:
            values = np.asarray(part)
        except ValueError as error:
            reason = str(error).partition(" [")[0]
            if reason.startswith(("NOT_FOUND", "DATA_LOSS", "INVALID", "FAILED")):
                raise UserError(
                    f"{name} is corrupt ({reason}); copy the checkpoint again."
                ) from None
            raise RunError(f"{name} cannot be read now: {reason}") from None
        # Version 2 of the format stored bfloat16 so.
        return values.view(jnp.bfloat16) if values.dtype == np.uint16 else values

    def with_heads_joined(box: Box) -> np.ndarray:
        if name.endswith("out.kernel"):
            values = floats(array[:, :, box[0]])
            return values.reshape(-1, values.shape[2]).T[:, box[1]]
        values = floats(array[box[1]])
        return values.reshape(len(values), -1).T[box[0]]

    if array.ndim == 3:
        a, b, c = array.shape
        return Tensor((c, a * b) if name.endswith("out.kernel") else (b * c, a), with_heads_joined)
    oriented = array if name == "token_embedder.embedding" else array.T
    return Tensor(tuple(oriented.shape), lambda box: floats(oriented[box]))


def _config(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    def shape(name: str) -> tuple[int, ...]:
        return tensors[f"{name}.weight"].shape

    def depth(stack: str) -> int:
        first_norm = re.compile(rf"{stack}\.block\.\d+\.layer\.0\.layer_norm\.weight")
        return sum(bool(first_norm.fullmatch(name)) for name in tensors)

    first = "encoder.block.0.layer"
    (vocab_size, d_model), (buckets, heads) = shape("shared"), shape(f"{first}.{_BIAS}")
    has_more_tables = sum(_BIAS in name for name in tensors) > 2
    is_gated = f"{first}.1.DenseReluDense.wi_0.weight" in tensors
    is_tied = "lm_head.weight" not in tensors
    return {
        "model_type": "umt5" if has_more_tables else "t5",
        "vocab_size": vocab_size,
        "d_model": d_model,
        "d_ff": shape(f"{first}.1.DenseReluDense.wo")[1],
        "d_kv": shape(f"{first}.0.SelfAttention.q")[0] // heads,
        "num_heads": heads,
        "num_layers": depth("encoder"),
        "num_decoder_layers": depth("decoder"),
        "relative_attention_num_buckets": buckets,
        "feed_forward_proj": "gated-gelu" if is_gated else "relu",
        "tie_word_embeddings": is_tied,
        "scale_decoder_outputs": is_tied,
    }
