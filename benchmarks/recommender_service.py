"""Warm starts and new items of the `sequential` task, on an event log with `user,item,time`.

python benchmarks/recommender_service.py warm events.csv [KEY=VALUE ...]
python benchmarks/recommender_service.py new-items events.csv --vectors items.parquet

`warm` keeps each user's newest training event back as the next day's log, and compares a warm start
on that with training from scratch. `new-items` removes 5% of the items from training, and ranks
them for the users who chose one next. Each trains twice from scratch. With `--work FOLDER`, runs
that have finished there are not trained again.
"""

import argparse
import json
import os
import pathlib
import subprocess
import sys
import tempfile
import time

import numpy as np

from tpuframe.data.ragged import positions_in
from tpuframe.run.loading import open_model
from tpuframe.tasks.sequential.events import EventDataConfig, Events, read_events
from tpuframe.tasks.sequential.item_vectors import read_vectors

WARM_KEYS = ["train.epochs=5", "optimizer.weight_decay=0.5", "optimizer.warmup_steps=10"]
REMOVED_SHARE = 0.05
K = 10


def write_log(path: pathlib.Path, events: Events, is_kept: np.ndarray) -> str:
    """Some of the events, each with its place in its user's history as its time."""
    lengths = events.histories.lengths
    users, items = np.repeat(events.users, lengths), np.take(events.items, events.histories.values)
    rows = zip(users[is_kept], items[is_kept], positions_in(lengths)[is_kept], strict=True)
    path.write_text("user,item,time\n" + "".join(f"{u},{i},{t}\n" for u, i, t in rows))
    return str(path)


def train(run_dir: pathlib.Path, *keys: str) -> dict[str, float]:
    """Runs the whole command, and gives its steps, its wall and CPU seconds, and its metrics."""
    figures = run_dir.with_suffix(".json")
    if not figures.exists():
        # Evaluating only at the end keeps evaluation from padding the time of the longer run.
        words = ["train", "sequential", f"run_dir={run_dir}", "train.eval_every=1000000", *keys]
        started = time.monotonic()
        with subprocess.Popen([sys.executable, "-m", "tpuframe", *words]) as process:
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise SystemExit(f"training {run_dir} failed")
        found = {"seconds": time.monotonic() - started, "cpu": usage.ru_utime + usage.ru_stime}
        for line in (run_dir / "metrics.jsonl").read_text().splitlines():
            found |= json.loads(line)
        figures.write_text(json.dumps(found))
    return json.loads(figures.read_text())


def warm(log: str, work: pathlib.Path, keys: list[str]) -> None:
    events = read_events(log, EventDataConfig())
    lengths = events.histories.lengths
    from_end = lengths.repeat(lengths) - positions_in(lengths)
    # The next day has each user's newest training event, and then the eval and the test events.
    monday = write_log(work / "monday.csv", events, from_end > 3)
    tuesday = write_log(work / "tuesday.csv", events, from_end <= 3)
    train(work / "monday", f"data.train={monday}", "data.held_out_events=0")
    name = "-".join(["warm", *keys]).replace(".", "_")
    start = f"data.train={tuesday}", f"model.pretrained={work / 'monday'}"
    runs = {"warm start": train(work / name, *start, *WARM_KEYS, *keys)}
    runs["from scratch"] = train(work / "full", f"data.train={log}")

    columns = {"step": "steps", "seconds": "seconds", "cpu": "CPU s"}
    columns |= {f"{split}_recall_at_{K}": f"{split} R@{K}" for split in ("eval", "test")}
    print(f"{'':14}" + "".join(f"{title:>11}" for title in columns.values()))
    for title, run in runs.items():
        print(f"{title:14}" + "".join(f"{run[key]:>11.4g}" for key in columns))
    ours, full = runs.values()
    print(f"{'ratio':14}" + "".join(f"{ours[key] / full[key]:>11.3f}" for key in columns))
    print(f"popularity's test R@{K}: {full[f'test_popularity_recall_at_{K}']:.4f}")
    seen, _ = open_model(str(work / "full"), ["model.exclude_seen=false"]).evaluate(log)
    print(f"from scratch, with seen items ranked too: {seen}")


def new_items(log: str, vectors_file: str, work: pathlib.Path, keys: list[str]) -> None:
    events, file = (
        read_events(log, EventDataConfig()),
        read_vectors(vectors_file, EventDataConfig()),
    )
    count, items = len(events.items), events.histories.values
    removed = np.random.default_rng(0).choice(count, round(REMOVED_SHARE * count), replace=False)
    is_kept = ~np.isin(items, removed)
    kept_log = write_log(work / "without_new_items.csv", events, is_kept)
    name, with_vectors = "-".join(["cold", *keys]), f"data.item_vectors={vectors_file}"
    run_dir = work / name.replace(".", "_")
    train(run_dir, f"data.train={kept_log}", with_vectors, *keys)

    # The users whose last event is on a removed item, each with the earlier events that remain.
    histories, targets = [], []
    for history in events.histories:
        if history[-1] in removed and len(known := history[~np.isin(history, removed)]):
            histories.append(known)
            targets.append(int(np.flatnonzero(removed == history[-1])[0]))
    scores = model_scores(run_dir, work, events, histories)
    by_id = dict(zip(file.items, file.vectors, strict=True))
    vectors = np.stack([by_id[item] for item in events.items])

    def recall(scores: np.ndarray, targets: np.ndarray | list[int], k: int = K) -> float:
        own = scores[np.arange(len(scores)), targets]
        return float(np.mean((scores >= own[:, None]).sum(axis=1) <= k))

    ours = recall(scores[:, removed], targets)
    print(f"{len(removed):,} removed items, {len(targets):,} users; Recall@{K} among those items:")
    print(f"  {'the model':40}{ours:.4f}\n  {'chance':40}{K / len(removed):.4f}")
    for title, centre in {"": 0, ", centred vectors": vectors.mean(axis=0)}.items():
        unit = (vectors - centre) / np.linalg.norm(vectors - centre, axis=1, keepdims=True)
        means = np.stack([unit[history].mean(axis=0) for history in histories])
        cosine = recall(means @ unit[removed].T, targets)
        print(f"  {'cosine to the history' + title:40}{cosine:.4f} ({ours / cosine:.2f}x)")
    for k in (K, 10 * K):
        print(f"the model's Recall@{k} among all items: {recall(scores, removed[targets], k):.4f}")
    whole = train(
        work / run_dir.name.replace("cold", "whole"), f"data.train={log}", with_vectors, *keys
    )
    print(f"with nothing removed, test Recall@{K}: {whole[f'test_recall_at_{K}']:.4f}")


def model_scores(
    run_dir: pathlib.Path, work: pathlib.Path, events: Events, histories: list[np.ndarray]
) -> np.ndarray:
    """[histories, items]: what `predict` gives each item, or zero for one that it leaves out."""
    records = ({"user": 0, "item": np.take(events.items, x).tolist()} for x in histories)
    (path := work / "histories.jsonl").write_text("".join(json.dumps(x) + "\n" for x in records))
    scores = np.zeros((len(histories), len(events.items)), np.float32)
    job = open_model(str(run_dir)).predict(str(path), top=len(events.items))
    for row, (_, _, result) in enumerate(job.results()):
        scores[row, events.numbers_of(list(map(str, result["items"])))] = result["scores"]
    return scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=("warm", "new-items"))
    parser.add_argument("log")
    parser.add_argument("keys", nargs="*", help="for the warm start, or for the runs with vectors")
    parser.add_argument("--vectors", help="what `tpuframe embed` wrote for the items")
    parser.add_argument("--work", help="a folder that keeps the runs")
    args = parser.parse_intermixed_args()
    if args.benchmark == "new-items" and not args.vectors:
        parser.error("new-items needs --vectors")
    with tempfile.TemporaryDirectory() as scratch:
        (work := pathlib.Path(args.work or scratch)).mkdir(parents=True, exist_ok=True)
        if args.benchmark == "warm":
            warm(args.log, work, args.keys)
        else:
            new_items(args.log, args.vectors, work, args.keys)


if __name__ == "__main__":
    main()
