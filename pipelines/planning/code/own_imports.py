"""What each of the user's own runs imported, so that its id is enough to open its model.

It is kept in PLAIT_HOME alone. A store or a model's folder may be someone else's, and never
decides what is imported.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

from plait.pipelines.planning.code.modules import import_modules
from plait.pipelines.planning.plan import Plan
from plait.pipelines.store.formats import read_json, write_json
from plait.pipelines.store.home import home
from plait.pipelines.store.run_index import run_id_in


def remember_imports(run_id: str, plan: Plan) -> None:
    if plan.manifest.named_code:
        write_json(_file(run_id), {"folder": os.getcwd(), "imports": plan.manifest.named_code})
        _file(run_id).chmod(0o600)


def import_for_run(model: str, instead: Sequence[str] | None = None) -> None:
    """Import `instead`, or what a run imported, if `model` is the id of one of this user's."""
    if instead:
        import_modules(instead)
    elif (run := run_id_in(model)) and _is_own(_file(run)):
        fields = read_json(_file(run))
        with contextlib.chdir(fields["folder"] if os.path.isdir(fields["folder"]) else os.curdir):
            import_modules(fields["imports"])


def named_by_own(run_id: str) -> list[str]:
    return read_json(_file(run_id))["imports"] if _is_own(_file(run_id)) else []


def _is_own(file: Path) -> bool:
    return file.exists() and file.stat().st_uid == os.getuid()


def _file(run_id: str) -> Path:
    return home() / "imports" / f"{run_id}.json"
