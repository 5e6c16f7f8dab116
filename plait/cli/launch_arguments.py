"""The arguments that say what to launch, which `plait run` and `plait submit` share."""

from __future__ import annotations

import argparse
import re
from collections.abc import Sequence
from dataclasses import dataclass

from plait.api.composition import App
from plait.api.hydra_internals import hydra_parser
from plait.api.relaunch import Origin, adopt
from plait.errors import InputError


def launch_parser(command: str) -> argparse.ArgumentParser:
    """Hydra's own, with `--from`."""
    parser = hydra_parser()
    parser.prog, parser.allow_abbrev = f"plait {command}", False
    words = "start from the manifest of a run, or from a manifest.yaml that one logged"
    parser.add_argument("--from", dest="origin", metavar="RUN", help=words)
    return parser


def parse(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> argparse.Namespace:
    """A setting that is typed as a flag, as in `--seed 3`, is told its form."""
    flags = set(re.findall(r"--[\w-]+", parser.format_help()))
    for word, following in zip(arguments, [*arguments[1:], "VALUE"], strict=False):
        flag, _, value = word.partition("=")
        if flag.startswith("--") and len(flag) > 2 and flag not in flags:
            raise App().explain_flag(flag, value or following, flags)
    return parser.parse_intermixed_args(arguments)


@dataclass(frozen=True)
class Request:
    """What the arguments ask for."""

    app: App
    overrides: list[str]
    origin: Origin | None

    @staticmethod
    def of(args: argparse.Namespace) -> Request:
        _refuse_idle_flags(args)
        app = App(args.config_dir or args.config_path, args.config_name)
        if args.origin is not None and args.config_name:
            raise InputError("--from and --config-name each name the root config; give only one")
        overrides = args.overrides = app.as_overrides(args.overrides)
        origin = None if args.origin is None else adopt(app, args.origin, overrides)
        return Request(app, [*overrides, *["hydra.mode=RUN"] * args.run], origin)


def described(app: App, parser: argparse.ArgumentParser, args: argparse.Namespace) -> bool:
    """Answer the flags that ask about the config rather than run it."""
    hydra, name = app.hydra, app.config_name
    with app.errors():
        if args.help:
            hydra.app_help(name, parser, args)
        elif args.hydra_help:
            hydra.hydra_help(name, parser, args)
        elif args.cfg:
            hydra.show_cfg(name, args.overrides, args.cfg, args.package, args.resolve)
        elif args.info:
            hydra.show_info(args.info, name, args.overrides)
        elif args.shell_completion:
            hydra.shell_completion(name, args.overrides)
        else:
            return False
    return True


def _refuse_idle_flags(args: argparse.Namespace) -> None:
    """Hydra's parser accepts these, and they would do nothing."""
    if args.experimental_rerun:
        raise InputError(
            "would load a pickle, which Plait never does",
            place="--experimental-rerun",
            hint="use --from RUN to start from an earlier run's manifest",
        )
    asked = {
        "--run": args.run,
        "--multirun": args.multirun,
        "--cfg": args.cfg,
        "--info": args.info,
        "--shell-completion": args.shell_completion,
    }
    if len(given := [flag for flag, value in asked.items() if value]) > 1:
        raise InputError(f"{given[0]} and {given[1]} exclude each other", hint="give only one")
    if args.config_dir and args.config_path:
        raise InputError("--config-dir and --config-path mean the same", hint="give only one")
    for flag, idle in (("--package", args.package), ("--resolve", args.resolve and not args.help)):
        if idle and not args.cfg:
            raise InputError("applies only to --cfg", place=flag, hint="add --cfg job")
