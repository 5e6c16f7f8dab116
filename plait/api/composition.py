"""Plait as a Hydra app: from config groups and overrides to a manifest of plain values.

It drives Hydra's own machinery rather than `@hydra.main`, which would drop the result, turn every
error into exit status 1, and let packaged files win over the user's.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.hydra import Hydra
from hydra._internal.sources_registry import SourcesRegistry
from hydra._internal.utils import create_config_search_path
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import JobRuntime, setup_globals
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from plait.api.importing import make_way_for_source
from plait.api.yaml_files import UserFiles
from plait.credentials import learn, learn_variables, redact
from plait.errors import InputError, PlaitError, suggest
from plait.pipelines.manifest import Composed, Manifest

ROOT_CONFIG = "config"
# These are in every manifest, whether or not its pipeline has a use for them.
_SECTIONS = ("data", "tokenizer", "model", "optimizer", "train", "checkpoint", "bench", "generate")
_VARIABLE = re.compile(r"\$\{oc\.env:\s*(\w+)")
_REFERENCE = re.compile(r"\$\{(?:[\w.]+:\s*)?\.*(\w+)")
_RESOLVER = re.compile(r"\$\{[^}]*:|}\s*:[^{]*}")


class App:
    def __init__(self, config_dir: str | None = None, config_name: str | None = None) -> None:
        self.config_name = config_name or ROOT_CONFIG
        version.setbase("1.3")
        setup_globals()
        JobRuntime().set("name", "plait")
        search_path = create_config_search_path("pkg://plait.conf")
        SourcesRegistry.instance().register(UserFiles)
        if config_dir and not Path(config_dir).is_dir():
            raise InputError(f"there is no folder {config_dir}", place="--config-dir")
        for folder in ("conf", config_dir):
            if folder and Path(folder).is_dir():
                search_path.prepend("user", f"{UserFiles.scheme()}://{Path(folder).absolute()}")
        self.hydra = Hydra("plait", ConfigLoaderImpl(search_path))

    def compose(self, overrides: Sequence[str]) -> Composed:
        """The manifest alone. No output folder is made."""
        with self.errors():
            config = self.hydra.compose_config(self.config_name, list(overrides), RunMode.RUN)
            config.hydra.runtime.output_dir = str(Path(config.hydra.run.dir).absolute())
            before = HydraConfig.instance().cfg
            HydraConfig.instance().set_config(config)
            try:
                with open_dict(config := config.copy()):
                    del config["hydra"]
                return resolved(config, overrides)
            finally:
                HydraConfig.instance().cfg = before

    def job(self, overrides: Sequence[str]) -> tuple[Composed, Path]:
        """The manifest, and the output folder that Hydra has made for it."""
        with self.errors():
            done = self.hydra.run(self.config_name, current_job, list(overrides))
            return done.return_value

    def jobs(self, overrides: Sequence[str]) -> tuple[list[tuple[Composed, Path]], Path]:
        """A job for each combination of a sweep's values, and the folder that holds theirs."""
        with self.errors():
            batches = self.hydra.multirun(self.config_name, current_job, list(overrides))
            done = [job for batch in batches for job in batch]
            folder = Path(done[0].hydra_cfg.hydra.sweep.dir).absolute()
            return [job.return_value for job in done], folder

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


def current_job(config: DictConfig) -> tuple[Composed, Path]:
    """Hydra's task function. It only resolves the config; running comes once all are checked."""
    hydra = HydraConfig.get()
    output = Path(hydra.runtime.output_dir)
    try:
        return resolved(config, hydra.overrides.task), output
    finally:
        # Hydra has just written the config and the overrides out as they were given.
        for file in [*output.glob(f"{hydra.output_subdir}/*"), *output.glob("../multirun.yaml")]:
            file.write_text(redact(file.read_text("utf-8")), "utf-8")


def resolved(config: DictConfig, overrides: Sequence[str]) -> Composed:
    make_way_for_source(config, overrides)
    raw: Any = OmegaConf.to_container(config)
    learn(raw)
    learn_variables(_VARIABLE.findall(json.dumps(raw, default=str)))
    used = _sections_in_use(raw)
    unused = frozenset(raw) - used
    for key in unused.difference(_SECTIONS):
        hint = suggest(key, used | set(_SECTIONS))
        if key in ("experiment", "pipeline"):
            hint = f"a file in conf/{key} must begin with the line `# @package _global_`"
        raise InputError("unknown key", place=key, hint=hint)
    for override in overrides:
        _refuse_lost(override, unused)
    values: Any = {
        key: OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
        if OmegaConf.is_config(value := config[key])
        else value
        for key in raw
        if key in used
    }
    bases = {
        name: found[1]
        for name, spec in (raw["steps"].items() if isinstance(raw.get("steps"), dict) else ())
        if isinstance(spec, dict)
        and (found := re.fullmatch(r"\$\{([\w.]+)}", str(spec.get("base"))))
    }
    return Composed(values, tuple(overrides), bases, _linked(raw, values))


def _linked(raw: Any, value: Any) -> Any:
    """What a resolver gave is pinned, since the time or the environment would give another."""
    if isinstance(raw, str) and "${" in raw and not _RESOLVER.search(raw):
        return raw
    if isinstance(value, dict):
        written = raw if isinstance(raw, dict) else {}
        return {key: _linked(written.get(key), inner) for key, inner in value.items()}
    if isinstance(value, list):
        listed = raw if isinstance(raw, list) else [None] * len(value)
        return list(map(_linked, listed, value))
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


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
