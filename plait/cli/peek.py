"""`plait peek`: show a training batch as the model sees it, with what is scored marked."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from textwrap import indent

from plait.api.composition import App
from plait.errors import InputError
from plait.pipelines.context import Event, Note
from plait.pipelines.data.types import IMAGE
from plait.pipelines.planning.plan import compile_plan
from plait.pipelines.reports.peek import (
    CLOSE,
    OPEN,
    Peek,
    Questions,
    peek_at,
    plan_for_data,
    step_to_peek_at,
)
from plait.pipelines.scheduling.trial import Observer, Trial
from plait.services.launch import run_untracked
from plait.terminal import printable, say

_SHORT = 80


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("plait peek", description=__doc__)
    add = parser.add_argument
    add("overrides", nargs="*", help="as for `plait run`")
    add("--config-dir", "-cd", help="another folder of config groups")
    add("--rows", type=int, default=4, help="how many of the batch's to show (default: 4)")
    add("--update", type=int, default=1, help="whose batch to show (default: 1)")
    add("--tokens", action="store_true", help="show each token as the vocabulary spells it")
    add("--images", metavar="FILE", type=Path, help="write the batch's images to a new PNG file")
    args = parser.parse_intermixed_args(arguments)
    for flag in (flag for flag in ("rows", "update") if getattr(args, flag) < 1):
        raise InputError("should be at least 1", place=f"--{flag}")
    if args.images and args.images.exists():
        raise InputError(f"{args.images} exists", place="--images", hint="name a new file")

    app = App(args.config_dir)
    plan = compile_plan(app.compose(app.as_overrides(args.overrides)))
    planned = step_to_peek_at(plan)
    if args.update > 1 and not planned.step.trains:
        raise InputError("this pipeline does not train", place="--update", hint="leave it out")
    trial = Trial(plan_for_data(plan, planned))
    trial.observers.append(_Notes())
    with run_untracked(trial) as store:
        peek = peek_at(plan, planned, trial, store, args.update)
    if args.images:
        _write_images(peek, args.images)

    print(printable(peek.summary()))
    print(f"What is scored is {OPEN}marked{CLOSE}.")
    for index in range(min(args.rows, len(peek))):
        print(f"\nrow {index}")
        for name, text in peek.row(index, as_tokens=args.tokens):
            print(printable(_entry(name, text)))
    if isinstance(peek, Peek) and IMAGE in peek.batch and not args.images:
        print("\nTo see the images, add --images FILE.png.")
    return 0


def _entry(name: str, text: str) -> str:
    if len(name + text) <= _SHORT and "\n" not in text:
        return f"  {name}: {text}"
    return f"  {name}:\n" + indent(text.replace("\n", "↵\n"), "    ")


class _Notes(Observer):
    """Tells what the steps left out or cut, and which of them have to run."""

    def on_state(self, trial: Trial, name: str) -> None:
        if trial.result.steps[name].state == "running":
            say(f"[{name}] running", sys.stderr)

    def on_event(self, trial: Trial, name: str, event: Event) -> None:
        if isinstance(event, Note):
            say(printable(f"[{name}] {event.text}"), sys.stderr)


def _write_images(peek: Peek | Questions, path: Path) -> None:
    from plait.pipelines.data.media.pixels import contact_sheet

    if not (isinstance(peek, Peek) and peek.data.media and peek.data.media.column == IMAGE):
        raise InputError("the data has no images", place="--images", hint="leave it out")
    try:
        contact_sheet(peek.batch[IMAGE]).save(path, "PNG")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}", place="--images") from None
