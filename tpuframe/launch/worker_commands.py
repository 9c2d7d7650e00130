"""The shell commands that a TPU VM's workers run, each on one line.

A run lives in ~/tpuframe-runs/NAME. Its wrapper holds `lock` while it runs and leaves `status`.
"""

import re
import shlex
import sys
from collections.abc import Mapping, Sequence

from tpuframe.launch import bundle
from tpuframe.launch.environment import exports

RUNNING, STOPPED, IDLE = "running", "stopped", "idle"

_SAVE_SECONDS = 600
_LOG_LINES = 100
_REPORT = re.compile(r"^tpuframe worker \S+: (.+?)\r?$", re.MULTILINE)
_WRAPPER = '"$@" 9>&- & echo $! > ../pid; wait $!; echo $? > ../status'
_LOCK = "exec 9> lock && { flock -w 5 9 || { echo the run is still live >&2; exit 1; }; }"


def archive_name(name: str) -> str:
    return f"{name}.tar.gz"


def install(name: str, variables: Mapping[str, str]) -> str:
    """Unpacks the bundle and installs it, with this Python's version: the image's is too old."""
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    return _in_folder(
        name,
        _LOCK,
        f"rm -rf pid status stopped {bundle.WORK} && mkdir {bundle.WORK}",
        f"tar -xmzf ../../{archive_name(name)} && rm ../../{archive_name(name)}",
        *_environment(variables),
        'export PATH="$PATH:$PWD/uv/bin"',
        "{ command -v uv > /dev/null || python3 -m pip install --quiet --target uv uv; }",
        f"uv venv --quiet --allow-existing --python {python} venv",
        "uv pip install --quiet --python venv/bin/python --reinstall-package tpuframe "
        f"-r {bundle.REQUIREMENTS}",
    )


def start(name: str, words: Sequence[str], variables: Mapping[str, str]) -> str:
    """Starts the run in a session of its own, so that it outlives the ssh connection."""
    command = ["../venv/bin/tpuframe", *words]
    detached = shlex.join(["nohup", "setsid", "sh", "-c", _WRAPPER, "sh", *command])
    return _in_folder(
        name,
        _LOCK,
        *_environment(variables),
        f"cd {bundle.WORK}",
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


def abandon(name: str) -> str:
    """Ends a run that is waiting for hosts which were never started."""
    return _in_folder(
        name, '{ flock -n lock true || { kill -KILL "$(cat pid)"; flock -w 30 lock true; }; }'
    )


def _environment(variables: Mapping[str, str]) -> list[str]:
    return [f". ./{bundle.SECRETS}", *exports(variables)]


def _in_folder(name: str, *steps: str) -> str:
    folder = shlex.quote(f"tpuframe-runs/{name}")
    return " && ".join([f"mkdir -p {folder}", f"cd {folder}", *steps])
