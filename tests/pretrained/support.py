import contextlib
import io
import json
import pathlib

from tpuframe.cli import main

CASES = pathlib.Path(__file__).with_name("cases")
"""One-layer T5s on made-up word lists, each after a public bug report about tokenizers."""
QUICK = (
    "tpu.xla_optimization_level=none",
    "tpu.simulate=true",
    "tpu.num_cores=1",
    "tpu.mixed_precision=false",
)


def tpuframe(*words, status=0):
    """A command's stdout and stderr."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        assert main(list(map(str, words))) == status, err.getvalue()
    return out.getvalue(), err.getvalue()


def evaluate(model, file, *words):
    return json.loads(tpuframe("eval", model, file, "--json", *QUICK, *words)[0])


def read_json(path):
    return json.loads(path.read_text())
