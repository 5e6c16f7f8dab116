"""What a manifest can say about training."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import (
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from plait.backends.choice import BackendChoice
from plait.backends.parallel import Layout, Strategy
from plait.backends.selection import traits_of
from plait.errors import InputError, suggest
from plait.ops.schema import Config
from plait.ops.types import Precision
from plait.ops.update import OptimizerSpec
from plait.pipelines.data.media.augmentation import Augmentation
from plait.pipelines.data.types import TRAIN, Dataset
from plait.pipelines.training.schedule import Schedule

_Weight = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Checkpointing(Config):
    """When checkpoints are written, and which one training goes on from."""

    every: NonNegativeInt = 500
    """Updates between checkpoints, or 0 for no such limit."""
    minutes: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = 15
    """The longest time between checkpoints, or 0 for no such limit."""
    keep: PositiveInt = 2
    """How many of the newest stay. Once training has ended, the final one is among them."""
    milestones: tuple[PositiveInt, ...] = ()
    """Updates whose checkpoints are written, and stay besides those."""
    resume: str = "auto"
    """`auto` (this very run's last checkpoint), `never`, or a path or run id to go on from."""
    metric: str = "loss"
    """The validation metric that chooses the best model, or `NAME/METRIC` for one source's."""

    @property
    def source(self) -> str | None:
        return None if self.resume in ("auto", "never") else self.resume


class Source(Config):
    """An entry of `data.mix`, whose other keys say how it is read."""

    model_config = ConfigDict(extra="ignore")

    weight: dict[NonNegativeInt, _Weight] = Field(default_factory=lambda: {1: 1.0})
    """One for the whole run, or one from each of these updates on."""

    @field_validator("weight", mode="before")
    @classmethod
    def _from_the_start(cls, weight: object) -> object:
        return weight if isinstance(weight, dict) else {1: weight}

    def weight_at(self, update: int) -> float:
        return self.weight.get(max((n for n in self.weight if n <= update), default=-1), 0.0)


class Training(Config):
    """The settings of `train.fit`."""

    steps: PositiveInt | None = None
    """Updates in all, counting those of a checkpoint that it goes on from."""
    epochs: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    """In place of `steps`: how many times the training data's size to train on."""
    tokens: PositiveInt | None = None
    """In place of `steps`: how many tokens to train on, padding aside."""
    mix: dict[str, Source | None] | None = None
    """The weights of a mixture's sources, which are shares of the tokens. Each is 1 by default."""
    batch_size: PositiveInt
    """Examples in each update."""
    micro_batch_size: PositiveInt | Literal["auto"] | None = None
    """Examples in each micro-batch on one worker; by default all of its share."""
    memory_gb: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    """Each worker's memory in GiB; by default what its device turns out to have."""
    check_memory: bool = True
    """Whether to refuse a step that is predicted not to fit."""
    peak_tflops: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    """Each device's rated TFLOP/s in this precision, for `train/mfu`, if Plait does not know it."""
    context: PositiveInt | None = None
    """Tokens in a window; by default the model's context."""
    pack: bool = False
    """Fill each window with whole rows, none of which sees another. A window is then an example."""
    isolate: bool = False
    """Whether the packed documents of a stream are kept from seeing each other."""
    augment: Augmentation | None = None
    """Random crops and flips of the training images."""
    optimizer: OptimizerSpec = OptimizerSpec()
    schedule: Schedule = Schedule(warmup=0)
    clip: PositiveFloat | None = None
    """The largest norm of the whole gradient."""
    precision: Precision = "fp32"
    compile: bool | Literal["auto"] = "auto"
    """`auto` compiles if the run is long enough to repay it. `xla` always compiles."""
    workers: PositiveInt = 1
    """Processes that each take a share of every batch."""
    strategy: Strategy = "ddp"
    """Whether each worker holds all the weights and optimizer state, or a shard of them."""
    activation_checkpointing: bool = False
    """Keep only each layer's inputs for the backward pass, and compute the rest again."""
    log_every: PositiveInt = 10
    norms_every: NonNegativeInt | None = None
    """Updates between points of each layer's gradient, weight and activation norms."""
    profile: NonNegativeInt | None = None
    """How many updates the framework's profiler is to trace."""
    profile_after: NonNegativeInt = 5
    """Updates before those, in which to compile and warm up. A short run has fewer."""
    eval_every: NonNegativeInt | None = None
    """Updates between evaluations on the validation split, which also choose the best model."""
    eval_examples: PositiveInt | None = None
    """Score only this many, evenly spread, and report them as `validation_sample/...`."""
    patience: PositiveInt | None = None
    """Stop after this many evaluations in a row without a new best."""
    checkpoint: Checkpointing = Checkpointing()

    @model_validator(mode="before")
    @classmethod
    def _one_length(cls, config: Any) -> Any:
        if not isinstance(config, dict):
            return config
        given = [key for key in ("epochs", "tokens", "steps") if config.get(key) is not None]
        if not given or given[:2] == ["epochs", "tokens"]:
            raise ValueError("needs one of steps, epochs and tokens, and not both of the last two")
        return config if given[0] == "steps" else {**config, "steps": None}

    @field_validator("micro_batch_size", mode="before")
    @classmethod
    def _number_or_auto(cls, value: object) -> object:
        if isinstance(value, str) and value != "auto" and not value.isdigit():
            raise ValueError("should be a number of rows, auto or null")
        return value

    @field_validator("schedule")
    @classmethod
    def _settle_warmup(cls, schedule: Schedule, info: ValidationInfo) -> Schedule:
        """The key holds the number of updates, whether it was set or is the default."""
        if not info.data.get("steps"):  # Only the data can tell, or it has its own error.
            return schedule
        return schedule.model_copy(update={"warmup": schedule.warmup_in(info.data["steps"])})

    def lasting(self, updates: int) -> Self:
        """With the length that `epochs` or `tokens` came to."""
        return self.model_copy(update={"steps": updates})

    @property
    def updates(self) -> int:
        assert self.steps, "the length has not been worked out"
        return self.steps

    def lr_factor(self, update: int) -> float:
        return self.schedule.factor(update - 1, self.updates)

    def debugging(self) -> dict[str, Any]:
        """For the key. No weight depends on these, but a cached result would lack what they ask."""
        asked: dict[str, Any] = {"norms_every": self.norms_every} if self.norms_every else {}
        if self.profile:  # A trace also shows how the work is laid out.
            layout = {"compile", "micro_batch_size", "workers", "strategy"}
            shown = {"profile", "profile_after", "activation_checkpointing", *layout}
            asked["trace"] = self.model_dump(include=shown)
        return asked

    def weights(self, sources: Sequence[str]) -> dict[int, dict[str, float]]:
        """Of the sources that have a training split, from each update at which one changes."""
        mix = {name: (self.mix or {}).get(name) or Source() for name in sources}
        starts = sorted({1, *(n for source in mix.values() for n in source.weight if n)})
        return {n: {name: source.weight_at(n) for name, source in mix.items()} for n in starts}

    def check_weights(self, data: Dataset) -> None:
        trained = [name for name, source in data.sources.items() if TRAIN in source.splits]
        for name, source in (self.mix or {}).items():
            if trained and name not in trained and source and any(source.weight.values()):
                raise InputError(
                    "has a weight, but is no source with a training split",
                    place=f"data.mix.{name}",
                    hint="set its weight to 0" if name in data.sources else suggest(name, trained),
                )
        for update, weights in self.weights(trained).items():
            if weights and not any(weights.values()):
                raise InputError(f"every weight is 0 at update {update}", place="data.mix")

    @property
    def fixed_micro_batch(self) -> int | None:
        """None where it is the whole batch, or is still to be chosen."""
        return None if self.micro_batch_size == "auto" else self.micro_batch_size

    @property
    def isolated(self) -> bool:
        """Whether batches and the graph have `segments` and `positions`."""
        return self.pack or self.isolate

    @property
    def compiled(self) -> bool:
        """False while it is still to be chosen."""
        return self.compile is True

    @property
    def layout(self) -> Layout:
        return Layout(self.workers, self.strategy, self.activation_checkpointing)

    def check_warmup(self) -> None:
        warmup, length = self.schedule.warmup_in(self.updates), self.schedule.steps or self.updates
        if warmup > length:
            raise InputError(
                f"is {warmup} updates, but the schedule has only {length}, so the rate would "
                "never reach optimizer.lr",
                place="train.schedule.warmup",
                hint="lower it, or set it to null for one that fits; to stop part-way on a "
                "longer schedule, set train.schedule.steps",
            )

    def check_shares(self, backend: BackendChoice) -> None:
        if self.batch_size < self.workers:
            raise InputError(
                f"a batch of {self.batch_size} leaves some of {self.workers} workers without a row",
                place="train.batch_size",
                hint="it counts the rows of all workers together",
            )
        in_step = self.layout.sharded and not traits_of(backend).compiler_shards
        if in_step and self.micro_batch_size == 1 and self.batch_size % self.workers:
            raise InputError(
                f"under fsdp all workers take the same number of micro-batches, which "
                f"{self.batch_size} rows, one at a time, do not allow among {self.workers}",
                place="train.batch_size",
                hint="make it a multiple of train.workers, or raise train.micro_batch_size",
            )
