"""`plait submit`: check a manifest here, and run it as a Ray job or a Slurm job."""

from __future__ import annotations

import argparse
import os
import re
import shlex
import sys
import uuid
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from omegaconf import OmegaConf

from plait.api import prepare
from plait.cli.jobs import add_address, follow, show
from plait.cli.launch_arguments import Request, described, launch_parser, parse
from plait.credentials import redact
from plait.errors import InputError
from plait.pipelines.planning.plan import Plan
from plait.pipelines.scheduling.sweep import Sweep
from plait.pipelines.store.uploads import Upload
from plait.pipelines.training.budget import in_words
from plait.services.jobs import large_inputs, package, submission
from plait.services.jobs.client import Jobs
from plait.services.jobs.pip import Packages
from plait.services.jobs.variables import Variables
from plait.services.launch import open_store
from plait.services.launcher import current_user
from plait.services.runs import OutOfReach
from plait.services.slurm import SlurmJob
from plait.terminal import printable

_LISTED_A_FOLDER = 12
_MANIFEST = ".plait-manifest.yaml"
_FOR_RAY = ("address", "allow_http", "include", "pip")


def main(arguments: Sequence[str]) -> int:
    parser = _parser()
    args = parse(parser, arguments)
    if args.help:
        parser.print_help()
        return 0
    typed, request = list(args.overrides), Request.of(args)
    if described(request.app, parser, args):
        return 0
    for name in _FOR_RAY if args.slurm else ("sbatch",):
        if getattr(args, name):
            cause = "is not for a Slurm job" if args.slurm else "needs --slurm"
            raise InputError(cause, place=f"--{name.replace('_', '-')}")
    plans = _checked(request, args)
    return _to_slurm(request, args, plans, typed) if args.slurm else _to_ray(request, args, plans)


def _to_ray(request: Request, args: argparse.Namespace, plans: Sequence[Plan]) -> int:
    app, origin, user = request.app, request.origin, current_user()
    for_hydra = [o for o in args.overrides if o.lstrip("+~").startswith(("hydra.", "hydra/"))]
    configs = [file for p in plans for file in app.files([*for_hydra, *p.source.overrides])]
    packages = Packages.of(args.pip)
    files = package.gather(plans, configs, app.other_folders, args.include, packages.files)
    variables = Variables.of(dict(map(_variable, args.env)))
    texts = {submission.FILE: submission.Submission.from_here(plans).model_dump_json()}
    flags = _flags(args, package.CONFIG_DIR if app.other_folders else None)
    if origin:
        flags += ["--from", origin.reference or _MANIFEST]
        texts |= {} if origin.run else {_MANIFEST: OmegaConf.to_yaml(origin.manifest)}
    words = shlex.join([*flags, *app.runs.with_ids(args.overrides)])
    jobs = Jobs(args.address, allow_http=args.allow_http, secrets=bool(variables.private))
    for line in _contents(files, variables):
        print(printable(line), flush=True)
    if files.large:
        upload = _upload(files, plans[0], user, is_near=jobs.on_loopback)
        texts[large_inputs.FILE] = upload.model_dump_json()
    name = plans[0].name + " sweep" * (len(plans) > 1)
    title = re.sub(r"[^\w.]+", "-", f"{user} {name}", flags=re.ASCII)[:48].strip("-")
    id, listed = f"plait-{title}-{uuid.uuid4().hex[:8]}", {"user": user, "job_name": name}
    with TemporaryDirectory() as folder:
        archive, (shown, sealed) = Path(folder, "job.zip"), variables.sealed()
        files.write(archive, texts | sealed)
        entrypoint = f"exec python -m plait.cli.submitted {words}"
        metadata = {**listed, "command": f"plait run {words}"}
        jobs.submit(id, entrypoint, metadata, archive, shown, packages.lines)
    count = len(files.files) + len(files.large)
    print(f"submitted {id} with {count} file(s), {in_words(files.size)}", flush=True)
    if args.no_wait:
        print(f"follow it  plait jobs logs -f {id} {jobs.options}")
        return 0
    return follow(jobs, id)


def _to_slurm(
    request: Request, args: argparse.Namespace, plans: Sequence[Plan], typed: Sequence[str]
) -> int:
    """The job runs in this very folder, so nothing is sent."""
    for planned in (planned for plan in plans for planned in plan.steps.values()):
        if planned.step.resume_field and not planned.step.resumes():
            cause = "would start from update 1 each time that the job is requeued"
            raise InputError(cause, place="checkpoint.resume=never", hint="leave it out")
    flags = _flags(args, args.config_dir or args.config_path)
    flags += ["--from", request.origin.reference or args.origin] if request.origin else []
    # An experiment's file is named by its path, as it was typed.
    pinned = zip(typed, request.app.runs.with_ids(args.overrides), strict=True)
    words = [*flags, *(override if "=" in word else word for word, override in pinned)]
    options = [word for given in args.sbatch for word in shlex.split(given)]
    variables = dict(map(_variable, args.env))
    job = SlurmJob.submit(f"plait-{plans[0].name}", words, options, args.grace, variables)
    print(f"submitted Slurm job {job.id}\nits log    {job.log}\nstop it    scancel {job.id}")
    if args.no_wait:
        return 0
    try:
        state, status = job.follow(show)
    except KeyboardInterrupt:
        print(f"\njob {job.id} goes on", file=sys.stderr)
        raise
    print(f"{job.id}: {state}")
    return status


def _flags(args: argparse.Namespace, config_dir: str | None) -> list[str]:
    flags = ["--multirun"] * args.multirun + ["--run"] * args.run
    flags += ["--config-dir", config_dir] if config_dir else []
    return flags + (["--config-name", args.config_name] if args.config_name else [])


def _upload(files: package.Package, plan: Plan, user: str, *, is_near: bool) -> Upload:
    store = open_store(plan)
    if not (is_near or plan.manifest.store or os.environ.get("PLAIT_STORE")):
        raise InputError(
            f"the job's files come to {in_words(files.size)}, so {next(iter(files.large))} has to "
            "go by way of a store, and none is named",
            place="store",
            hint=large_inputs.SHARED_STORE,
        )

    def announce(size: int) -> None:
        said = f"uploading {in_words(size)} to" if size else "the large files are already in"
        print(f"{said} {store.location}", flush=True)

    return Upload.of({str(name): file for name, file in files.large.items()}, store, user, announce)


def _contents(files: package.Package, variables: Variables) -> Iterator[str]:
    by_folder: dict[Path, list[Path]] = {}
    for file in sorted([*files.files.values(), *files.large.values()]):
        by_folder.setdefault(file.parent, []).append(file)
    for folder, inside in by_folder.items():
        if len(inside) <= _LISTED_A_FOLDER:
            yield from (f"sending {file}" for file in inside)
        else:
            kinds = Counter(file.suffix or file.name for file in inside)
            yield f"sending {folder}/: {', '.join(f'{n:,} {kind}' for kind, n in kinds.items())}"
    yield from (f"sending ${name}, which the job list does not show" for name in variables.private)
    yield from (f"sending ${name}, which the job list shows" for name in variables.shown)
    for file in files.withheld:
        yield f"not sent, since it looks like a key: {file} (to send it, add --include {file})"
    if files.expected:
        more = f" and {len(files.expected) - 1} more" if files.expected[1:] else ""
        yield f"not sent, since an absolute path means the cluster's: {files.expected[0]}{more}"


def _parser() -> argparse.ArgumentParser:
    parser = launch_parser("submit")
    parser.description = __doc__
    add = parser.add_argument
    add("--no-wait", action="store_true", help="return once the job is submitted")
    add("--env", action="append", default=[], metavar="NAME[=VALUE]", help="set it in the job")
    add_address(parser)
    add("--include", action="append", default=[], metavar="PATH", help="also send these files")
    add("--pip", action="append", default=[], metavar="SPEC", help="install it for this job")
    add("--slurm", action="store_true", help="run in one node's allocation from Slurm")
    add("--sbatch", action="append", default=[], metavar="OPTIONS", help="as --sbatch=--time=4:00")
    add("--grace", type=int, default=300, metavar="SECONDS", help="to save, before Slurm's limit")
    return parser


def _checked(request: Request, args: argparse.Namespace) -> list[Plan]:
    """Plans that between them read all that the job can come to read."""
    with TemporaryDirectory() as folder:  # Nothing runs here, so no output folder is left here.
        overrides = [*request.overrides, f"hydra.run.dir='{folder}'", f"hydra.sweep.dir='{folder}'"]
        try:
            work = prepare(request.app, overrides, args.multirun)
        except OutOfReach as absent:
            if args.slurm or not absent.place.endswith("checkpoint.resume"):
                raise
            print("the checkpoint is out of this machine's reach, so the cluster will check it")
            afresh = f"{absent.place.split()[-1]}=auto"
            work = prepare(request.app, [*overrides, afresh], args.multirun)
    for override in args.overrides:
        if redact(override) != override:
            raise InputError(
                "this holds a credential, and others can read a job's command",
                place=override.partition("=")[0],
                hint="write ${oc.env:NAME}, and set NAME on the cluster or pass --env NAME",
            )
    return [*work.plans, *work.extremes] if isinstance(work, Sweep) else [work.plan]


def _variable(text: str) -> tuple[str, str]:
    name, given, value = text.partition("=")
    if not given and name not in os.environ:
        raise InputError(f"{name} is not set here", place="--env")
    return name, value if given else os.environ[name]
