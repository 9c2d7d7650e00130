"""ROUGE from the rouge_score library, with words in any script and no data to download."""

import functools
import itertools
import re
import unicodedata
from typing import Any

ACCENTED_LATIN = re.compile("[\xc0-\u036f\u1e00-\u1eff\ufb00-\ufb06]")
_LETTERLIKE_SIGNS = re.compile("[\x80-\xbf\u2070-\u24ff]")  # Such as ², ª and ½.
# Punkt knows only . ? and !, so the stops of Chinese, Japanese, Hindi and Urdu are found here.
_OTHER_SENTENCE_ENDS = re.compile("(?<=[\u3002\uff01\uff1f\u0964\u061f\u06d4])")
_ABBREVIATIONS = (
    "mr mrs ms dr prof st jr sr gen col lt sgt capt maj adm gov sen rep rev inc corp co ltd bros "
    "vs e.g i.e a.m p.m u.s u.k u.n u.s.a d.c l.a n.y ph.d ft mt ave "
    "jan feb aug sep sept oct nov dec"
)
# After an abbreviation, one of these words with a capital letter still begins a sentence.
_SENTENCE_STARTERS = "the he she it they we but in this there however"


def rouge(kind: str, output: str, reference: str, *, stemmed: bool) -> float:
    """The F1 of one output, from 0 to 1. `kind` is rouge_score's name, such as `rougeLsum`."""
    if kind == "rougeLsum":  # The library takes each line as a sentence.
        output, reference = ("\n".join(sentences(text)) for text in (output, reference))
    return _scorer(kind, stemmed).score(reference, output)[kind].fmeasure


def sentences(text: str) -> list[str]:
    """Splits text at line breaks, and at the ends of sentences within a line."""
    parts = (part for line in text.split("\n") for part in _OTHER_SENTENCE_ENDS.split(line))
    return [sentence for part in parts for sentence in _punkt().tokenize(part)]


class _WordTokenizer:
    """Splits text as rouge_score does, but keeps the words that it would drop altogether.

    rouge_score keeps only a-z and digits, so it reads "größe" as "gr" and "e". Published scores
    depend on that. But it also gives no word at all for "à" or "мир", and those are kept here.
    """

    def __init__(self, stemmed: bool) -> None:
        from nltk.stem.porter import PorterStemmer

        self._stem = functools.lru_cache(2**16)(PorterStemmer().stem) if stemmed else str

    def tokenize(self, text: str) -> list[str]:
        runs = itertools.groupby(
            _LETTERLIKE_SIGNS.sub(" ", text.lower()), lambda c: unicodedata.category(c)[0] in "LMN"
        )
        words = ("".join(run) for is_word, run in runs if is_word)
        parts = (part for word in words for part in ACCENTED_LATIN.sub(" ", word).split() or [word])
        # As in rouge_score, words of up to three letters are never stemmed.
        return [self._stem(part) if len(part) > 3 else part for part in parts]


@functools.cache
def _scorer(kind: str, stemmed: bool) -> Any:
    from rouge_score.rouge_scorer import RougeScorer

    return RougeScorer([kind], tokenizer=_WordTokenizer(stemmed))


@functools.cache
def _punkt() -> Any:
    """NLTK's sentence splitter. Its trained English model is a download, so two lists stand in."""
    from nltk.tokenize.punkt import PunktParameters, PunktSentenceTokenizer

    parameters = PunktParameters()
    parameters.abbrev_types = set(_ABBREVIATIONS.split())
    parameters.sent_starters = set(_SENTENCE_STARTERS.split())
    return PunktSentenceTokenizer(parameters)
