"""The top level of a manifest, once Hydra has composed and resolved it."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

from pydantic import (
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    StrictInt,
    field_validator,
    model_validator,
)

from plait.backends.choice import BackendChoice
from plait.errors import InputError, suggest
from plait.ops.schema import Config
from plait.ops.spec import Name, merged
from plait.pipelines.metrics.metric import Goal
from plait.pipelines.metrics.names import declaration, declared_names
from plait.pipelines.models.named_code import TARGET, targets_in


class Resources(Config):
    """What a step asks Ray for. What is left null follows from its backend."""

    cpus: NonNegativeFloat | None = None
    gpus: NonNegativeFloat | None = None
    memory_gb: NonNegativeFloat | None = None
    custom: dict[str, NonNegativeFloat] = Field(default_factory=dict)


def _named_backend(value: object) -> object:
    return {"name": value} if isinstance(value, str) else value


class Each(Config):
    """Repeats a step, if there is anything to repeat it over, and joins the results."""

    key: str | None = None
    """A key of its config, which maps each entry's name to the keys that differ for that entry."""
    without: tuple[str, ...] = ()
    """The keys of an entry that are meant for another step."""
    input: str | None = None
    """Or else one of its inputs: it is repeated as the step that gives that input is."""
    join: str
    """The op of the step that is given all the results, by name."""


class StepSpec(Config):
    """One entry of `steps`. A null input is left out."""

    op: str
    inputs: dict[str, str | None] | tuple[str, ...] | str = Field((), alias="in")
    base: dict[str, Any] | None = None
    config: dict[str, Any] | None = None
    backend: BackendChoice | None = None
    resources: Resources | None = None
    each: Each | None = None

    _backend = field_validator("backend", mode="before")(_named_backend)


class Cluster(Config):
    """Where steps run."""

    ray: bool = True
    """If false, steps run one at a time in the launching process."""
    address: str | None = None
    """A running Ray cluster. Without this or RAY_ADDRESS, Plait starts a private one."""
    cpus: PositiveInt | None = None
    """The size of a private cluster; by default the whole machine."""
    max_concurrent: PositiveInt | None = None
    """The most steps that the launch runs at once."""
    retries: NonNegativeInt = 5
    """How often a step is started again after its process or node has died."""


class Tracking(Config):
    """Where in MLflow a run is logged, and with what."""

    uri: str | None = None
    """By default MLFLOW_TRACKING_URI, or else the SQLite file in PLAIT_HOME."""
    experiment: str = Field("plait", min_length=1)
    log_model: bool = True
    """Whether the trained model is logged as `runs:/ID/model`."""
    checkpoint_gb: NonNegativeFloat = 1
    """The most that the final checkpoint may add to it on a server, so that it can be resumed."""
    register_as: str | None = Field(None, pattern=r"^[^/:]{1,256}$")
    """A name in MLflow's model registry, which gets the model as a new version."""
    relaunch_of: str | None = None
    """The run that `plait run --from` took this manifest from."""

    @model_validator(mode="after")
    def _logs_what_it_registers(self) -> Tracking:
        if self.register_as and not self.log_model:
            raise ValueError("register_as needs log_model")
        return self


class Objective(Config):
    """What ranks the trials of a sweep or a search."""

    metric: str = "validation/loss"
    goal: Goal | None = None
    """By default the one that the metric declares."""
    check_data: bool = True
    """Whether trials that are scored on different data are refused."""

    def direction(self) -> Goal:
        if goal := self.goal or declaration(self.metric).goal:
            return goal
        built_in = suggest(self.metric, declared_names("validation"))
        raise InputError(
            f"is required, since Plait does not know whether {self.metric} is better low or high",
            place="objective.goal",
            hint=f"set it to min or max; or for a declared metric, {built_in}",
        )


class Range(Config):
    """Of integers, if both ends are written as integers."""

    low: StrictInt | float
    high: StrictInt | float
    log: bool = False

    @model_validator(mode="after")
    def _ordered(self) -> Range:
        if self.low >= self.high or (self.log and self.low <= 0):
            raise ValueError("needs low < high, and with log, low > 0")
        return self


class Search(Config):
    """An adaptive search over some keys of the manifest."""

    space: dict[str, Range | Annotated[list[Any], Field(min_length=1)]] = Field(min_length=1)
    """For each key to override, a range or a list of choices."""
    trials: PositiveInt = 16
    concurrent: PositiveInt = 2
    """Trials in a round."""
    random_trials: PositiveInt = 4
    """How many must finish before sampling adapts and stopping begins."""
    early_stopping: bool = True
    patience: NonNegativeInt = 0
    """No trial is stopped before this update."""
    seed: NonNegativeInt = 0

    @field_validator("space", mode="before")
    @classmethod
    def _dotted(cls, space: Any) -> Any:
        """An override can only write `optimizer.lr` as nested mappings."""
        if not isinstance(space, dict):
            return space
        flat: dict[str, Any] = {}
        for key, value in space.items():
            nested = isinstance(value, dict) and not value.keys() & Range.model_fields.keys()
            inner = cls._dotted(value).items() if nested else ()
            flat |= {f"{key}.{k}": v for k, v in inner} if nested else {key: value}
        return flat


class Manifest(Config):
    """Its other keys are sections, such as `data` and `train`, that steps take as their `base`."""

    model_config = ConfigDict(extra="allow", coerce_numbers_to_str=True)

    name: str | None = None
    seed: NonNegativeInt = 0
    cache: bool = True
    store: str | None = None
    """A folder or an fsspec URL. By default PLAIT_STORE, or else `store` in PLAIT_HOME."""
    imports: tuple[str, ...] = ()
    backend: BackendChoice = BackendChoice()
    cluster: Cluster = Cluster()
    tracking: Tracking = Tracking()
    objective: Objective = Objective()
    search: Search | None = None
    steps: dict[Name, StepSpec | None] = Field(min_length=1)
    """A null step is left out."""

    _backend = field_validator("backend", mode="before")(_named_backend)

    @property
    def targets(self) -> list[str]:
        """All that the `_target_` of a torch module and those among its arguments name."""
        builds = (spec for spec in self.steps.values() if spec and spec.op == "model.build")
        configs = (merged(spec.base or {}, spec.config or {}) for spec in builds)
        return targets_in([config for config in configs if TARGET in config])

    @property
    def named_code(self) -> tuple[str, ...]:
        """What a launch imports."""
        return (*self.imports, *self.targets)


@dataclass(frozen=True)
class Composed:
    """A manifest as plain values, and what only its unresolved form could tell."""

    values: dict[str, Any]
    """Without the sections that nothing refers to."""
    overrides: tuple[str, ...] = ()
    bases: Mapping[str, str] = field(default_factory=dict)
    """For each step whose `base` is a whole section, that section's name."""
    linked: dict[str, Any] = field(default_factory=dict)
    """`values` as OmegaConf reads them, with references to other keys kept as references."""

    @property
    def but_for_seed(self) -> str:
        """Equal for two manifests that differ in nothing else."""
        return repr({**self.values, "seed": None})

    def with_seed(self, seed: int, overrides: Sequence[str]) -> Composed:
        """Of one in which nothing refers to the seed."""
        values, linked = ({**each, "seed": seed} for each in (self.values, self.linked))
        return replace(self, values=values, linked=linked, overrides=tuple(overrides))


def written_at(unresolved: Mapping[str, Any], key: str) -> str:
    """The key at which a value is set, past each `${section}` that leads to it."""
    node: Any = unresolved
    parts = key.split(".")
    for depth, part in enumerate(parts[:-1], 1):
        node = node.get(part) if isinstance(node, Mapping) else None
        if section := section_named(node):
            return written_at(unresolved, ".".join([section, *parts[depth:]]))
    return key


def section_named(value: object) -> str | None:
    """`a.b`, if the value is just `${a.b}`."""
    found = re.fullmatch(r"\$\{([\w.]+)}", value) if isinstance(value, str) else None
    return found[1] if found else None
