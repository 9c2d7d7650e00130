"""One sentence at a time through `pipeline`, beside transformers on the same CPU.

    python benchmarks/warm_calls.py --peer-python PYTHON

PYTHON has transformers and PyTorch. Both sides go from text to text in float32, with their default
threads, and take turns at each sentence after one call to warm up.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time

PREFIX = "translate English to German: "
SENTENCES = (
    "Thank you.",
    "The house is wonderful.",
    "Where is the nearest railway station?",
    "She has been learning to play the piano for three years.",
    "The committee will publish its report at the end of next month, after a second hearing.",
    "Although the weather was bad and the road was closed, most of the guests arrived on time, "
    "and the wedding went on until late in the evening.",
    "The new law, which the parliament passed on Tuesday after a long debate, requires every "
    "company with more than fifty employees to report how much energy it uses, and to explain how "
    "it plans to use less in the next five years.",
)
NEW_TOKENS = 128


def serve_transformers(name: str) -> None:
    """Answers each request on stdin with the seconds that it took and the output."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
    for text, beams in map(json.loads, sys.stdin):
        started, inputs = time.perf_counter(), tokenizer(text, return_tensors="pt")
        ids = model.generate(**inputs, num_beams=beams, max_new_tokens=NEW_TOKENS)
        output = tokenizer.decode(ids[0], skip_special_tokens=True)
        print(json.dumps([time.perf_counter() - started, output]), flush=True)


def compare(args: argparse.Namespace) -> None:
    from tpuframe import pipeline

    model = pipeline(args.model)
    command = [args.peer_python, __file__, "--serve", args.model]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as peer:

        def ours(text: str, beams: int) -> tuple[float, str]:
            started = time.perf_counter()
            output = model(text, beams=beams, max_new_tokens=NEW_TOKENS)
            return time.perf_counter() - started, output

        def theirs(text: str, beams: int) -> tuple[float, str]:
            print(json.dumps([text, beams]), file=peer.stdin, flush=True)
            return json.loads(peer.stdout.readline())

        for beams in args.beams:
            theirs(PREFIX + "Good morning.", beams)
            print(f"beams={beams}: first call {ours(PREFIX + 'Good morning.', beams)[0]:.1f} s")
            totals = [0.0, 0.0]
            for sentence in SENTENCES:
                text = PREFIX + sentence
                rounds = [(ours(text, beams), theirs(text, beams)) for _ in range(args.repeats)]
                medians = [statistics.median(x[side][0] for x in rounds) for side in (0, 1)]
                totals = [total + median for total, median in zip(totals, medians, strict=True)]
                verdict = "same text" if rounds[0][0][1] == rounds[0][1][1] else "OTHER TEXT"
                print(f"  {len(sentence.split()):2} words: {_times(*medians)}, {verdict}")
            print(f"  all:      {_times(*totals)}", flush=True)


def _times(ours: float, theirs: float) -> str:
    return f"tpuframe {ours:.3f} s, transformers {theirs:.3f} s, {ours / theirs:.2f}x as long"


def main() -> None:
    if sys.argv[1:2] == ["--serve"]:
        return serve_transformers(sys.argv[2])
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--peer-python", default=sys.executable)
    parser.add_argument("--model", default="google-t5/t5-small")
    parser.add_argument("--beams", type=int, nargs="+", default=[1, 4])
    parser.add_argument("--repeats", type=int, default=3)
    compare(parser.parse_args())


if __name__ == "__main__":
    main()
