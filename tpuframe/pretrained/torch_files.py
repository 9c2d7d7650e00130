"""pytorch_model.bin, read with no PyTorch and without running anything that it names."""

import collections
import functools
import pickle
import struct
import zipfile
from collections.abc import Callable
from typing import IO, Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from etils import epath

from tpuframe.errors import UserError
from tpuframe.pretrained.tensor import Tensors, extent, not_floats, raw_tensor, read_bytes

_OLDER_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGES: dict[str, Any] = {
    "DoubleStorage": np.float64,
    "FloatStorage": np.float32,
    "HalfStorage": np.float16,
    "BFloat16Storage": jnp.bfloat16,
    "LongStorage": np.int64,
    "IntStorage": np.int32,
    "ShortStorage": np.int16,
    "CharStorage": np.int8,
    "ByteStorage": np.uint8,
    "BoolStorage": np.bool_,
}


class _View(NamedTuple):
    """A tensor, as a window on one of the file's storages."""

    dtype: np.dtype
    key: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Storage(NamedTuple):
    size: int
    read: Callable[[int, int], bytes]


class _Unpickler(pickle.Unpickler):
    """Imports nothing: each of the few names that it accepts stands for an object of ours."""

    def __init__(self, file: IO[bytes], path: epath.Path) -> None:
        super().__init__(file, encoding="utf-8")
        self._path = path
        self.dtypes: dict[str, np.dtype] = {}

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return collections.OrderedDict
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda storage, *layout: _View(*storage, *layout[:3])
        if module in ("torch", "torch.cuda") and name in _STORAGES:
            return name
        raise UserError(
            f"{self._path} names {module}.{name}, which plain weights do not need, so it is "
            "refused and nothing in it was run. If you trust it, load it in transformers and "
            "save it again as safetensors."
        )

    def persistent_load(self, saved: Any) -> tuple[np.dtype, str]:
        _, kind, key, _, _, *view = saved
        if any(view):
            raise ValueError("it has a view of a storage, which PyTorch dropped in 0.4")
        return self.dtypes.setdefault(key, np.dtype(_STORAGES[kind])), key


def torch_tensors(path: epath.Path) -> Tensors:
    """The tensors of a zip, or of the form that PyTorch wrote before 1.6."""
    with path.open("rb") as file:
        is_zip = file.read(4) == b"PK\x03\x04"
        file.seek(0)
        try:
            views, storages = (_zipped if is_zip else _older)(file, path)
        except (pickle.PickleError, zipfile.BadZipFile, struct.error) as error:
            raise ValueError(error) from None
        except (EOFError, AttributeError, OverflowError, MemoryError) as error:
            raise ValueError(error) from None
    if not isinstance(views, dict) or not all(isinstance(x, _View) for x in views.values()):
        raise UserError(f"{path} holds more than tensors by name; save the model's state_dict().")
    tensors: Tensors = {}
    for name, view in views.items():
        if not jnp.issubdtype(view.dtype, jnp.floating):
            raise not_floats(path, name, view.dtype.name)
        storage = storages[view.key]
        end = (view.offset + extent(view.shape, view.strides)) * view.dtype.itemsize
        if min((view.offset, *view.shape, *view.strides)) < 0 or end > storage.size:
            raise ValueError(f"{name} lies outside its storage")
        tensors[name] = raw_tensor(storage.read, view.dtype, view.shape, view.strides, view.offset)
    return tensors


def _zipped(file: IO[bytes], path: epath.Path) -> tuple[Any, dict[str, _Storage]]:
    def inflate(entry: zipfile.ZipInfo, start: int, end: int) -> bytes:
        with path.open("rb") as again, zipfile.ZipFile(again) as archive:
            return archive.read(entry.filename)[start:end]

    def read_in_place(entry: zipfile.ZipInfo, start: int, end: int) -> bytes:
        # An entry's header is 30 bytes, and ends with the lengths of the two fields that follow.
        lengths = struct.unpack("<HH", read_bytes(path, entry.header_offset, 26, 30))
        return read_bytes(path, entry.header_offset + 30 + sum(lengths), start, end)

    with zipfile.ZipFile(file) as archive:
        entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
        if "byteorder" in entries and archive.read(entries["byteorder"]) != b"little":
            raise UserError(f"{path} is big-endian; save it again as safetensors.")
        with archive.open(entries["data.pkl"]) as content:
            views = _Unpickler(content, path).load()
    storages = {}
    for name, entry in entries.items():
        read = read_in_place if entry.compress_type == zipfile.ZIP_STORED else inflate
        storages[name.removeprefix("data/")] = _Storage(
            entry.file_size, functools.partial(read, entry)
        )
    return views, storages


def _older(file: IO[bytes], path: epath.Path) -> tuple[Any, dict[str, _Storage]]:
    """Five pickles, the last of which orders the storages; then each, after its length."""
    if _Unpickler(file, path).load() != _OLDER_MAGIC:
        raise ValueError("it is not a PyTorch file")
    for _ in ("protocol", "system"):
        _Unpickler(file, path).load()
    weights = _Unpickler(file, path)
    views, keys = weights.load(), _Unpickler(file, path).load()
    storages, start = {}, file.tell()
    for key in keys:
        file.seek(start)
        size = struct.unpack("<Q", file.read(8))[0] * weights.dtypes[key].itemsize
        storages[key] = _Storage(size, functools.partial(read_bytes, path, start + 8))
        start += 8 + size
    if start > path.stat().length:
        raise ValueError("its storages end beyond the file")
    return views, storages
