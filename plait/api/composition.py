"""Plait as a Hydra app: from config groups and overrides to a manifest of plain values.

It drives Hydra's own machinery rather than `@hydra.main`, which would drop the result, turn every
error into exit status 1, let packaged files win over the user's, and write credentials to disk.
"""

from __future__ import annotations

import re
import shutil
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from hydra import version
from hydra.core.plugins import Plugins
from hydra.core.utils import JobRuntime, setup_globals
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from plait.api.choices import leaves, overridden_keys
from plait.api.grid import Grid, resolves_alike
from plait.api.hydra_errors import explained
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
from plait.api.model_files import ModelFiles, model_file
from plait.api.overrides import meant_key, readable, with_placements
from plait.api.resolving import resolved
from plait.api.run_references import RunReferences
from plait.api.yaml_files import UserFiles
from plait.api.yaml_lines import line_of
from plait.errors import InputError, suggest
from plait.pipelines.planning.manifest import Composed
from plait.pipelines.store.home import private_folder

ROOT_CONFIG = "config"
_GROUPS = ("experiment", "pipeline", "backend", "data", "tokenizer", "model", "optimizer")
_STRUCTURE = re.compile(r"(steps|with_source|model\.(graph|definitions|inputs|\w*outputs))\.")


class App:
    """Composes the manifests of one launch."""

    def __init__(self, config_dir: str | None = None, config_name: str | None = None) -> None:
        self.config_name = config_name or ROOT_CONFIG
        self.runs = RunReferences()
        version.setbase("1.3")
        setup_globals()
        JobRuntime().set("name", "plait")
        Plugins.instance().register(UserFiles)
        Plugins.instance().register(ModelFiles)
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
            runtime = self._config(overrides, RunMode.RUN).hydra.runtime
            chosen = self.hydra.config_loader.compute_defaults_list(
                self.config_name, list(overrides), RunMode.RUN
            )
        sources = runtime.config_sources
        folders = [Path(s.path) for s in sources if s.schema in ("file", UserFiles.scheme())]
        names = (f"{str(d.config_path).removesuffix('.yaml')}.yaml" for d in chosen.defaults)
        # Of several files of one name, Hydra reads the first.
        found = ([(f, name) for f in folders if (f / name).is_file()][:1] for name in names)
        files = [file for first in found for file in first]
        if by_path := model_file(str(runtime.choices.get("model"))):
            files.append((Path(), str(by_path)))
        return files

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
        search_path.prepend("model files", f"{ModelFiles.scheme()}://.")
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
            raise explained(error, self.hydra.config_loader, self._keys) from None
