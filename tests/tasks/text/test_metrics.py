import math
import random

import pytest
from rouge_score.rouge_scorer import RougeScorer

from tpuframe.tasks.text.metrics import (
    METRICS,
    bleu,
    chrf,
    exact_match,
    f1,
    missing_package,
    rouge_1,
    rouge_l,
)


def test_exact_match_ignores_only_outer_space():
    assert exact_match([" a b\n", "A", "a  b", ""], ["a b", "a", "a b", ""]) == 50


def test_rouge_equals_rouge_score_with_several_references():
    """The figures are means of `RougeScorer.score_multi`."""
    rng = random.Random(0)
    words = [
        "a",
        "b",
        "c",
        "The",
        "für",
        "Größe",
        "cat,",
        "3",
        "x-y",
        "\n",
        "\n",
        ".",
        "İs",
        "ﬁn",
        "2²",
        "ª",
    ]

    def text():
        return " ".join(rng.choices(words, k=rng.randrange(14)))

    pairs = [(text(), [text() for _ in range(rng.randint(1, 3))]) for _ in range(300)]
    found = [METRICS[f"rouge_{x}"](*zip(*pairs, strict=True)) for x in (1, 2)]
    assert found == pytest.approx([27.882297064382, 10.515711850937])
    outputs, references = zip(*pairs, strict=True)
    # With no full stops, only the line breaks end sentences.
    lines = (
        [x.replace(".", "") for x in outputs],
        [[x.replace(".", "") for x in r] for r in references],
    )
    assert METRICS["rouge_lsum"](*lines) == pytest.approx(25.086455346054)
    scorer = RougeScorer(["rougeL"])
    best = [scorer.score_multi(wanted, output)["rougeL"].fmeasure for output, wanted in pairs]
    assert rouge_l(*zip(*pairs, strict=True)) == pytest.approx(100 * sum(best) / len(best))
    assert rouge_1(["Привет, мир"], ["привет"]) == pytest.approx(200 / 3)


def test_f1_drops_articles_and_punctuation_and_takes_the_best_reference():
    assert f1(
        ["The Eiffel tower!", "a"], [["Paris", "an Eiffel Tower in Paris"], ""]
    ) == pytest.approx(100 * (2 / 3 + 1) / 2)


def test_outputs_may_differ_in_their_number_of_references():
    outputs, references = ["a b c d", "e f g h i"], [["x y", "z", "a b c d"], "e f g h i"]
    for name in METRICS.keys() - set(filter(missing_package, METRICS)):
        assert METRICS[name](outputs, references) == pytest.approx(100), name


def test_bleu_pools_the_corpus_and_penalises_brevity():
    outputs, references = ["a b c d e", "f g h x"], ["a b c d e", "f g h i j"]
    precisions = 8 / 9 * 6 / 7 * 4 / 5 * 2 / 3
    assert bleu(outputs, references) == pytest.approx(100 * math.exp(1 - 10 / 9) * precisions**0.25)


def test_chrf_weighs_recall_above_precision():
    assert chrf(["abcdefg"], ["abcdefg"]) == 100
    assert chrf(["abcdefg"], ["abcdefghij"]) < chrf(["abcdefghij"], ["abcdefg"])


@pytest.mark.parametrize(
    ("output", "reference", "score"),
    [
        ("Police kill the gunman.", "police killed the gunman", 75),
        ("the gunman kill police", "police killed the gunman", 50),
        ("schön", "schon", 0),
        ("नमस्ते दुनिया", "नमस्ते", 200 / 3),
        ("", "", 0),
    ],
)
def test_rouge_l(output, reference, score):
    assert rouge_l([output, "x"], [reference, "x"]) == pytest.approx((score + 100) / 2)


@pytest.mark.parametrize("text", ["à é", "Привет, мир", "größe für alle", "नमस्ते दुनिया"])
def test_every_rouge_splits_words_alike(text):
    for kind in (1, 2, "l", "lsum"):
        assert METRICS[f"rouge_{kind}"]([text], [text]) == 100
    longer = [f"{text} x"]
    assert rouge_1([text], longer) == rouge_l([text], longer) < 100
