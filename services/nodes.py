"""Proves, on each node of a cluster, that it can do a launch's work as the driver would."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TypeVar

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from plait.credentials import known_in
from plait.errors import InputError, PlaitError
from plait.pipelines.planning.local_files import imported_files, step_files
from plait.pipelines.planning.plan import Plan, PlannedStep
from plait.pipelines.store import Store
from plait.pipelines.store.home import home
from plait.services.jobs.large_inputs import LargeInputs
from plait.services.jobs.workspace import is_temporary
from plait.services.placement import Node, Placement, StepNeeds
from plait.services.resources import Amounts
from plait.services.runtime import NodeRequirements, RuntimeEnvironment
from plait.services.versions import own_versions, requirement

# A node that is slower than this is checked when its first step starts.
_ANSWER_SECONDS = 120
_FILES_A_STEP = 100

Files = Mapping[Path, tuple[int, str]]
"""Each one's size, and the place that names it."""
R = TypeVar("R")


def prepare_nodes(
    plans: Sequence[Plan], store: Store, placement: Placement, folder: str
) -> RuntimeEnvironment:
    """The environment of the launch's workers. It raises if the cluster cannot run every step."""
    if is_temporary(folder):
        # Each node unpacks a job's files anew, and on a shared disk that replaces the driver's.
        ask_nodes(placement.nodes, lambda node: os.getpid)
        os.chdir(folder)
    # Each node has its own copy of a job's working directory.
    own_home = os.path.relpath(home()) if is_temporary(home()) else str(home())
    variables = {"PLAIT_HOME": own_home, "PLAIT_STORE": store.location}
    large = LargeInputs.of_job(plans, store)
    credentials = known_in(str([plan.source.values for plan in plans]))
    paths, code = tuple(sys.path), plans[0].code
    runtime = RuntimeEnvironment(folder, variables, paths, code, credentials, large)
    if not placement.private:
        runtime = replace(runtime, requirements=NodeRequirements(own_versions(), store))
        _inspect(plans, runtime, placement)
    for planned in _steps(plans):
        placement.refuse_impossible(planned)
    return runtime


def _inspect(plans: Sequence[Plan], runtime: RuntimeEnvironment, placement: Placement) -> None:
    """Have each node do what it would before a step, and look for the files of steps it may get."""
    modules = _sized({file: "imports" for plan in plans for file in imported_files(plan)})
    fetched = runtime.large_inputs.names if runtime.large_inputs else ()
    steps, read = list(_steps(plans)), []
    for step in steps:
        sent = (file for file in step_files(step) if os.path.normpath(file) not in fetched)
        read.append(_sized(dict.fromkeys(islice(sent, _FILES_A_STEP), step.place)))

    def check_of(node: Node) -> Callable[[], dict[StepNeeds, str]]:
        files: dict[StepNeeds, Files] = {}
        for step, own in zip(steps, read, strict=True):
            if _may_run(step, node.resources):
                needs = StepNeeds.of(step)
                files[needs] = {**files.get(needs, modules), **own}
        return partial(_faults_here, runtime, files)

    for node, faults in ask_nodes(placement.nodes, check_of):
        for step in steps:
            if fault := faults.get(StepNeeds.of(step)):
                placement.rule_out(step, node.id, fault)


def _sized(places: Mapping[Path, str]) -> Files:
    return {file: (file.stat().st_size, place) for file, place in places.items()}


def _faults_here(
    runtime: RuntimeEnvironment, files: Mapping[StepNeeds, Files]
) -> dict[StepNeeds, str]:
    """On a node. It raises if that is fit for a step, and lacks one of its files."""
    runtime.enter(threads=1)
    faults = {needs: fault for needs in files if (fault := needs.fault())}
    for needs in files.keys() - faults.keys():
        for file, (size, place) in files[needs].items():
            if not os.path.isfile(file) or file.stat().st_size != size:
                raise InputError(
                    f"{Node.here()} does not have the driver's {file}",
                    place=place,
                    hint="use `plait submit`, which sends files, or storage that nodes share",
                )
    return faults


def ask_nodes(
    nodes: Sequence[Node], call_for: Callable[[Node], Callable[[], R]]
) -> list[tuple[Node, R]]:
    """The answers of those that live, and give one in time."""

    # It travels by value and its call as bytes, so a node without this Plait can still answer.
    def visit(packed: bytes) -> object:
        try:
            return ray.cloudpickle.loads(packed)()
        except Exception as error:
            return error

    task = ray.remote(num_cpus=0, max_retries=0, enable_task_events=False)(visit)
    asked, answers = {}, []
    for node in nodes:
        there = NodeAffinitySchedulingStrategy(node.id, soft=False)
        call = ray.cloudpickle.dumps(call_for(node))
        asked[task.options(scheduling_strategy=there).remote(call)] = node
    for ref in ray.wait(list(asked), num_returns=len(asked), timeout=_ANSWER_SECONDS)[0]:
        with suppress(ray.exceptions.RayError):  # It has died meanwhile, and gets no steps.
            answer = ray.get(ref)
            if isinstance(answer, PlaitError):
                raise answer
            if isinstance(answer, Exception):
                raise InputError(
                    f"{asked[ref]} cannot run this Plait: {type(answer).__name__}: {answer}",
                    hint=f"on all nodes, pip install '{requirement()}'",
                )
            answers.append((asked[ref], answer))
    return answers


def _steps(plans: Sequence[Plan]) -> Iterator[PlannedStep]:
    return (planned for plan in plans for planned in plan.steps.values())


def _may_run(planned: PlannedStep, has: Amounts) -> bool:
    asked = planned.resources
    wanted = {"CPU": 1 if asked.cpus is None else asked.cpus, **asked.custom}
    return all(has.get(name, 0) >= amount for name, amount in wanted.items())
