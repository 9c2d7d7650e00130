"""Stand-ins for gcloud, kubectl and uv, which act on a folder: `stand_in.py TOOL ARGUMENT...`.

gcloud accepts only flags that the real one defines. Each worker is a home folder in which its
commands run; the environment describes the pod, as the metadata service would.
"""

import argparse
import json
import os
import pathlib
import shutil
import socket
import subprocess
import sys
import zipfile

CLOUD = pathlib.Path(os.environ["STAND_IN_CLOUD"])
STATE = CLOUD / "state"
WORKERS = 2

_CREATE = "accelerator-type= type= topology= spot service-account="
FLAGS = {
    "tpu-vm": {"create": f"{_CREATE} version=", "ssh": "worker= command=", "scp": "worker="},
    "queued-resources": {
        "create": f"{_CREATE} runtime-version= node-id= node-count=",
        "ssh": "node= worker= command=",
        "scp": "node= worker=",
        "delete": "force",
    },
}


def gcloud(*words):
    compute, tpus, group, verb, *rest = words[words[0] == "alpha" :]
    assert (compute, tpus) == ("compute", "tpus")
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("names", nargs="+")
    for flag in f"zone= project= format= quiet {FLAGS[group].get(verb, '')}".split():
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
        sys.exit(max([{"ssh": ssh, "scp": scp}[verb](args, worker) for worker in workers]))


def scp(args, worker):
    source, target = args.names
    shutil.copy(source, CLOUD / f"workers/{worker}" / target.partition(":")[2])
    return 0


def ssh(args, worker):
    home = CLOUD / f"workers/{worker}"
    environment = os.environ | {
        "HOME": str(home),
        "TPUFRAME_COORDINATOR": (CLOUD / "coordinator").read_text(),
        "TPUFRAME_NUM_PROCESSES": str(WORKERS),
        "TPUFRAME_PROCESS_ID": str(worker),
    }
    # Like ssh, this returns only once nothing holds the command's output open.
    done = subprocess.run(["sh", "-c", args.command], cwd=home, env=environment, stdout=-1)
    sys.stdout.buffer.write(done.stdout)
    return done.returncode


def uv(verb, *words):
    """Unpacks the shipped wheel, and borrows its dependencies from the tests' interpreter."""
    if verb == "venv":
        pathlib.Path(words[-1], "bin").mkdir(parents=True, exist_ok=True)
        return
    wheel = pathlib.Path(words[-1]).read_text().splitlines()[0].removesuffix("[tpu]")
    zipfile.ZipFile(wheel).extractall("venv/lib")
    script = pathlib.Path("venv/bin/tpuframe")
    script.write_text(
        os.environ.get("STAND_IN_TRAINER")
        or f"#!{sys.executable} -S\nimport sys\n"
        f"sys.path += {[os.path.abspath('venv/lib'), os.environ['STAND_IN_PACKAGES']]}\n"
        "from tpuframe.cli import main\nsys.exit(main())\n"
    )
    script.chmod(0o755)


def kubectl(*_):
    (CLOUD / "applied.yaml").write_text(sys.stdin.read())


if __name__ == "__main__":
    with open(CLOUD / "calls.jsonl", "a") as calls:
        print(json.dumps(sys.argv[1:]), file=calls)
    {"gcloud": gcloud, "uv": uv, "kubectl": kubectl}[sys.argv[1]](*sys.argv[2:])
