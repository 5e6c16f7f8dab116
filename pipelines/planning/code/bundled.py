"""The modules that came with one model, kept apart from any others of the same names."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from plait.ops.registry import Scope, scoped
from plait.pipelines.planning.code.modules import UserCode, import_errors, import_name, read_sources

_one_at_a_time = threading.RLock()


class BundledCode:
    """Its modules and their ops exist only inside `active`."""

    def __init__(self, folder: Path, entries: Sequence[str]) -> None:
        """`folder` need not exist, and an entry may name an installed module instead."""
        self._folder = folder.absolute()
        self._scope = Scope(frozenset(path.stem for path in folder.glob("*")))
        self._modules: dict[str, ModuleType] = {}
        names = [entry.removesuffix(".py") for entry in entries]
        with self.active():
            for name in names:
                with import_errors(name):
                    import_name(name)
            UserCode(sources=read_sources(names)).allow_targets(names)

    @contextmanager
    def active(self) -> Iterator[None]:
        if not self._scope.modules:
            yield
            return
        with _one_at_a_time, scoped(self._scope):
            others, path = self._take_modules(), list(sys.path)
            sys.modules.update(self._modules)
            sys.path.insert(0, str(self._folder))
            try:
                yield
            finally:
                self._modules = self._take_modules()
                sys.modules.update(others)
                sys.path[:] = path

    def _take_modules(self) -> dict[str, ModuleType]:
        names = [name for name in sys.modules if self._scope.holds(name)]
        return {name: sys.modules.pop(name) for name in names}
