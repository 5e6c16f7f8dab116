"""`plait cache`: see what the store holds, and make room in it."""

from __future__ import annotations

import argparse
import json
import math
import re
import time
from collections.abc import Collection, Sequence

from plait.cli.display import few_runs
from plait.pipelines.store import Store, pruning, store_at
from plait.pipelines.store.pruning import StoreEntry
from plait.pipelines.training.budget import in_words
from plait.services.launcher import current_user
from plait.terminal import printable

_SECONDS = {"m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("plait cache", description=__doc__)
    add = parser.add_argument
    add("action", nargs="?", default="list", choices=("list", "prune"))
    add("--store", help="a folder or URL; by default PLAIT_STORE, or the one in PLAIT_HOME")
    add("--json", action="store_true")
    add("--older-than", type=_age, metavar="AGE", help="prune only what is unused for, say, 30d")
    add("--models", action="store_true", help="prune trained models and checkpoints too")
    add("--all", action="store_true", help="prune those, and what your own steps made, too")
    add("--any-user", action="store_true", help="prune what other users' runs have used too")
    add("--dry-run", action="store_true", help="only say what prune would remove")
    args = parser.parse_args(arguments)
    store = store_at(args.store)
    if args.action == "list":
        _list(store, args)
    else:
        _prune(store, args)
    return 0


def _list(store: Store, args: argparse.Namespace) -> None:
    held = pruning.entries(store)
    sizes = [pruning.size_of([entry]) for entry in held]
    _show(held, sizes, pruning.in_use(store), as_json=args.json)
    if not args.json:
        print(f"{len(held)} item(s), {in_words(pruning.size_of(held))}, held in {store.location}")


def _prune(store: Store, args: argparse.Namespace) -> None:
    kinds = pruning.REPRODUCIBLE + (pruning.MODELS if args.models else ())
    before = math.inf if args.older_than is None else time.time() - args.older_than
    kinds = pruning.EVERYTHING if args.all else kinds
    doomed = pruning.disposable(store, kinds, before, None if args.any_user else current_user())
    removed = doomed if args.dry_run else list(pruning.prune(store, doomed))
    freed = pruning.freed_by(removed)
    _show(removed, freed, (), as_json=args.json)
    if args.json:
        return
    verb = "would be removed from" if args.dry_run else "removed from"
    print(f"{len(removed)} item(s), {in_words(sum(freed))}, {verb} {store.location}")
    others = (entry.users for entry in pruning.entries(store) if entry.kind in kinds)
    if not args.any_user and (users := set().union(*others) - {current_user()}):
        whose = printable(", ".join(sorted(users)))
        print(f"kept: what runs of {whose} have used; to prune that too, add --any-user")
    if pruning.size_of(removed) > sum(freed):
        print("not counted: files that a kept artifact, or a model logged to MLflow, also links to")


def _show(
    shown: list[StoreEntry], sizes: list[int], live: Collection[str], *, as_json: bool
) -> None:
    pairs = zip(shown, sizes, strict=True)
    if as_json:
        print(json.dumps([_fields(entry, size, live) for entry, size in pairs], indent=2))
        return
    for entry, size in pairs:
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.used)) if entry.used else ""
        runs = few_runs(entry.runs)
        users = f" ({', '.join(sorted(entry.users))})" if entry.users else ""
        remark = printable(f"{entry.op:<18}  {runs}{users}{' (in use)' * (entry.key in live)}")
        print(f"{entry.key}  {used:<16}  {in_words(size):>10}  {entry.kind:<13}  {remark}")


def _fields(entry: StoreEntry, size: int, live: Collection[str]) -> dict[str, object]:
    fields = {name: getattr(entry, name) for name in ("key", "kind", "op", "used", "runs")}
    return fields | {"users": sorted(entry.users), "size": size, "in_use": entry.key in live}


def _age(text: str) -> float:
    if not (found := re.fullmatch(r"(\d+(?:\.\d+)?)([mhdw])", text)):
        raise argparse.ArgumentTypeError("write a number and m, h, d or w, as in 30d")
    return float(found[1]) * _SECONDS[found[2]]
