"""The names of a data set's classes, which stand in for its integer labels."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from tpuframe.data.records.files import filesystem
from tpuframe.data.records.record import Fields, Unlabelled

#: By field: a list of names, or the same again for the fields within it.
ClassNames = Mapping[str, Any]

_LABELS_FILE = ".labels.txt"


def names_in_schema(metadata: Mapping[bytes, bytes] | None) -> ClassNames:
    """The `datasets` library describes its features in the schema of an Arrow or Parquet file."""
    described = json.loads((metadata or {}).get(b"huggingface", b"{}"))
    return _names_of(described.get("info", {}).get("features")) or {}


def names_beside(path: str, fields: Fields) -> ClassNames:
    """TensorFlow Datasets lists a feature's classes in FEATURE.labels.txt."""
    files, folder = filesystem(path), path.rpartition("/")[0]
    lists = {field: f"{folder}/{field}{_LABELS_FILE}" for field in fields.required}
    return {
        field: files.cat_file(name).decode().splitlines()
        for field, name in lists.items()
        if files.isfile(name)
    }


def _names_of(feature: Any) -> Any:
    if isinstance(feature, list):
        return _names_of(feature[0]) if feature else None
    if not isinstance(feature, dict):
        return None
    if isinstance(kind := feature.get("_type"), str):
        return feature.get("names") if kind == "ClassLabel" else _names_of(feature.get("feature"))
    return {name: names for name, inner in feature.items() if (names := _names_of(inner))}


def with_class_names(value: Any, names: ClassNames | Sequence[str]) -> Any:
    """The same value, with each integer label replaced by the name of its class."""
    if isinstance(value, list):
        return [with_class_names(item, names) for item in value]
    if isinstance(names, Mapping) and isinstance(value, Mapping):
        return {
            key: with_class_names(x, names[key]) if key in names else x for key, x in value.items()
        }
    if isinstance(names, Sequence) and isinstance(value, int):
        return names[value] if 0 <= value < len(names) else Unlabelled(value)
    return value
