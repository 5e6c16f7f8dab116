"""Makes a logged manifest the root config, so that overrides apply to it as to any other."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf

from plait.api.choices import packaged_file
from plait.api.composition import ROOT_CONFIG, App
from plait.api.yaml_files import read_yaml_text
from plait.credentials import HIDDEN
from plait.errors import InputError
from plait.pipelines.planning.plan import Plan
from plait.pipelines.store.run_checkpoints import split_reference
from plait.services.launcher import Launcher
from plait.services.runs import RunFinder
from plait.services.tracking.history import LoggedRun
from plait.services.tracking.provenance import Provenance, contents_now, leaves

_WHOLE_MANIFESTS = ("experiment", "pipeline")


@dataclass(frozen=True)
class Origin:
    """What `--from` names: a run, perhaps at a checkpoint, or else a file."""

    manifest: dict[str, Any]
    run: LoggedRun | None = None
    checkpoint: str = ""

    @property
    def reference(self) -> str | None:
        """Means the same run on every machine."""
        at = f"@{self.checkpoint}" if self.checkpoint else ""
        return f"{self.run.run.info.run_id}{at}" if self.run else None

    @property
    def hidden(self) -> Sequence[str]:
        """The keys whose credentials the manifest leaves out."""
        if self.run:
            return self.run.provenance.hidden
        return [key for key, value in leaves(self.manifest) if HIDDEN in value]

    def changes(self, plans: Sequence[Plan]) -> list[str]:
        """Since its run, in what a manifest does not pin: code, versions and the data."""
        if not self.run:
            return []
        launcher = Launcher.here()
        now = (Provenance.of(plan, launcher, contents_now(plan)) for plan in plans)
        found = (change for later in now for change in self.run.provenance.changes_to(later))
        return list(dict.fromkeys(found)) or ["the code, versions and data are the same"]


def adopt(app: App, reference: str, overrides: Sequence[str]) -> Origin:
    """From now on `app` composes from that manifest. It reads no packaged default.

    With `RUN@400`, training goes on from that checkpoint.
    """
    given = dict(override.lstrip("+").partition("=")[::2] for override in overrides)
    if reference.endswith((".yaml", ".yml")):
        origin = Origin(_read_manifest(Path(reference)))
    else:
        reference, which = split_reference(reference)
        typed = {key: value.strip("'\"") for key, value in given.items() if value != "null"}
        run = RunFinder(typed.get("store"), typed.get("tracking.uri")).logged(reference)
        origin = Origin(run.manifest, run, which)
    groups = [key for key in given if key in app.hydra.config_loader.list_groups("")]
    for group in set(groups).intersection(_WHOLE_MANIFESTS):
        raise InputError("would replace the run's manifest", place=group, hint="leave out --from")
    _require_credentials(origin.hidden, [*given, "tracking"])

    # Choosing from a group, as in backend=xla, replaces that whole section.
    manifest = {key: value for key, value in origin.manifest.items() if key not in groups}
    # The new run is logged where the old one was found, and is registered only if that is asked.
    run_id = origin.run.run.info.run_id if origin.run else None
    own = {"uri": None, "register_as": None, "relaunch_of": run_id}
    manifest["tracking"] = {**manifest.get("tracking", {}), **own}
    if origin.checkpoint:
        manifest["checkpoint"] = {**manifest.get("checkpoint", {}), "resume": origin.reference}
    quiet = [{f"override hydra/{name}_logging": "none"} for name in ("job", "hydra")]
    manifest["defaults"] = ["_self_", *({group: None} for group in groups), *quiet]
    manifest["hydra"] = packaged_file(ROOT_CONFIG)["hydra"]
    app.config_name = f"run-{run_id}"
    ConfigStore.instance().store(app.config_name, manifest)
    return origin


def _read_manifest(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise InputError(f"there is no file {path}", place="--from")
    manifest: Any = OmegaConf.to_container(OmegaConf.create(read_yaml_text(path)))
    if not isinstance(manifest, dict) or "defaults" in manifest or "steps" not in manifest:
        hint = f"if it is an experiment, leave out --from: plait run {path}"
        raise InputError("is not a whole manifest, as a run logs it", place=str(path), hint=hint)
    return manifest


def _require_credentials(hidden: Sequence[str], given: Sequence[str]) -> None:
    missing = [key for key in hidden if not any(f"{key}.".startswith(f"{g}.") for g in given)]
    if missing:
        raise InputError(
            "held a credential, which was not logged",
            place=", ".join(missing),
            hint=f"give it again, as in '{missing[0]}=${{oc.env:NAME}}'",
        )
