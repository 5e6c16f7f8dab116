"""The modules that declare users' ops and steps, as they were when a launch began.

A launch reads them once. Its keys and all of its processes then use that text, so a file can be
edited while the launch runs.
"""

from __future__ import annotations

import ast
import hashlib
import importlib
import importlib.util
import site
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from operator import attrgetter
from pathlib import Path
from types import CodeType, ModuleType

from plait.errors import InputError, PlaitError
from plait.pipelines.models.named_code import allow

LIBRARIES = tuple(
    f"{folder}/"
    for folder in (
        sysconfig.get_path("stdlib"),
        *site.getsitepackages(),
        site.getusersitepackages(),
    )
)


@dataclass(frozen=True)
class SourceFile:
    """One of the user's modules."""

    path: Path
    text: bytes
    imports: tuple[str, ...]
    """The names that it may import, also inside functions."""

    @property
    def digest(self) -> str:
        return syntax_digest(self.text)


@dataclass(frozen=True)
class UserCode:
    """The entries of `imports`, and the text of each of the user's modules that they can reach."""

    entries: tuple[str, ...] = ()
    sources: Mapping[str, SourceFile] = field(default_factory=dict)
    """By module name, each after those that it imports."""

    @staticmethod
    def read(entries: Iterable[str], imported: Iterable[str] = ()) -> UserCode:
        """An entry is a file, or the name of a module or of something in one. Modules are also
        looked for in the current folder.

        `imported` names further modules to read, which the program has imported by itself.
        """
        entries = tuple(dict.fromkeys(entries))
        sources = read_sources([*map(_make_importable, entries), *imported])
        for entry in (entry for entry in entries if entry.endswith(".py")):
            found = sources.get(Path(entry).stem)
            if Path(entry).is_file() and not (found and found.path.samefile(entry)):
                raise InputError(
                    f"{entry} has the name of another module", place="imports", hint="rename it"
                )
        return UserCode(entries, sources)

    def load(self) -> None:
        """Import the entries. What this process has imported from another text, it imports anew."""
        names = [_make_importable(entry) for entry in self.entries]
        present = [name for name in self.sources if name in sys.modules]
        with self.served():
            if not all(_is_current(sys.modules[name], self.sources[name]) for name in present):
                for name in present:
                    with import_errors(name):
                        importlib.reload(sys.modules[name])
            for entry, name in zip(self.entries, names, strict=True):
                with import_errors(entry):
                    import_name(name)
        self.allow_targets(names)

    def allow_targets(self, names: Iterable[str]) -> None:
        """From now on, a stored model may be built of these, and of the user's modules here."""
        for name in (*names, *self.sources):
            for each in (name, name.partition(".")[0]):
                allow(each, partial(self.reached_from, each))

    def serve(self) -> None:
        """From now on, this process imports these modules from their text here."""
        others = (finder for finder in sys.meta_path if not isinstance(finder, _Finder))
        sys.meta_path[:] = [_Finder(self.sources), *others]

    @contextmanager
    def served(self) -> Iterator[None]:
        finder = _Finder(self.sources)
        sys.meta_path.insert(0, finder)
        try:
            yield
        finally:
            sys.meta_path.remove(finder)

    def reached_from(self, module: str) -> list[SourceFile]:
        found: dict[str, SourceFile] = {}
        pending = list(_with_packages(module))
        while pending:
            if (name := pending.pop()) in self.sources and name not in found:
                found[name] = self.sources[name]
                pending += found[name].imports
        return list(found.values())


def import_modules(entries: Iterable[str]) -> None:
    UserCode.read(entries).load()


def import_name(name: str) -> None:
    """A module, or the one that has this class or function."""
    try:
        importlib.import_module(name)
    except ModuleNotFoundError as error:
        parent, _, first = (error.name or "").rpartition(".")
        if not (parent and f"{name}.".startswith(f"{error.name}.")):
            raise
        if hasattr(sys.modules[parent], "__path__") and not hasattr(sys.modules[parent], first):
            raise
        attrgetter(name.removeprefix(f"{parent}."))(sys.modules[parent])


@lru_cache(maxsize=1024)
def syntax_digest(text: bytes) -> str:
    """Comments and layout do not count."""
    with suppress(SyntaxError, ValueError):  # Of a module that is imported only in a function.
        text = ast.unparse(ast.parse(text)).encode()
    return hashlib.sha256(text).hexdigest()


def read_sources(modules: Iterable[str]) -> dict[str, SourceFile]:
    """Those that are the user's, and all that they reach in turn. Nothing is imported."""
    importlib.invalidate_caches()
    sources: dict[str, SourceFile] = {}
    seen: set[str] = set()

    def visit(name: str) -> None:
        if name in seen:
            return
        seen.add(name)
        if path := _users_file(name):
            text = path.read_bytes()
            package = name if path.name == "__init__.py" else name.rpartition(".")[0]
            imports = _imports_in(text, package)
            for imported in imports:
                visit(imported)
            sources[name] = SourceFile(path, text, imports)

    for module in modules:
        for name in _with_packages(module):
            visit(name)
    return sources


class _Loader(SourceFileLoader):
    """Compiles a given text, and so also passes by Python's bytecode cache, which can be stale."""

    def __init__(self, name: str, path: str, text: bytes) -> None:
        super().__init__(name, path)
        self.text = text

    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(self.text, self.path)


@dataclass(frozen=True, eq=False)
class _Finder:
    """Gives Python's import system a `_Loader` for each of the user's modules."""

    sources: Mapping[str, SourceFile]

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self.sources:
            return None
        # A module may look for files beside its own, and each node has those at its own path.
        here = PathFinder.find_spec(name, path)
        origin = (here and here.origin) or str(self.sources[name].path)
        loader = _Loader(name, origin, self.sources[name].text)
        return importlib.util.spec_from_file_location(name, origin, loader=loader)


def _is_current(module: ModuleType, source: SourceFile) -> bool:
    if isinstance(loader := module.__spec__ and module.__spec__.loader, _Loader):
        return loader.text == source.text
    import psutil

    # The program imported it by itself, at some time since it started.
    with suppress(OSError):
        if source.path.samefile(getattr(module, "__file__", None) or ""):
            return source.path.stat().st_ctime < psutil.Process().create_time()
    return False


def _make_importable(entry: str) -> str:
    """Put an entry's folder first on the path, and give its module's name."""
    path = Path(entry).absolute()
    folder, module = (path.parent, path.stem) if entry.endswith(".py") else (Path.cwd(), entry)
    sys.path[:] = [str(folder), *(other for other in sys.path if other != str(folder))]
    return module


@contextmanager
def import_errors(name: str) -> Iterator[None]:
    try:
        yield
    except PlaitError:
        raise
    except Exception as error:
        last = traceback.extract_tb(error.__traceback__)[-1]
        own = last.filename.startswith("<") or last.filename == __file__
        raise InputError(
            f"cannot import {name}: {type(error).__name__}: {error}",
            place="imports",
            hint="" if own else f"at {last.filename}:{last.lineno}",
        ) from error


def _users_file(module: str) -> Path | None:
    top, *inner = module.split(".")
    if top in ("", "plait", "__main__", *sys.builtin_module_names):
        return None
    if (getattr(sys.modules.get(top), "__file__", None) or "").startswith(LIBRARIES):
        return None
    spec = PathFinder.find_spec(top)
    with suppress(ValueError):  # A module that a program made up has no spec.
        spec = spec or importlib.util.find_spec(top)  # An editable install is not on the path.
    if not spec:
        return None
    files = [Path(spec.origin)] if spec.origin and not inner else []
    for stem in (Path(folder, *inner) for folder in spec.submodule_search_locations or ()):
        files += [stem / "__init__.py", stem.with_suffix(".py")] if inner else []
    found = next((file for file in files if file.suffix == ".py" and file.is_file()), None)
    return found.resolve() if found and not str(found).startswith(LIBRARIES) else None


@lru_cache(maxsize=1024)  # Each trial of a sweep reads the same files.
def _imports_in(text: bytes, package: str) -> tuple[str, ...]:
    names: list[str] = []
    with suppress(SyntaxError, ValueError):  # Importing it will say where.
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                with suppress(ImportError):  # Likewise.
                    parent = "." * node.level + (node.module or "")
                    parent = importlib.util.resolve_name(parent, package)
                    names += [f"{parent}.{alias.name}" for alias in node.names]
    return tuple(dict.fromkeys(name for full in names for name in _with_packages(full)))


def _with_packages(module: str) -> Iterator[str]:
    parts = module.split(".")
    return (".".join(parts[: n + 1]) for n in range(len(parts)))
