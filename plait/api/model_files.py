"""A model's YAML file by itself: named by its path, or composed without the rest of a manifest."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

from hydra.core.object_type import ObjectType
from omegaconf import DictConfig, OmegaConf

from plait.api.yaml_files import UserFiles, load_yaml, read_yaml_text
from plait.errors import InputError, suggest
from plait.pipelines.models.templates import OWN_MODELS, PACKAGED_MODELS

SUFFIXES = (".yaml", ".yml")


def model_file(option: str) -> Path | None:
    """The file that `model=OPTION` means, if that is a path."""
    path = Path(option).expanduser()
    return path if path.suffix in SUFFIXES and path.is_file() else None


class ModelFiles(UserFiles):
    """Hydra's source for `model=PATH.yaml`."""

    @staticmethod
    def scheme() -> str:
        return "plait-model"

    def file_of(self, config_path: str) -> Path:
        return Path(config_path.removeprefix("model/")).expanduser()

    def is_config(self, config_path: str) -> bool:
        group, _, option = config_path.partition("/")
        return group == "model" and bool(model_file(option))

    def is_group(self, config_path: str) -> bool:
        return not config_path

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        return []


def named_model(name: str) -> Path | None:
    """The file that `model=NAME` means: the user's, or else Plait's."""
    paths = (folder / f"{name}.yaml" for folder in (OWN_MODELS, PACKAGED_MODELS))
    return next((path for path in paths if path.is_file()), None)


def compose_model(
    text: str, path: Path, manifest: Mapping[str, Any]
) -> tuple[dict[str, Any], list[str]]:
    """The `model` section that a file gives, and the texts that it inherits, the oldest first.

    It takes a fraction of Hydra's time. `manifest` is what `${...}` can refer to.
    """
    texts, (model, *changes) = zip(*_layers(text, path, ()), strict=True)
    if changes:
        try:
            model = OmegaConf.unsafe_merge(model, *changes)
        except TypeError as error:
            raise InputError(
                f"does not merge with its template: {error}", place=str(path)
            ) from None
    if any("${" in each for each in texts):
        model = OmegaConf.create({**manifest, "model": model}).model
    plain = OmegaConf.to_container(model, resolve=True, throw_on_missing=True)
    return cast(dict[str, Any], plain), list(texts[:-1])


def _layers(text: str, path: Path, heirs: Sequence[Path]) -> list[tuple[str, DictConfig]]:
    config = load_yaml(text, path)
    if not isinstance(config, DictConfig):
        raise InputError("should hold a mapping", place=str(path))
    defaults = config.pop("defaults", None) or []
    if not (defaults == [] or OmegaConf.is_list(defaults)) or "_self_" in [*defaults][:-1]:
        raise InputError("defaults should list templates, and then _self_", place=str(path))
    layers = []
    for name in (str(name) for name in defaults if name != "_self_"):
        if not (parent := named_model(name.removeprefix("/model/").removesuffix(".yaml"))):
            known = (file.stem for f in (OWN_MODELS, PACKAGED_MODELS) for file in f.glob("*.yaml"))
            raise InputError(
                f"there is no model {name!r}", place=str(path), hint=suggest(name, known)
            )
        if parent in heirs:
            raise InputError("inherits from itself", place=str(parent))
        layers += _layers(read_yaml_text(parent), parent, [*heirs, parent])
    return [*layers, (text, config)]
