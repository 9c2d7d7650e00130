"""Finds the tensors in weight files, without reading them until they are asked for."""

import fnmatch
import functools
import json
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp
import msgpack
import numpy as np
from etils import epath
from flax import serialization

from tpuframe.errors import UserError
from tpuframe.hub import ModelFiles

Tensors = dict[str, Callable[[], np.ndarray]]
"""A reader for each tensor, under PyTorch's name and in PyTorch's orientation."""

_FLOATS: dict[str, Any] = {
    "F64": np.float64,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": jnp.bfloat16,
    "F8_E4M3": jnp.float8_e4m3fn,
    "F8_E5M2": jnp.float8_e5m2,
}
_RESAVE = (
    'Convert it with transformers: python -c "from transformers import AutoModelForSeq2SeqLM as M; '
    "M.from_pretrained('{name}'{option}).save_pretrained('converted')\", and copy the tokenizer's "
    "files to that folder."
)
_UNREADABLE = {
    "adapter_*": "a PEFT adapter. Merge it with merge_and_unload() and save the whole model.",
    "pytorch_model*.bin": "a PyTorch pickle. " + _RESAVE.replace("{option}", ""),
    "tf_model*.h5": "TensorFlow weights. "
    + _RESAVE.replace("{option}", ", from_tf=True").replace("transformers:", "transformers 4:"),
    "*.gguf": "GGUF weights. " + _RESAVE.replace("{option}", ", gguf_file='{file}'"),
    "*.onnx": "an ONNX graph. Use the model that it was exported from.",
    "checkpoint*": "a T5X or trainer checkpoint. For T5X, run transformers' script "
    "convert_t5x_checkpoint_to_pytorch.py; otherwise give the checkpoint's own folder.",
}


def find_tensors(files: ModelFiles) -> Tensors:
    """The tensors of a model's safetensors or Flax files, whole or in shards."""
    for file, index in (("model.safetensors", _safetensors), ("flax_model.msgpack", _msgpack)):
        whole = files.find(file)
        tensors: Tensors = {}
        for path in [whole] if whole else _shards(files, f"{file}.index.json"):
            try:
                tensors.update(index(path))
            except UserError:
                raise
            except (ValueError, LookupError, TypeError, msgpack.UnpackException) as error:
                raise _corrupt(path, error) from None
        if tensors:
            return tensors
    raise refusal(files, "it has neither model.safetensors nor flax_model.msgpack.")


def refusal(files: ModelFiles, otherwise: str) -> UserError:
    """Names the format that stands where a readable one should, and how to convert it."""
    names = files.names()
    for pattern, remedy in _UNREADABLE.items():
        if found := fnmatch.filter(names, pattern):
            remedy = remedy.format(name=files.name, file=found[0])
            return UserError(f"{files.name} cannot be read: {found[0]} is {remedy}")
    return UserError(f"{files.name} cannot be read: {otherwise}")


def _shards(files: ModelFiles, index_file: str) -> Iterator[epath.Path]:
    index = files.read_json(index_file)
    if index is None:
        return
    if not isinstance(index.get("weight_map"), dict):
        raise UserError(f"{files.name}: {index_file} has no weight_map; fetch it again.")
    for file in sorted(set(map(str, index["weight_map"].values()))):
        path = None if "/" in file else files.find(file)
        if path is None:
            raise UserError(f"{files.name}: {index_file} lists {file}, which is not beside it.")
        yield path


def _corrupt(path: epath.Path, error: Exception) -> UserError:
    if _read(path, 0, 23) == b"version https://git-lfs":
        return UserError(f"{path} is a Git LFS pointer, not the weights; run `git lfs pull`.")
    cause = str(error) or type(error).__name__
    return UserError(f"{path} is corrupt or cut short ({cause}); fetch it again.")


def _read(path: epath.Path, start: int, end: int) -> bytes:
    with path.open("rb") as file:
        file.seek(start)
        return file.read(end - start)


def _safetensors(path: epath.Path) -> Tensors:
    """Reads the header itself, since the library opens no gs:// path and no 8-bit float."""
    size = path.stat().length
    data_start = 8 + int.from_bytes(_read(path, 0, 8), "little")
    if data_start > size:
        raise ValueError("its header is longer than the file")

    def read(start: int, end: int, dtype: np.dtype, shape: list[int]) -> np.ndarray:
        return np.frombuffer(_read(path, start, end), dtype).reshape(shape)

    tensors: Tensors = {}
    for name, entry in dict(json.loads(_read(path, 8, data_start))).items():
        if name == "__metadata__":
            continue
        if entry["dtype"] not in _FLOATS:
            raise _not_floats(path, name, entry["dtype"])
        dtype, shape = np.dtype(_FLOATS[entry["dtype"]]), entry["shape"]
        start, end = (data_start + offset for offset in entry["data_offsets"])
        if not data_start <= start <= end <= size:
            raise ValueError(f"{name} lies outside the file")
        if end - start != math.prod(shape) * dtype.itemsize:
            raise ValueError(f"the bytes of {name} do not fit its shape")
        tensors[name] = functools.partial(read, start, end, dtype, shape)
    return tensors


def _msgpack(path: epath.Path) -> Tensors:
    def read(name: str, start: int, end: int) -> np.ndarray:
        try:
            tensor = np.asarray(serialization.msgpack_restore(_read(path, start, end)))
        except (ValueError, LookupError, TypeError) as error:
            raise _corrupt(path, error) from None
        if not jnp.issubdtype(tensor.dtype, jnp.floating):
            raise _not_floats(path, name, tensor.dtype.name)
        return tensor.T if name.endswith(".kernel") else tensor

    with path.open("rb") as file:
        spans = _leaf_spans(msgpack.Unpacker(file, max_buffer_size=0), "")
    if "" in spans:
        raise ValueError("it holds no tree of weights")
    return {
        f"{name.rpartition('.')[0]}.weight": functools.partial(read, name, *span)
        for name, span in spans.items()
    }


def _leaf_spans(unpacker: msgpack.Unpacker, name: str) -> dict[str, tuple[int, int]]:
    """Where each array of a tree starts and ends. Shards join their keys with a slash."""
    start = unpacker.tell()
    try:
        children = unpacker.read_map_header()
    except ValueError:
        unpacker.skip()
        return {name: (start, unpacker.tell())}
    spans: dict[str, tuple[int, int]] = {}
    for _ in range(children):
        key = str(unpacker.unpack()).replace("/", ".")
        spans |= _leaf_spans(unpacker, f"{name}.{key}".lstrip("."))
    is_one_array = f"{name}.__msgpack_chunked_array__" in spans
    return {name: (start, unpacker.tell())} if is_one_array else spans


def _not_floats(path: epath.Path, name: str, dtype: str) -> UserError:
    return UserError(
        f"{path}: {name} holds {dtype} values, not floats. If the model is quantised, use the "
        "original, or call dequantize() in transformers and save it again."
    )
