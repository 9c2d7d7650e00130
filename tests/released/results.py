"""The batches and the losses of small text runs, through names that every release has.

Run from the root of a release, it prints that release's record:

PYTHONPATH=. python path/to/results.py > results-COMMIT.json
"""

import contextlib
import hashlib
import itertools
import json
import pathlib
import random
import sys
import tempfile

from tpuframe.cli import main
from tpuframe.data import EvalBatches, TrainingBatches, load_tokenizer
from tpuframe.run import load_config
from tpuframe.run.train import train

# All cases have one shape, so that they share a compiled step.
_SETTINGS = """model.num_encoder_layers=1 model.num_decoder_layers=1 model.dropout_rate=0
    data.input_length=48 data.target_length=48 train.global_batch_size=8 train.steps=3
    train.log_every=1 eval.samples=0 optimizer.warmup_steps=0 loss.z_loss=1e-4 tpu.simulate=true
    tpu.num_cores=1 tpu.xla_optimization_level=none"""
_MIXTURE = "[{path: text.txt, weight: 2}, {path: pairs.jsonl, objective: seq2seq, prefix: 'a: '}]"
_DATA = {
    "span_corruption": ["data.train=text.txt", "data.eval=text.txt"],
    "prefix_lm": ["data.train=text.txt", "data.eval=text.txt", "data.objective=prefix_lm"],
    "ul2": ["data.train=text.txt", "data.eval=text.txt", "data.objective=ul2"],
    "seq2seq": ["data.train=pairs.jsonl", "data.eval=pairs.jsonl", "data.objective=seq2seq"],
    "mixture": [f"data.train={_MIXTURE}", f"data.eval={_MIXTURE}"],
}
CASES = [
    *(f"{name} {layout}" for name in _DATA for layout in ("packed", "unpacked")),
    *(f"{name} prepared" for name in ("span_corruption", "seq2seq", "mixture")),
]


def _write_data():
    rng = random.Random(0)

    def words(most):
        choices = ["river", "stone", "a", "under", "the", "grüne", "flows", "."]
        return " ".join(choices[int(rng.random() * 8)] for _ in range(1 + int(rng.random() * most)))

    pairs = [json.dumps({"input": words(10), "target": words(5)}) for _ in range(40)]
    pathlib.Path("pairs.jsonl").write_text("\n".join(pairs) + "\n")
    pathlib.Path("text.txt").write_text("".join(f"{words(25)}\n" for _ in range(20)), "utf-8")


def case_config(case):
    """The config of one of `CASES`. Its files are written into the working directory."""
    name, layout = case.split()
    _write_data()
    overrides = [*_SETTINGS.split(), *_DATA[name], f"data.pack={layout != 'unpacked'}"]
    if layout == "prepared":
        assert main(["prepare", "quickstart", "corpus", *overrides]) == 0
        overrides.append("data.train=corpus")
    return load_config("quickstart", overrides)


def _digest(batches):
    digest = hashlib.sha256()
    for batch in batches:
        for key, array in sorted(batch.items()):
            digest.update(f"{key} {array.dtype} {array.shape}".encode() + array.tobytes())
    return digest.hexdigest()[:16]


def batch_digests(config):
    tokenizer = load_tokenizer("bytes")
    batches = TrainingBatches(config.data, tokenizer, seed=3, global_batch_size=8)
    with contextlib.closing(batches):
        return {
            "train": _digest(itertools.islice(batches, 80)),
            "state": hashlib.sha256(json.dumps(batches.get_state()).encode()).hexdigest()[:16],
            "fingerprint": batches.fingerprint(),
            "steps_per_epoch": round(batches.steps_per_epoch(), 6),
            "eval": _digest(EvalBatches(config.data, tokenizer, batch_size=8)),
        }


def losses(config):
    """The loss of each step, and then the held-out loss."""
    train(config)
    text = pathlib.Path(config.run_dir, "metrics.jsonl").read_text()
    lines = [json.loads(line) for line in text.splitlines()]
    return [line[key] for key in ("loss", "eval_loss") for line in lines if key in line]


if __name__ == "__main__":
    record = {}
    for case in CASES:
        with (
            tempfile.TemporaryDirectory() as folder,
            contextlib.chdir(folder),
            contextlib.redirect_stdout(sys.stderr),
        ):
            config = case_config(case)
            record[case] = {"batches": batch_digests(config), "losses": losses(config)}
    print(json.dumps(record, indent=1))
