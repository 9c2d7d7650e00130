import json
import pathlib

import numpy as np

from tests.data.support import write_lines
from tests.pretrained.support import QUICK, tpuframe

CASES = pathlib.Path(__file__).with_name("cases")
DENSE = CASES / "sentence-transformers/dense"
"""Saved by sentence-transformers 6.3.0: a T5 encoder on bytes, Pooling, Dense and Normalize."""

# Records 0 and 1 share their query, 2 and 3 their positive, and 4 lists its own positive as a
# negative. Record 5 has a negative that is another's positive, and 6 has a text for a list.
RECORDS = [
    {"input": "kite", "target": "a red kite", "negatives": ["stone", "a long grey wall"]},
    {"input": "kite", "target": "it flies", "negatives": ["a red kite"]},
    {"input": "what rose?", "target": "prices rose", "negatives": []},
    {"input": "prices", "target": "prices rose", "negatives": ["hill", "may", "stone"]},
    {"input": "a river", "target": "water", "negatives": ["water", "sand"]},
    {"input": "who sang at dawn?", "target": "a wren", "negatives": ["it flies"]},
    {"input": "pear", "target": "a fruit that is far too long to fit", "negatives": "a pair"},
    {"input": "x", "target": "y", "negatives": ["z", "z"]},
]


def write_records(path, records=RECORDS):
    return write_lines(path, map(json.dumps, records))


def embed(model, texts, folder, *words):
    """The vectors that `tpuframe embed` writes."""
    number = len(list(folder.glob("vectors-*.jsonl")))
    file = write_records(folder / f"texts-{number}.jsonl", [{"input": text} for text in texts])
    out = folder / f"vectors-{number}.jsonl"
    tpuframe("embed", model, file, "--out", out, *QUICK, *words)
    return np.array([json.loads(line)["embedding"] for line in out.read_text().splitlines()])


def logged(run, key):
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [line[key] for line in lines if key in line]
