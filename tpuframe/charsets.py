"""Finds the encoding of a config or a data file, with charset_normalizer."""

import math

from charset_normalizer import from_bytes

#: charset_normalizer tries these only on bytes that start with their byte-order mark.
MARKED_CHARSETS = ["utf_16", "utf_32"]
# Almost any short text also decodes as UTF-16, so without a mark that is offered only where the
# first character holds a zero byte. The key is the position of that byte.
_UNMARKED = {0: ["utf_16_be"], 1: ["utf_16_le"]}


def detect_charset(data: bytes) -> str | None:
    """The name of the codec that reads `data`: a form of Unicode, else "cp1252", else None."""
    candidates = MARKED_CHARSETS + _UNMARKED.get(data[:2].find(0), ["utf_8", "cp1252"])
    # Configs and tables are not prose, so no reading is rejected for looking unlike a language.
    matches = from_bytes(
        data, cp_isolation=candidates, threshold=math.inf, preemptive_behaviour=False
    )
    names = {name for match in matches for name in match.could_be_from_charset}
    return next((name for name in candidates if name in names), None)
