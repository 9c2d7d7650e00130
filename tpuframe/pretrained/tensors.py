"""Finds the tensors in weight files, without reading them until they are asked for."""

import fnmatch
import functools
import json
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import msgpack
import numpy as np
from etils import epath
from flax import serialization

from tpuframe.errors import UserError
from tpuframe.hub import ModelFiles
from tpuframe.pretrained.tensor import Tensors, corrupt, not_floats, raw_tensor, read_bytes
from tpuframe.pretrained.torch_files import torch_tensors
from tpuframe.storage import to_path

# In transformers' order. A folder may still hold older weights in the later forms.
_MODEL_FILES = ("model.safetensors", "pytorch_model.bin", "flax_model.msgpack")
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
    "tf_model*.h5": "TensorFlow weights. "
    + _RESAVE.replace("{option}", ", from_tf=True").replace("transformers:", "transformers 4:"),
    "*.gguf": "GGUF weights. " + _RESAVE.replace("{option}", ", gguf_file='{file}'"),
    "*.onnx": "an ONNX graph. Use the model that it was exported from.",
    "checkpoint-*": "a trainer's checkpoint. Give that folder itself.",
}


class TranslatedFiles(ModelFiles):
    """A model in another form, with the config.json and the tensors that it would have."""

    guessed: tuple[str, ...] = ()
    """The keys of the `model` section whose values the files leave open."""
    changes_tables = False
    """Whether tables that the config calls tied may have come to differ."""

    def __init__(self, name: str, config: dict[str, Any], tensors: Callable[[], Tensors]) -> None:
        path = to_path(name)
        super().__init__(str(path.parent) if path.is_file() else name)
        self.name, self.config, self.tensors = name, config, tensors


def read_config(files: ModelFiles) -> dict[str, Any] | None:
    return files.config if isinstance(files, TranslatedFiles) else files.read_json("config.json")


def find_tensors(files: ModelFiles, choices: Sequence[str] = ()) -> Tensors:
    """The tensors of the first of these files that a model has, whole or in shards."""
    if isinstance(files, TranslatedFiles):
        return files.tensors()
    if not choices:  # A config.json may name its weights' file, or their index.
        named = (files.read_json("config.json") or {}).get("transformers_weights")
        choices = (str(named).removesuffix(".index.json"),) if named else _MODEL_FILES
    readers = {"safetensors": _safetensors, "msgpack": _msgpack, "bin": torch_tensors}
    for file in choices:
        whole = files.find(file)
        tensors: Tensors = {}
        for path in [whole] if whole else _shards(files, f"{file}.index.json"):
            try:
                tensors.update(readers[file.rpartition(".")[2]](path))
            except UserError:
                raise
            except (ValueError, LookupError, TypeError, msgpack.UnpackException) as error:
                raise corrupt(path, error) from None
        if tensors:
            return tensors
    raise refusal(files, f"it has none of {', '.join(choices)}.")


def tensors_at_hand(files: ModelFiles) -> Tensors:
    """A model's tensors, to see which tables are tied, or none if that would take a download.

    A fault in the weight files is left for whatever reads them: `plan` needs only the config.
    """
    if files.folder is None and not (isinstance(files, TranslatedFiles) and files.changes_tables):
        return {}
    try:
        return find_tensors(files)
    except UserError:
        return {}


def untied_on_the_hub(files: ModelFiles, table: str) -> UserError:
    """For a table that `tensors_at_hand` could not show to differ from the one it is tied to."""
    return UserError(
        f"{files.name} has untied {table} from the embedding, and its config.json does not say so. "
        "Download the model into a folder, where tpuframe compares the tables, and give that."
    )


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


def _safetensors(path: epath.Path) -> Tensors:
    """Reads the header itself, since the library opens no gs:// path and no 8-bit float."""
    size = path.stat().length
    data_start = 8 + int.from_bytes(read_bytes(path, 0, 0, 8), "little")
    if data_start > size:
        raise ValueError("its header is longer than the file")

    tensors: Tensors = {}
    for name, entry in dict(json.loads(read_bytes(path, 0, 8, data_start))).items():
        if name == "__metadata__":
            continue
        if entry["dtype"] not in _FLOATS:
            raise not_floats(path, name, entry["dtype"])
        dtype, shape = np.dtype(_FLOATS[entry["dtype"]]), entry["shape"]
        start, end = (data_start + offset for offset in entry["data_offsets"])
        if not data_start <= start <= end <= size:
            raise ValueError(f"{name} lies outside the file")
        if end - start != math.prod(shape) * dtype.itemsize:
            raise ValueError(f"the bytes of {name} do not fit its shape")
        tensors[name] = raw_tensor(functools.partial(read_bytes, path, start), dtype, shape)
    return tensors


def _msgpack(path: epath.Path) -> Tensors:
    def read(name: str, start: int, end: int) -> np.ndarray:
        try:
            tensor = np.asarray(serialization.msgpack_restore(read_bytes(path, 0, start, end)))
        except (ValueError, LookupError, TypeError) as error:
            raise corrupt(path, error) from None
        if not jnp.issubdtype(tensor.dtype, jnp.floating):
            raise not_floats(path, name, tensor.dtype.name)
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
