"""Hydra's config for each job of a sweep. Jobs that differ only in their seed are composed once."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence

from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.types import RunMode
from omegaconf import DictConfig, read_write

from plait.api.hydra_internals import BasicSweeper, get_overrides_dirname
from plait.api.hydra_job import as_written, hydra_config, typed_overrides
from plait.api.hydra_settings import refuse_unsupported

_SEED = re.compile(r"seed=(0|[1-9][0-9]*)")
_SAME_FOR_EACH_SEED = re.compile(
    r"\$\{(?![^}]*(seed|\$))(oc\.|now:|hydra:runtime\.choices|[\w.]+})"
)


class Grid:
    """Every combination of a sweep's values."""

    def __init__(self, sweep: DictConfig, loader: ConfigLoader) -> None:
        self.sweep, self._parser = sweep, OverridesParser.create(loader)
        written = [f"{key}={value}" for key, value in (sweep.hydra.sweeper.params or {}).items()]
        axes = self._parser.parse_overrides([*written, *typed_overrides(sweep)])
        (self._points,) = BasicSweeper.split_arguments(axes, max_batch_size=None)
        with hydra_config(sweep):
            self.folder = str(sweep.hydra.sweep.dir)
        self._parsed: dict[str, Override] = {}
        self._configs: list[DictConfig] = []
        composed: dict[tuple[str, ...], DictConfig] = {}
        for point in self._points:
            but_for_seed = tuple("" if _SEED.fullmatch(line) else line for line in point)
            if (config := composed.get(but_for_seed)) is None:
                config = loader.load_sweep_config(sweep, point)
                refuse_unsupported(config.hydra)
                if _seeds_in(point) == [config.get("seed")]:  # And so it names no config group.
                    composed[but_for_seed] = config
            self._configs.append(config)

    def __iter__(self) -> Iterator[DictConfig]:
        """Those of one setting are one object, so each holds only until the next is asked for."""
        for number, (point, config) in enumerate(zip(self._points, self._configs, strict=True)):
            with read_write(hydra := config.hydra):
                hydra.mode, hydra.job.id, hydra.job.num = RunMode.MULTIRUN, number, number
                if _seeds_in(point) != _seeds_in(typed_overrides(config)):
                    self._reseed(config, point)
            yield config

    def _reseed(self, config: DictConfig, point: Sequence[str]) -> None:
        (config.seed,) = _seeds_in(point)
        seed = f"seed={config.seed}"
        lines = [seed if _SEED.fullmatch(line) else line for line in typed_overrides(config)]
        for line in (line for line in lines if line not in self._parsed):
            self._parsed[line] = self._parser.parse_override(line)
        style, parsed = config.hydra.job.config.override_dirname, map(self._parsed.get, lines)
        config.hydra.overrides.task = lines
        config.hydra.job.override_dirname = get_overrides_dirname(
            list(filter(None, parsed)), style.exclude_keys, style.item_sep, style.kv_sep
        )


def resolves_alike(config: DictConfig) -> bool:
    """Whether nothing in it refers to the seed or to the job, or has a resolver of the user's."""
    text = json.dumps(as_written(config), default=str)
    return text.count("${") == len(_SAME_FOR_EACH_SEED.findall(text))


def _seeds_in(overrides: Sequence[str]) -> list[int]:
    return [int(found[1]) for override in overrides if (found := _SEED.fullmatch(override))]
