"""Compiles a manifest to a plan: steps in order, with their configs and types checked."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from plait.credentials import learn
from plait.errors import InputError, located, suggest
from plait.ops.schema import validate
from plait.ops.spec import in_order, merged
from plait.pipelines.artifacts import ArtifactType
from plait.pipelines.context import Setting
from plait.pipelines.data.task import all_tasks
from plait.pipelines.metrics.metric import all_metrics
from plait.pipelines.planning.code.digest import code_digest
from plait.pipelines.planning.code.modules import UserCode
from plait.pipelines.planning.manifest import Composed, Manifest, Resources, StepSpec, written_at
from plait.pipelines.planning.repeats import unfolded
from plait.pipelines.step import Step, find_step, modules_declaring
from plait.pipelines.store.run_model import RunModel, Wiring, choose_model


@dataclass(frozen=True)
class PlannedStep:
    """A configured step in its place in a plan."""

    name: str
    step: Step
    inputs: Mapping[str, str]
    """The step that gives each input."""
    setting: Setting
    resources: Resources
    code: UserCode = field(default_factory=UserCode)
    """The user's modules, as they were when the plan was made."""
    code_digest: str | None = None
    """Of the step's own share of them. A built-in step has none."""

    @property
    def place(self) -> str:
        return f"steps.{self.name} ({self.step.op})"

    def check(self, types: Mapping[str, ArtifactType]) -> ArtifactType:
        """Its output's type, given the types of the steps before it."""
        given = {name: types[source] for name, source in self.inputs.items()}
        with located(self.place):
            for name, type in given.items():
                if (wanted := self.step.input_type(name)) and not isinstance(type, wanted):
                    raise InputError(
                        f"input `{name}` must be a {wanted.kind}, "
                        f"but {self.inputs[name]} gives a {type.kind}"
                    )
            return self.step.check(self.setting, **given)


@dataclass(frozen=True)
class Plan:
    """A manifest that has passed every check that needs no run."""

    source: Composed
    manifest: Manifest
    steps: Mapping[str, PlannedStep]
    """Each after all that it needs."""
    types: Mapping[str, ArtifactType]

    @property
    def name(self) -> str:
        return self.manifest.name or "run"

    @property
    def code(self) -> UserCode:
        return next(iter(self.steps.values())).code

    @cached_property
    def dependents(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {name: [] for name in self.steps}
        for planned in self.steps.values():
            for source in dict.fromkeys(planned.inputs.values()):
                found[source].append(planned.name)
        return found

    @cached_property
    def model(self) -> RunModel | None:
        """Which of its models will be its run's."""
        wiring = {
            name: Wiring(
                makes_model=self.types[name].kind == "model",
                model_input=planned.inputs.get("model"),
                trains=planned.step.trains,
                scores=planned.step.scored_checkpoint(),
            )
            for name, planned in self.steps.items()
        }
        return choose_model(wiring)

    def ancestors(self, step: str) -> list[str]:
        """The steps that lead to it, latest first."""
        found = set(self.steps[step].inputs.values())
        for name in reversed(list(self.steps)):
            found.update(self.steps[name].inputs.values() if name in found else ())
        return [name for name in reversed(list(self.steps)) if name in found]

    def retyped(self, known: Mapping[str, ArtifactType]) -> dict[str, ArtifactType]:
        """Check the remaining steps again, now that some have run and their sizes are known."""
        return _type_check(self.steps, known)

    def with_seed_of(self, source: Composed) -> Plan:
        """The plan of a manifest that differs only in its seed. No built-in check reads that."""
        manifest = validate(Manifest, source.values)
        steps = {
            name: replace(planned, setting=replace(planned.setting, seed=manifest.seed))
            for name, planned in self.steps.items()
        }
        has_users = any(planned.code_digest for planned in steps.values())
        return Plan(source, manifest, steps, _type_check(steps, {}) if has_users else self.types)


def compile_plan(source: Composed) -> Plan:
    learn(source.values)
    manifest = validate(Manifest, source.values)
    specs = unfolded({name: spec for name, spec in manifest.steps.items() if spec})
    imported = modules_declaring(spec.op for spec in specs.values())
    imported += [declared.__module__ for declared in all_metrics().values()]
    imported += [type(declared).__module__ for declared in all_tasks().values()]
    code = UserCode.read(manifest.named_code, imported)
    code.load()
    steps = {}
    for name, spec in specs.items():
        with located(f"steps.{name}.op"):
            declared = find_step(spec.op)
        step = _configured(declared, name, spec, source)
        with located(f"steps.{name}.in"):
            inputs = _wire(declared, spec, specs)
        setting = Setting(manifest.seed, spec.backend or manifest.backend)
        resources, digest = spec.resources or Resources(), code_digest(declared, code)
        steps[name] = PlannedStep(name, step, inputs, setting, resources, code, digest)
    with located("steps"):
        order = in_order({name: planned.inputs.values() for name, planned in steps.items()})
    steps = {name: steps[name] for name in order}
    return Plan(source, manifest, steps, _type_check(steps, {}))


def check_best(plan: Plan) -> None:
    """Refuse now, and not after training, to score a best checkpoint that it would not keep."""
    for planned in plan.steps.values():
        if planned.step.scored_checkpoint() != "best":
            continue
        source = plan.steps[planned.inputs["model"]].step
        if source.trains and not source.keeps_best():
            raise InputError(
                "is to score the best checkpoint, but training never validates, and so has none",
                place=planned.place,
                hint="set train.eval_every, or bench.checkpoint=last",
            )


def check_milestones(plan: Plan) -> None:
    """Likewise for the checkpoints along the way."""
    for planned in plan.steps.values():
        wanted, source = set(planned.step.scored_milestones()), planned.inputs.get("model", "")
        is_trained_here = getattr(plan.types.get(source), "updates", 0)
        if is_trained_here and (missing := wanted - {*plan.steps[source].step.kept_milestones()}):
            raise InputError(
                f"is to score update {min(missing)}, but the step {source} keeps no such milestone",
                place=planned.place,
                hint="add it to checkpoint.milestones, or set this step's milestones to []",
            )


def _type_check(
    steps: Mapping[str, PlannedStep], known: Mapping[str, ArtifactType]
) -> dict[str, ArtifactType]:
    types = dict(known)
    for name, planned in steps.items():
        if name not in types:
            types[name] = planned.check(types)
    return types


def _configured(declared: type[Step], name: str, spec: StepSpec, source: Composed) -> Step:
    """A wrong key is named as the user would override it: in its section, or the step's config."""
    own, config = f"steps.{name}.config", spec.config or {}
    try:
        return validate(declared, merged(spec.base or {}, config), own)
    except InputError as error:
        path = error.place.removeprefix(own)
        name, _, entry = name.partition(".")
        if entry and spec.each and spec.each.key and name in source.bases:
            error.place = f"{source.bases[name]}.{spec.each.key}.{entry}{path}"
        elif name in source.bases and path.lstrip(".").split(".")[0] not in config:
            error.place = written_at(source.linked, source.bases[name] + path)
        raise


def _wire(declared: type[Step], spec: StepSpec, steps: Mapping[str, StepSpec]) -> dict[str, str]:
    accepted = declared.inputs()
    given = (spec.inputs,) if isinstance(spec.inputs, str) else spec.inputs
    if isinstance(given, dict):
        wired = {name: source for name, source in given.items() if source is not None}
    else:
        if len(given) > len(accepted):
            raise InputError(f"{spec.op} takes the inputs {list(accepted)}, got {list(given)}")
        wired = dict(zip(accepted, given, strict=False))
    for name, source in wired.items():
        if not declared.input_type(name):
            raise InputError(f"{spec.op} has no input {name!r}", hint=suggest(name, accepted))
        if source not in steps:
            raise InputError(f"unknown step {source!r}", hint=suggest(source, steps))
    for name, (_, required) in accepted.items():
        if required and name not in wired:
            raise InputError(f"{spec.op} needs the input {name!r}")
    return wired
