"""Scores generated text against references. Every metric runs from 0 to 100.

Each variant of a metric has a name of its own, so a logged figure says how it was computed.
"""

import functools
import itertools
import re
import statistics
import string
from collections import Counter
from collections.abc import Callable, Sequence

from tpuframe.tasks.text.rouge import rouge

Texts = Sequence[str]
References = Sequence[str | Texts]
"""For each output, one text or several."""
Metric = Callable[[Texts, References], float]

BLEU_TOKENIZERS = {
    "bleu": "13a",
    "bleu_intl": "intl",
    "bleu_zh": "zh",
    "bleu_ja_mecab": "ja-mecab",
    "bleu_ko_mecab": "ko-mecab",
    "bleu_char": "char",
    "bleu_none": "none",
}
"""sacrebleu's name for the tokenizer of each BLEU metric."""

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def _mean_of_best(score: Callable[[str, str], float]) -> Metric:
    """Each output counts with the reference that suits it best."""

    @functools.wraps(score)
    def metric(outputs: Texts, references: References) -> float:
        pairs = zip(outputs, listed(references), strict=True)
        return 100 * statistics.fmean(max(score(x, y) for y in wanted) for x, wanted in pairs)

    return metric


@_mean_of_best
def exact_match(output: str, reference: str) -> float:
    """Equal but for space at either end."""
    return output.strip() == reference.strip()


def exact_match_squad(outputs: Texts, references: References) -> float:
    """SQuAD's exact match: equal without case, ASCII punctuation and English articles."""
    are_equal = _mean_of_best(lambda a, b: _squad_words(a) == _squad_words(b))
    return are_equal(outputs, _squad_answers(references))


def f1(outputs: Texts, references: References) -> float:
    """SQuAD's F1 of shared words, without case, ASCII punctuation and English articles."""
    return _mean_of_best(_squad_f1)(outputs, _squad_answers(references))


def bleu(
    outputs: Texts, references: References, tokenizer: str = "13a", effective_order: bool = False
) -> float:
    """Corpus BLEU from sacrebleu, with one of its tokenizers."""
    import sacrebleu

    # `force` only silences a warning about text that looks tokenised.
    scorer = sacrebleu.BLEU(force=True, tokenize=tokenizer, effective_order=effective_order)
    return scorer.corpus_score(outputs, _streams(references)).score


def chrf(outputs: Texts, references: References) -> float:
    """Corpus chrF with sacrebleu's defaults."""
    import sacrebleu

    return sacrebleu.CHRF().corpus_score(outputs, _streams(references)).score


def _rouge(kind: str, *, stemmed: bool = False) -> Metric:
    return _mean_of_best(functools.partial(rouge, kind, stemmed=stemmed))


rouge_1 = _rouge("rouge1")
"""The F1 of shared words."""
rouge_2 = _rouge("rouge2")
"""The F1 of shared pairs of consecutive words."""
rouge_l = _rouge("rougeL")
"""The F1 of the longest common subsequence of words."""
rouge_lsum = _rouge("rougeLsum")
"""ROUGE-L for summaries, which matches sentences in any order."""

METRICS: dict[str, Metric] = {
    "exact_match": exact_match,
    "exact_match_squad": exact_match_squad,
    "f1": f1,
    **{name: functools.partial(bleu, tokenizer=x) for name, x in BLEU_TOKENIZERS.items()},
    "chrf": chrf,
    "rouge_1": rouge_1,
    "rouge_2": rouge_2,
    "rouge_l": rouge_l,
    "rouge_lsum": rouge_lsum,
    **{
        f"rouge_{kind.lower()}_stemmed": _rouge(f"rouge{kind}", stemmed=True)
        for kind in ("1", "2", "L", "Lsum")
    },
}


def missing_package(name: str) -> str | None:
    """What to install before this metric can run, if anything."""
    if not name.endswith("_mecab"):
        return None
    try:
        METRICS[name]([""], [""])
    except RuntimeError:  # How sacrebleu reports that MeCab or its dictionary is absent.
        return f"sacrebleu[{name.split('_')[1]}]"
    return None


def listed(references: References) -> list[Texts]:
    """A list of references for each output."""
    return [[x] if isinstance(x, str) else x for x in references]


def _squad_words(text: str) -> list[str]:
    return re.sub(r"\b(an?|the)\b", " ", text.lower().translate(_NO_PUNCTUATION)).split()


def _squad_answers(references: References) -> list[Texts]:
    """As in SQuAD 2.0, the empty output is right only where no answer has a word."""
    return [[x for x in answers if _squad_words(x)] or [""] for answers in listed(references)]


def _squad_f1(output: str, answer: str) -> float:
    a, b = _squad_words(output), _squad_words(answer)
    shared = (Counter(a) & Counter(b)).total()
    return 2 * shared / (len(a) + len(b)) if a or b else 1


def _streams(references: References) -> list[Texts]:
    """sacrebleu takes every first reference, then every second, with None where there is none."""
    return list(itertools.zip_longest(*listed(references)))
