"""Metrics that carry a benchmark's name give its figures, and say when they do not suit a text."""

import json
import pathlib
import random

import pytest
import sacrebleu
from rouge_score.rouge_scorer import RougeScorer

from tests.pretrained.support import QUICK, tpuframe
from tpuframe.errors import ConfigError
from tpuframe.tasks.text.metric_notices import notices
from tpuframe.tasks.text.metrics import METRICS
from tpuframe.tasks.text.rouge import sentences
from tpuframe.tasks.text.sections import EvalConfig

CASES = pathlib.Path(__file__).with_name("cases")
QUESTION_ANSWERING = (
    "data.input_template=question: {question} context: {context}",
    "data.target_field=answers.text",
    "--metrics=exact_match,exact_match_squad,f1",
)


def column(file, field):
    return [json.loads(line)[field] for line in (CASES / file).read_text().splitlines()]


def noticed(names, outputs, references):
    scores = {name: METRICS[name](outputs, references) for name in names.split()}
    return "\n".join(notices(scores, outputs, references))


def test_squads_exact_match_drops_case_punctuation_and_articles():
    answers = [x["text"] for x in column("squad.jsonl", "answers")]
    outputs = ["the Northern Guild", "1871", "red", "a granite rock"]
    assert METRICS["exact_match_squad"](outputs, answers) == 100
    assert METRICS["exact_match"](outputs, answers) == 25
    assert "use exact_match_squad" in noticed("exact_match f1", outputs, answers)
    assert not noticed("exact_match", outputs, answers)


@pytest.mark.parametrize("name", ["exact_match_squad", "f1"])
def test_only_an_unanswerable_question_has_the_empty_answer(name):
    answers = [x["text"] for x in column("squad2.jsonl", "answers")]
    assert METRICS[name](["Northern Guild", "the guild", "1871", "1871"], answers) == 50
    assert METRICS[name](["Northern Guild", "", ".", "1871"], answers) == 100
    assert METRICS[name]([""], [["the", "Paris"]]) == 0


def test_bleu_zh_finds_chinese_words_and_plain_bleu_says_that_it_cannot():
    outputs, targets = (column("zh-outputs.jsonl", field) for field in ("output", "target"))
    assert METRICS["bleu_zh"](outputs, targets) == pytest.approx(70.29, abs=0.005)
    assert "use bleu_zh or chrf" in noticed("bleu", outputs, targets)
    assert not noticed("bleu_zh bleu_char chrf exact_match", outputs, targets)


@pytest.mark.parametrize("tokenizer", ["intl", "zh", "char", "none"])
def test_each_bleu_is_sacrebleus_with_that_tokenizer(tokenizer):
    outputs = ["«Yes», she said; it costs 3,50€ a day in 北京 now."]
    targets = ["«No», she said; it costs 3,50€ a day in 北方 now!"]
    theirs = sacrebleu.corpus_bleu(outputs, [targets], tokenize=tokenizer).score
    assert METRICS[f"bleu_{tokenizer}"](outputs, targets) == theirs
    assert theirs != METRICS["bleu"](outputs, targets)


def test_a_metric_whose_package_is_absent_is_refused_with_the_config(monkeypatch):
    monkeypatch.setattr("sacrebleu.tokenizers.tokenizer_ja_mecab.MeCab", None)
    with pytest.raises(ConfigError, match=r"pip install 'sacrebleu\[ja\]'"):
        EvalConfig(metrics="bleu_ja_mecab")


def test_stemmed_rouge_is_rouge_scores_with_a_sentence_on_each_line():
    rng = random.Random(0)
    words = ["the", "ferry", "ferries", "was", "repairs", "repaired", "dying", "dies", "1990s"]

    def summary():
        return [" ".join(rng.choices(words, k=rng.randint(2, 7))) + " ." for _ in range(3)]

    scorer = RougeScorer(["rouge1", "rouge2", "rougeL", "rougeLsum"], use_stemmer=True)
    for _ in range(30):
        output, target = summary(), summary()
        for kind, theirs in scorer.score("\n".join(target), "\n".join(output)).items():
            ours = METRICS[f"rouge_{kind[5:].lower()}_stemmed"]
            assert ours([" ".join(output)], [" ".join(target)]) == 100 * theirs.fmeasure


@pytest.mark.parametrize(
    "text",
    [
        "Dr. Smith of the U.S. Army paid 3.50 dollars.|Was it enough?|It was!",
        'J. K. Rowling said "no."|He went to the U.S.|The trip was long.',
        "the council voted on monday .|a ferry will run .",
        "今天下雨。|我们在家。",
    ],
)
def test_sentences_end_where_a_reader_would_end_them(text):
    assert [x.strip() for x in sentences(text.replace("|", " "))] == text.split("|")


@pytest.mark.parametrize(
    ("names", "target", "notice"),
    [
        ("rouge_l", "今天下午我们去公园跑步。", "in Chinese"),
        ("bleu_zh", "今日はとてもいい天気ですね。", "use bleu_ja_mecab"),
        ("f1", "วันนี้อากาศดีมาก", "use chrf"),
        ("rouge_1_stemmed", "сегодня хорошая погода", "stems only English"),
        ("rouge_1", "die Größe der Häuser", "accented letters"),
        ("bleu", "positive", "even for perfect outputs"),
        ("rouge_2", "Paris", "even for perfect outputs"),
        ("bleu f1 rouge_2_stemmed", "We flew from 北京 to London on a Monday.", ""),
        ("bleu f1 rouge_1", "오늘 날씨가 정말 좋고 따뜻합니다", ""),
    ],
)
def test_a_metric_that_does_not_suit_the_targets_is_named(names, target, notice):
    found = noticed(names, ["wrong"], [target])
    assert notice in found if notice else not found


def t5_small(file, *words):
    out, log = tpuframe("eval", "google-t5/t5-small", CASES / file, "--json", *QUICK, *words)
    return json.loads(out), log


@pytest.mark.hub
@pytest.mark.slow
def test_t5_smalls_summary_gets_the_published_forms_of_rouge():
    found, _ = t5_small("summary-oneline.jsonl", "--metrics=rouge_lsum,rouge_lsum_stemmed")
    assert found["rouge_lsum"] == pytest.approx(59.57, abs=0.005)
    assert found["rouge_lsum_stemmed"] == pytest.approx(76.60, abs=0.005)


@pytest.mark.hub
@pytest.mark.exhaustive
@pytest.mark.parametrize(("file", "score"), [("squad.jsonl", 100), ("squad2.jsonl", 50)])
def test_t5_smalls_answers_get_squads_scores(file, score):
    found, _ = t5_small(file, *QUESTION_ANSWERING)
    assert (found["examples"], found["exact_match_squad"], found["f1"]) == (4, score, score)
