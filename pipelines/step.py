"""How a pipeline step is declared."""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from operator import attrgetter
from pathlib import Path
from typing import Any, ClassVar, Literal, TypeAlias, TypeVar, get_args, get_type_hints

from plait.errors import InputError, suggest
from plait.ops.graph import Graph
from plait.ops.registry import is_scoped
from plait.ops.schema import Config
from plait.pipelines.artifacts import Artifact, ArtifactType, Files
from plait.pipelines.context import Setting
from plait.pipelines.course import Course

# Importing these registers the built-in steps. They import heavy libraries only as they run.
_BUILT_IN = (
    "building.build",
    "building.load",
    "building.preprocessing",
    "checkpoints.steps",
    "data.load",
    "data.media.audio",
    "data.media.images",
    "data.mixture",
    "evaluation.bench",
    "evaluation.by_likelihood",
    "evaluation.exact_match",
    "evaluation.harness.step",
    "inference.graph_run",
    "inference.samples",
    "models.edits.graft",
    "models.edits.surgery",
    "models.edits.tuning",
    "tokenization.decode",
    "tokenization.encode",
    "tokenization.load",
    "tokenization.train",
    "training.fit",
    "training.preference",
)
_STEPS: dict[str, type[Step]] = {}

WhichCheckpoint: TypeAlias = Literal["last", "best"]


class Step(Config):
    """A step's config is its fields; its inputs are the arguments of `run` after the context."""

    op: ClassVar[str]
    version: ClassVar[int]
    """In the key, and 1 if unset. Raise it when the same config and inputs give another result."""
    seeded: ClassVar[bool] = True
    """Whether the result may depend on the manifest's `seed`, which is then part of the key."""
    uses_backend: ClassVar[bool] = False
    trains: ClassVar[bool] = False
    """Whether it trains its input `model`. It then keeps its share of the CPUs to the end."""
    libraries: ClassVar[tuple[str, ...]] = ()
    """Distributions whose versions are part of the key."""
    destinations: ClassVar[tuple[str, ...]] = ()
    """Its fields that name a path outside the store to write to."""
    runs: ClassVar[tuple[str, ...]] = ()
    """Its fields that may name a run. A prefix, a name or `last` reaches it as the run's id."""
    resume_field: ClassVar[str | None] = None
    """For a step that keeps checkpoints, its field that says `auto`, `never` or where to start."""
    form_fields: ClassVar[tuple[str, ...]] = ()
    """Its fields that change how an example is stored, and not which examples there are."""

    def check(self, *args: Any, **inputs: Any) -> ArtifactType:
        """`check(setting, **input_types)`: refuse what cannot work, and give the output's type.

        It runs on the driver before Ray starts, so it is quick and imports no tensor framework.
        """
        return Files()

    def run(self, *args: Any, **inputs: Any) -> ArtifactType | None:
        """`run(context, **artifacts)`: fill `context.output`, and give its complete type.

        None stands for the type that `check` gave.
        """
        raise NotImplementedError

    def identity(self, inputs: Mapping[str, ArtifactType]) -> dict[str, Any]:
        """What decides the result, besides code, seed, backend and the inputs' contents.

        A step that reads something outside the store adds a digest of its contents here, unless
        it is a user's step and a file that its config names. Settings that cannot change the
        result are left out.
        """
        return self.model_dump(mode="json")

    def reads(self) -> Iterable[Path]:
        """The files outside the store that it reads, by the paths that its config gives.

        `plait submit` sends them. A user's step that does not say is taken to read the files
        that its own fields name.
        """
        return ()

    def passed_on(self) -> Mapping[str, Any]:
        """Config that it hands to the user's code. The files that this names are in its key."""
        return {}

    def graphs_run(self, setting: Setting, inputs: Mapping[str, Any]) -> Sequence[Graph]:
        """Those whose fingerprints are in the key, besides its models' own in float32."""
        return ()

    def declarations(self, inputs: Mapping[str, Any]) -> Sequence[type]:
        """The registered classes that it uses, such as metrics. Users' ones are in its key, and
        their `register()` is called in the process that runs it."""
        return ()

    def packaged_fields(self) -> Sequence[str]:
        """Those that name data which comes with Plait, and which an upgrade may thus change."""
        return ()

    def overrides_to_resume(
        self, checkpoint: str, then: Mapping[str, Any], now: Mapping[str, Any]
    ) -> dict[str, str]:
        """What to set besides `resume_field`, to go on from a checkpoint of an earlier release.

        `then` and `now` are the types of its inputs, as JSON.
        """
        return {}

    def course(
        self,
        setting: Setting,
        inputs: Mapping[str, Any],
        fetch: Callable[[str], Artifact[Any] | None],
    ) -> Course | None:
        """For a training that can share its beginning with others, what decides each update.

        `inputs` are types. `fetch` gives the files of one, if they are at hand.
        """
        return None

    def cut_short(self, course: Course) -> Step:
        """The step that trains this beginning of its course, and keeps the last checkpoint."""
        raise NotImplementedError

    def resumes(self) -> bool:
        """Whether a new attempt goes on from where the last one saved."""
        return self.resume_field is not None and attrgetter(self.resume_field)(self) != "never"

    def peak_bytes(self, setting: Setting, inputs: Mapping[str, Any]) -> int | None:
        """The most of its device's memory that it should need. If that is known, it may be given
        just a part of a GPU. `inputs` are types."""
        return None

    def keeps_best(self) -> bool:
        """For a step that trains, whether its artifact also has the best checkpoint."""
        return False

    def scored_checkpoint(self) -> WhichCheckpoint | None:
        """For a benchmark, the checkpoint of its input `model` that it scores."""
        return None

    def kept_milestones(self) -> Sequence[int]:
        """For a step that trains, the updates whose checkpoints stay in its artifact."""
        return ()

    def scored_milestones(self) -> Sequence[int]:
        """For a benchmark, the updates whose checkpoints of its input `model` it scores too."""
        return ()

    def scored_split(self) -> str | None:
        """The split of its data on which it reports Plait's own metrics, if it does."""
        return None

    def keeps_examples(self, gives: ArtifactType) -> bool:
        """Whether it only puts the examples of its input `data` in another form, such as tokens."""
        return False

    def team_size(self) -> int:
        """How many workers all call `run` at once. Each finds its rank in `context.team`."""
        return 1

    def lacking(self, facts: Mapping[str, str]) -> str | None:
        """Why a cached result that recorded these `facts` will not do, although it has the key."""
        return None

    def still_holds(self, artifact: Artifact[Any]) -> bool:
        """False makes a cached step run again, for a step that also writes outside the store."""
        return True

    @classmethod
    @cache
    def inputs(cls) -> dict[str, tuple[type[ArtifactType], bool]]:
        """Each input's type, from an `Artifact[...]` annotation, and whether it is required."""
        hints = get_type_hints(cls.run)
        _self, _context, *parameters = inspect.signature(cls.run).parameters.values()
        named = (p for p in parameters if p.kind is not p.VAR_KEYWORD)
        return {p.name: (_type_in(hints.get(p.name)), p.default is p.empty) for p in named}

    @classmethod
    def input_type(cls, name: str) -> type[ArtifactType] | None:
        """None if it has no such input. A `run` with `**inputs` takes any name."""
        if name in cls.inputs():
            return cls.inputs()[name][0]
        rest = inspect.getfullargspec(cls.run).varkw
        return _type_in(get_type_hints(cls.run).get(rest)) if rest else None


def _type_in(annotation: Any) -> type[ArtifactType]:
    while arguments := get_args(annotation):
        annotation = arguments[0]
    is_type = isinstance(annotation, type) and issubclass(annotation, ArtifactType)
    return annotation if is_type else ArtifactType


S = TypeVar("S", bound=type[Step])


def step(op: str) -> Callable[[S], S]:
    """Register a `Step` subclass under the id that manifests use."""

    def register(cls: S) -> S:
        cls.op = op
        if is_scoped(cls.__module__):  # It came with a model, which has no use for steps.
            return cls
        if op in _STEPS and _STEPS[op].__module__ != cls.__module__:
            raise InputError(f"step {op!r} is already declared in {_STEPS[op].__module__}")
        _STEPS[op] = cls
        return cls

    return register


def all_steps() -> dict[str, type[Step]]:
    for module in _BUILT_IN:
        importlib.import_module(f"plait.pipelines.{module}")
    return dict(_STEPS)


def modules_declaring(ops: Iterable[str]) -> list[str]:
    """Of those of `ops` that the program has declared by itself, such as in a notebook."""
    modules = (_STEPS[op].__module__ for op in ops if op in _STEPS)
    return [module for module in modules if not module.startswith("plait.")]


def find_step(op: str) -> type[Step]:
    steps = all_steps()
    if op not in steps:
        raise InputError(f"unknown step {op!r}", hint=suggest(op, steps))
    return steps[op]
