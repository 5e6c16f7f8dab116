"""What a run says about how it came to be: its settings, code and versions."""

from __future__ import annotations

import json
import platform
import shlex
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from plait.pipelines.keys import plait_digest, version_of
from plait.pipelines.plan import Plan

_DISTRIBUTIONS = ("plait", "torch", "jax", "mlx", "numpy", "ray", "mlflow", "tokenizers")
# A model's structure has hundreds of leaves, and is in the logged manifest.
_STRUCTURE = ("graph", "definitions", "inputs", "outputs", "tie")


def params(plan: Plan) -> dict[str, str]:
    """The settings that people compare, under the names that override them."""
    source = plan.source
    left_out = {"name", "steps", "tracking", "cluster", "store", "objective"}
    settings = {key: value for key, value in source.values.items() if key not in left_out}
    if isinstance(train := settings.get("train"), dict):  # It repeats two other sections.
        settings["train"] = {k: v for k, v in train.items() if v != settings.get(k)}
    settings["steps"] = {
        name: {key: spec.get(key) for key in ("config", "backend")}
        | ({} if name in source.bases else {"base": spec.get("base")})
        for name, spec in source.values["steps"].items()
        if spec
    }
    return dict(_leaves(settings, ""))


def tags(plan: Plan, overrides: Sequence[str]) -> dict[str, str]:
    versions = {f"version.{name}": version_of(name) for name in _DISTRIBUTIONS}
    found = {
        **versions,
        "version.python": platform.python_version(),
        "plait.code": plait_digest()[:16],
        "plait.overrides": shlex.join(overrides),
        "mlflow.source.name": "plait run",
        "mlflow.source.type": "LOCAL",
    }
    if commit := _git("rev-parse", "HEAD"):
        found["mlflow.source.git.commit"] = commit
        found["mlflow.source.git.dirty"] = str(bool(_git("status", "--porcelain", "-uno"))).lower()
    return {name: value for name, value in found.items() if value}


def _leaves(data: Any, path: str) -> Iterator[tuple[str, str]]:
    if isinstance(data, Mapping):
        for key, value in data.items():
            if not (key in _STRUCTURE and "graph" in data):
                yield from _leaves(value, f"{path}.{key}" if path else str(key))
    elif data is not None and data != []:
        yield path, data if isinstance(data, str) else json.dumps(data, default=str)


def _git(*arguments: str) -> str:
    """Empty outside a repository, or without git."""
    try:
        done = subprocess.run(["git", *arguments], capture_output=True, text=True, timeout=10)
    except (FileNotFoundError, subprocess.TimeoutExpired):
        return ""
    return done.stdout.strip() if done.returncode == 0 else ""
