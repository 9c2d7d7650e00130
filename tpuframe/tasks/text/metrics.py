"""Scores generated text against references. Every metric runs from 0 to 100."""

import functools
import itertools
import re
import statistics
import string
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

Texts = Sequence[str]
References = Sequence[str | Texts]
"""For each output, one text or several."""
Metric = Callable[[Texts, References], float]

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def _mean_of_best(score: Callable[[str, str], float]) -> Metric:
    """Each output counts with the reference that suits it best."""

    @functools.wraps(score)
    def metric(outputs: Texts, references: References) -> float:
        pairs = zip(outputs, _listed(references), strict=True)
        return 100 * statistics.fmean(max(score(x, y) for y in wanted) for x, wanted in pairs)

    return metric


@_mean_of_best
def exact_match(output: str, reference: str) -> float:
    """Equal but for space at either end."""
    return output.strip() == reference.strip()


@_mean_of_best
def f1(output: str, reference: str) -> float:
    """SQuAD's: shared words, without case, ASCII punctuation and English articles."""
    a, b = (
        re.sub(r"\b(an?|the)\b", " ", text.lower().translate(_NO_PUNCTUATION)).split()
        for text in (output, reference)
    )
    return _overlap(Counter(a), Counter(b)) if a or b else 1


def bleu(outputs: Texts, references: References) -> float:
    """Corpus BLEU with sacrebleu's defaults."""
    import sacrebleu

    # `force` only silences a warning about text that looks tokenised.
    return sacrebleu.BLEU(force=True).corpus_score(outputs, _streams(references)).score


def chrf(outputs: Texts, references: References) -> float:
    """Corpus chrF with sacrebleu's defaults."""
    import sacrebleu

    return sacrebleu.CHRF().corpus_score(outputs, _streams(references)).score


@_mean_of_best
def rouge_1(output: str, reference: str) -> float:
    return _overlap(*(Counter(_rouge_words(text)) for text in (output, reference)))


@_mean_of_best
def rouge_2(output: str, reference: str) -> float:
    return _overlap(*(Counter(itertools.pairwise(_rouge_words(x))) for x in (output, reference)))


@_mean_of_best
def rouge_l(output: str, reference: str) -> float:
    """The F1 of the longest common subsequence of words."""
    a, b = _words(output), _words(reference)
    return 2 * common_length(a, b) / (len(a) + len(b) or 1)


@_mean_of_best
def rouge_lsum(output: str, reference: str) -> float:
    """Each line of the reference counts the words that any line of the output matches in order."""
    ours, theirs = ([*map(_rouge_words, text.split("\n"))] for text in (output, reference))
    matched = Counter(
        line[place] for line in theirs for place in {p for x in ours for p in _common(line, x)}
    )
    hits = (matched & Counter(itertools.chain(*ours))).total()
    return 2 * hits / (sum(map(len, ours + theirs)) or 1)


METRICS: dict[str, Metric] = {
    metric.__name__: metric
    for metric in (exact_match, f1, bleu, chrf, rouge_1, rouge_2, rouge_l, rouge_lsum)
}


def common_length(a: Texts, b: Texts) -> int:
    """The length of the longest common subsequence."""
    return len(a) - _table(a, b)[-1].bit_count()


def _table(a: Texts, b: Texts) -> list[int]:
    """The usual table, an int for each prefix of `b`: bit i is 0 if a[i] adds to the length."""
    places: dict[str, int] = {}
    for index, word in enumerate(a):
        places[word] = places.get(word, 0) | 1 << index
    rows = [everywhere := (1 << len(a)) - 1]
    for word in b:
        matches = rows[-1] & places.get(word, 0)
        rows.append(((rows[-1] + matches) | (rows[-1] - matches)) & everywhere)
    return rows


def _common(a: Texts, b: Texts) -> Iterator[int]:
    """The places in `a` of a longest common subsequence; of several, the one rouge_score takes."""
    rows, i, j = _table(a, b), len(a), len(b)
    while i and j:
        if a[i - 1] == b[j - 1]:
            i, j = i - 1, j - 1
            yield i
        elif rows[j] >> (i - 1) & 1:
            i -= 1
        else:
            j -= 1


def _overlap(a: Counter[Any], b: Counter[Any]) -> float:
    return 2 * (a & b).total() / (a.total() + b.total() or 1)


def _listed(references: References) -> list[Texts]:
    return [[x] if isinstance(x, str) else x for x in references]


def _streams(references: References) -> list[Texts]:
    """sacrebleu takes every first reference, then every second, with None where there is none."""
    return list(itertools.zip_longest(*_listed(references)))


def _words(text: str) -> list[str]:
    """Lower-case runs of letters, marks and digits in any script."""
    runs = itertools.groupby(text.lower(), lambda c: unicodedata.category(c)[0] in "LMN")
    return ["".join(run) for is_word, run in runs if is_word]


def _rouge_words(text: str) -> list[str]:
    """rouge_score parts Latin words at all but a-z and digits. Other scripts it would drop."""
    return _words(re.sub("[\x80-\u036f\u1e00-\u1eff\u2070-\u24ff\ufb00-\ufb06]", " ", text.lower()))
