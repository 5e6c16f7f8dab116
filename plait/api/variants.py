"""What a pipeline declares to change with the kind of its model or its data."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from omegaconf import DictConfig, OmegaConf, open_dict

from plait.api.choices import leaves
from plait.pipelines.data.task import all_tasks
from plait.pipelines.planning.code.modules import import_modules

VARIANTS = ("with_source", "with_labels", "from_scratch")


def apply_variant(config: DictConfig, variant: str, typed: set[str]) -> None:
    """Merge its `steps`, but for what the command line sets and the steps that are left out."""
    raw: Any = OmegaConf.to_container(config)
    changes = {
        key: value
        for key, value in leaves((raw.get(variant) or {}).get("steps", {}), "steps.")
        if key not in typed and raw["steps"].get(key.split(".")[1], {}) is not None
    }
    with open_dict(config):
        for key, value in changes.items():
            OmegaConf.update(config, key, value, merge=False, force_add=True)


def needs_head(config: DictConfig) -> bool:
    """Whether the `data` section names a task that has a head, or a column that only such read."""
    data = config.get("data")
    if not isinstance(data, DictConfig):
        return False
    if (name := data.get("task")) is not None:
        if str(name) not in all_tasks():
            import_named(config)
        return bool((task := all_tasks().get(str(name))) and task.head)
    roles = {role for task in all_tasks().values() if task.head for role in task.answers}
    mix = data.get("mix")
    sources = [data, *(mix.values() if isinstance(mix, Mapping) else ())]
    keyed = (source for source in sources if isinstance(source, Mapping))
    return any(source.get(role) is not None for source in keyed for role in roles)


def import_named(config: DictConfig) -> None:
    if OmegaConf.is_list(config.get("imports")):
        import_modules(map(str, config.imports))
