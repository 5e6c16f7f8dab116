"""The modules that a manifest names under `imports`, which declare users' ops and steps."""

from __future__ import annotations

import ast
import importlib
import inspect
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path

from plait.errors import InputError, PlaitError
from plait.pipelines.artifacts import digest_file, digest_json

_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def import_modules(names: Iterable[str]) -> None:
    """Each is a module's name, which is also looked for in the current folder, or a .py file."""
    for name in names:
        path = Path(name).absolute()
        folder, module = (path.parent, path.stem) if name.endswith(".py") else (Path.cwd(), name)
        if str(folder) not in sys.path:
            sys.path.insert(0, str(folder))
        importlib.invalidate_caches()
        try:
            importlib.import_module(module)
        except PlaitError:
            raise
        except Exception as error:
            last = traceback.extract_tb(error.__traceback__)[-1]
            where = "" if last.filename.startswith("<") else f"at {last.filename}:{last.lineno}"
            raise InputError(
                f"cannot import {name}: {type(error).__name__}: {error}",
                place="imports",
                hint=where,
            ) from error


def source_digest(declared: type) -> str:
    """Covers the module that declares a class, and the user's modules that it imports in turn."""
    module = sys.modules.get(declared.__module__)
    if not (file := getattr(module, "__file__", None)) or not Path(file).is_file():
        # Typed into a notebook or a prompt: there is no file, only the methods' code.
        methods = [m for m in vars(declared).values() if inspect.isfunction(m)]
        return digest_json([_bytecode(method.__code__) for method in methods])
    return digest_json(sorted(map(digest_file, _with_imports([Path(file)]))))


def module_files(name: str) -> set[Path]:
    """The user's files that an entry of `imports` runs. An installed library has none."""
    if name.endswith(".py"):
        return _with_imports([Path(name).resolve()])
    parts = name.split(".")
    modules = (sys.modules.get(".".join(parts[: n + 1])) for n in range(len(parts)))
    files = (getattr(module, "__file__", None) or "" for module in modules)
    own = (f for f in files if f.endswith(".py") and not f.startswith(_LIBRARIES))
    return _with_imports([Path(file).resolve() for file in own])


def _with_imports(pending: list[Path]) -> set[Path]:
    seen: set[Path] = set()
    while pending:
        if (path := pending.pop()) not in seen:
            seen.add(path)
            pending += _imported_files(path)
    return seen


def _bytecode(code: object) -> object:
    if not inspect.iscode(code):
        return repr(code)
    return code.co_code.hex(), code.co_names, [_bytecode(c) for c in code.co_consts]


def _imported_files(path: Path) -> Iterator[Path]:
    """Found without importing anything, so imports inside functions count too."""
    roots = [Path(entry) for entry in sys.path if not entry.startswith(_LIBRARIES)]
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            names, folders = [alias.name for alias in node.names], roots
        elif isinstance(node, ast.ImportFrom):
            names = [f"{node.module or ''}.{alias.name}".lstrip(".") for alias in node.names]
            folders = [path.parents[node.level - 1]] if node.level else roots
        else:
            continue
        for parts in (name.split(".") for name in names if name.split(".")[0] != "plait"):
            stems = [f.joinpath(*parts[: n + 1]) for f in folders for n in range(len(parts))]
            files = (f for stem in stems for f in (stem.with_suffix(".py"), stem / "__init__.py"))
            yield from (file.resolve() for file in files if file.is_file())
