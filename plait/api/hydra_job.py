"""A Hydra job's output folder, laid out as Hydra does it, but private and without credentials."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import Any

import yaml
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import configure_log
from omegaconf import Container, DictConfig, OmegaConf, open_dict, read_write

from plait.credentials import scrub
from plait.pipelines.files import write_text
from plait.pipelines.store.home import private_folder


class _Dumper(getattr(yaml, "CSafeDumper", yaml.SafeDumper)):  # type: ignore[misc]
    """Ten times as quick as OmegaConf's. It too quotes a string such as 1e-4."""


_Dumper.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?[\d_.]+[eE]"), None)
_Dumper.add_multi_representer(PurePath, lambda dumper, path: dumper.represent_str(str(path)))


@contextmanager
def hydra_config(config: DictConfig) -> Iterator[None]:
    """Inside, `${hydra:...}` is answered from `config`."""
    before = HydraConfig.instance().cfg
    HydraConfig.instance().set_config(config)
    try:
        yield
    finally:
        HydraConfig.instance().cfg = before


@contextmanager
def current_job(config: DictConfig) -> Iterator[None]:
    """As `hydra_config`, with the job's output folder chosen."""
    hydra = config.hydra
    with hydra_config(config), read_write(hydra):
        parts = (hydra.sweep.dir, hydra.sweep.subdir) if _in_sweep(config) else (hydra.run.dir,)
        hydra.runtime.output_dir = str(Path(*map(str, parts)).absolute())
    with hydra_config(config):
        yield


def without_hydra(config: DictConfig) -> DictConfig:
    with open_dict(manifest := copy.deepcopy(config)):
        del manifest["hydra"]
    return manifest


def as_written(config: DictConfig) -> dict[str, Any]:
    """The manifest as plain values, with its references unresolved."""
    return {key: value for key, value in _plain(config).items() if key != "hydra"}


def typed_overrides(config: DictConfig) -> list[str]:
    """Reading their list would resolve a `${seed}` in one, before a sweep has set it."""
    return list(_plain(config.hydra.overrides.task))


def open_output(config: DictConfig) -> Path:
    hydra = config.hydra
    folder = Path(hydra.runtime.output_dir)
    if not _in_sweep(config):  # The sweep's own folder says who may see its trials.
        private_folder(folder, "hydra.run.dir")
    folder.mkdir(parents=True, exist_ok=True)
    configure_log(hydra.job_logging, hydra.verbose)
    if hydra.output_subdir is not None:
        saved = folder / hydra.output_subdir
        manifest = _plain(config)
        _save({"hydra": manifest.pop("hydra")}, saved / "hydra.yaml")
        _save(manifest, saved / "config.yaml")
        _save(typed_overrides(config), saved / "overrides.yaml")
    return folder


def save_scrubbed(config: Container, path: Path) -> None:
    _save(_plain(config), path)


def _plain(config: Container) -> Any:
    return OmegaConf.to_container(config, enum_to_str=True)


def _save(values: object, path: Path) -> None:
    write_text(path, yaml.dump(scrub(values), Dumper=_Dumper, allow_unicode=True, sort_keys=False))


def _in_sweep(config: DictConfig) -> bool:
    return not OmegaConf.is_missing(config.hydra.job, "num")
