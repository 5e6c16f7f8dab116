"""Finds a run by its id, the start of its id, its name, `last` or a URI of MLflow's.

It asks this project's index, then the store's, then MLflow. The first that has a match decides.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from plait.credentials import redact
from plait.errors import InputError
from plait.pipelines.data import hub
from plait.pipelines.planning.manifest import Tracking
from plait.pipelines.store import store_at
from plait.pipelines.store.found_runs import Part, files_of, keep_copy, keep_files
from plait.pipelines.store.home import writable_home
from plait.pipelines.store.run_checkpoints import split_reference
from plait.pipelines.store.run_index import (
    LAST,
    RunIndex,
    indexes,
    is_id_prefix,
    is_run_id,
    model_of_run,
    training_of,
)
from plait.pipelines.store.runs import RunResult
from plait.pipelines.store.uploads import Upload
from plait.pipelines.store.volume import StoreError, Volume
from plait.services.launcher import current_user
from plait.services.tracking.client import tracking_uri

if TYPE_CHECKING:
    from plait.services.tracking.history import LoggedRun, LoggedRuns

_MOST_LISTED = 10
_URIS = ("runs:/", "models:/")


class OutOfReach(InputError):
    """A run's files are in a store that this machine cannot read, and not in MLflow."""


@dataclass(frozen=True)
class RunFinder:
    """Looks in a store and an MLflow, by default those of the environment."""

    store: str | None = None
    uri: str | None = None

    def model(self, name: str, part: Part = "model") -> str:
        """`ID`, or `ID@400`, for the run that `name` means. A path or a hub name stays as it is.

        `part` is what is wanted of the run, and is downloaded if only MLflow has it.
        """
        if name.startswith(_URIS):
            name = self.mlflow().run_at(name)
        elif "/" in name or os.path.exists(os.path.expanduser(name)):
            return name
        run, which = split_reference(name)
        if not (found := self._find(run)):
            if run == LAST or is_run_id(run) or "@" in name:  # No hub name has one.
                raise self._no_run(run)
            return name
        index, run_id = found
        if not which and name != run_id and hub.is_downloaded(name):
            raise InputError(
                f"{name} is both a hub model and run {run_id}",
                hint="give the run's id, or the model as OWNER/NAME",
            )
        if index not in indexes() and (result := index.read(run_id)):
            # Steps look ids up without MLflow or a manifest.
            keep_copy(result, None if isinstance(index, RunIndex) else store_at(self.store))
            if not isinstance(index, RunIndex):
                self._bring(index.open(run_id), result, "checkpoint" if which else part, which)
        return f"{run_id}@{which}" if which else run_id

    def run_id(self, reference: str, *, exactly: bool = False) -> str:
        """With `exactly`, a name that several runs have is refused, whatever became of them."""
        if reference.startswith(_URIS):
            return self.mlflow().run_at(reference)
        if is_run_id(reference):
            return reference
        if not (found := self._find(reference, exactly=exactly)):
            raise self._no_run(reference)
        return found[1]

    def logged(self, reference: str) -> LoggedRun:
        """What MLflow has of the run."""
        return self.mlflow().open(self.run_id(reference))

    def has_mlflow(self) -> bool:
        """Opening a database that is not there would create it."""
        database = self._uri.removeprefix("sqlite:///")
        return database == self._uri or os.path.exists(database)

    def mlflow(self) -> LoggedRuns:
        from plait.services.tracking.history import LoggedRuns  # It takes a second to import.

        return LoggedRuns(self._uri)

    def _bring(self, logged: LoggedRun, run: RunResult, part: Part, which: str) -> None:
        """MLflow goes before another's store, whose URL may mean something else from here."""
        from plait.services.tracking.downloads import download

        step = training_of(run) if part == "checkpoint" else run.steps[model_of_run(run).step]
        address, store, run_id = step.checkpoints or step.path, store_at(self.store), run.run_id
        if not (address and run_id) or os.path.isdir(address):
            return
        if not which.isdigit():
            if files_of(run_id, part):
                return
            with TemporaryDirectory(dir=writable_home()) as scratch:
                if files := download(logged, part, Path(scratch).resolve()):
                    return keep_files(run_id, part, Upload.of(files, store, current_user()))
        with suppress(StoreError, InputError):
            if not Volume(address).is_folder and Volume(address).names(""):
                return
        way_out = "reach its store from here, or use `plait submit` on a cluster that does"
        if part == "checkpoint":
            way_out += f"; to start from its weights alone, use model.source={run_id}"
        cause = f"MLflow does not have that {part} of run {run_id}, and {address} cannot be read"
        raise OutOfReach(cause, hint=way_out)

    def _find(
        self, reference: str, *, exactly: bool = False
    ) -> tuple[RunIndex | LoggedRuns, str] | None:
        for index in self._indexes():
            runs = sorted(index.matching(reference), key=lambda run: -(run.started or 0))
            if reference == LAST:  # On a shared server, the newest of all may be anyone's.
                runs = [run for run in runs if run.user in (None, current_user())][:1]
            elif not (exactly or is_id_prefix(reference)):
                runs = [run for n, run in enumerate(runs) if not _is_superseded(run, runs[:n])]
            if len(runs) > 1:
                raise _ambiguous(reference, runs)
            if runs:
                return index, str(runs[0].run_id)
        return None

    def _indexes(self) -> Iterator[RunIndex | LoggedRuns]:
        yield from indexes(self.store)
        if self.has_mlflow():
            yield self.mlflow()

    @property
    def _uri(self) -> str:
        return tracking_uri(Tracking(uri=self.uri))

    def _no_run(self, reference: str) -> InputError:
        places = ", ".join(index.volume.location for index in indexes(self.store))
        whose = f" of {current_user()}'s" if reference == LAST else ""
        return InputError(
            f"there is no run {reference}{whose} in {places} or {redact(self._uri)}",
            hint="give a run's id, four or more of its first digits, its name, or `last`, and for "
            "a checkpoint add @UPDATE, @best or @last; "
            "are PLAIT_HOME, PLAIT_STORE and MLFLOW_TRACKING_URI as they were?",
        )


def _is_superseded(run: RunResult, later: Sequence[RunResult]) -> bool:
    """Whether one of those has resumed it, finished where it failed, or repeated it exactly."""
    if run.status != "finished" and any(other.resumed_from == run.run_id for other in later):
        return True
    finished = [other for other in later if other.status == "finished" and other.user == run.user]
    if run.status == "failed":
        return bool(finished)
    return run.status == "finished" and bool(run.steps) and _results(run) in map(_results, finished)


def _results(run: RunResult) -> dict[str, str | None]:
    return {name: step.path for name, step in run.steps.items()}


def _ambiguous(reference: str, runs: list[RunResult]) -> InputError:
    lines = [f"{run.run_id}  {run.status:<8}  {run.name or ''}" for run in runs[:_MOST_LISTED]]
    if len(runs) > _MOST_LISTED:
        lines.append(f"and {len(runs) - _MOST_LISTED} more")
    cause = f"{reference} matches {len(runs)} runs, newest first; give one's id"
    return InputError(cause, hint="\n  ".join(lines))
