"""Finds what the harness will read for some tasks, so that it can be checked, keyed and sent."""

from __future__ import annotations

import glob
import json
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from importlib import metadata
from pathlib import Path
from typing import Any

import yaml

from plait.errors import InputError, located, suggest
from plait.pipelines.data import hub
from plait.pipelines.store.digests import remembered

_FILE_FORMATS = ("json", "csv", "parquet", "arrow", "text", "xml", "webdataset")


def harness_version() -> str:
    try:
        return metadata.version("lm_eval")
    except metadata.PackageNotFoundError:
        hint = "install Plait with its extra, as in pip install '.[harness]'"
        raise InputError("lm-evaluation-harness is not installed", hint=hint) from None


class TaskFiles:
    """Follows tasks, groups and tags to their YAML, their Python modules and their data."""

    def __init__(self, tasks: Sequence[str], include: Path | None) -> None:
        self.files: dict[Path, None] = {}
        """The user's own, in the order in which they were met."""
        self.hub_data: dict[tuple[str, str], None] = {}
        """Each data set's name and revision."""
        self.has_built_in = False
        self.has_unknown_data = False
        """Whether a task fetches its rows by code or from a URL, so that no key can hold them."""
        self._include, self._seen = include, set[str]()
        for task in tasks:
            self._follow(task)

    def _follow(self, name: str) -> None:
        if name in self._seen:
            return
        self._seen.add(name)
        is_own = name in self._own or Path(name).expanduser().is_file()
        if not is_own and name.endswith((".yaml", ".yml")):
            raise hub.no_such_path(name)
        if not is_own and name not in self._built_in:
            hint = suggest(name, [*self._own, *self._built_in])
            raise InputError(f"the harness has no task {name!r}", hint=hint)
        self.has_built_in |= not is_own
        found = self._own.get(name, name) if is_own else self._built_in[name]
        if isinstance(found, list):  # A tag.
            for member in found:
                self._follow(member)
            return
        with located(found):
            config, files = _read(Path(found).expanduser())
            self.files |= dict.fromkeys(files if is_own else ())
            self._follow_config(config)

    def _follow_config(self, config: Mapping[str, Any]) -> None:
        self.has_unknown_data |= "class" in config or "custom_dataset" in config
        if source := config.get("dataset_path"):
            self._follow_data(str(source), config.get("dataset_kwargs") or {})
        for member in config["task"] if isinstance(config.get("task"), list) else ():
            if isinstance(member, str):
                self._follow(member)
                continue
            self._follow_config(member)
            if isinstance(member.get("task"), str) and "dataset_path" not in member:
                self._follow(member["task"])

    def _follow_data(self, source: str, options: Mapping[str, Any]) -> None:
        if source in _FILE_FORMATS:
            folder, patterns = (
                options.get("data_dir") or "",
                _texts(options.get("data_files", "**")),
            )
        elif Path(source).exists():
            folder, patterns = source, iter(["**"])
        else:
            self.hub_data[source, options.get("revision") or "main"] = None
            return
        for pattern in patterns:
            if "://" in pattern:
                self.has_unknown_data = True
                continue
            path = Path(folder, pattern)
            found = [path] if path.is_file() else map(Path, glob.glob(str(path), recursive=True))
            if not (files := sorted(filter(Path.is_file, found))):
                raise hub.no_such_path(str(path))
            self.files |= dict.fromkeys(files)

    @cached_property
    def _own(self) -> dict[str, Any]:
        """The file of each task and group in the user's folder, and the tasks of each tag."""
        if self._include and not self._include.is_dir():
            raise hub.no_such_path(str(self._include))
        index: dict[str, Any] = {}
        for file in sorted(self._include.rglob("*.yaml")) if self._include else ():
            with located(str(file)):
                config, _ = _read(file)
            if isinstance(name := config.get("group", config.get("task")), str):
                index.setdefault(name, str(file))
                for tag in _texts(config.get("tag", [])):
                    index.setdefault(tag, []).append(name)
        return index

    @cached_property
    def _built_in(self) -> dict[str, Any]:
        """Remembered, since the harness reads over ten thousand files to tell."""
        root = Path(str(metadata.distribution("lm_eval").locate_file("lm_eval")))

        def index() -> str:
            from lm_eval.tasks import TaskManager

            entries = TaskManager().task_index.items()
            return json.dumps({n: str(e.yaml_path or "") or sorted(e.tags) for n, e in entries})

        question = ["lm-eval tasks", harness_version(), str(root)]
        return dict(json.loads(remembered(question, [root / "__init__.py"], index)))


def _read(file: Path, within: Sequence[Path] = ()) -> tuple[dict[str, Any], list[Path]]:
    """A task's settings with those that it includes, and the files that they come from."""
    if file.resolve() in within:
        raise InputError(f"{file} includes itself")
    if not file.is_file():
        raise hub.no_such_path(str(file))
    files = [file]

    class Loader(yaml.SafeLoader):
        """It imports nothing."""

    def function(loader: Loader, node: yaml.Node) -> str:
        module = file.parent / f"{node.value.rpartition('.')[0].replace('.', '/')}.py"
        files.extend(sorted(module.parent.glob("*.py")) if module.is_file() else ())  # Its imports.
        return str(node.value)

    Loader.add_constructor("!function", function)
    try:
        own = yaml.load(file.read_bytes(), Loader)
    except yaml.YAMLError as error:
        raise InputError(f"is not YAML: {' '.join(str(error).split())}") from None
    if not isinstance(own, dict):
        raise InputError("is not a mapping of a task's settings")
    config: dict[str, Any] = {}
    for name in _texts(own.get("include", [])):
        included, theirs = _read(file.parent / name, [*within, file.resolve()])
        config, files = config | included, files + theirs
    return config | own, files


def _texts(value: Any) -> Iterator[str]:
    """Of a text, or of lists and mappings of them."""
    if isinstance(value, str):
        yield value
    for part in (
        value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    ):
        yield from _texts(part)
