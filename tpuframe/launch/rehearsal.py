"""Runs the check before renting in a process that has only what a host will have.

A file that the bundle lacks, a package that is not installed or a token that stays on this machine
then fails here, and not on a slice that is billed. `cli/host_check.py` is that process.
"""

import dataclasses
import json
import logging
import os
import pathlib
import re
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
import venv
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from importlib.metadata import Distribution

from tpuframe.errors import RunError, UserError
from tpuframe.launch import bundle, packages
from tpuframe.launch.environment import Environment
from tpuframe.launch.local_files import OUTSIDE

logger = logging.getLogger(__name__)

NOTHING_STARTED = "Nothing was started. --no-check skips this check."

# The check runs on this machine, so these keep this machine's values: how it finds programs and
# reaches the network, and the credentials that stand in for the hosts' service account.
_OF_THIS_MACHINE = re.compile(
    r"PATH|LD_LIBRARY_PATH|TMPDIR|LANG|LC_\w+|\w+_(proxy|PROXY)"
    r"|\w*(CA_BUNDLE|CA_CERTS|CERT_FILE|CERT_DIR|ROOTS_FILE_PATH)"
    r"|HF_HUB_(OFFLINE|DISABLE_\w+|\w+_TIMEOUT)|GOOGLE_(APPLICATION_CREDENTIALS|CLOUD_\w+)"
    r"|CLOUDSDK_CONFIG|GCE_METADATA_\w+|NO_GCE_CHECK|TPU_SKIP_MDS_QUERY"
)
# A mirror that this machine uses is used too, unless `--env` names another.
_MIRRORS = ("HF_ENDPOINT", "STORAGE_EMULATOR_HOST")
# These would describe the hosts' chips and disks.
_ONLY_FOR_HOSTS = re.compile(r"XLA_FLAGS|JAX_COMPILATION_CACHE_DIR|HF_\w*(HOME|CACHE)|XDG_\w+")


@dataclasses.dataclass(frozen=True)
class Orders:
    """What the checking process is told."""

    words: Sequence[str]
    """The arguments of `tpuframe` on a host."""
    target: str
    dry_run: bool
    absent_packages: Sequence[str] = ()
    """What the hosts will install and this machine lacks."""


def rehearse_bundle(archive: pathlib.Path, orders: Orders, env: Environment) -> None:
    """Checks in the unpacked bundle, with only the packages that its requirements bring."""
    with tempfile.TemporaryDirectory() as name:
        folder = pathlib.Path(name).resolve()
        (folder / bundle.WORK).mkdir()
        with tarfile.open(archive) as packed:
            packed.extractall(folder, filter="data")
        wheel_line, *others = (folder / bundle.REQUIREMENTS).read_text().splitlines()
        wheel, _, extras = wheel_line.partition("[")
        needed = packages.needed_by([f"tpuframe[{extras}", *others])
        python = _make_venv(folder / "venv", folder / wheel, needed.installed.values())
        # The check does not use the TPU's own packages.
        absent = sorted(needed.absent - packages.needed_by(["tpuframe[tpu]"]).absent)
        orders = dataclasses.replace(orders, absent_packages=absent)
        _check(python, folder / bundle.WORK, _variables(env, folder), orders, env)


def rehearse_image(orders: Orders, env: Environment) -> None:
    """This machine's packages and files stand in for an image's. Its secrets stay out."""
    with tempfile.TemporaryDirectory() as home:
        variables = _variables(env, pathlib.Path(home))
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, sys.path))
        _check(sys.executable, pathlib.Path.cwd(), variables, orders, env)


def _make_venv(folder: pathlib.Path, wheel: pathlib.Path, linked: Iterable[Distribution]) -> str:
    """Returns its Python. Packages are linked from this machine's, so nothing is downloaded."""
    venv.create(folder, symlinks=True)
    site = pathlib.Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    with zipfile.ZipFile(wheel) as files:
        files.extractall(site)
    for distribution in linked:
        for top in {file.parts[0] for file in distribution.files or ()} - {"..", "__pycache__"}:
            if not os.path.lexists(site / top):  # Packages share folders such as `google`.
                (site / top).symlink_to(str(distribution.locate_file(top)))
    return str(folder / "bin/python")


def _variables(env: Environment, home: pathlib.Path) -> dict[str, str]:
    """The hosts' variables, with an empty home: it has no stored login, and no cached model."""
    from huggingface_hub import constants

    variables = {"CLOUDSDK_CONFIG": os.path.expanduser("~/.config/gcloud")}
    for name, value in os.environ.items():
        if _OF_THIS_MACHINE.fullmatch(name) or name in _MIRRORS:
            variables[name] = value
    for name, value in {**env.plain, **env.secret}.items():
        if not (_OF_THIS_MACHINE.fullmatch(name) or _ONLY_FOR_HOSTS.fullmatch(name)):
            variables[name] = value
    if constants.HF_HUB_OFFLINE:
        logger.info("left unchecked: the hosts' access to the hub, since HF_HUB_OFFLINE is set")
        variables["HF_HUB_CACHE"] = constants.HF_HUB_CACHE
    return variables | {"HOME": str(home), "JAX_PLATFORMS": "cpu"}


def _check(
    python: str, cwd: pathlib.Path, variables: Mapping[str, str], orders: Orders, env: Environment
) -> None:
    """The process logs to its stderr, and leaves any refusal on its stdout."""
    with tempfile.TemporaryFile("w+", errors="replace") as refusal:

        def shown(text: str) -> str:
            """With each file of the bundle named as the user knows it."""
            if orders.target == "tpu-vm":
                text = re.sub(rf"(?<![\w/.-]){OUTSIDE}(?=/)", "", text.replace(f"{cwd}/", ""))
            return env.redact(text)

        command = [python, "-P", "-m", "tpuframe.cli.host_check"]
        pipes = {"stdin": subprocess.PIPE, "stdout": refusal, "stderr": subprocess.PIPE}
        with subprocess.Popen(command, cwd=cwd, env=variables, errors="replace", **pipes) as child:  # type: ignore[call-overload]
            with child.stdin:
                json.dump(dataclasses.asdict(orders), child.stdin)
            for line in child.stderr:
                print(shown(line), end="", file=sys.stderr, flush=True)
        refusal.seek(0)
        message = shown(refusal.read()).strip() or "the check failed as a host would; see above."
    if child.returncode:
        error = UserError if child.returncode == 2 else RunError
        raise error(f"{message}\n{NOTHING_STARTED}")
