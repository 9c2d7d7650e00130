"""Finds the characters that are lost when a text is encoded and then decoded."""

import unicodedata
from collections import Counter
from collections.abc import Sequence

from tpuframe.data.tokenizers.base import Tokenizer


def lost_characters(tokenizer: Tokenizer, texts: Sequence[str]) -> Counter[str]:
    """How often each character of the texts is missing once they are encoded and decoded.

    That covers unknown characters, newlines and runs of spaces that are folded away, and whatever
    the normaliser rewrites. Space around a text, and the form of an accent, do not count.
    """
    lost: Counter[str] = Counter()
    for text, ids in zip(texts, tokenizer.encode_many(texts, sentinels=True), strict=True):
        kept = tokenizer.decode(ids[ids != tokenizer.unk_id])
        given, back = (unicodedata.normalize("NFC", x) for x in (text.strip(), kept))
        if given != back:
            missing = Counter(given) - Counter(back)
            if "  " not in given:  # Single spaces go only beside what is counted already.
                del missing[" "]
            lost += missing
    return lost
