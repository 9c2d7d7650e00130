"""Scores generated text against references. Every metric runs from 0 to 100."""

import itertools
import statistics
import unicodedata
from collections.abc import Callable, Sequence

Texts = Sequence[str]


def exact_match(outputs: Texts, references: Texts) -> float:
    """The share of outputs that equal their reference, but for space at either end."""
    pairs = zip(outputs, references, strict=True)
    return 100 * statistics.fmean(output.strip() == wanted.strip() for output, wanted in pairs)


def bleu(outputs: Texts, references: Texts) -> float:
    """Corpus BLEU with sacrebleu's defaults."""
    import sacrebleu

    # `force` only silences a warning about text that looks tokenised.
    return sacrebleu.BLEU(force=True).corpus_score(outputs, [references]).score


def chrf(outputs: Texts, references: Texts) -> float:
    """Corpus chrF with sacrebleu's defaults."""
    import sacrebleu

    return sacrebleu.CHRF().corpus_score(outputs, [references]).score


def rouge_l(outputs: Texts, references: Texts) -> float:
    """The mean F1 of the longest common subsequence of lower-case words, with no stemming."""
    pairs = zip(map(_words, outputs), map(_words, references), strict=True)
    scores = (2 * common_length(a, b) / (len(a) + len(b) or 1) for a, b in pairs)
    return 100 * statistics.fmean(scores)


METRICS: dict[str, Callable[[Texts, Texts], float]] = {
    metric.__name__: metric for metric in (exact_match, bleu, chrf, rouge_l)
}


def common_length(a: Texts, b: Texts) -> int:
    """The length of the longest common subsequence, with a row of the usual table as one int."""
    places: dict[str, int] = {}
    for index, word in enumerate(a):
        places[word] = places.get(word, 0) | 1 << index
    row = everywhere = (1 << len(a)) - 1
    for word in b:
        matches = row & places.get(word, 0)
        row = ((row + matches) | (row - matches)) & everywhere
    return len(a) - row.bit_count()


def _words(text: str) -> list[str]:
    """Runs of letters, marks and digits in any script."""
    runs = itertools.groupby(text.lower(), lambda c: unicodedata.category(c)[0] in "LMN")
    return ["".join(run) for is_word, run in runs if is_word]
