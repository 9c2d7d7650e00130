"""Notices for a metric that plainly does not suit the text, and whose figure would mislead."""

import re
from collections.abc import Iterator, Mapping

from tpuframe.tasks.text.metrics import METRICS, References, Texts, exact_match_squad, listed
from tpuframe.tasks.text.rouge import ACCENTED_LATIN

_HAN = re.compile("[\u3400-\u9fff\uf900-\ufaff\U00020000-\U000323af]")
_KANA = re.compile("[\u3040-\u30ff\uff66-\uff9f]")
_OTHER_UNSPACED = re.compile("[\u0e00-\u109f\u1780-\u17ff]")  # Thai, Lao, Tibetan, Burmese, Khmer.
_LATIN = re.compile("[a-zA-Z\xc0-\u024f\u1e00-\u1eff]")
# Each script without spaces between words, and the BLEU metrics that can split it, usual one first.
_UNSPACED = {
    "Japanese": (_KANA, ("bleu_ja_mecab", "bleu_char")),
    "Chinese": (_HAN, ("bleu_zh", "bleu_char", "bleu_ja_mecab")),
    "a script such as Thai": (_OTHER_UNSPACED, ("bleu_char",)),
}
_TELLING_SHARE = 0.2  # Of the letters. A name or a quotation in another script stays below it.
_ACCENTED_SHARE = 0.01  # Of the letters. English, with its few borrowed words, stays below it.


def notices(scores: Mapping[str, float], outputs: Texts, references: References) -> Iterator[str]:
    """A sentence for each of the `scores`, by metric name, that should not be trusted."""
    targets = [answers[0] for answers in listed(references)]
    letters = "".join(filter(str.isalpha, "".join(targets)))
    patterns = (_HAN, _KANA, _OTHER_UNSPACED, _LATIN, ACCENTED_LATIN)
    shares = {x: len(x.findall(letters)) / len(letters) if letters else 0 for x in patterns}
    script = next((name for name, (x, _) in _UNSPACED.items() if shares[x] > _TELLING_SHARE), None)
    suitable = _UNSPACED[script][1] if script else ()

    for name, score in scores.items():
        counts_words = name.startswith(("bleu", "rouge", "f1"))
        if script and counts_words and name not in suitable:
            remedy = f"{suitable[0]} or chrf" if name.startswith("bleu") else "chrf"
            yield (
                f"{name} cannot find the words of targets in {script}, which has no spaces between "
                f"them, so its figure means little; use {remedy}"
            )
        elif name.endswith("_stemmed") and letters and shares[_LATIN] < 0.5:
            yield f"{name} stems only English words; use {name.removesuffix('_stemmed')}"
        elif name.startswith("rouge") and shares[ACCENTED_LATIN] > _ACCENTED_SHARE:
            yield (
                f"{name} splits words at accented letters, as published scores do, and the targets "
                "have many; chrf does not"
            )
        elif counts_words and not score and not METRICS[name](targets, targets):
            yield (
                f"{name} is 0 even for perfect outputs, because the targets have too few words; "
                "use chrf or exact_match"
            )
    # Beside SQuAD's F1, a reader will take an exact match to be SQuAD's too.
    if {"exact_match", "f1"} <= scores.keys() and "exact_match_squad" not in scores:
        normalised = exact_match_squad(outputs, references)
        if normalised > scores["exact_match"]:
            yield (
                "exact_match counts case, punctuation and articles, and SQuAD's does not; to "
                "compare with published figures, use exact_match_squad"
            )
