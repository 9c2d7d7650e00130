"""The shell commands that a TPU VM's workers run, each on one line.

A run lives in ~/tpuframe-runs/NAME. Its wrapper holds `lock` while it runs and leaves `status`.
"""

import re
import shlex
import sys
from collections.abc import Sequence

from tpuframe.launch import bundle

RUNNING, STOPPED, IDLE = "running", "stopped", "idle"

_SAVE_SECONDS = 600
_LOG_LINES = 100
_REPORT = re.compile(r"^tpuframe worker \S+: (.+?)\r?$", re.MULTILINE)
_WRAPPER = '"$@" 9>&- & echo $! > ../pid; wait $!; echo $? > ../status'
_LOCK = "exec 9> lock && { flock -w 5 9 || { echo the run is still live >&2; exit 1; }; }"


def archive_name(name: str) -> str:
    return f"{name}.tar.gz"


def install(name: str) -> str:
    """Unpacks the bundle and installs it, with this Python's version: the image's is too old."""
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    return _in_folder(
        name,
        _LOCK,
        f"rm -rf {bundle.WORK} && mkdir {bundle.WORK} && tar -xmzf ../../{archive_name(name)}",
        'export PATH="$PATH:$PWD/uv/bin"',
        "{ command -v uv > /dev/null || python3 -m pip install --quiet --target uv uv; }",
        f"uv venv --quiet --allow-existing --python {python} venv",
        "uv pip install --quiet --python venv/bin/python --reinstall-package tpuframe "
        f"-r {bundle.REQUIREMENTS}",
    )


def start(name: str, overrides: Sequence[str]) -> str:
    """Starts the run in a session of its own, so that it outlives the ssh connection."""
    train = ["../venv/bin/tpuframe", "train", f"../{bundle.CONFIG}", *overrides]
    detached = shlex.join(["nohup", "setsid", "sh", "-c", _WRAPPER, "sh", *train])
    return _in_folder(
        name,
        _LOCK,
        f"rm -f pid status stopped && cd {bundle.WORK}",
        f"{{ {detached} >> ../log 2>&1 < /dev/null & }}",
    )


def status(name: str) -> str:
    return _in_folder(
        name,
        f"if ! flock -n lock true; then s={RUNNING}; elif [ -e stopped ]; then s={STOPPED}; "
        f'elif [ -s status ]; then s="exited $(cat status)"; else s={IDLE}; fi',
        'echo "tpuframe worker $(uname -n): $s"',
    )


def parse_statuses(output: str) -> list[str]:
    """What each worker answered to `status`: a constant above, or `exited STATUS`."""
    return _REPORT.findall(output)


def logs(name: str) -> str:
    return _in_folder(name, f'touch log && tail -n {_LOG_LINES} log | sed "s/^/[$(uname -n)] /"')


def stop(name: str) -> str:
    """Asks the run to save and exit, and waits until it has."""
    return _in_folder(
        name,
        "{ flock -n lock true || "
        f'{{ touch stopped; kill -TERM "$(cat pid)"; flock -w {_SAVE_SECONDS} lock true; }}; }}',
    )


def _in_folder(name: str, *steps: str) -> str:
    folder = shlex.quote(f"tpuframe-runs/{name}")
    return " && ".join([f"mkdir -p {folder}", f"cd {folder}", *steps])
