"""Stand-ins for gcloud, kubectl, uv and ssh-add, over a folder: `stand_in.py TOOL ARGUMENT...`.

gcloud accepts only flags that the real one defines. Each worker is a home folder in which its
commands run; the environment describes the pod, as the metadata service would.
"""

import argparse
import importlib.metadata
import json
import os
import pathlib
import re
import shutil
import socket
import subprocess
import sys
import venv
import zipfile

CLOUD = pathlib.Path(os.environ["STAND_IN_CLOUD"])
STATE = CLOUD / "state"
AGENT = CLOUD / "agent"  # What `ssh-add -l` lists, if an agent is running.
KEY = pathlib.Path.home() / ".ssh/google_compute_engine"
WORKERS = int(os.environ.get("STAND_IN_WORKERS", 2))

_CREATE = (
    "accelerator-type= type= topology= spot service-account= labels= reserved network= "
    "subnetwork= internal-ips"
)
_SSH = "worker= internal-ip ssh-key-file="
ALPHA_FLAGS = {"create": "autocheckpoint-enabled", "ssh": "tunnel-through-iap"}
ALPHA_FLAGS["scp"] = ALPHA_FLAGS["ssh"]
FLAGS = {
    "tpu-vm": {"create": f"{_CREATE} version=", "ssh": f"{_SSH} command=", "scp": _SSH},
    "queued-resources": {
        "create": f"{_CREATE} runtime-version= node-id= node-count=",
        "ssh": f"{_SSH} node= command=",
        "scp": f"{_SSH} node=",
        "delete": "force",
    },
}


def gcloud(*words):
    compute, tpus, group, verb, *rest = words[words[0] == "alpha" :]
    assert (compute, tpus) == ("compute", "tpus")
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("names", nargs="+")
    alpha = ALPHA_FLAGS.get(verb, "") if words[0] == "alpha" else ""
    for flag in f"zone= project= format= quiet {FLAGS[group].get(verb, '')} {alpha}".split():
        parser.add_argument(
            f"--{flag.rstrip('=')}", action="store" if "=" in flag else "store_true"
        )
    args = parser.parse_args(rest)
    if verb == "create":
        assert not STATE.exists()
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            (CLOUD / "coordinator").write_text(f"127.0.0.1:{probe.getsockname()[1]}")
        for worker in range(WORKERS):
            (CLOUD / f"workers/{worker}").mkdir(parents=True)
        STATE.write_text("READY" if group == "tpu-vm" else "ACTIVE")
    elif not STATE.exists():
        sys.exit(f"ERROR: (gcloud.compute.tpus.{group}.{verb}) NOT_FOUND: no such resource")
    elif verb == "describe":
        assert args.format == ("value(state)" if group == "tpu-vm" else "value(state.state)")
        print(STATE.read_text())
    elif verb == "delete":
        shutil.rmtree(CLOUD / "workers")
        STATE.unlink()
    elif STATE.read_text() not in ("READY", "ACTIVE"):
        sys.exit("ERROR: this TPU is not ready")
    else:
        workers = range(WORKERS if args.worker == "all" else 1)
        if not KEY.exists():
            KEY.parent.mkdir(exist_ok=True)
            KEY.touch()
            if shutil.which("ssh-keygen"):
                KEY.unlink()
                subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", KEY])
        if len(workers) > 1 and AGENT.exists() and fingerprint(KEY) not in AGENT.read_text():
            sys.exit("ERROR: SSH Key is not present in the SSH agent")
        if (skip := os.environ.get("STAND_IN_SKIPS")) and skip in " ".join(words):
            print("WARNING: Could not prepare all nodes", file=sys.stderr)
            workers = workers[:-1]
        sys.exit(max([{"ssh": ssh, "scp": scp}[verb](args, worker) for worker in workers]))


def scp(args, worker):
    source, target = args.names
    shutil.copy(source, CLOUD / f"workers/{worker}" / target.partition(":")[2])
    return 0


def ssh(args, worker):
    home = CLOUD / f"workers/{worker}"
    inherited = dict(os.environ)
    if os.environ.get("STAND_IN_FRESH"):
        kept = ("PATH", "STAND_IN_", "STORAGE_EMULATOR_HOST", "GCE_METADATA_", "JAX_", "TPU_SKIP")
        inherited = {name: value for name, value in inherited.items() if name.startswith(kept)}
    environment = inherited | {
        "HOME": str(home),
        "TPUFRAME_COORDINATOR": (CLOUD / "coordinator").read_text(),
        "TPUFRAME_NUM_PROCESSES": str(WORKERS),
        "TPUFRAME_PROCESS_ID": str(worker),
    }
    environment.pop(os.environ.get("STAND_IN_HIDES"), None)
    # Like ssh, this returns only once nothing holds the command's output open.
    done = subprocess.run(["sh", "-c", args.command], cwd=home, env=environment, stdout=-1)
    sys.stdout.buffer.write(done.stdout)
    return done.returncode


def uv(verb, *words):
    """Unpacks the shipped wheel, and borrows the listed packages, and no others, from the tests."""
    if verb == "venv":
        venv.create(words[-1], symlinks=True)
        return
    wheel, *pins = pathlib.Path(words[-1]).read_text().splitlines()
    script = pathlib.Path("venv/bin/tpuframe")
    script.write_text(
        os.environ.get("STAND_IN_TRAINER")
        or f'#!/bin/sh\nexec {os.path.abspath("venv/bin/python")} -P -m tpuframe "$@"\n'
    )
    script.chmod(0o755)
    if "STAND_IN_TRAINER" in os.environ:
        return
    (site,) = pathlib.Path("venv").glob("lib/*/site-packages")
    zipfile.ZipFile(wheel.partition("[")[0]).extractall(site)
    source = pathlib.Path(os.environ["STAND_IN_PACKAGES"])
    for name in (re.match(r"[\w.-]+", pin)[0] for pin in pins):
        for package in importlib.metadata.distributions(name=name, path=[str(source)]):
            for top in set(re.findall(r"^\w[^/,]*", package.read_text("RECORD"), re.MULTILINE)):
                if not (site / top).is_symlink():
                    (site / top).symlink_to(source / top)


def kubectl(verb, *words):
    if verb in ("create", "apply"):
        (CLOUD / f"{'applied' if verb == 'create' else 'secret'}.yaml").write_text(sys.stdin.read())
    elif verb == "get":
        print("the-uid")
    elif verb == "logs":
        print(os.environ.get("STAND_IN_LOG", ""))


def fingerprint(key):
    return subprocess.check_output(["ssh-keygen", "-l", "-f", key], text=True)


def ssh_add(word):
    if not AGENT.exists():
        sys.exit(2)
    if word == "-l":
        print(AGENT.read_text())
    else:
        AGENT.write_text(fingerprint(word))


if __name__ == "__main__":
    with open(CLOUD / "calls.jsonl", "a") as calls:
        print(json.dumps(sys.argv[1:]), file=calls)
    tools = {"gcloud": gcloud, "uv": uv, "kubectl": kubectl, "ssh-add": ssh_add}
    tools[sys.argv[1]](*sys.argv[2:])
