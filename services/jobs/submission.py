"""What a submitter tells its job, and what the job makes of it before it runs."""

from __future__ import annotations

import os
import uuid
from collections.abc import Sequence
from pathlib import Path

from pydantic import ConfigDict, ValidationError

from plait.credentials import HIDDEN, redact
from plait.errors import InputError
from plait.ops.schema import Config
from plait.pipelines.planning.plan import Plan
from plait.pipelines.planning.versions import conf_digest, plait_digest, release_of
from plait.pipelines.step import all_steps
from plait.pipelines.store import store_at
from plait.pipelines.store.home import home, writable_home
from plait.services.launcher import Launcher
from plait.services.versions import differences, requirement

FILE = ".plait-submission.json"
_HOME_ID = "home-id"


class Submission(Config):
    """The submitter's Plait and places, in a file that goes with the job."""

    model_config = ConfigDict(extra="ignore")

    launcher: Launcher
    versions: dict[str, str]
    """Plait's release, and the `version` of each built-in step that the job has."""
    source: str
    requirement: str
    home: str
    home_id: str
    """Is in a file in `home`. A job that finds it there shares that folder with the submitter."""
    variables: dict[str, str]

    @staticmethod
    def from_here(plans: Sequence[Plan] = ()) -> Submission:
        if not (mark := writable_home() / _HOME_ID).exists():
            with mark.open("a") as file:  # Of submitters that race, the first line wins.
                file.write(f"{uuid.uuid4().hex}\n")
        given = {
            "PLAIT_STORE": os.environ.get("PLAIT_STORE") and store_at().location,
            "MLFLOW_TRACKING_URI": os.environ.get("MLFLOW_TRACKING_URI"),
        }
        ops = {planned.step.op for plan in plans for planned in plan.steps.values()}
        return Submission(
            launcher=Launcher.here(),
            versions={name: v for name, v in _versions().items() if name in (*ops, "Plait")},
            source=_source(),
            requirement=requirement(),
            home=str(home()),
            home_id=mark.read_text().partition("\n")[0],
            variables={name: redact(value) for name, value in given.items() if value},
        )

    @staticmethod
    def of_job() -> Submission:
        try:
            return Submission.model_validate_json(Path(FILE).read_bytes())
        except ValidationError:
            hint = f"install the cluster's: pip install '{requirement()}'"
            raise InputError("the submitter's Plait is too unlike this one", hint=hint) from None

    def adopt(self) -> None:
        """In the job. The cluster's own settings come first, and the submitter's fill the gaps."""
        self._check_compatible()
        self.launcher.take_over()
        mark = Path(self.home, _HOME_ID)
        if os.access(mark, os.R_OK) and mark.read_text().startswith(self.home_id):
            os.environ.setdefault("PLAIT_HOME", self.home)
        for name, value in self.variables.items():
            if name not in os.environ and HIDDEN in value:
                raise InputError(
                    f"{name} holds a credential, so it was not sent with the job",
                    hint=f"set it on the cluster, or submit with --env {name}",
                )
            os.environ.setdefault(name, value)

    def _check_compatible(self) -> None:
        """The job composes its manifest anew, so it needs only steps that compute the same."""
        here = dict.fromkeys(self.versions, "not at all") | _versions()
        if found := differences(here, self.versions, "the submitter"):
            raise InputError(
                f"the cluster has {found}",
                hint=f"install the cluster's Plait here, with pip install '{requirement()}', "
                f"or yours on the cluster, with pip install '{self.requirement}'",
            )
        if self.source != _source():
            print(f"running the cluster's own build of Plait, which is {requirement()}", flush=True)


def _versions() -> dict[str, str]:
    built_in = (step for step in all_steps().values() if step.__module__.startswith("plait."))
    steps = {step.op: f"version {getattr(step, 'version', 1)}" for step in built_in}
    return {"Plait": str(release_of("plait")), **steps}


def _source() -> str:
    return plait_digest() + conf_digest()
