"""Plait as a Hydra app: from config groups and overrides to a manifest of plain values.

It drives Hydra's own machinery rather than `@hydra.main`, which would drop the result, turn every
error into exit status 1, let packaged files win over the user's, and write credentials to disk.
"""

from __future__ import annotations

import json
import re
import shutil
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from hydra import version
from hydra.core.plugins import Plugins
from hydra.core.utils import JobRuntime, setup_globals
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from plait.api.choices import leaves, overridden_keys, restore_choices
from plait.api.grid import Grid, resolves_alike
from plait.api.hydra_internals import (
    ConfigLoaderImpl,
    Hydra,
    create_config_search_path,
)
from plait.api.hydra_job import (
    current_job,
    open_output,
    save_scrubbed,
    typed_overrides,
    without_hydra,
)
from plait.api.hydra_settings import refuse_overrides, refuse_unsupported
from plait.api.model_source import apply_source
from plait.api.only_scoring import apply_evaluate
from plait.api.overrides import PLACEMENT, meant_key, readable, with_placements
from plait.api.references import learn_references, linked
from plait.api.run_references import RunReferences
from plait.api.variants import VARIANTS
from plait.api.yaml_files import UserFiles
from plait.api.yaml_lines import line_of
from plait.credentials import learn
from plait.errors import InputError, PlaitError, suggest
from plait.ops.schema import validate
from plait.pipelines.models.named_code import targets_in
from plait.pipelines.planning.code.own_imports import named_by_own
from plait.pipelines.planning.manifest import Composed, Manifest, section_named
from plait.pipelines.store.home import private_folder

ROOT_CONFIG = "config"
# These are in every manifest, whether or not its pipeline has a use for them.
_SECTIONS = (
    "data",
    "tokenizer",
    "encode",
    "model",
    "optimizer",
    "train",
    "checkpoint",
    "bench",
    "generate",
)
_GROUPS = ("experiment", "pipeline", "backend", "data", "tokenizer", "model", "optimizer")
_STRUCTURE = re.compile(r"(steps|with_source|model\.(graph|definitions|inputs|\w*outputs))\.")
_REFERENCE = re.compile(r"\$\{(?:[\w.]+:\s*)?\.*(\w+)")


class App:
    """Composes the manifests of one launch."""

    def __init__(self, config_dir: str | None = None, config_name: str | None = None) -> None:
        self.config_name = config_name or ROOT_CONFIG
        self.runs = RunReferences()
        version.setbase("1.3")
        setup_globals()
        JobRuntime().set("name", "plait")
        Plugins.instance().register(UserFiles)
        if config_dir and not Path(config_dir).is_dir():
            raise InputError(f"there is no folder {config_dir}", place="--config-dir")
        self.other_folders = [Path(config_dir).absolute()] if config_dir else []
        """Of the user's config groups, besides ./conf. A later one wins."""
        self._chosen: list[str] = []
        self.hydra = self._new_hydra()

    def as_overrides(self, words: Sequence[str]) -> list[str]:
        """One for each word. A bare one is an experiment, by its name or its file."""
        is_bare = ("=" not in word and not word.startswith("~") for word in words)
        pairs = zip(words, is_bare, strict=True)
        return [self._experiment(word) if bare else readable(word) for word, bare in pairs]

    def explain_flag(self, flag: str, value: str, flags: Iterable[str]) -> InputError:
        key = meant_key(flag.removeprefix("--").replace("-", "_"), self._keys())
        if flag.removeprefix("--") in self.hydra.config_loader.list_groups(""):
            key = flag.removeprefix("--")
        hint = f"settings have no dashes: write {key}={value}" if key else suggest(flag, flags)
        return InputError("unknown option", place=flag, hint=hint)

    @contextmanager
    def lines_named(self, overrides: Sequence[str]) -> Iterator[None]:
        """An error about a key that is in a file of the user's gets that file and line."""
        try:
            yield
        except InputError as error:
            single = [o for o in overrides if "," not in o and not o.startswith("hydra.mode")]
            with suppress(InputError):
                if line := line_of(error.place, self.files(single), overridden_keys(overrides)):
                    error.place = f"{line}: {error.place}"
            raise

    def compose(self, overrides: Sequence[str]) -> Composed:
        """The manifest alone. No output folder is made."""
        with self.errors(), current_job(config := self._config(overrides, RunMode.RUN)):
            return resolved(without_hydra(config), overrides, self.runs)

    def job(self, overrides: Sequence[str]) -> tuple[Composed, Path] | None:
        """The manifest and its new output folder, or None if `hydra.mode` asks for a sweep."""
        with self.errors():
            try:
                config = self._config(overrides, RunMode.RUN)
            except HydraException:  # A run cannot take a sweep's `a=1,2`.
                if self._config(overrides, RunMode.MULTIRUN).hydra.mode is RunMode.MULTIRUN:
                    return None
                raise
            if config.hydra.mode is RunMode.MULTIRUN:
                return None
            config.hydra.mode = RunMode.RUN
            with current_job(config):
                # Resolving comes first, since that is how credentials become known.
                return self._resolved(config), open_output(config)

    def jobs(self, overrides: Sequence[str]) -> tuple[list[tuple[Composed, Path]], Path]:
        """A job for each combination of a sweep's values, and the folder that holds theirs."""
        with self.errors():
            grid = self._grid(overrides)
            folder = private_folder(Path(grid.folder).absolute(), "hydra.sweep.dir")
            jobs = [(source, open_output(config)) for source, config in self._each_job(grid)]
            save_scrubbed(grid.sweep, folder / "multirun.yaml")
            return jobs, folder

    def compose_grid(self, overrides: Sequence[str]) -> list[Composed]:
        """The manifests of a sweep alone. No output folder is made."""
        with self.errors():
            return [source for source, _ in self._each_job(self._grid(overrides))]

    def files(self, overrides: Sequence[str]) -> list[tuple[Path, str]]:
        """The user's YAML files that the manifest is composed from, each by folder and name."""
        with self.errors():
            sources = self._config(overrides, RunMode.RUN).hydra.runtime.config_sources
            chosen = self.hydra.config_loader.compute_defaults_list(
                self.config_name, list(overrides), RunMode.RUN
            )
        folders = [Path(s.path) for s in sources if s.schema in ("file", UserFiles.scheme())]
        names = (f"{str(d.config_path).removesuffix('.yaml')}.yaml" for d in chosen.defaults)
        # Of several files of one name, Hydra reads the first.
        found = ([(f, name) for f in folders if (f / name).is_file()][:1] for name in names)
        return [file for first in found for file in first]

    def _grid(self, overrides: Sequence[str]) -> Grid:
        sweep = self._config(overrides, RunMode.MULTIRUN)
        if sweep.hydra.mode is RunMode.RUN:
            raise InputError("RUN contradicts -m", place="hydra.mode", hint="leave one out")
        return Grid(sweep, self.hydra.config_loader)

    def _each_job(self, grid: Grid) -> Iterator[tuple[Composed, DictConfig]]:
        """Each is Hydra's current job until the next is asked for."""
        first_seeds: dict[int, Composed] = {}
        for config in grid:
            with current_job(config):
                if first := first_seeds.get(id(config)):
                    source = first.with_seed(config.seed, typed_overrides(config))
                else:
                    source = self._resolved(config)
                    first_seeds |= {id(config): source} if resolves_alike(config) else {}
                yield source, config

    def _resolved(self, config: DictConfig) -> Composed:
        return resolved(without_hydra(config), typed_overrides(config), self.runs)

    def _new_hydra(self) -> Hydra:
        search_path = create_config_search_path("pkg://plait.conf")
        for folder in filter(Path.is_dir, (Path("conf").absolute(), *self.other_folders)):
            search_path.prepend("user", f"{UserFiles.scheme()}://{folder}")
        return Hydra("plait", ConfigLoaderImpl(search_path))

    def _experiment(self, word: str) -> str:
        file = Path(word).expanduser()
        if file.suffix == ".yml":
            raise InputError("Hydra reads only files that end in .yaml", place=word)
        if file.suffix != ".yaml":
            if word in self.hydra.config_loader.get_group_options("experiment"):
                return readable(f"experiment={word}")
            is_key = word in self._keys() or file.exists()
            options = self.hydra.config_loader.get_group_options("experiment")
            form = f"data.path={word}" if file.exists() else f"{word}=VALUE"
            hint = f"a setting is written as {form}" if is_key else suggest(word, options)
            raise InputError(f"there is no experiment named {word!r}", hint=hint)
        if not file.is_file():
            raise InputError(f"there is no file {word}")
        # To Hydra, the file's folder becomes the group `experiment`.
        folder = Path(tempfile.mkdtemp(prefix="plait-"))
        weakref.finalize(self, shutil.rmtree, folder)
        (folder / "experiment").symlink_to(file.parent.absolute())
        self.other_folders.append(folder)
        self.hydra = self._new_hydra()
        return readable(f"experiment={file.stem}")

    def _keys(self) -> list[str]:
        """The settings of the manifest with the groups that were last chosen."""
        with suppress(HydraException, InputError):
            config = self.hydra.compose_config(self.config_name, self._chosen, RunMode.RUN)
            keys = (key for key, _ in leaves(OmegaConf.to_container(without_hydra(config))))
            return [key for key in keys if not _STRUCTURE.match(key)]
        return []

    def _config(self, overrides: Sequence[str], mode: RunMode) -> DictConfig:
        refuse_overrides(overrides)
        overrides = with_placements(overrides)
        self._chosen = [o for o in overrides if o.partition("=")[0] in _GROUPS and "," not in o]
        try:
            config = self.hydra.compose_config(self.config_name, list(overrides), mode)
        except AssertionError as error:  # OmegaConf's, as for +hydra.sweeper.params.seed=...
            cause = f"an override adds a key below a value that is no mapping ({error})"
            raise InputError(cause, hint="set that whole mapping in a YAML file") from None
        refuse_unsupported(config.hydra)
        return config

    @contextmanager
    def errors(self) -> Iterator[None]:
        """Put Hydra's and OmegaConf's complaints as Plait's."""
        try:
            yield
        except (HydraException, OmegaConfBaseException) as error:
            raise self._explained(error) from None

    def _explained(self, error: Exception) -> PlaitError:
        if isinstance(error.__cause__, PlaitError):
            return error.__cause__
        text = str(error).split("Config search path:")[0].strip()
        if found := re.search(r"Could not override '([^']+)'\.\s+To append", text):
            key, keys = found[1], _keys_beside(error.__cause__)
            hint = suggest(key.rpartition(".")[2], keys) or f"to add a new key, write +{key}=..."
            meant = meant_key(key, self._keys())
            if meant and meant.rpartition(".")[0] != key.rpartition(".")[0]:
                hint = f"did you mean {meant}?"
            return _replaces_section(key) or InputError("unknown key", place=key, hint=hint)
        if found := re.search(r"Could not find '(\w+)/([^']+)'", text):
            options = self.hydra.config_loader.get_group_options(found[1])
            hint = suggest(found[2], options) or f"choose from: {', '.join(options)}"
            return InputError(f"there is no {found[1]} named {found[2]!r}", hint=hint)
        if isinstance(error, OmegaConfBaseException):
            missing = "Missing mandatory value" in text
            cause = "a value is required" if missing else text.splitlines()[0]
            return InputError(cause, place=error.full_key or "")
        cause = f": {str(error.__cause__).splitlines()[0]}" if error.__cause__ else ""
        return InputError("\n  ".join(filter(None, text.splitlines())) + cause)


def resolved(config: DictConfig, overrides: Sequence[str], runs: RunReferences) -> Composed:
    restore_choices(config, overrides)
    runs.resolve(config, overrides)
    apply_evaluate(config, overrides)
    apply_source(config, overrides)
    raw: Any = OmegaConf.to_container(config)
    learn(raw)
    learn_references(raw, own=(*_SECTIONS, *Manifest.model_fields.keys() - {"steps"}))
    used = _sections_in_use(raw)
    unused = frozenset(raw) - used
    for key in unused.difference(_SECTIONS, VARIANTS, ["examples"]):
        hint = suggest(key, used | set(_SECTIONS))
        if key in ("experiment", "pipeline"):
            hint = f"a file in conf/{key} must begin with the line `# @package _global_`"
        raise InputError("unknown key", place=key, hint=hint)
    for override in overrides:
        _refuse_lost(override, unused)
        _refuse_unknown_step(override, raw.get("steps"))
    values: Any = {
        key: OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
        if OmegaConf.is_config(value := config[key])
        else value
        for key in raw
        if key in used
    }
    learn(values)
    _refuse_anothers_targets(values, overrides)
    bases = {
        name: section
        for name, spec in (raw["steps"].items() if isinstance(raw.get("steps"), dict) else ())
        if isinstance(spec, dict) and (section := section_named(spec.get("base")))
    }
    return Composed(values, tuple(overrides), bases, linked(raw, values))


def _refuse_anothers_targets(values: dict[str, Any], overrides: Sequence[str]) -> None:
    """A manifest that is read from MLflow may be anyone's, and a `_target_` may be any function."""
    run = isinstance(values.get("tracking"), dict) and values["tracking"].get("relaunch_of")
    if not (run and targets_in(values)):
        return
    named = {*named_by_own(run), *re.findall(r"[\w.]+", " ".join(overrides))}
    if unnamed := [name for name in validate(Manifest, values).targets if name not in named]:
        raise InputError(
            f"run {run} was not launched here, and its manifest calls {', '.join(unnamed)}",
            place="--from",
            hint=f"if you trust it, add 'imports=[{','.join([*values['imports'], *unnamed])}]'",
        )


def _sections_in_use(raw: dict[str, Any]) -> set[str]:
    used: set[str] = set()
    pending = list(Manifest.model_fields)
    while pending:
        if (key := pending.pop()) in raw and key not in used:
            used.add(key)
            pending += _REFERENCE.findall(json.dumps(raw[key], default=str))
    return used


def _refuse_lost(override: str, unused: frozenset[str]) -> None:
    """An override that would change nothing, or would silently drop the rest of a section."""
    key = re.split(r"[=@]", override.lstrip("+"))[0]
    if key.split(".")[0] in unused:
        raise InputError(f"no step of this pipeline uses `{key.split('.')[0]}`", place=key)
    if refusal := _replaces_section(key):
        raise refusal


def _refuse_unknown_step(override: str, steps: Any) -> None:
    if (found := PLACEMENT.match(override.lstrip("+"))) and isinstance(steps, dict):
        known = [name for name, step in steps.items() if step and "op" in step]
        if found[1] not in known and not isinstance(steps.get(found[1]), str):
            place = f"steps.{found[1]}"
            raise InputError("there is no such step", place=place, hint=suggest(found[1], known))


def _replaces_section(key: str) -> InputError | None:
    if found := re.match(r"steps\.([^.]+)\.base\.(.+)", key):
        hint = f"write +steps.{found[1]}.config.{found[2]}=..."
        return InputError("this would replace the step's whole base", place=key, hint=hint)
    if found := re.match(r"train\.((optimizer|checkpoint)\..+)", key):
        hint = f"set {found[1]}"
        return InputError(f"this would replace all of `{found[2]}`", place=key, hint=hint)
    return None


def _keys_beside(error: BaseException | None) -> list[str]:
    parent = getattr(error, "parent_node", None)
    return [str(key) for key in parent] if isinstance(parent, DictConfig) else []
