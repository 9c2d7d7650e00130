"""`tpuframe search`."""

import re

import pytest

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
from tpuframe.tasks.text.retrieval import job


@pytest.fixture
def files(tmp_path):
    """The words that name the corpus and the queries."""
    corpus = [{"id": name, "text": text} for name, text in DOCUMENTS.items()]
    queries = [{"id": name, "query": text} for name, text in QUERIES.items()]
    return (
        write_jsonl(tmp_path / "corpus.jsonl", corpus),
        "--queries",
        write_jsonl(tmp_path / "queries.jsonl", queries),
    )


def best(scores, top):
    return sorted(scores, key=scores.get, reverse=True)[:top]


def assert_ranked_by(output, scores, top):
    rows = json_lines(output)
    assert [row["id"] for row in rows] == list(scores)
    for row in rows:
        own = scores[row["id"]]
        assert [x["id"] for x in row["results"]] == best(own, top)
        assert [x["score"] for x in row["results"]] == pytest.approx(
            [own[name] for name in best(own, top)], abs=1e-4
        )


def test_results_are_the_nearest_documents(model, cosines, files):
    assert_ranked_by(tpuframe("search", model, *files, *EXACT)[0], cosines, 10)


def test_tables_and_plain_text_are_searched_too(model, cosines, tmp_path):
    rows = [f"{name};{text}\r\n" for name, text in [("id", "text"), *DOCUMENTS.items()]]
    (corpus := tmp_path / "corpus.csv").write_text("".join(rows), "utf-8-sig")
    (queries := tmp_path / "queries.txt").write_text(QUERIES["q3"] + "\n")
    (row,) = json_lines(tpuframe("search", model, corpus, "--queries", queries, *EXACT)[0])
    assert [x["id"] for x in row["results"]] == best(cosines["q3"], 10)


def test_the_vectors_that_embed_wrote_serve_as_a_corpus(model, cosines, files, tmp_path):
    vectors = tmp_path / "vectors.parquet"
    tpuframe("embed", model, files[0], "data.input_field=text", "--out", vectors, *EXACT)
    assert_ranked_by(tpuframe("search", model, vectors, *files[1:], *EXACT)[0], cosines, 10)


def test_a_beir_folder_gives_the_corpus_and_the_judged_queries(model, cosines, tmp_path):
    folder = write_beir(tmp_path, test=[("q4", "d1", 1), ("q4", "d2", 1), ("q2", "d1", 1)])
    output = tpuframe("search", model, folder, "--queries", folder, *EXACT)[0]
    assert_ranked_by(output, {name: cosines[name] for name in ("q4", "q2")}, 10)


def test_a_trec_run_is_reranked_by_monot5s_score(model, cosines, files, tmp_path):
    run = tmp_path / "first.trec"
    log = tpuframe("search", model, *files, "--top=4", "--out", run, *EXACT)[1]
    assert log.count("is complete") == 1
    lines = [line.split() for line in run.read_text().splitlines()]
    assert [line[:4] for line in lines] == [
        [query, "Q0", name, str(rank)]
        for query in QUERIES
        for rank, name in enumerate(best(cosines[query], 4), start=1)
    ]
    scores = {
        query: {name: relevance(text, DOCUMENTS[name]) for name in best(cosines[query], 4)}
        for query, text in QUERIES.items()
    }
    assert_ranked_by(tpuframe("search", model, *files, "--candidates", run, *EXACT)[0], scores, 4)


def test_training_pairs_get_hard_negatives_without_any_of_their_positives(
    model, cosines, files, tmp_path
):
    nearest = [DOCUMENTS[name] for name in best(cosines["q0"], 5)]
    pairs = [{"input": QUERIES["q0"], "target": nearest[place]} for place in (0, 2)]
    queries = write_jsonl(tmp_path / "pairs.jsonl", pairs)
    output = tpuframe("search", model, files[0], "--queries", queries, "--top=5", *EXACT)[0]
    assert [row["negatives"] for row in json_lines(output)] == [nearest[1:2] + nearest[3:]] * 2


def test_a_stopped_search_resumes_with_the_documents_vectors(
    model, cosines, files, tmp_path, monkeypatch
):
    out, process = tmp_path / "out" / "results.jsonl", job.SearchJob._process
    command = "search", model, *files, "--out", out, *EXACT

    def stopping(self, queries, first):
        if first:
            raise KeyboardInterrupt
        return process(self, queries, first)

    monkeypatch.setitem(job._QUERIES_A_CHUNK, "search", 1)
    with monkeypatch.context() as patch:
        patch.setattr(job.SearchJob, "_process", stopping)
        tpuframe(*command, status=1)
    assert 0 < len(json_lines(out.read_text())) < len(QUERIES)
    assert "--top" in tpuframe(*command, "--top=3", status=2)[1]
    monkeypatch.setattr("tpuframe.tasks.text.embedder.Embedder.documents", None)
    tpuframe(*command)
    assert_ranked_by(out.read_text(), cosines, 10)
    assert {path.name for path in out.parent.iterdir()} == {out.name, f".{out.name}.job"}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("q0 Q0 d99 1 0.5 bm25", "first.trec, line 1: .*has no document 'd99'"),
        ("q0 d1 1", "first.trec, line 1: a line of a TREC run has"),
        ("7 Q0 d1 1 0.5 bm25", "has none of the queries' ids: its first is '7'"),
    ],
)
def test_candidates_that_do_not_fit_are_refused(model, files, tmp_path, line, message):
    (run := tmp_path / "first.trec").write_text(line + "\n")
    error = tpuframe("search", model, *files, "--candidates", run, *EXACT, status=2)[1]
    assert re.search(message, error)


def test_a_repeated_id_is_refused(model, files):
    write_jsonl(files[0], [{"id": 1, "text": "a"}, {"id": "1", "text": "b"}])
    error = tpuframe("search", model, *files, *EXACT, status=2)[1]
    assert "line 2: the id '1' is that of" in error


def test_an_exported_reranker_is_known_as_one(model, files, tmp_path):
    first, again = tmp_path / "first", tmp_path / "again"
    tpuframe("export", model, first, "data.objective=rerank", "data.negative_field=negatives")
    tpuframe("export", first, again)
    assert "This is a monoT5" in (again / "README.md").read_text()
    assert "as --candidates" in tpuframe("search", again, *files, *EXACT, status=2)[1]
    lists = [{"input": "a", "target": "b", "negatives": ["c"]}]
    command = "eval", again, write_jsonl(tmp_path / "lists.jsonl", lists), "--metrics=mrr", "--json"
    output, log = tpuframe(*command, "data.negative_field=negatives", *EXACT)
    wanted = 1 if relevance("a", "b") > relevance("a", "c") else 0.5
    assert json_lines(output) == [{"mrr": wanted, "queries": 1}]
    assert "not known as" not in log


def test_the_corpus_need_not_hold_the_candidates_of_other_queries(model, tmp_path):
    folder = write_beir(tmp_path / "beir", test=[("q0", "d1", 1)])
    lists = [{"id": "q0", "top100": ["d1", "d2"]}, {"id": "q1", "top100": ["absent"]}]
    file = write_jsonl(tmp_path / "bm25.jsonl", lists)
    scores = {name: relevance(QUERIES["q0"], DOCUMENTS[name]) for name in ("d1", "d2")}
    output = tpuframe("search", model, folder, "--queries", folder, "--candidates", file, *EXACT)[0]
    assert_ranked_by(output, {"q0": scores}, 2)
    words = "--metrics=recall@2", "--json", f"eval.candidates={file}"
    assert json_lines(tpuframe("eval", model, folder, *words, *EXACT)[0])[0]["recall_at_2"] == 1


def test_mistakes_in_the_command_are_named(model, files, tmp_path):
    corpus, flag, queries = files
    error = tpuframe("search", model, queries, flag, corpus, *EXACT, status=2)[1]
    assert re.search("read as the corpus: there is no field 'text'.* data.target_field", error)
    error = tpuframe("search", model, *files, "data.truncate_field=input", status=2)[1]
    assert "data.truncate_field: does not apply to a query" in error
    assert ".trec" in tpuframe("search", model, *files, "--out", tmp_path / "a.tsv", status=2)[1]
