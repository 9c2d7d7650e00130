"""Measures what distillation, DPO and GRPO teach, with the bundled configs on a CPU.

    python -m benchmarks.post_training EXPERIMENT DATA_FOLDER [--runs FOLDER] [KEY=VALUE ...]

`distill` and `grpo-metric` take a folder with train.tsv and eval.tsv, of words and their phonemes.
`dpo` and `grpo-length` take one with train.jsonl and dev.jsonl, of English sentences (`input`) with
a machine translation (`rejected`) and its correction (`chosen`). Runs that exist are reused, and
the overrides apply to the method that is measured.
"""

import argparse
import json
import pathlib
import statistics
import time
from collections.abc import Sequence
from typing import Any

import sacrebleu
import yaml

from tpuframe import cli

SEEDS = (0, 1, 2)
CPU = "tpu.mixed_precision=false tpu.memory_optimization=speed eval.samples=0 train.log_every=10"
ONLY_AT_THE_END = "train.eval_every=100000 train.checkpoint_every=1000"
G2P = "data.input_length=24 data.target_length=48 eval.metrics=exact_match"
NEW_MODEL = """model.preset=tiny model.dropout_rate=0 model.num_heads=4 model.d_kv=16
    model.d_model=64 optimizer.learning_rate=6e-3 optimizer.warmup_steps=50
    optimizer.schedule=cosine train.global_batch_size=32"""
TEACHER = "model.num_encoder_layers=2 model.num_decoder_layers=2 model.d_ff=256 train.steps=3000"
STUDENT = "model.num_encoder_layers=1 model.num_decoder_layers=1 model.d_ff=128 train.steps=1000"
TRANSLATOR = "google-t5/t5-small"
TRANSLATION = ("data.prefix='translate English to German: '", "data.target_field=chosen")
GREEDY = "generate.beams=1 generate.max_new_tokens=96"
PENALTY, SHORT = 5, 72


def short_and_good(outputs: list[str], records: list[dict[str, Any]]) -> list[float]:
    """chrF, less a penalty for each character by which an output is longer than its input."""
    return [
        sacrebleu.sentence_chrf(output, [record["chosen"]]).score
        - PENALTY * max(0, len(output) - len(record["input"]))
        for output, record in zip(outputs, records, strict=True)
    ]


class Experiments:
    def __init__(self, data: pathlib.Path, runs: pathlib.Path, overrides: Sequence[str]) -> None:
        self.data, self.runs, self.overrides = data, runs, overrides

    def distill(self) -> None:
        print(f"teacher: {self._g2p('teacher', 'finetune', NEW_MODEL, TEACHER):.1f}")
        taught = f"distill.teacher={self.runs / 'teacher'} {' '.join(self.overrides)}"
        for config, settings in (("finetune", ""), ("distill", taught)):
            scores = [
                self._g2p(f"{config}-{seed}", config, NEW_MODEL, STUDENT, f"seed={seed}", settings)
                for seed in SEEDS
            ]
            matches = [round(match, 1) for match in scores]
            print(f"{config}: exact match {matches}, mean {statistics.fmean(matches):.1f}")

    def grpo_metric(self) -> None:
        """Goes on from the teacher, with GRPO or with as many CPU seconds of the labels."""
        print(f"start: {self._g2p('teacher', 'finetune', NEW_MODEL, TEACHER):.1f}")
        start = f"model.pretrained={self.runs / 'teacher'} seed=1"
        settings = f"{start} train.steps=150 train.global_batch_size=16 {' '.join(self.overrides)}"
        budget = 0.0
        for reward, rate in (("chrf", "3e-4"), ("exact_match", "3e-4"), ("chrf", "5e-5")):
            name = f"grpo-{reward}-{rate}"
            own = f"grpo.reward={reward} optimizer.learning_rate={rate}"
            match = self._g2p(name, "grpo", settings, own)
            print(f"{name}: exact match {match:.1f} after {self._seconds(name):.0f} s")
            budget = max(budget, self._seconds(name))
        labels = f"{start} train.global_batch_size=32"
        saved = self.runs / "labels/config.yaml"
        steps = yaml.safe_load(saved.read_text())["train"]["steps"] if saved.exists() else 1000
        match = self._g2p("labels", "finetune", labels, f"train.steps={steps}")
        while (seconds := self._seconds("labels")) < 0.9 * budget:
            steps = round(steps * budget / seconds)  # The rate is constant, so the run can go on.
            match = self._g2p("labels", "finetune", labels, f"train.steps={steps}")
        print(f"labels: exact match {match:.1f} after {seconds:.0f} s, in {steps} steps")

    def dpo(self) -> None:
        self._translations(TRANSLATOR)
        files = f"data.train={self.data}/train.jsonl data.eval={self.data}/dev.jsonl"
        run = self._translator("dpo", "dpo", f"{files} dpo.sft_weight=1 train.steps=50")
        print(f"held-out preference accuracy {_log(run)[-1]['eval_accuracy']:.1%}")
        self._translations(str(run))

    def grpo_length(self) -> None:
        """Trains on the short sentences, which cost less, and is scored on all held-out ones."""
        self._translations(TRANSLATOR)
        lines = (self.data / "train.jsonl").read_text().splitlines(keepends=True)
        short = self.runs / "short.jsonl"
        if not short.exists():
            short.write_text("".join(x for x in lines if len(json.loads(x)["input"]) <= SHORT))
        settings = f"""grpo.reward=benchmarks.post_training:short_and_good data.train={short}
            train.steps=30 train.global_batch_size=4 data.input_length=32 data.target_length=32
            optimizer.learning_rate=3e-4"""
        self._translations(str(self._translator("grpo-length", "grpo", settings)))

    def _train(self, name: str, config: str, *words: str) -> pathlib.Path:
        run = self.runs / name
        common = f"{CPU} {ONLY_AT_THE_END} run_dir={run}".split()
        began, before = time.process_time(), _log(run)
        status = cli.main(["train", config, *common, *words])
        if _log(run) != before:
            seconds = self._seconds(name) + time.process_time() - began
            (self.runs / f"{name}.seconds").write_text(f"{seconds:.1f}")
            print(f"{name} has taken {seconds:.0f} CPU seconds", flush=True)
        if status:
            raise SystemExit(status)
        return run

    def _seconds(self, name: str) -> float:
        """The CPU time of a run so far, with its compiles and evaluations."""
        file = self.runs / f"{name}.seconds"
        return float(file.read_text()) if file.exists() else 0

    def _g2p(self, name: str, config: str, *settings: str) -> float:
        """The held-out exact match."""
        files = f"data.train={self.data}/train.tsv data.eval={self.data}/eval.tsv"
        run = self._train(name, config, *" ".join([G2P, files, *settings]).split())
        return _log(run)[-1]["eval_exact_match"]

    def _translator(self, name: str, config: str, settings: str) -> pathlib.Path:
        words = f"model.pretrained={TRANSLATOR} {settings}"
        return self._train(name, config, *TRANSLATION, *words.split(), *self.overrides)

    def _translations(self, model: str) -> None:
        """Scores the greedy translations of the held-out sentences."""
        steps = 0 if model == TRANSLATOR else _log(pathlib.Path(model))[-1]["step"]
        file = self.runs / f"{pathlib.Path(model).name}-{steps}.jsonl"
        if not file.exists():
            self.runs.mkdir(parents=True, exist_ok=True)
            words = [*TRANSLATION, *GREEDY.split(), "tpu.mixed_precision=false"]
            words += ["data.input_length=128", "train.global_batch_size=64"]
            cli.main(["generate", model, f"--input={self.data}/dev.jsonl", f"--out={file}", *words])
        records = list(map(json.loads, file.read_text().splitlines()))
        chrf = sacrebleu.corpus_chrf(
            *([x["output"] for x in records], [[x["chosen"] for x in records]])
        )
        within = statistics.fmean(len(x["output"]) <= len(x["input"]) for x in records)
        print(f"{model}: chrF {chrf.score:.2f}; {within:.1%} no longer than the input", flush=True)


def _log(run: pathlib.Path) -> list[dict[str, Any]]:
    file = run / "metrics.jsonl"
    return list(map(json.loads, file.read_text().splitlines())) if file.exists() else []


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("experiment", choices=["distill", "grpo-metric", "dpo", "grpo-length"])
    parser.add_argument("data", type=pathlib.Path)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--runs", type=pathlib.Path, default="runs/post_training")
    args = parser.parse_intermixed_args()
    getattr(Experiments(args.data, args.runs, args.overrides), args.experiment.replace("-", "_"))()


if __name__ == "__main__":
    main()
