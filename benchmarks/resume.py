"""Times a warm resume of flan-t5-small to its first step, beside a release, in one run.

Each side fine-tunes for a step with its own bundled `finetune`, and then resumes several times, in
turns. A resume is timed from the start of its process to the log line of its first step, and is
then killed, so that the next finds the same checkpoint. The first resume of each is not timed.
"""

import argparse
import contextlib
import io
import os
import pathlib
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time

ROOT = pathlib.Path(__file__).resolve().parents[1]

# JAX reports a program that it reads from the cache as a compile too, and then as a hit.
COUNTING_MAIN = """
import sys
from jax import monitoring
def note(event, *_, **__):
    if event.endswith(("backend_compile_duration", "cache_hits")):
        print(event, file=sys.stderr, flush=True)
monitoring.register_event_listener(note)
monitoring.register_event_duration_secs_listener(note)
from tpuframe.cli import main
sys.exit(main())
"""


def start(source: pathlib.Path, folder: pathlib.Path, words: list[str]) -> subprocess.Popen[str]:
    folder.mkdir(exist_ok=True)
    environment = {k: v for k, v in os.environ.items() if k != "JAX_COMPILATION_CACHE_DIR"}
    return subprocess.Popen(
        [sys.executable, "-c", COUNTING_MAIN, "train", "finetune", "run_dir=run", *words],
        cwd=folder,
        env=environment | {"PYTHONPATH": str(source), "JAX_PLATFORMS": "cpu"},
        stderr=subprocess.PIPE,
        text=True,
    )


def resume(source: pathlib.Path, folder: pathlib.Path, words: list[str]) -> tuple[float, int, str]:
    """The seconds to the first step, the programs compiled, and the run's own account."""
    began, log = time.monotonic(), ""
    with start(source, folder, [*words, "train.steps=100"]) as process:
        for line in process.stderr or ():
            if line.startswith("step 2/"):
                seconds = time.monotonic() - began
                process.kill()
                account = "".join(x for x in log.splitlines() if x.startswith("first step"))
                return seconds, log.count("compile_duration") - log.count("cache_hits"), account
            log += line
    raise SystemExit(log)


def unpack(revision: str, folder: pathlib.Path) -> pathlib.Path:
    archive = subprocess.check_output(["git", "archive", revision], cwd=ROOT)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", type=os.path.abspath, help="a .jsonl of `input` and `target`")
    parser.add_argument("--release", default="047b8f5", help="a git revision, or its folder")
    parser.add_argument("--model", default="google/flan-t5-small")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--keep", metavar="FOLDER", help="keep the runs there, to use them again")
    args = parser.parse_args()
    words = [f"model.pretrained={args.model}", f"data.train={args.pairs}", "train.log_every=1"]
    words.append("tpu.mixed_precision=false")  # A CPU is slow in bfloat16.

    with contextlib.nullcontext(args.keep) if args.keep else tempfile.TemporaryDirectory() as name:
        work, release = pathlib.Path(name).resolve(), pathlib.Path(args.release).resolve()
        work.mkdir(exist_ok=True)
        release = release if release.is_dir() else unpack(args.release, work / "source")
        sides = {"release": release, "current": ROOT}
        for side, source in sides.items():
            if not (work / side / "run/checkpoints/1").exists():
                with start(source, work / side, [*words, "train.steps=1"]) as process:
                    log = process.communicate()[1]
                if process.returncode:
                    raise SystemExit(log)
            compiled = resume(source, work / side, words)[1]
            print(f"{side}: the first resume compiled {compiled}", flush=True)
        times: dict[str, list[float]] = {side: [] for side in sides}
        for _ in range(args.rounds):
            for side, source in sides.items():
                used = sum(os.times()[2:4])
                seconds, compiled, account = resume(source, work / side, words)
                used = sum(os.times()[2:4]) - used
                times[side].append(seconds)
                line = f"{side}: {seconds:.1f} s ({used:.1f} of CPU), {compiled} compiled"
                print(f"{line}. {account}", flush=True)
    if args.rounds:
        before, now = map(statistics.median, times.values())
        print(f"median: {now:.1f} s against {before:.1f} s, a ratio of {now / before:.2f}")


if __name__ == "__main__":
    main()
