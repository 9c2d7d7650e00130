"""Reads tf.train.Example, the form in which TensorFlow Datasets fills its files."""

import functools
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

_Field = descriptor_pb2.FieldDescriptorProto
# Each message's fields in order of number. On the wire, a map is a list of keys and values, and a
# single message is a list of one.
_MESSAGES: dict[str, dict[str, Any]] = {
    "Example": {"features": "Features"},
    "Features": {"entries": "Entry"},
    "Entry": {"key": _Field.TYPE_BYTES, "feature": "Feature"},
    "Feature": {"strings": "Strings", "floats": "Floats", "integers": "Integers"},
    "Strings": {"values": _Field.TYPE_BYTES},
    "Floats": {"values": _Field.TYPE_FLOAT},
    "Integers": {"values": _Field.TYPE_INT64},
}


def parse_tf_example(content: bytes) -> dict[str, Any]:
    """The features by name, with a lone value unwrapped. Empty if this is something else."""
    if not content.startswith(b"\n"):
        return {}
    try:
        example = _example_class().FromString(content)
    except DecodeError:
        return {}
    found: dict[str, Any] = {}
    for entry in (entry for features in example.features for entry in features.entries):
        lists = [part for f in entry.feature for part in (*f.strings, *f.floats, *f.integers)]
        values = [value for part in lists for value in part.values]
        name = b"".join(entry.key).decode(errors="replace")
        found[name] = values[0] if len(values) == 1 else values
    return found


@functools.cache
def _example_class() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="example.proto")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for number, (field, kind) in enumerate(fields.items(), start=1):
            typed = {"type_name": kind} if isinstance(kind, str) else {"type": kind}
            message.field.add(name=field, number=number, label=_Field.LABEL_REPEATED, **typed)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))
