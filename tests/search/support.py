"""A tiny model, small collections to search, and the scores that they should get."""

import json

import numpy as np

from tests.models.t5.tiny_checkpoints import byte_ids, reference_logits
from tests.tasks.text.test_fine_tuning import ONE_DEVICE, TENSORS, tpuframe

EXACT = (*ONE_DEVICE, "tpu.mixed_precision=false")


def random_texts(seed, count):
    rng = np.random.default_rng(seed)
    return ["".join(rng.choice(list("abcdefgh"), rng.integers(3, 12))) for _ in range(count)]


DOCUMENTS = {f"d{number}": text for number, text in enumerate(random_texts(0, 23))}
QUERIES = {f"q{number}": text for number, text in enumerate(random_texts(1, 6))}


def write_jsonl(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def write_beir(folder, **splits):
    """Each split lists a query's id, a document's id and a grade."""
    documents = [{"_id": x, "title": "", "text": text} for x, text in DOCUMENTS.items()]
    write_jsonl(folder / "corpus.jsonl", documents)
    write_jsonl(folder / "queries.jsonl", [{"_id": x, "text": text} for x, text in QUERIES.items()])
    (folder / "qrels").mkdir()
    for split, rows in splits.items():
        lines = ["\t".join(map(str, row)) for row in [("query-id", "corpus-id", "score"), *rows]]
        (folder / "qrels" / f"{split}.tsv").write_text("\n".join(lines) + "\n")
    return folder


def cosines(model, folder):
    """By query and document, from the vectors of `tpuframe embed`."""
    texts = QUERIES | DOCUMENTS
    file = write_jsonl(folder / "all.jsonl", [{"input": text} for text in texts.values()])
    tpuframe("embed", model, file, "--out", out := folder / "vectors.jsonl", *EXACT)
    found = np.array([x["embedding"] for x in json_lines(out.read_text())])
    vectors = dict(zip(texts, found / np.linalg.norm(found, axis=1, keepdims=True), strict=True))
    return {q: {d: float(vectors[q] @ vectors[d]) for d in DOCUMENTS} for q in QUERIES}


def relevance(query, document):
    """monoT5's score in float64. With bytes for tokens, the answers start with t and f."""
    text = f"Query: {query} Document: {document} Relevant:"
    logits = reference_logits(TENSORS, byte_ids(text), [0])[0]
    return float(logits[byte_ids("t")[0]] - logits[byte_ids("f")[0]])
