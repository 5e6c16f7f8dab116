"""The results of runs by id, which need no tracking server, and the files that an id stands for.

`services/runs.py` turns a prefix, a name or `last` into an id before any step sees it.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from plait.errors import InputError
from plait.pipelines.store import found_runs, store_at
from plait.pipelines.store.home import home
from plait.pipelines.store.remote import fetch, is_stored_remotely
from plait.pipelines.store.run_checkpoints import checkpoint_of, split_reference
from plait.pipelines.store.run_model import BEST, MAIN_BENCHMARK, RunModel, choose_model
from plait.pipelines.store.runs import RunResult, StepResult
from plait.pipelines.store.stored_wiring import stored_record, stored_wiring
from plait.pipelines.store.volume import Volume

LAST = "last"


@dataclass(frozen=True)
class RunIndex:
    """The folder `runs` of PLAIT_HOME or of a store."""

    volume: Volume

    def read(self, run_id: str) -> RunResult | None:
        fields = self.volume.read(f"runs/{run_id}.json")
        return RunResult.from_json(fields | {"run_id": run_id}) if fields else None

    def matching(self, reference: str) -> Iterator[RunResult]:
        if is_run_id(reference):
            yield from filter(None, [self.read(reference)])
            return
        for run_id, fields in self.volume.read_all("runs"):
            if refers_to(reference, run := RunResult.from_json(fields | {"run_id": run_id})):
                run.started = run.started or self.volume.modified(f"runs/{run_id}.json")
                yield run


def is_run_id(text: str) -> bool:
    return len(text) == 32 and is_id_prefix(text)


def run_id_in(reference: str) -> str | None:
    """The id of `ID` or of `ID@400`."""
    run_id, _ = split_reference(reference)
    return run_id if is_run_id(run_id) else None


def is_id_prefix(text: str) -> bool:
    return bool(re.fullmatch(r"[0-9a-f]{4,32}", text))


def refers_to(reference: str, run: RunResult) -> bool:
    """`last` may be any run. A name may lack the settings that follow it in the dashboard."""
    by_name = f"{run.name} ".startswith(f"{reference} ") if run.name else False
    by_id = is_id_prefix(reference) and str(run.run_id).startswith(reference)
    return reference == LAST or by_name or by_id


def indexes(store: str | None = None) -> list[RunIndex]:
    return [RunIndex(Volume(str(home()))), RunIndex(store_at(store).volume)]


def read_run(run_id: str) -> RunResult:
    for index in (*indexes(), *map(RunIndex, found_runs.places())):
        if run := index.read(run_id):
            return run
    places = " or ".join(index.volume.location for index in indexes())
    hint = "are PLAIT_HOME and PLAIT_STORE as they were?"
    raise InputError(f"there is no run {run_id} in {places}", hint=hint)


def model_folder(name: str) -> str:
    """The local folder of a run id's model, or of a store's address. Other names stay the same."""
    if is_stored_remotely(name):
        return str(fetch(name))
    run_id, which = split_reference(name)
    if not is_run_id(run_id) or Path(name).is_dir():
        return name
    run = read_run(run_id)
    if not which.isdigit():
        copy = found_runs.files_of(run_id, "checkpoint" if which else "model")
        if copy and (folder := copy / BEST if which == BEST else copy).is_dir():
            return str(folder)
    return str(checkpoint_of(run_id, training_of(run), which) if which else _scored_model(run))


def _scored_model(run: RunResult) -> Path:
    model = model_of_run(run)
    step, made_by = run.steps[model.step], f"step {model.step} of run {run.run_id}"
    if not (address := model.address(step.path)):
        way_out = f", or name a checkpoint in {step.checkpoints}" if step.checkpoints else ""
        raise InputError(f"{made_by} did not finish", hint=f"run it again{way_out}")
    if not (folder := fetch(address)).is_dir():
        if step.path and fetch(step.path).is_dir():
            hint = f"its last weights are in {step.path}"
            raise InputError(f"{made_by} has no best checkpoint", hint=hint)
        hint = f"run it again; its files were in {step.path}"
        raise InputError(f"{made_by} is no longer in the cache, or not on this machine", hint=hint)
    bench = run.steps.get(MAIN_BENCHMARK)
    bench_is_lost = bench and bench.path and not stored_record(bench)
    if not run.model and bench_is_lost and (folder / BEST).is_dir():
        raise InputError(
            f"step bench of run {run.run_id} is no longer in the cache, and only it could tell "
            "whether the last or the best weights were scored",
            hint=f"name {step.path} for the last, or {step.path}/{BEST}",
        )
    return folder


def checkpoint_folder(reference: str) -> Path:
    """The local folder of the checkpoint, or of the checkpoints, that a run or an address names."""
    if is_run_id(reference) and not Path(reference).exists():
        training, copy = (
            training_of(read_run(reference)),
            found_runs.files_of(reference, "checkpoint"),
        )
        return copy or fetch(str(training.checkpoints or training.path))
    return Path(model_folder(reference)).expanduser()


def training_of(run: RunResult) -> StepResult:
    """The latest that it began on its model."""
    for step in (run.steps[name] for name in model_of_run(run).lineage):
        if step.checkpoints or (step.op.startswith("train.") and step.path):
            return step
    raise InputError(f"there is no checkpoint of run {run.run_id}, which trained nothing")


def model_of_run(run: RunResult) -> RunModel:
    """The one that its result names, or else that its steps' records point to."""
    if run.model:
        return run.model
    wiring = stored_wiring(run.steps)
    if model := choose_model(wiring):
        return model
    if not (makers := [name for name, step in wiring.items() if step.makes_model]):
        raise InputError(f"run {run.run_id} made no model")
    raise InputError(
        f"run {run.run_id} made several models ({', '.join(makers)}), and no step called `bench` "
        "scored one of them",
        hint="give the `path` of the step that you mean, from the run's result.json",
    )
