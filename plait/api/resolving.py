"""From the config that Hydra has composed to a manifest of plain values."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from typing import Any

from omegaconf import DictConfig, OmegaConf

from plait.api.choices import restore_choices
from plait.api.hydra_errors import replaces_section
from plait.api.model_source import apply_source
from plait.api.only_scoring import apply_evaluate
from plait.api.overrides import PLACEMENT
from plait.api.references import learn_references, linked
from plait.api.run_references import RunReferences
from plait.api.variants import VARIANTS
from plait.credentials import learn
from plait.errors import InputError, suggest
from plait.ops.schema import validate
from plait.pipelines.models.named_code import targets_in
from plait.pipelines.planning.code.own_imports import named_by_own
from plait.pipelines.planning.manifest import Composed, Manifest, section_named

# These are in every manifest, whether or not its pipeline has a use for them.
_SECTIONS = (
    "data",
    "tokenizer",
    "encode",
    "model",
    "optimizer",
    "train",
    "checkpoint",
    "bench",
    "generate",
)
_REFERENCE = re.compile(r"\$\{(?:[\w.]+:\s*)?\.*(\w+)")


def resolved(config: DictConfig, overrides: Sequence[str], runs: RunReferences) -> Composed:
    restore_choices(config, overrides)
    runs.resolve(config, overrides)
    apply_evaluate(config, overrides)
    apply_source(config, overrides)
    raw: Any = OmegaConf.to_container(config)
    learn(raw)
    learn_references(raw, own=(*_SECTIONS, *Manifest.model_fields.keys() - {"steps"}))
    used = _sections_in_use(raw)
    unused = frozenset(raw) - used
    for key in unused.difference(_SECTIONS, VARIANTS, ["start", "examples"]):
        hint = suggest(key, used | set(_SECTIONS))
        if key in ("experiment", "pipeline"):
            hint = f"a file in conf/{key} must begin with the line `# @package _global_`"
        raise InputError("unknown key", place=key, hint=hint)
    # Checkpoints take their default milestones from `bench`, whether or not a step scores any.
    idle = frozenset(raw) - _sections_in_use(raw, but_for="${bench.milestones}")
    for override in overrides:
        _refuse_lost(override, idle)
        _refuse_unknown_step(override, raw.get("steps"))
    values: Any = {
        key: OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
        if OmegaConf.is_config(value := config[key])
        else value
        for key in raw
        if key in used
    }
    learn(values)
    _refuse_anothers_targets(values, overrides)
    bases = {
        name: section
        for name, spec in (raw["steps"].items() if isinstance(raw.get("steps"), dict) else ())
        if isinstance(spec, dict) and (section := section_named(spec.get("base")))
    }
    return Composed(values, tuple(overrides), bases, linked(raw, values))


def _refuse_anothers_targets(values: dict[str, Any], overrides: Sequence[str]) -> None:
    """A manifest that is read from MLflow may be anyone's, and a `_target_` may be any function."""
    run = isinstance(values.get("tracking"), dict) and values["tracking"].get("relaunch_of")
    if not (run and targets_in(values)):
        return
    named = {*named_by_own(run), *re.findall(r"[\w.]+", " ".join(overrides))}
    if unnamed := [name for name in validate(Manifest, values).targets if name not in named]:
        raise InputError(
            f"run {run} was not launched here, and its manifest calls {', '.join(unnamed)}",
            place="--from",
            hint=f"if you trust it, add 'imports=[{','.join([*values['imports'], *unnamed])}]'",
        )


def _sections_in_use(raw: dict[str, Any], but_for: str = "") -> set[str]:
    used: set[str] = set()
    pending = list(Manifest.model_fields)
    while pending:
        if (key := pending.pop()) in raw and key not in used:
            used.add(key)
            pending += _REFERENCE.findall(json.dumps(raw[key], default=str).replace(but_for, ""))
    return used


def _refuse_lost(override: str, unused: frozenset[str]) -> None:
    """An override that would change nothing, or would silently drop the rest of a section."""
    key = re.split(r"[=@]", override.lstrip("+"))[0]
    if key.split(".")[0] in unused:
        raise InputError(f"no step of this pipeline uses `{key.split('.')[0]}`", place=key)
    if refusal := replaces_section(key):
        raise refusal


def _refuse_unknown_step(override: str, steps: Any) -> None:
    if (found := PLACEMENT.match(override.lstrip("+"))) and isinstance(steps, dict):
        known = [name for name, step in steps.items() if step and "op" in step]
        if found[1] not in known and not isinstance(steps.get(found[1]), str):
            place = f"steps.{found[1]}"
            raise InputError("there is no such step", place=place, hint=suggest(found[1], known))
