"""Ranking metrics, from their definitions to `eval` and a training run."""

import json
import os
import subprocess

import numpy as np
import pytest
from scipy import stats

from tests.search.support import (
    DOCUMENTS,
    EXACT,
    QUERIES,
    json_lines,
    relevance,
    write_beir,
    write_jsonl,
)
from tests.tasks.text.test_fine_tuning import tpuframe
from tpuframe.data.records import read_records
from tpuframe.errors import DataError
from tpuframe.tasks.text.ranking_metrics import RankingMetric
from tpuframe.tasks.text.retrieval.judgments import GradedPair, pair_judgments
from tpuframe.tasks.text.retrieval.ranker import best_first

PYTHON = os.environ.get("TPUFRAME_TRANSFORMERS_PYTHON")
needs_peer = pytest.mark.skipif(not PYTHON, reason="set TPUFRAME_TRANSFORMERS_PYTHON")

TREC_NAMES = {
    "ndcg@3": "ndcg_cut.3",
    "ndcg@10": "ndcg_cut.10",
    "ndcg": "ndcg",
    "map": "map",
    "map@5": "map_cut.5",
    "mrr": "recip_rank",
    "recall@5": "recall.5",
}
IN_PYTREC_EVAL = """
import json, sys, pytrec_eval
grades, run, names = json.load(sys.stdin)
print(json.dumps(pytrec_eval.RelevanceEvaluator(grades, set(names)).evaluate(run)))
"""
QRELS = [(q, f"d{(5 * n + 3 * k) % 23}", k % 3) for n, q in enumerate(QUERIES) for k in range(5)]


def trec_eval(grades, run):
    """Each metric's value for each query."""
    request = json.dumps([grades, run, list(TREC_NAMES.values())])
    done = subprocess.run(
        [PYTHON, "-c", IN_PYTREC_EVAL], input=request, capture_output=True, text=True, check=True
    )
    found = json.loads(done.stdout)
    return {ours: [found[q][x.replace(".", "_")] for q in grades] for ours, x in TREC_NAMES.items()}


def evaluated(model, file, metrics, *words):
    return json.loads(
        tpuframe("eval", model, file, "--metrics", metrics, "--json", *words, *EXACT)[0]
    )


@needs_peer
def test_metrics_equal_pytrec_evals_with_ties():
    rng, grades, run = np.random.default_rng(0), {}, {}
    for query in map(str, range(200)):
        documents = rng.choice(300, rng.integers(1, 25), replace=False).astype(str).tolist()
        grades[query] = {x: int(rng.choice([0, 0, 0, 1, 2, 3])) for x in documents}
        run[query] = {x: float(rng.integers(4)) for x in documents}
    pairs = [GradedPair(q, x, grade) for q, own in grades.items() for x, grade in own.items()]
    judged = pair_judgments(pairs, ranks_all=False)
    rankings = [
        best_first(own, np.array([run[query][judged.documents[i]] for i in own]))[0].tolist()
        for query, own in zip(judged.queries, judged.candidates, strict=True)
    ]
    for name, wanted in trec_eval(grades, run).items():
        found = map(RankingMetric.parse(name).of_query, rankings, judged.grades)
        assert list(found) == pytest.approx(wanted), name


def test_mrr_has_its_cutoff():
    found = [RankingMetric.parse(x).of_query([7, 8, 9], {9: 1}) for x in ("mrr@2", "mrr_at_3")]
    assert found == [0, 1 / 3]


@needs_peer
@pytest.mark.parametrize("has_candidates", [False, True])
def test_eval_on_a_beir_folder_equals_pytrec_eval(model, cosines, tmp_path, has_candidates):
    folder = write_beir(tmp_path / "beir", train=[("q0", "d0", 1)], test=QRELS)
    grades = {q: {d: grade for own, d, grade in QRELS if own == q} for q in QUERIES}
    run, words = cosines, []
    if has_candidates:
        some = list(DOCUMENTS)[::2]
        file = write_jsonl(tmp_path / "first.jsonl", [{"id": q, "top": some} for q in QUERIES])
        run = {q: {d: relevance(QUERIES[q], DOCUMENTS[d]) for d in some} for q in QUERIES}
        words = [f"eval.candidates={file}"]
    found = evaluated(model, folder, ",".join(TREC_NAMES), *words)
    wanted = {x.replace("@", "_at_"): np.mean(own) for x, own in trec_eval(grades, run).items()}
    assert found == pytest.approx(wanted | {"queries": len(QUERIES)})


def test_spearman_correlates_the_cosines_of_scored_pairs(model, cosines, tmp_path):
    ids = [(q, d) for q in QUERIES for d in list(DOCUMENTS)[:3]]
    gold = np.random.default_rng(0).integers(0, 11, len(ids)) / 2
    rows = [f"{QUERIES[q]},{DOCUMENTS[d]},{x}\n" for (q, d), x in zip(ids, gold, strict=True)]
    (tmp_path / "sts.csv").write_text("".join(rows))
    found = evaluated(model, tmp_path / "sts.csv", "spearman", "data.columns=[input,target,score]")
    wanted = stats.spearmanr([cosines[q][d] for q, d in ids], gold).statistic
    assert found["spearman"] == pytest.approx(wanted)


def test_a_beir_folder_is_read_as_its_relevant_pairs(tmp_path):
    folder = write_beir(tmp_path, train=[("q1", "d2", 1), ("q1", "d3", 0)], test=[("q2", "x", 1)])
    found = read_records(folder, ["input", "target"], split="train")
    assert list(found) == [{"input": QUERIES["q1"], "target": DOCUMENTS["d2"]}]
    with pytest.raises(DataError, match=r"test.tsv, line 2: .*corpus.jsonl has no document 'x'"):
        list(read_records(folder, ["input", "target"], split="eval"))


@pytest.mark.parametrize(
    ("metric", "record", "message"),
    [
        ("spearman", {}, "eval.score_field: the records of"),
        ("map", {"score": "high"}, "line 1: 'score' is 'high'"),
        ("map", {"score": 1}, "no query has documents of different relevance"),
        ("ndcg@0", {}, "unknown metric 'ndcg@0'"),
    ],
)
def test_what_cannot_be_scored_is_refused(model, tmp_path, metric, record, message):
    file = write_jsonl(tmp_path / "pairs.jsonl", [{"input": "a", "target": "b"} | record])
    assert message in tpuframe("eval", model, file, "--metrics", metric, *EXACT, status=2)[1]


def test_grades_under_another_name_are_pointed_out(model, tmp_path):
    (file := tmp_path / "qa.csv").write_text("input,label,target\na,1,b\na,0,c\n")
    command = "eval", model, file, "--metrics=map", *EXACT
    assert "every pair counts as relevant" in tpuframe(*command)[1]
    assert "every pair" not in tpuframe(*command, "eval.score_field=label")[1]


def test_a_misspelt_metric_is_one_problem(model, tmp_path):
    words = "--metrics=ndcg10", "data.objective=contrastive"
    error = tpuframe("eval", model, write_beir(tmp_path, test=QRELS), *words, status=2)[1]
    assert "Did you mean 'ndcg@K'" in error
    assert "generated text" not in error


@pytest.mark.slow
def test_a_run_on_a_beir_folder_keeps_its_best_checkpoint_by_ndcg(model, tmp_path):
    folder, run = write_beir(tmp_path / "beir", train=QRELS, dev=QRELS), tmp_path / "run"
    tpuframe(
        *("train", "embedder", f"model.pretrained={model}", f"run_dir={run}", *EXACT),
        *(f"data.train={folder}", f"data.eval={folder}", "data.input_length=16"),
        *("train.steps=4", "train.eval_every=2", "train.global_batch_size=8"),
        *("eval.metrics=ndcg@10,recall@5", "train.keep_best=ndcg@10"),
    )
    logged = json_lines((run / "metrics.jsonl").read_text())
    best = max(x["eval_ndcg_at_10"] for x in logged if "eval_loss" in x)
    found = evaluated(run, folder, "ndcg@10", "--checkpoint=best")
    assert found["ndcg_at_10"] == pytest.approx(best)
