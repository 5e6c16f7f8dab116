"""From the keys under `data` that name columns, to the task that reads them."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from string import ascii_uppercase
from typing import Any

from plait.errors import InputError, located
from plait.pipelines.data.readers.rows import ROLES, Selectors
from plait.pipelines.data.task import Task, all_tasks, find_task
from plait.pipelines.data.types import TEXT, Column


def with_task(config: Mapping[str, Any], fields: Collection[str]) -> dict[str, Any]:
    """The config with its task named, and any role that is not among `fields` under `roles`.

    A role of the task that is not set has the column of its own name.
    """
    config = {**config, "roles": dict(config.get("roles", {}))}
    known = {role for task in all_tasks().values() for role in task.roles}
    for role in [key for key in config if key in known and key not in fields]:
        if (selector := config.pop(role)) is not None:
            config["roles"][role] = selector
    if not (task := _chosen(config)):
        return config
    for role in ROLES if config.get("task") is None else ():
        if role not in task.roles and config.get(role) == role:  # An experiment's default.
            config[role] = None
    for role in task.roles:
        holder = config if role in fields else config["roles"]
        if holder.get(role) is None:
            holder[role] = role
    return {**config, "task": task.name}


def _chosen(config: Mapping[str, Any]) -> Task | None:
    """None is for the usual tasks, which the columns of the data set tell apart."""
    named, roles = config.get("task"), config["roles"].keys()
    if not (isinstance(named, str) or (named is None and roles)):
        return None
    with located("data.task"):
        own = [] if named is None else [find_task(named)]
    # Only a class's own `variant_of` counts, so that a user's subclass is never taken unasked.
    kin = [task for task in all_tasks().values() if vars(type(task)).get("variant_of") == named]
    fitting = [task for task in own + kin if roles <= task.roles.keys()]
    return next(iter(fitting + own), None)


def check_roles(roles: Mapping[str, Selectors], tasks: Sequence[Task]) -> None:
    """Refuse roles that are not exactly those of one of `tasks`."""
    for task in tasks:
        if task.roles.keys() == roles.keys():
            return _check_counts(roles, task)
    nearest = max(tasks, key=lambda task: len(task.roles.keys() & roles))
    if extra := sorted(roles - nearest.roles.keys()):
        read = " and ".join(f"data.{role}" for role in nearest.roles) or "no role"
        raise InputError(
            f"data.{extra[0]} is for another task than {nearest.name!r}, which reads {read}",
            hint="set one to null",
        )
    raise InputError(f"data.{' and data.'.join(nearest.roles)} go together", hint="set both")


def _check_counts(roles: Mapping[str, Selectors], task: Task) -> None:
    for role, given in roles.items():
        count = len(given) if isinstance(given, tuple) else 1
        if role == TEXT and task.roles[role] == Task.TEXT:
            allowed = task.text_columns
        elif count and task.roles[role] in (Task.TEXT, Task.TEXTS, Task.LABELS):
            continue
        else:
            allowed = (1,)
        if count not in allowed or (isinstance(given, tuple) and count == 1):
            found = f"is a list of {count}" if isinstance(given, tuple) else "is one column"
            forms = ("A" if n == 1 else f"[{','.join(ascii_uppercase[:n])}]" for n in allowed)
            raise InputError(
                f"{found}, which the task does not take",
                place=f"data.{role}",
                hint="write " + " or ".join(f"data.{role}={form}" for form in forms),
            )


def types_of(roles: Mapping[str, Selectors], task: Task | None) -> dict[str, Column]:
    """Those that the task declares. Several columns of `text` stay apart, as a pair does."""
    declared = dict(task.roles) if task else {}
    if isinstance(texts := roles.get(TEXT), tuple):
        declared[TEXT] = Column(dtype="texts", shape=(len(texts),))
    return declared
