"""The command line. Each command is a module here with a `main(arguments) -> exit status`."""

from __future__ import annotations

import atexit
import errno
import gc
import importlib
import sys
from collections.abc import Sequence

from plait.errors import InputError, PlaitError, suggest
from plait.terminal import say

COMMANDS = {
    "run": "run a manifest",
    "plan": "check and cost a manifest without running it",
    "edit": "build and change a model on a canvas",
    "submit": "run a manifest as a job on a Ray cluster",
    "jobs": "list, follow and stop jobs",
    "peek": "show a training batch as the model sees it",
    "predict": "add a model's prediction to each row of a file",
    "cluster": "start a cluster's head on this machine, or join one",
    "runs": "list runs, or delete them",
    "generate": "continue a prompt with a model",
    "export": "write a model for use without Plait",
    "doctor": "say which backends work here, and check them",
    "ops": "list the ops and steps, or describe one",
    "compare": "show how two runs differ, and whether by more than noise",
    "cache": "list what the store holds, or prune it",
    "ui": "open MLflow on this project's runs",
}
# Imports and graphs are many small objects that all stay alive. Python's default is 700.
_ALLOCATIONS_BETWEEN_COLLECTIONS = 100_000


def main(arguments: Sequence[str] | None = None) -> int:
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)  # Python would spend a second collecting them as it exits.
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    try:
        if command in ("-h", "--help", "help"):
            listed = "\n".join(f"  {name:<10}{summary}" for name, summary in COMMANDS.items())
            print(f"usage: plait COMMAND [--help] ...\n\n{listed}")
            return 0
        if command == "--version":
            print("plait", importlib.import_module("importlib.metadata").version("plait"))
            return 0
        if command not in COMMANDS:
            raise InputError(f"unknown command {command!r}", hint=suggest(command, COMMANDS))
        return importlib.import_module(f"plait.cli.{command}").main(rest)
    except PlaitError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_status
    except KeyboardInterrupt as interrupt:
        say("interrupted", sys.stderr)
        return getattr(interrupt, "exit_status", 130)
    except BrokenPipeError:  # As in `plait ops | head`.
        sys.stdout = None
        return 0
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            print(f"error: {error.strerror}: {error.filename or 'make room'}", file=sys.stderr)
            return 1
        if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS) and error.filename:
            hint = "name another path, or change its permissions"
            print(f"error: {error.strerror}: {error.filename}\n  {hint}", file=sys.stderr)
            return InputError.exit_status
        raise
