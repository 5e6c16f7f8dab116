"""`plait jobs`: list, follow and stop the jobs of a Ray cluster."""

from __future__ import annotations

import argparse
import json
import sys
import time
from collections.abc import Sequence
from dataclasses import asdict

from plait.cli.display import aligned, few_runs
from plait.credentials import redact
from plait.errors import InputError
from plait.services.jobs.client import Job, Jobs
from plait.services.launcher import current_user
from plait.terminal import printable


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("plait jobs", description=__doc__)
    parser.add_argument("action", nargs="?", default="list", choices=("list", "logs", "stop"))
    parser.add_argument("job", nargs="?", help="a job's id, for logs and stop")
    parser.add_argument("--follow", "-f", action="store_true", help="show logs until the job ends")
    parser.add_argument("--json", action="store_true", help="list them as JSON")
    parser.add_argument("--any-user", action="store_true", help="stop a job that is not yours")
    add_address(parser)
    args = parser.parse_intermixed_args(arguments)
    if (args.action == "list") != (args.job is None):
        parser.error("logs and stop take a job's id, and list takes none")
    jobs = Jobs(args.address, allow_http=args.allow_http)
    if args.action == "list":
        _list(jobs.all(), as_json=args.json)
    elif args.action == "stop":
        if not args.any_user and (owner := jobs.get(args.job).user) != current_user():
            whose = f"{owner}'s" if owner else "not known to be yours"
            raise InputError(f"{args.job} is {whose}", hint="to stop it anyway, add --any-user")
        print(f"{args.job}: {jobs.stop(args.job).status}")
    elif args.follow:
        return follow(jobs, args.job)
    else:
        show(jobs.logs(args.job))
    return 0


def _list(found: Sequence[Job], *, as_json: bool) -> None:
    if as_json:
        print(redact(json.dumps([asdict(job) for job in found], indent=2)))
        return
    rows = [("job", "status", "user", "name", "started", "step", "progress", "runs", "command")]
    for job in found:
        started = time.strftime("%Y-%m-%d %H:%M", time.localtime(job.started))
        runs = few_runs(job.run_ids)
        about = job.user or "", job.name or "", started, "" if job.ended else job.step
        rows.append((job.id, job.status, *about, job.progress, runs, job.command))
    show(f"{aligned(rows)}\n")


def add_address(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--address",
        metavar="URL",
        help="Ray's dashboard; by default RAY_API_SERVER_ADDRESS or RAY_ADDRESS",
    )
    parser.add_argument(
        "--allow-http",
        action="store_true",
        help="send the cluster's token to another machine without encryption",
    )


def follow(jobs: Jobs, name: str) -> int:
    """Show a job's log until it ends, and give its exit status. Ctrl-C leaves it running."""
    try:
        job = jobs.follow(name, show)
    except KeyboardInterrupt:
        stop = f"plait jobs stop {name} {jobs.options}"
        print(f"\n{name} goes on; to end it: {stop}", file=sys.stderr)
        raise
    if job.status == "FAILED" and job.exit_code is None:  # It never got as far as a log.
        show(f"{job.message}\n")
    print(f"{name}: {job.status}")
    return job.exit_status


def show(text: str) -> None:
    print(printable(redact(text)), end="", flush=True)
