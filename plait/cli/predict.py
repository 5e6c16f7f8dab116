"""`plait predict`: write each row of a file again, with the model's prediction."""

from __future__ import annotations

import argparse
import re
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

from plait.api.loading import load
from plait.backends.choice import BackendName
from plait.cli.display import say_which_run
from plait.cli.model_arguments import add_model
from plait.errors import InputError
from plait.ops.schema import validate
from plait.pipelines.data.readers.rows import Dialect, Selector
from plait.pipelines.data.writing import format_for
from plait.pipelines.inference.rows import Columns, RowPredictor
from plait.pipelines.inference.tables import Table, predict_table
from plait.terminal import printable, say

_SECONDS_BETWEEN_LINES = 10


def main(arguments: Sequence[str]) -> int:
    args, rest = _parser().parse_known_args(arguments)
    out = args.out.expanduser()
    format_for(out)
    if out.exists() and not (args.overwrite and out.is_file()):
        raise InputError("exists", place=str(args.out), hint="name a new file, or add --overwrite")
    dialect = {key: value for key in Dialect.model_fields if (value := getattr(args, key))}
    settings = ("backend", "device", "revision", "batch_size", "truncate")
    model = load(args.model, imports=args.imports, **{key: getattr(args, key) for key in settings})
    say_which_run(args.model, model.name)
    options = _task_options(model.predictor.option_types, rest)
    table = Table(args.file, validate(Dialect, dialect), model.predictor.model.media)
    try:
        wanted = table.find_columns(model.column_choices(_columns(args.column)))
        _note("reading " + ", ".join(f"{role} from column {c!r}" for role, c in wanted.items()))
        predict = RowPredictor(
            model.predictor, wanted, options, args.outputs, args.prefix, table.dialect.decimal
        )
        count = predict_table(predict, table, out, _note, _progress())
    except InputError as error:
        error.message, error.hint = _as_flags(error.message), _as_flags(error.hint)
        raise
    print(f"wrote {count:,} row(s) to {args.out}")
    return 0


def _parser() -> argparse.ArgumentParser:
    epilog = "The task's own options are flags too, such as --max-tokens, --temperature and --chat."
    parser = argparse.ArgumentParser(
        "plait predict", description=__doc__, epilog=epilog, allow_abbrev=False
    )
    add_model(parser)
    add = parser.add_argument
    add(
        "file",
        help="a table, a text with a row on each line, or images or clips; or a folder of them",
    )
    add("--out", type=Path, required=True, help=".csv, .tsv, .jsonl, .json, .parquet or .arrow")
    add("--overwrite", action="store_true", help="replace --out if it exists")
    add("--column", action="append", metavar="[ROLE=]COLUMN", help="the model's input; repeatable")
    add("--outputs", type=_commas, default=(), metavar="A,B", help="the new columns to write")
    add("--prefix", default="", help="for the names of the new columns")
    add("--truncate", action="store_true", help="cut a text that is too long for the model")
    add("--batch-size", type=int, help="the most rows at a time")
    add("--backend", choices=get_args(BackendName), default="cpu")
    add("--device", choices=("cpu", "gpu", "tpu"), help="for xla and metal")
    for key in Dialect.model_fields:
        add(f"--{key}", help=f"of the file, as data.{key}")
    return parser


def _task_options(types: Mapping[str, type], arguments: Sequence[str]) -> dict[str, Any]:
    parser = argparse.ArgumentParser(
        "plait predict MODEL FILE", allow_abbrev=False, argument_default=argparse.SUPPRESS
    )
    for name, kind in types.items():
        flag = f"--{name.replace('_', '-')}"
        if kind is bool:
            parser.add_argument(flag, action=argparse.BooleanOptionalAction)
        else:
            parser.add_argument(flag, type=kind)
    return vars(parser.parse_args(arguments))


def _columns(given: Sequence[str] | None) -> Columns | None:
    def selector(text: str) -> Selector:
        return int(text) if text.isascii() and text.isdigit() else text

    if not given or not all("=" in text for text in given):
        return [selector(text) for text in given] if given else None
    by_role: dict[str, list[Selector]] = {}
    for role, _, column in (text.partition("=") for text in given):
        by_role.setdefault(role, []).append(selector(column))
    return by_role


def _commas(text: str) -> list[str]:
    return text.split(",")


def _as_flags(text: str) -> str:
    """The readers name a manifest's keys."""
    text = re.sub(rf"data\.({'|'.join(Dialect.model_fields)})\b", r"--\1", text)
    return re.sub(r"(?<=which )data\..* names", "the model reads", text)


def _note(text: str) -> None:
    say(printable(f"note: {_as_flags(text)}"), sys.stderr)


def _progress() -> Callable[[int, int], None]:
    last = time.monotonic()

    def show(done: int, total: int) -> None:
        nonlocal last
        if done and time.monotonic() - last >= _SECONDS_BETWEEN_LINES:
            say(f"{done:,} of {total:,} rows", sys.stderr)
            last = time.monotonic()

    return show
