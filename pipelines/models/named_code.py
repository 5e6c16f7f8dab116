"""Which `_target_` a model may call: only what the user has named, in a manifest or as an import.

A stored model may be anyone's, and its `_target_` could be any function. So finding one imports no
new package, and naming a module opens up only the classes that a network is built of.
"""

from __future__ import annotations

import dataclasses
import sys
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import reduce
from typing import Any, Protocol, TypeAlias

from plait.errors import InputError
from plait.ops.registry import registry_of
from plait.pipelines.artifacts import digest_json

TARGET = "_target_"
_DIGITS = 16


class SourceText(Protocol):
    """One of the user's files, as a launch holds it."""

    @property
    def digest(self) -> str: ...
    @property
    def imports(self) -> tuple[str, ...]: ...


Reach: TypeAlias = Callable[[], Sequence[SourceText]]
"""Gives the user's files that a name leads to. A library's name leads to none."""

_NAMED: dict[str, Reach] = {}


def allow(name: str, reach: Reach) -> None:
    """The user has named this module, class or function, and it has been imported."""
    registry_of("named", _NAMED, name)[name] = reach


def mappings_in(config: object) -> Iterator[Mapping[Any, Any]]:
    if isinstance(config, Mapping):
        yield config
        config = list(config.values())
    for part in config if isinstance(config, list | tuple) else ():
        yield from mappings_in(part)


def targets_in(config: object) -> list[str]:
    return list(dict.fromkeys(str(m[TARGET]) for m in mappings_in(config) if TARGET in m))


def find_target(target: str) -> Any:
    package, *path = target.split(".")
    if package not in _named() and not target.startswith("torch.nn."):
        raise InputError(
            f"needs {target}, and {package!r} has not been named",
            hint=f"if you trust the model, add --imports {_module_of(target)}, or list that under "
            "`imports`",
        )
    import torch

    try:
        found = reduce(getattr, path, sys.modules[package])
    except (AttributeError, KeyError):
        hint = f"is the file that has it among your imports, as in --imports {_module_of(target)}?"
        raise InputError(f"needs {target}, which is not there", hint=hint) from None
    if target in _named() or (isinstance(found, type) and _is_part(found, torch.nn.Module)):
        return found
    raise InputError(
        f"would call {target}, which is not an nn.Module of a module that you have named",
        hint=f"if you trust it with the model's arguments, name it in full: --imports {target}",
    )


def source_digest(targets: Iterable[str]) -> str:
    """Of the user's files behind these targets. Comments and layout do not count."""
    return digest_json(sorted({file.digest for file in _files(targets)}))[:_DIGITS]


def packages_used(targets: Sequence[str]) -> list[str]:
    """The top-level names that the targets, and the user's files behind them, import."""
    imported = (name for file in _files(targets) for name in file.imports)
    packages = {name.partition(".")[0] for name in (*targets, *imported)}
    return sorted(packages - sys.stdlib_module_names - {"plait"})


def _named() -> Mapping[str, Reach]:
    return ChainMap(registry_of("named", _NAMED), _NAMED)


def _files(targets: Iterable[str]) -> Iterator[SourceText]:
    for name in targets:
        while name and name not in _named():
            name = name.rpartition(".")[0]
        yield from _named()[name]() if name else ()


def _module_of(target: str) -> str:
    return target.rpartition(".")[0] or target


def _is_part(cls: type, module: type) -> bool:
    """Whether it is a network, or the settings of one. Its own home counts, not the path to it."""
    home = cls.__module__
    if home.startswith("torch."):
        return home.startswith("torch.nn.modules.") and issubclass(cls, module)
    if home.partition(".")[0] not in _named():
        return False
    own_settings = dataclasses.is_dataclass(cls) and any(_files([home]))
    config = getattr(sys.modules.get("transformers"), "PreTrainedConfig", ())
    return own_settings or issubclass(cls, (module, config))
