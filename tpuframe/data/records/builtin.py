"""Real English text that comes with every Python: the language reference behind `help()`."""

import zlib
from collections.abc import Iterator

from tpuframe.data.records.record import Fields, Record
from tpuframe.errors import DataError

BUILTIN = "builtin:"

_IS_HELD_OUT = {"builtin:python_docs": False, "builtin:python_docs_eval": True}
_HOLD_OUT_ONE_IN = 20


def read_builtin(name: str, fields: Fields) -> Iterator[Record]:
    if name not in _IS_HELD_OUT:
        raise DataError(f"there is no {name}; choose {' or '.join(_IS_HELD_OUT)}")
    if not fields.fit_a_line:
        raise DataError(f"{name} is plain text, but seq2seq needs a file of inputs and targets")
    from pydoc_data.topics import topics

    seen = set()
    for topic, page in sorted(topics.items()):
        # Topics repeat one another's sections, so it is the paragraph that goes to one side.
        paragraphs = []
        for paragraph in (" ".join(block.split()) for block in page.split("\n\n")):
            is_held_out = zlib.crc32(paragraph.encode()) % _HOLD_OUT_ONE_IN == 0
            if paragraph and paragraph not in seen and is_held_out == _IS_HELD_OUT[name]:
                seen.add(paragraph)
                paragraphs.append(paragraph)
        if paragraphs:
            yield fields.of_line(" ".join(paragraphs), f"{name}, topic {topic}")
