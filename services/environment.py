"""Changes to the process's own settings that last for one `with` block."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager


@contextmanager
def environment(changes: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in changes if name in os.environ}
    os.environ.update(changes)
    try:
        yield
    finally:
        for name in changes.keys() - before.keys():
            os.environ.pop(name, None)
        os.environ.update(before)


def unless_set(defaults: Mapping[str, str]) -> dict[str, str]:
    """`defaults`, with the user's own value for each variable that has one."""
    return {name: os.environ.get(name, value) for name, value in defaults.items()}


@contextmanager
def log_level(name: str, level: int | str) -> Iterator[None]:
    logger = logging.getLogger(name)
    before = logger.level
    logger.setLevel(level)
    try:
        yield
    finally:
        logger.setLevel(before)
