"""Small corpora, and ways to read batches back that share no code with the pipeline."""

import json
import os
import pathlib
import subprocess

import numpy as np
import pytest

from tpuframe.data import DataConfig, TrainingBatches
from tpuframe.data.tokenizers import ByteTokenizer

BYTES = ByteTokenizer()
EOS = 1
FIRST_SENTINEL = 259


def write_lines(path, lines):
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return str(path)


def write_pairs(path, pairs):
    return write_lines(path, (json.dumps({"input": a, "target": b}) for a, b in pairs))


def numbered_pairs(count):
    return [(f"in{i}" + "x" * (i % 7), f"out{i}" + "y" * (i % 5)) for i in range(count)]


def numbered_lines(count):
    return [f"line {i} " + "word " * (i % 9) + "end" for i in range(count)]


def open_batches(batch_size=4, *, seed=0, host=(0, 1), tokenizer=BYTES, **settings):
    config = DataConfig(**{"input_length": 32} | settings)
    return TrainingBatches(
        config,
        tokenizer,
        seed=seed,
        global_batch_size=batch_size,
        process_index=host[0],
        process_count=host[1],
    )


def take(batches, count):
    return [next(batches) for _ in range(count)]


def segments(batches):
    """The input and target ids of every example in some batches."""
    found = []
    for batch in batches:
        for row, input_segments in enumerate(batch["input_segment_ids"]):
            for segment in range(1, input_segments.max() + 1):
                inputs = batch["input_ids"][row][input_segments == segment]
                targets = batch["target_ids"][row][batch["decoder_segment_ids"][row] == segment]
                found.append((inputs.tolist(), targets.tolist()))
    return found


def text_of(ids):
    return bytes(i - 3 for i in ids if i != EOS).decode()


def pairs_in(batches):
    return [(text_of(inputs), text_of(targets)) for inputs, targets in segments(batches)]


def rebuild(inputs, targets):
    """Puts each span of the target back in place of its sentinel."""
    assert inputs[-1] == targets[-1] == EOS
    spans = []
    for token in targets[:-1]:
        if token >= FIRST_SENTINEL:
            spans.append([])
        else:
            spans[-1].append(token)
    in_turn = [FIRST_SENTINEL + i % BYTES.num_sentinels for i in range(len(spans))]
    for side in (inputs, targets):
        assert [token for token in side if token >= FIRST_SENTINEL] == in_turn
    assert all(spans)
    spans = iter(spans)
    return [
        x for token in inputs[:-1] for x in (next(spans) if token >= FIRST_SENTINEL else [token])
    ]


def texts_in(batches):
    return [text_of(rebuild(*example)) for example in segments(batches)]


def assert_same_batches(actual, expected):
    for one, other in zip(actual, expected, strict=True):
        assert one.keys() == other.keys()
        for key in one:
            np.testing.assert_array_equal(one[key], other[key], err_msg=key)


def tf_example(**features):
    """A tf.train.Example of short texts and small numbers."""

    def field(number, content):
        return bytes([number << 3 | 2, len(content)]) + content

    def feature(x):
        return (
            field(3, field(1, bytes([x]))) if isinstance(x, int) else field(1, field(1, x.encode()))
        )

    entries = (field(1, name.encode()) + field(2, feature(x)) for name, x in features.items())
    return field(1, b"".join(field(1, entry) for entry in entries))


PEERS_PYTHON = os.environ.get("TPUFRAME_TRANSFORMERS_PYTHON")
needs_peers = pytest.mark.skipif(not PEERS_PYTHON, reason="set TPUFRAME_TRANSFORMERS_PYTHON")


def ask_peers(function, argument, scratch):
    """Runs a function of peer_side.py, with no network."""
    script = pathlib.Path(__file__).with_name("peer_side.py")
    env = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(scratch), "PYTHONPATH": ""}
    done = subprocess.run(
        [PEERS_PYTHON, script, function],
        input=json.dumps(argument),
        env=env,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])
