"""`plait cache`: see what the store holds, and make room in it."""

from __future__ import annotations

import argparse
import json
import math
import re
import time
from collections.abc import Iterable, Sequence

from plait.cli.display import printable
from plait.pipelines.store import store_at
from plait.pipelines.store.pruning import Entry, disposable, entries, in_use, prune

_SECONDS = {"m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("plait cache", description=__doc__)
    add = parser.add_argument
    add("action", nargs="?", default="list", choices=("list", "prune"))
    add("--store", help="a folder or URL; by default PLAIT_STORE, or the one in PLAIT_HOME")
    add("--json", action="store_true")
    add("--older-than", type=_age, metavar="AGE", help="prune only what is unused for, say, 30d")
    add("--models", action="store_true", help="prune trained models and checkpoints too")
    add("--dry-run", action="store_true", help="only say what prune would remove")
    args = parser.parse_args(arguments)
    store = store_at(args.store)
    if args.action == "list":
        shown, live, verb = entries(store), in_use(store), "held in"
    else:
        before = math.inf if args.older_than is None else time.time() - args.older_than
        doomed = disposable(store, models=args.models, before=before)
        shown, live = doomed if args.dry_run else list(prune(store, doomed)), set()
        verb = "would be removed from" if args.dry_run else "removed from"
    if args.json:
        print(json.dumps([_fields(entry, live) for entry in shown], indent=2))
        return 0
    for entry in shown:
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.used)) if entry.used else ""
        remark = f"{printable(entry.op)}{' (in use)' * (entry.key in live)}"
        print(f"{entry.key}  {used:<16}  {in_units(entry.size):>10}  {entry.kind:<13}  {remark}")
    total = in_units(sum(entry.size for entry in shown))
    print(f"{len(shown)} item(s), {total}, {verb} {store.location}")
    return 0


def in_units(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.{int(unit != 'B')}f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"


def _fields(entry: Entry, live: Iterable[str]) -> dict[str, object]:
    fields = {name: getattr(entry, name) for name in ("key", "kind", "op", "size", "used")}
    return fields | {"in_use": entry.key in live}


def _age(text: str) -> float:
    if not (found := re.fullmatch(r"(\d+(?:\.\d+)?)([mhdw])", text)):
        raise argparse.ArgumentTypeError("write a number and m, h, d or w, as in 30d")
    return float(found[1]) * _SECONDS[found[2]]
