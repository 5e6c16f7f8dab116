"""A group's option that was chosen on the command line, beside a packaged experiment.

Hydra merges the experiment last. That suits a packaged template or optimizer, whose values are
only defaults, but it would change a file of the user's, or a published architecture, into another.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from plait.api.model_files import model_file
from plait.api.yaml_files import read_yaml_text
from plait.pipelines.models.templates import parsed

_GROUPS = ("data", "tokenizer", "model", "optimizer")


def overridden_keys(overrides: Sequence[str]) -> set[str]:
    """The keys and groups that the command line sets."""
    return {override.lstrip("+~").partition("=")[0] for override in overrides}


def restore_choices(config: DictConfig, overrides: Sequence[str]) -> None:
    """Give back to each chosen option the values that its own file states.

    The command line's values stay, and so do the experiment's references to other sections, such
    as the size of the data's images.
    """
    given = overridden_keys(overrides)
    if not (experiment := choice_of("experiment")) or _users_file("experiment", experiment):
        return
    for group in given.intersection(_GROUPS):
        _restore(config.get(group), stated_by(group), group, given)


def _restore(section: Any, stated: Mapping[Any, Any], place: str, typed: set[str]) -> None:
    """Level by level, since a name may be a number or have a dot in it, as those of weights do."""
    composed = OmegaConf.to_container(section) if isinstance(section, DictConfig) else None
    for name, now in composed.items() if isinstance(composed, dict) else ():
        value, key = stated.get(name, "???"), f"{place}.{name!s}"
        if value == "???" or key in typed:
            continue
        if isinstance(value, Mapping) and isinstance(now, dict):
            _restore(section[name], value, key, typed)
        elif not (isinstance(value, Mapping) or isinstance(now, dict) or "${" in str(now)):
            section[name] = value


def choice_of(group: str) -> str | None:
    return HydraConfig.get().runtime.choices.get(group)


def stated_by(group: str) -> Any:
    """What the chosen file itself says, if it is the user's or gives a template its sizes."""
    if not (option := choice_of(group)):
        return {}
    if path := _users_file(group, option):
        return parsed(read_yaml_text(path))
    packaged = packaged_file(f"model/{option}") if group == "model" else {}
    return packaged if "defaults" in packaged else {}


def stated_in_experiment(section: str, option: str | None = None) -> dict[str, Any]:
    """What the user's own experiment says of a section, or any of theirs that it extends."""
    if not (
        (option := option or choice_of("experiment"))
        and (path := _users_file("experiment", option))
    ):
        return {}
    own, stated = parsed(read_yaml_text(path)), dict[str, Any]()
    for parent in own.get("defaults", ()):
        stated |= stated_in_experiment(section, parent) if isinstance(parent, str) else {}
    return stated | (own.get(section) or {})


def packaged_file(name: str) -> dict[str, Any]:
    """What it says, if Plait has such a file."""
    file = files("plait.conf") / f"{name}.yaml"
    return parsed(file.read_text("utf-8")) if file.is_file() else {}


def _users_file(group: str, option: str) -> Path | None:
    if group == "model" and (path := model_file(option)):
        return path
    sources = HydraConfig.get().runtime.config_sources
    name = f"{option.removesuffix('.yaml')}.yaml"
    paths = (Path(source.path, group, name) for source in sources if source.provider == "user")
    return next((path for path in paths if path.is_file()), None)


def leaves(section: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """By dotted key. A mapping with a name that such a key cannot hold is a leaf itself."""
    for name, value in section.items():
        if isinstance(value, Mapping) and all(isinstance(n, str) and "." not in n for n in value):
            yield from leaves(value, f"{prefix}{name}.")
        elif value != "???":
            yield f"{prefix}{name}", value
