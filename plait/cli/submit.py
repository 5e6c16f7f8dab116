"""`plait submit`: check a manifest here, and run it as a Ray job."""

from __future__ import annotations

import argparse
import os
import shlex
import uuid
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from plait.api import prepare
from plait.api.composition import App
from plait.cli.cache import in_units
from plait.cli.jobs import add_address, follow
from plait.credentials import redact
from plait.errors import InputError
from plait.pipelines.plan import Plan
from plait.pipelines.sweep import Sweep
from plait.services.jobs import package, submission
from plait.services.jobs.client import Jobs


def main(arguments: Sequence[str]) -> int:
    args = _parser().parse_intermixed_args(arguments)
    plans = _checked(args)
    files = package.gather(plans, args.config_dir, args.include)
    variables = dict(map(_variable, args.env))
    flags = ["--multirun"] * args.multirun
    flags += ["--config-dir", package.CONFIG_DIR] if args.config_dir else []
    flags += ["--config-name", args.config_name] if args.config_name else []
    words = shlex.join([*flags, *args.overrides])
    jobs, name = Jobs(args.address), f"plait-{uuid.uuid4().hex[:12]}"
    with TemporaryDirectory() as folder:
        archive = Path(folder, "job.zip")
        files.write(archive, {submission.FILE: submission.Submission.from_here().model_dump_json()})
        entrypoint = f"exec python -m plait.cli.submitted {words}"
        jobs.submit(name, entrypoint, f"plait run {words}", archive, variables)
    print(f"submitted {name} with {len(files.files)} file(s), {in_units(files.size)}", flush=True)
    if files.expected:
        more = f" and {len(files.expected) - 1} more" if files.expected[1:] else ""
        print(f"not sent, since an absolute path means the cluster's: {files.expected[0]}{more}")
    if args.no_wait:
        print(f"follow it  plait jobs logs -f {name} --address {redact(jobs.address)}")
        return 0
    return follow(jobs, name)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("plait submit", description=__doc__)
    add = parser.add_argument
    add("overrides", nargs="*", help="as for `plait run`")
    add_address(parser)
    add("--no-wait", action="store_true", help="return once the job is submitted")
    add("--multirun", "-m", action="store_true", help="a sweep, as for `plait run`")
    add("--config-dir", "-cd", help="another folder of config groups")
    add("--config-name", "-cn", help="another root config")
    add("--include", action="append", default=[], metavar="PATH", help="also send these files")
    add("--env", action="append", default=[], metavar="NAME[=VALUE]", help="set it in the job")
    return parser


def _checked(args: argparse.Namespace) -> list[Plan]:
    with TemporaryDirectory() as folder:  # Nothing runs here, so no output folder is left here.
        overrides = [*args.overrides, f"hydra.run.dir='{folder}'", f"hydra.sweep.dir='{folder}'"]
        work = prepare(App(args.config_dir, args.config_name), overrides, args.multirun)
    for override in args.overrides:
        if redact(override) != override:
            raise InputError(
                "this holds a credential, and Ray writes a job's command to its log",
                place=override.partition("=")[0],
                hint="write ${oc.env:NAME}, and set NAME on the cluster or pass --env NAME",
            )
    trials = work.trials if isinstance(work, Sweep) else []
    return [trial.plan for trial in trials] or [work.plan]


def _variable(text: str) -> tuple[str, str]:
    name, given, value = text.partition("=")
    if not given and name not in os.environ:
        raise InputError(f"{name} is not set here", place="--env")
    return name, value if given else os.environ[name]
