"""What a run says about how it came to be: its settings, code, versions and data."""

from __future__ import annotations

import hashlib
import json
import os
import platform
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any

from plait.backends.selection import traits_of
from plait.credentials import redact, scrub
from plait.ops.schema import Config
from plait.pipelines.artifacts import digest_json
from plait.pipelines.data.types import Dataset
from plait.pipelines.planning.plan import Plan
from plait.pipelines.planning.versions import libraries_of, plait_digest, version_of
from plait.pipelines.reports.summary import PLUMBING
from plait.pipelines.scheduling.trial import Trial
from plait.pipelines.store import Record
from plait.pipelines.store.formats import encode
from plait.services.launcher import Launcher, current_job

MANIFEST_FILE, PROVENANCE_FILE = "manifest.yaml", "provenance.json"
CONTEXT_TAG = "mlflow.data.context"
# A model's structure has hundreds of leaves, and is in the logged manifest.
STRUCTURE = ("graph", "definitions", "inputs", "outputs", "tie")
_VARIABLE = re.compile(r"(?<!\\)\$\{oc\.env:")
_SELDOM_COMPARED = re.compile(
    r"checkpoint\.resume|data\.decimal|\w+\.revision|bench\.(split|checkpoint|workers)"
    r"|train\.(strategy|activation_checkpointing)|model\.\w+\.config\."
    r"|model\.body_outputs\.|train\.schedule\.default_warmup|tokenizer\.sample_bytes"
)


class Provenance(Config):
    """All that can make two runs of one manifest differ."""

    code: dict[str, str]
    """Digests of Plait's source and of the user's modules, and the git commit."""
    versions: dict[str, str]
    contents: dict[str, str]
    """For each setting that names a file or a hub repository, a digest of what was there."""
    hidden: tuple[str, ...] = ()
    """The keys whose credentials the logged manifest leaves out."""

    @staticmethod
    def of(plan: Plan, launcher: Launcher, contents: dict[str, str]) -> Provenance:
        sources = sorted(plan.code.sources.values(), key=lambda source: source.path)
        code = {os.path.relpath(s.path): hashlib.sha256(s.text).hexdigest()[:16] for s in sources}
        code |= {"Plait's source": plait_digest()[:16], "git commit": launcher.commit}
        written, shown = (dict(leaves(v)) for v in (plan.source.linked, scrub(plan.source.linked)))
        hidden = tuple(key for key in written if written[key] != shown[key])
        return Provenance(code=code, versions=versions(plan), contents=contents, hidden=hidden)

    def to_text(self) -> str:
        return encode(PROVENANCE_FILE, self.model_dump(mode="json"))

    def changes_to(self, later: Provenance) -> list[str]:
        found = []
        for title, before, after in (
            ("code", self.code, later.code),
            ("version", self.versions, later.versions),
            ("data", self.contents, later.contents),
        ):
            for name in (name for name in before if after.get(name, before[name]) != before[name]):
                old, new = (value[:12] or "none" for value in (before[name], after[name]))
                found.append(f"{title}: {name} was {old}, and is {new}")
        return found


def contents_read(plan: Plan, records: Mapping[str, Record]) -> dict[str, str]:
    return _contents(plan, {name: record.parts["config"] for name, record in records.items()})


def contents_now(plan: Plan) -> dict[str, str]:
    identities = {
        name: planned.step.identity({key: plan.types[s] for key, s in planned.inputs.items()})
        for name, planned in plan.steps.items()
    }
    return _contents(plan, identities)


def params(plan: Plan) -> dict[str, str]:
    """The settings that people compare, under the names that override them."""
    source = plan.source
    left_out = {"name", "steps", "tracking", "cluster", "store", "objective"}
    values = _with_references(source.values, source.linked)
    settings = {key: value for key, value in values.items() if key not in left_out}
    if isinstance(train := settings.get("train"), dict):  # It repeats two other sections.
        settings["train"] = {k: v for k, v in train.items() if v != settings.get(k)}
    settings["steps"] = {
        name: {key: spec.get(key) for key in ("config", "backend")}
        | ({} if name in source.bases else {"base": spec.get("base")})
        for name, spec in values["steps"].items()
        if spec
    }
    typed = tuple(override.lstrip("+").partition("=")[0] for override in source.overrides)
    return {
        key: value
        for key, value in leaves(scrub(settings), without=STRUCTURE)
        if any(f"{key}.".startswith(f"{given}.") for given in typed)
        or not (PLUMBING.match(key) or _SELDOM_COMPARED.match(key) or _is_formula(key, value))
    }


def tags(plan: Plan, launcher: Launcher, overrides: Sequence[str]) -> dict[str, str]:
    found = versions(plan)
    frameworks = {traits_of(planned.setting.backend).library for planned in plan.steps.values()}
    shown = {
        **{f"version.{n}": found[n] for n in ("plait", *frameworks) if n in found},
        "plait.overrides": shlex.join(overrides),
        "plait.relaunch_of": plan.manifest.tracking.relaunch_of,
        "mlflow.source.name": "plait run",
        "mlflow.source.type": "JOB" if current_job() else "LOCAL",
        "mlflow.user": launcher.user,
        "plait.job": current_job(),
        "mlflow.source.git.commit": launcher.commit,
        "mlflow.source.git.dirty": launcher.commit and str(launcher.dirty).lower(),
    }
    return {name: value for name, value in shown.items() if value}


def versions(plan: Plan) -> dict[str, str]:
    """Of what the plan's steps use, as far as it is installed."""
    names = ["plait", "ray", "mlflow", *(n for p in plan.steps.values() for n in libraries_of(p))]
    found = {"python": platform.python_version(), **{name: version_of(name) for name in names}}
    return {name: version for name, version in found.items() if version}


def dataset_inputs(trial: Trial) -> list[dict[str, Any]]:
    """For MLflow: each split that was read, with its digest. Tokens and the like are left out."""
    found = []
    for name, record in trial.records.items():
        planned, data = trial.plan.steps[name], record.type
        sources = (trial.plan.types[source] for source in planned.inputs.values())
        if not isinstance(data, Dataset) or any(isinstance(type, Dataset) for type in sources):
            continue
        for split, size in data.splits.items():
            own_file = getattr(planned.step, split, None)  # As data.validation is.
            place = redact(str(own_file or getattr(planned.step, "path", name)))
            files = [d for f, (_, d) in sorted(record.files.items()) if f.startswith(f"{split}.")]
            dataset = {
                "name": f"{PurePosixPath(place).name[-200:] or name} ({split})",
                "digest": digest_json([files or record.digest, data.labels])[:16],
                "source_type": "local",
                "source": json.dumps({"uri": place}),
                "profile": json.dumps({"num_elements" if data.document else "num_rows": size}),
            }
            found.append({"dataset": dataset, "tags": {CONTEXT_TAG: split}})
    return found


def leaves(data: Any, path: str = "", without: Sequence[str] = ()) -> Iterator[tuple[str, str]]:
    """Dotted keys and their values as text. `without` names parts of a graph to pass over."""
    if isinstance(data, Mapping):
        for key, value in data.items():
            if not (key in without and "graph" in data):
                yield from leaves(value, f"{path}.{key}" if path else str(key), without)
    elif data is not None and data != []:
        yield path, data if isinstance(data, str) else json.dumps(data, default=str)


def _with_references(value: Any, linked: Any) -> Any:
    """Where the logged manifest has `${oc.env:NAME}` for a credential, so do the params."""
    if isinstance(value, dict) and isinstance(linked, dict):
        return {key: _with_references(inner, linked.get(key)) for key, inner in value.items()}
    if isinstance(value, list) and isinstance(linked, list):
        return list(map(_with_references, value, linked))
    return linked if isinstance(linked, str) and _VARIABLE.search(linked) else value


def _is_formula(key: str, value: str) -> bool:
    """Such as `4 * $width`, which follows from other settings."""
    return key.startswith("model.") and "$" in value


def _contents(plan: Plan, identities: Mapping[str, Mapping[str, Any]]) -> dict[str, str]:
    """A step's identity has a digest in the place of each setting that names something outside."""
    found = {}
    for name, identity in identities.items():
        section = plan.source.bases.get(name, f"steps.{name}")
        for key, given in scrub(plan.steps[name].step.model_dump(mode="json")).items():
            digest = scrub(identity.get(key), key)
            if isinstance(given, str) and isinstance(digest, str) and digest != given:
                found[f"{section}.{key}"] = digest
    return found
