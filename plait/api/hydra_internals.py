"""All that Plait takes from Hydra's private modules, and the reason for its exact pin.

Hydra's public API composes one config. It has no way to put a user's folder before the packaged
one, to expand a sweep without launching it, or to answer Hydra's own command-line flags.
"""

from argparse import ArgumentParser
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl, get_overrides_dirname
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path, get_args_parser
from hydra.core.singleton import Singleton
from hydra.core.utils import JobRuntime
from hydra.version import VersionBase
from omegaconf.basecontainer import BaseContainer

__all__ = [
    "BasicSweeper",
    "ConfigLoaderImpl",
    "FileConfigSource",
    "Hydra",
    "create_config_search_path",
    "get_overrides_dirname",
    "hydra_globals_restored",
    "hydra_parser",
]


def hydra_parser() -> ArgumentParser:
    """The help of one of its flags is no string, and argparse cannot print it."""
    parser = get_args_parser()
    for action in parser._actions:
        if not isinstance(action.help, str):
            action.help = "install or uninstall shell completion"
    return parser


@contextmanager
def hydra_globals_restored() -> Iterator[None]:
    """The job's name, the version base and Hydra's three resolvers, all of which `App` sets."""
    singletons, resolvers = Singleton._instances, BaseContainer._resolvers
    slots: list[tuple[dict[Any, Any], object]]
    slots = [(singletons, JobRuntime), (singletons, VersionBase)]
    slots += [(resolvers, name) for name in ("now", "hydra", "python_version")]
    before = [table.pop(key, None) for table, key in slots]
    try:
        yield
    finally:
        for (table, key), value in zip(slots, before, strict=True):
            table.pop(key, None)
            if value is not None:
                table[key] = value
