"""Generation beside CTranslate2 on the same CPU, with the ids checked against transformers'.

    python benchmarks/generation.py PAIRS.jsonl --peer-python PYTHON

PYTHON has ctranslate2, transformers and PyTorch. Both sides get the same token ids, in float32,
sort them by length themselves and use every core. They take turns, after one run to warm up.

Each time is set beside two floors: the matmuls with weights, for real tokens only, at the best rate
that XLA reaches here; and reading the decoder's weights once a step, at the rate of a plain sum.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

BATCH, NEW_TOKENS = 32, 64


def serve_peers(model: str, folder: str) -> None:
    """Answers each request on stdin with the seconds that it took and the output ids."""
    import ctranslate2
    import transformers

    if not os.path.exists(f"{folder}/model.bin"):
        ctranslate2.converters.TransformersConverter(model).convert(folder, force=True)
    cores = len(os.sched_getaffinity(0))
    translator = ctranslate2.Translator(folder, compute_type="float32", intra_threads=cores)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    for peer, inputs, beams in map(json.loads, sys.stdin):
        started, outputs = time.perf_counter(), []
        if peer == "ctranslate2":
            results = translator.translate_batch(
                list(map(tokenizer.convert_ids_to_tokens, inputs)),
                max_batch_size=BATCH,
                beam_size=beams,
                max_decoding_length=NEW_TOKENS,
                return_end_token=True,
            )
            outputs = [tokenizer.convert_tokens_to_ids(x.hypotheses[0]) for x in results]
        else:
            network = transformers.AutoModelForSeq2SeqLM.from_pretrained(model)
            order = sorted(range(len(inputs)), key=lambda index: len(inputs[index]))
            for first in range(0, len(inputs), BATCH):
                rows = [inputs[index] for index in order[first : first + BATCH]]
                batch = tokenizer.pad({"input_ids": rows}, return_tensors="pt")
                found = network.generate(**batch, num_beams=beams, max_new_tokens=NEW_TOKENS)
                for ids in found[:, 1:].tolist():
                    outputs.append(
                        ids[: [*ids, tokenizer.eos_token_id].index(tokenizer.eos_token_id) + 1]
                    )
            outputs = [ids for _, ids in sorted(zip(order, outputs, strict=True))]
        print(json.dumps([time.perf_counter() - started, outputs]), flush=True)


def best_seconds(function: Callable[..., Any], *arguments: Any) -> float:
    times = []
    for _ in range(20):
        started = time.perf_counter()
        function(*arguments).block_until_ready()
        times.append(time.perf_counter() - started)
    return min(times)


def floors(model: Any, input_tokens: int, output_tokens: int, beams: int) -> str:
    import jax
    from flax import nnx

    for_input, for_output = 0, model.config.vocab_size * model.config.d_model
    for path, weight in nnx.to_flat_state(nnx.state(model, nnx.Param)):
        is_memory = "cross_attention" in path and path[-2] in ("linear_k", "linear_v")
        if path[-1] == "kernel" and (path[0] == "encoder" or is_memory):
            for_input += weight.size
        elif path[-1] == "kernel" and path[0] == "decoder":
            for_output += weight.size
    square, weights = jax.numpy.ones((2048, 2048)), jax.numpy.ones((for_output // 4096, 4096))
    flops_a_second = 2 * len(square) ** 3 / best_seconds(jax.numpy.matmul, square, square)
    one_read = best_seconds(jax.numpy.sum, weights, 1)
    flops = 2 * (for_input * input_tokens + for_output * output_tokens * beams)
    return (
        f"matmuls {flops / flops_a_second:.2f} s at {flops_a_second / 1e9:.0f} GFLOP/s, memory "
        f"{one_read * output_tokens / BATCH:.2f} s at {weights.nbytes / one_read / 1e9:.0f} GB/s"
    )


def compare(args: argparse.Namespace, folder: str) -> None:
    from tpuframe import generate, load_pretrained
    from tpuframe.data import load_tokenizer
    from tpuframe.models.t5 import GenerationConfig

    command = [args.peer_python, __file__, "--serve", args.model, folder]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as peers:

        def ask(*request: object) -> tuple[float, list[list[int]]]:
            print(json.dumps(request), file=peers.stdin, flush=True)
            return json.loads(peers.stdout.readline())

        model, tokenizer = load_pretrained(args.model), load_tokenizer(args.model)
        with open(args.pairs, encoding="utf-8") as file:
            texts = [json.loads(line)["input"] for line in itertools.islice(file, args.inputs)]
        inputs = [[*map(int, tokenizer.encode(text)), tokenizer.eos_id] for text in texts]
        for beams in args.beams:
            config, ours, theirs = GenerationConfig(beams=beams, max_new_tokens=NEW_TOKENS), [], []
            for _ in range(1 + args.repeats):
                started = time.perf_counter()
                outputs = generate(model, inputs, config, batch_size=BATCH)
                ours.append(time.perf_counter() - started)
                theirs.append(ask("ctranslate2", inputs, beams)[0])
            seconds, peer_seconds = statistics.median(ours[1:]), statistics.median(theirs[1:])
            print(
                f"beams={beams}: tpuframe {seconds:.2f} s (first call {ours[0]:.1f} s), "
                f"CTranslate2 {peer_seconds:.2f} s: {peer_seconds / seconds:.2f}x",
                flush=True,
            )
            tokens = sum(map(len, inputs)), sum(map(len, outputs))
            print(f"  floors: {floors(model, *tokens, beams)}", flush=True)
            if args.check_ids:
                wanted = ask("transformers", inputs, beams)[1]
                same = sum(a == b for a, b in zip(outputs, wanted, strict=True))
                print(f"  {same} of {len(inputs)} outputs have transformers' ids", flush=True)


def main() -> None:
    if sys.argv[1:2] == ["--serve"]:
        return serve_peers(*sys.argv[2:])
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("pairs", help="JSON lines with an `input`")
    parser.add_argument("--peer-python", default=sys.executable)
    parser.add_argument("--model", default="google-t5/t5-small")
    parser.add_argument("--converted", help="a folder in which to keep CTranslate2's model")
    parser.add_argument("--inputs", type=int, default=320)
    parser.add_argument("--beams", type=int, nargs="+", default=[1, 4])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--check-ids", action=argparse.BooleanOptionalAction, default=True)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        compare(args, args.converted or folder)


if __name__ == "__main__":
    main()
