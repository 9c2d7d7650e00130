"""Scores generated text against references. Every metric runs from 0 to 100."""

import functools
import itertools
import re
import statistics
import string
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence

Texts = Sequence[str]
References = Sequence[str | Texts]
"""For each output, one text or several."""
Metric = Callable[[Texts, References], float]

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_LETTERLIKE_SIGNS = re.compile("[\x80-\xbf\u2070-\u24ff]")  # Such as ², ª and ½.
_ACCENTED_LATIN = re.compile("[\xc0-\u036f\u1e00-\u1eff\ufb00-\ufb06]")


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
    shared = (Counter(a) & Counter(b)).total()
    return 2 * shared / (len(a) + len(b)) if a or b else 1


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
    """The F1 of shared words."""
    return _rouge("rouge1", output, reference)


@_mean_of_best
def rouge_2(output: str, reference: str) -> float:
    """The F1 of shared pairs of consecutive words."""
    return _rouge("rouge2", output, reference)


@_mean_of_best
def rouge_l(output: str, reference: str) -> float:
    """The F1 of the longest common subsequence of words."""
    return _rouge("rougeL", output, reference)


@_mean_of_best
def rouge_lsum(output: str, reference: str) -> float:
    """ROUGE-L for summaries, in which each line is a sentence."""
    return _rouge("rougeLsum", output, reference)


METRICS: dict[str, Metric] = {
    metric.__name__: metric
    for metric in (exact_match, f1, bleu, chrf, rouge_1, rouge_2, rouge_l, rouge_lsum)
}


class _RougeTokenizer:
    """Splits text as rouge_score does, but keeps the words that it would drop altogether.

    rouge_score keeps only a-z and digits, so it reads "größe" as "gr" and "e". Published scores
    depend on that. But it also gives no word at all for "à" or "мир", and those are kept here.
    """

    def tokenize(self, text: str) -> list[str]:
        runs = itertools.groupby(
            _LETTERLIKE_SIGNS.sub(" ", text.lower()), lambda c: unicodedata.category(c)[0] in "LMN"
        )
        words = ("".join(run) for is_word, run in runs if is_word)
        return [part for word in words for part in _ACCENTED_LATIN.sub(" ", word).split() or [word]]


def _rouge(kind: str, output: str, reference: str) -> float:
    from rouge_score.rouge_scorer import RougeScorer

    return RougeScorer([kind], tokenizer=_RougeTokenizer()).score(reference, output)[kind].fmeasure


def _listed(references: References) -> list[Texts]:
    return [[x] if isinstance(x, str) else x for x in references]


def _streams(references: References) -> list[Texts]:
    """sacrebleu takes every first reference, then every second, with None where there is none."""
    return list(itertools.zip_longest(*_listed(references)))
