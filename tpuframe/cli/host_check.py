"""The process in which `launch` checks a request, with only what a host will have.

`launch/rehearsal.py` starts it, and gives it its orders as JSON on stdin.
"""

import json
import logging
import os
import sys

from tpuframe import cli
from tpuframe.cli.launch import FILE_JOBS, job_check
from tpuframe.doctor.preflight import Preflight, refuse_what_hosts_lack
from tpuframe.errors import UserError
from tpuframe.launch.rehearsal import Orders
from tpuframe.launch.request import FileJobRequest, Request, RunRequest

logger = logging.getLogger("tpuframe")


def check(orders: Orders) -> None:
    command, args = cli._parse(list(orders.words))
    request: Request
    try:
        if command in FILE_JOBS:
            request = FileJobRequest.load(command, orders.words[1:], vars(args))
        else:
            request = RunRequest.load(command, args.config, args.overrides)
    except (ImportError, OSError) as error:  # Loading a config imports a user's objective.
        refuse_what_hosts_lack(error, orders.target, orders.absent_packages)
        logger.info("left unchecked: the model, data and fit, since %s", error)
        return
    check_job = job_check(command, args)
    preflight = Preflight(request, orders.target, orders.dry_run, check_job, orders.absent_packages)
    preflight(request.local_files())


def main() -> int:
    cli._log_to_stderr()
    with os.fdopen(os.dup(1), "w") as refusal:
        os.dup2(2, 1)  # What a user's module prints is no part of the answer.
        try:
            check(Orders(**json.load(sys.stdin)))
        except UserError as error:
            refusal.write(str(error))
            return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
