"""What a grid would do: which steps run, and which updates its trainings share."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from plait.credentials import scrub
from plait.pipelines.artifacts import digest_json
from plait.pipelines.planning.cache_misses import KeyHistory
from plait.pipelines.planning.costing.dry_run import DryRun
from plait.pipelines.planning.costing.trainings import ExpectedTraining, expected_trainings
from plait.pipelines.planning.plan import Plan
from plait.pipelines.scheduling.beginnings import Beginnings
from plait.pipelines.scheduling.branching import Branch, next_stretches
from plait.pipelines.scheduling.preview import foresee
from plait.pipelines.scheduling.scheduler import task_for
from plait.pipelines.scheduling.trial import Trial
from plait.pipelines.store import Record, Store


@dataclass(frozen=True)
class Limb:
    """The updates after `start`, up to `end`, of one step of some trials."""

    step: str
    trials: Sequence[int]
    start: int
    end: int | None
    """None if only the data can tell."""
    bytes: int = 0
    """Of the checkpoints that stay, if it ends in a branch point."""
    branches: Sequence[Limb] = ()

    def walk(self, depth: int = 0) -> Iterator[tuple[int, Limb]]:
        yield depth, self
        for branch in self.branches:
            yield from branch.walk(depth + 1)


@dataclass(frozen=True)
class SweepPreview:
    """Each trial's overrides and steps, and the tree of the trainings that are not cached."""

    trials: Sequence[Mapping[str, Any]]
    steps: Mapping[str, Mapping[str, int]]
    """For each name, how many distinct steps are `cached`, and how many `run`."""
    tree: Sequence[Limb]
    updates: Mapping[str, int]
    branch_points: Mapping[str, int]

    def to_json(self) -> dict[str, Any]:
        return json.loads(json.dumps(asdict(self)))


@dataclass
class _Training:
    """One that is to run, for all the trials that have it."""

    name: str
    expected: ExpectedTraining
    family: str
    reached: int
    trials: list[int] = field(default_factory=list)


def preview_sweep(trials: Sequence[Trial], store: Store) -> SweepPreview:
    history, described, asked = KeyHistory(store.volume), [], 0
    distinct: dict[str, dict[str, set[str]]] = defaultdict(lambda: {"cached": set(), "run": set()})
    expected: dict[str, dict[str, ExpectedTraining]] = {}
    trainings: dict[str, _Training] = {}
    with DryRun() as dry_run:
        for number, trial in enumerate(trials):
            plan = trial.plan
            steps, records = foresee(plan, store, history)
            described.append({"overrides": scrub(trial.varied), "steps": steps})
            if (settings := plan.source.but_for_seed) not in expected:
                done = {name: store.artifact(record) for name, record in records.items()}
                expected[settings] = expected_trainings(plan, dry_run(plan, done))
            digests = _stand_ins(plan, records)
            for name, digest in digests.items():
                distinct[name]["cached" if name in records else "run"].add(digest)
            for name, each in expected[settings].items():
                asked += each.length or 0
                if name not in records:
                    if digests[name] not in trainings:
                        family = _family(plan, name, each, digests)
                        reached = _reached(plan, name, each, records, store)
                        trainings[digests[name]] = _Training(name, each, family, reached)
                    trainings[digests[name]].trials.append(number)
    counts = {name: {s: len(found) for s, found in by.items()} for name, by in distinct.items()}
    tree = _tree(list(trainings.values()))
    limbs = [limb for root in tree for _, limb in root.walk()]
    computed = sum(limb.end - limb.start for limb in limbs if limb.end)
    kept = [limb.bytes for limb in limbs if limb.branches]
    updates = {"asked": asked, "computed": computed}
    return SweepPreview(described, counts, tree, updates, {"count": len(kept), "bytes": sum(kept)})


def _stand_ins(plan: Plan, records: Mapping[str, Record]) -> dict[str, str]:
    """For each step, what is equal in two plans if its result will be. Keys are not known yet."""
    digests: dict[str, str] = {}
    for name, planned in plan.steps.items():
        step, setting = planned.step, planned.setting
        inputs = {key: digests[source] for key, source in planned.inputs.items()}
        used = [step.seeded and [setting.seed], step.uses_backend and setting.backend.key]
        made = records.get(name)
        digests[name] = made.digest if made else digest_json([step.op, repr(step), used, inputs])
    return digests


def _family(plan: Plan, name: str, training: ExpectedTraining, digests: Mapping[str, str]) -> str:
    planned, course = plan.steps[name], training.course
    inputs = {key: digests[source] for key, source in planned.inputs.items()}
    return digest_json([repr(planned.setting), inputs, course and course.settings])


def _reached(
    plan: Plan, name: str, training: ExpectedTraining, records: Mapping[str, Record], store: Store
) -> int:
    if not training.course:
        return 0
    if not records.keys() >= set(plan.steps[name].inputs.values()):
        return training.course.done
    return Beginnings(store, task_for(plan, name, records, store).key, training.course).reached()


def _tree(trainings: Sequence[_Training]) -> list[Limb]:
    apart = [each for each in trainings if not each.expected.course]
    branches = [
        Branch(each, each.family, course, each.reached)
        for each in trainings
        if (course := each.expected.course)
    ]
    return [*_limbs(branches), *(Limb(t.name, t.trials, 0, t.expected.length) for t in apart)]


def _limbs(branches: Sequence[Branch[_Training]]) -> Iterator[Limb]:
    for stretch in next_stretches(branches):
        start, course, longest = stretch.start, stretch.course, stretch.longest.training
        trials = sorted({n for branch in stretch.branches for n in branch.training.trials})
        if stretch.is_shared:
            size = longest.expected.bytes_kept(start, course)
            yield Limb(longest.name, trials, start, course.length, size, [*_limbs(stretch.after())])
        else:
            yield Limb(longest.name, trials, start, course.length)
