"""The step that trains a model."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pydantic import PrivateAttr

from plait.backends.background import patiently
from plait.backends.selection import open_backend, open_learner, traits_of
from plait.errors import InputError, located
from plait.ops.graph import Graph
from plait.ops.narrowing import held_as_stored
from plait.ops.update import Update, build_update
from plait.pipelines.artifacts import Artifact, digest_file
from plait.pipelines.checkpoints.checkpoint import (
    MARKER,
    Position,
    checkpoint_files,
    find_checkpoint,
)
from plait.pipelines.checkpoints.resuming import check_resumable, optimizer_state
from plait.pipelines.checkpoints.saving import CheckpointWriter
from plait.pipelines.checkpoints.series import Series
from plait.pipelines.context import Context, Setting
from plait.pipelines.course import Course
from plait.pipelines.data.packed import open_training
from plait.pipelines.data.task import token_columns
from plait.pipelines.data.types import IMAGE, TRAIN, VALIDATION, Dataset
from plait.pipelines.evaluation.scoring import scoring_graph
from plait.pipelines.models.feed import Feed, check_context, check_feed, require_window
from plait.pipelines.models.folder import describe_model, weights_of
from plait.pipelines.models.media import with_media_of
from plait.pipelines.models.model import Model, keeps_half
from plait.pipelines.models.soundness import check_classes, check_precision
from plait.pipelines.models.trained_on import TrainedOn, held_out
from plait.pipelines.models.weights import as_base, open_weights
from plait.pipelines.step import Step, step
from plait.pipelines.training.admission import Admission, capacity_of
from plait.pipelines.training.auto import agreed_rows, without_auto
from plait.pipelines.training.budget import GIB, UNKNOWN, Budget, longest_rows, row_lengths
from plait.pipelines.training.compiling import is_ragged
from plait.pipelines.training.courses import describe_course
from plait.pipelines.training.divergence import Diagnosis
from plait.pipelines.training.length import Length
from plait.pipelines.training.loop import Loop
from plait.pipelines.training.meter import FLOP_RATE, MEMORY, MFU, PADDING, Meter
from plait.pipelines.training.micro_batches import MicroBatcher
from plait.pipelines.training.packing import check_packing, training_graph
from plait.pipelines.training.profiling import Profiler, check_profiling
from plait.pipelines.training.settings import Training
from plait.pipelines.training.starting import find_start, take_over
from plait.pipelines.training.validation import Criterion, Validator, check_validation


@step("train.fit")
class Fit(Step, Training):
    """Train on the train split. The artifact is the last checkpoint, with the best one inside."""

    version = 2
    uses_backend = True
    trains = True
    resume_field = "checkpoint.resume"
    runs = (resume_field,)
    _beginning: Course | None = PrivateAttr(None)
    """If it trains only as far as several trainings are the same."""

    def check(self, setting: Setting, model: Model, data: Dataset) -> Model:
        model = with_media_of(model, data).trained_with(self.context)
        graph, update = self.graphs(model)
        scored = scoring_graph(model.graph(training=True) if self.isolated else graph)
        check_feed(model, scored, data, TRAIN)
        check_packing(model, scored, self, data)
        require_window(check_context(model, self.context, "train.context"), data, "train.context")
        for part in (update.measured, update.graph):
            traits_of(setting.backend).refuse_unsupported(part, compiled=self.compiled)
        self.layout.refuse_untested(traits_of(setting.backend), update)
        check_profiling(self, traits_of(setting.backend))
        self.check_shares(setting.backend)
        self.check_weights(data)
        check_validation(self, model, data)
        if self.tokens and all(column.shape for column in token_columns(data).values()):
            hint = "set train.epochs or train.steps"
            raise InputError("the data has no tokens to count", place="train.tokens", hint=hint)
        if self.augment and not (data.media and data.media.column == IMAGE):
            raise InputError("the data has no images", place="train.augment", hint="set it to null")
        if self.steps:  # Any other length is checked once the data has told it.
            self.check_warmup()
        if self.checkpoint.source:
            with located("checkpoint.resume"):
                start = find_checkpoint(self.checkpoint.source)
                check_resumable(
                    start, model, self._end(setting, self.steps or start.position.update)
                )
        trained: dict[str, Any] = {
            "updates": self.steps or 1,
            "continues": False,
            "framing": data.framing,
        }
        if not model.frozen:
            trained["stored_as"] = None
        return model.model_copy(update=trained)

    def identity(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        if self._beginning:
            return self._beginning.identity()
        inert = {"log_every", "checkpoint", "compile", "memory_gb", "check_memory", "peak_tflops"}
        inert |= {"activation_checkpointing", "norms_every", "profile", "profile_after"}
        config = self.model_dump(mode="json", exclude=inert) | self.debugging()
        divided = self.fixed_micro_batch or self.workers > 1
        if not (divided and self.graphs(inputs["model"])[0].placement_sensitive):
            config |= {"micro_batch_size": None, "workers": 1}
        if config["workers"] == 1:
            config["strategy"] = None
        if self.schedule.warmup is None:
            config["schedule"]["default_warmup"] = self.schedule.default_warmup
        if self.schedule.kind != "wsd":
            del config["schedule"]["cooldown"]
        if not self.augment:
            del config["augment"]
        if self.checkpoint.metric != "loss":
            config["metric"] = self.checkpoint.metric
        source = self.checkpoint.source
        config["resume"] = source and digest_file(find_checkpoint(source).path / MARKER)
        return config

    def course(
        self,
        setting: Setting,
        inputs: Mapping[str, Any],
        fetch: Callable[[str], Artifact[Any] | None],
    ) -> Course | None:
        model, data = inputs["model"], inputs["data"]
        # A subclass may depend on its length, and a torch module on state that no checkpoint has.
        if type(self) is not Fit or model.module or self.checkpoint.resume == "never":
            return None
        if self.profile:  # A trace is of its own updates, and no checkpoint carries one.
            return None
        budget = self._expected_budget(setting, model, data)
        return describe_course(budget, self.identity(inputs), model, data, partial(fetch, "data"))

    def cut_short(self, course: Course) -> Fit:
        kept = self.checkpoint.model_copy(update={"milestones": tuple(sorted(course.milestones))})
        shorter = self.model_copy(update={"checkpoint": kept})
        shorter._beginning = course
        return shorter

    def peak_bytes(self, setting: Setting, inputs: Mapping[str, Any]) -> int | None:
        """With the whole batch at once if `auto` could choose that, as it would alone."""
        if inputs["model"].module:
            return None
        budget = self._expected_budget(setting, inputs["model"], inputs["data"])
        return budget.memory(budget.rows(UNKNOWN)).peak

    def lacking(self, facts: Mapping[str, str]) -> str | None:
        """Milestones are not in the key, so that a run which is under way can be given more."""
        kept, asked = (json.loads(facts.get(name, "[]")) for name in ("checkpoints", "milestones"))
        within = {update for update in self.checkpoint.milestones if update < max(kept, default=0)}
        new = within - {*kept, *asked}
        return f"no checkpoint of update {min(new)} was kept" if new else None

    def graphs_run(self, setting: Setting, inputs: Mapping[str, Any]) -> list[Graph]:
        _, update = self.graphs(inputs["model"])
        return [update.measured, update.graph]

    def declarations(self, inputs: Mapping[str, Any]) -> list[type]:
        model, graph = inputs["model"], inputs["model"].graph()
        criterion = Criterion.of(self, graph, model, inputs["data"])
        return [type(metric) for metric in criterion.beside_own(graph)]

    def keeps_best(self) -> bool:
        return bool(self.eval_every)

    def kept_milestones(self) -> tuple[int, ...]:
        return self.checkpoint.milestones

    def scored_split(self) -> str:
        return TRAIN

    def overrides_to_resume(
        self, checkpoint: str, then: Mapping[str, Any], now: Mapping[str, Any]
    ) -> dict[str, str]:
        """The checkpoint's tokenizer takes the place of another that would be trained now."""
        tokenizers = (types.get("model", {}).get("tokenizer") or {} for types in (then, now))
        old, new = (tokenizer.get("digest") for tokenizer in tokenizers)
        return {} if old in (None, new) else {"model.source": checkpoint}

    def run(self, context: Context, model: Artifact[Model], data: Artifact[Dataset]) -> Model:
        examples = open_training(data, self.context or model.type.context, isolated=self.isolated)
        length = Length.of(self, examples)
        fit = self.lasting(length.updates)
        trained = fit.check(context, model.type, data.type)
        graph, update = self.graphs(model.type)
        end = self._end(context, length.updates)
        start = find_start(self.checkpoint, context, model, end)
        resumed = bool(start and start.path.parent == context.checkpoints)
        until = self._beginning.length if self._beginning else None
        weights = open_weights(start.path, graph.variables) if start else weights_of(model)
        # Not all that are untrained: a torch module may move its own, such as an average.
        frozen = {name: weights[name] for name in graph.parameters if name in model.type.frozen}
        if keeps_half(self.precision):
            update = replace(update, measured=held_as_stored(update.measured, frozen))
        check_classes(model.type, data)
        check_precision(model.type, graph, data, *data.type.splits)
        backend = open_backend(context.backend)
        budget = Budget(fit, update, context.backend, longest_rows(model.type, update, examples))
        if not until:
            figures = length.figures(budget.flops_each(examples))
            context.note(", ".join(f"{figure} {label}" for label, figure in figures.items()))
        capacity = capacity_of(backend, context.team)
        rows = agreed_rows(budget, capacity, context)
        expected = fit._expected_budget(context, model.type, data.type)
        settings = without_auto(expected, rows, backend, context, ragged=is_ragged(self, data.type))
        settings.check_shares(context.backend)
        admission = Admission(budget.with_compile(settings.compiled), rows, capacity)
        admission.before_loading()

        peak = backend.watch_peak()  # From before the weights are read.
        fresh = update.graph.initial_weights(context.seed)
        context.record(device=backend.device, precision=self.precision)
        learner = open_learner(
            backend,
            update,
            weights | (optimizer_state(start, update) if start else fresh),
            compiled=settings.compiled,
            recompute=self.activation_checkpointing,
            group=context.team,
            strategy=self.strategy,
        )
        # With more CPUs free than it first had, it must still reach the same bits.
        threads = backend.limit_threads(start.position.threads if start else None)
        feed = Feed(trained, data.type, examples, learner.bucket)
        batches = MicroBatcher(settings, context, learner.group, examples, feed)
        first = start.position.update + 1 if start else 1
        admission.before_training(learner, lambda: batches(first).micro_batches)
        meter = Meter(budget, examples.unit, feed.token_inputs, learner.group, peak, backend.device)
        series = Series(context)

        with ExitStack() as stack:
            scratch = TemporaryDirectory(None, f"{context.output.name}-", context.output.parent)
            folder = Path(stack.enter_context(scratch))
            described = Artifact(folder, trained)
            describe_model(folder, trained, model.path)
            trained_on = TrainedOn.open(start.path if start else model.path)
            (trained_on | self._trained_on(context, data)).save(folder)
            name, data = held_out(folder, data, VALIDATION, folder, context.note)
            validator = None
            if self.eval_every:
                validator = Validator(
                    settings, context, learner, described, data, name, batches.rows
                )
            # Rank 0 links each checkpoint to them, and no trained model depends on a generator.
            links = frozen and context.team.is_rank_zero
            frozen = patiently(context.team, lambda _: as_base(frozen, folder) if links else frozen)
            hold_end = self.schedule.hold_end(length.updates)
            writer = CheckpointWriter(
                context,
                learner,
                described,
                frozen,
                end,
                keep=self.checkpoint.keep,
                milestones=self.checkpoint.milestones,
                branch_points=[hold_end] if hold_end else [],
                threads=threads,
                latest=start.path if start else None,
            )
            stack.enter_context(writer)
            if start:
                take_over(start, validator, writer, series, resumed=resumed)
            diagnosis = Diagnosis(
                settings, context, learner, update, batches, validator, writer, weights | fresh
            )
            stack.enter_context(diagnosis.explaining())
            drawn = stack.enter_context(closing(batches.prefetched(first)))
            profiler = stack.enter_context(Profiler(settings, context, backend, meter, first))
            loop = Loop(
                settings, context, learner, drawn, meter, validator, writer, series, profiler, until
            )
            loop.after_first_update = lambda: admission.after_first_update(peak())
            validation_due = bool(start and start.position.validation_due)
            loop.run(first, validation_due=validation_due, resumed=resumed)

        context.report(series.latest("train/loss", meter.rate_name, FLOP_RATE, MFU, PADDING))
        context.report(series.latest(f"train/{examples.unit}", "train/epochs"))
        if not model.type.module:  # Its activations are not known.
            context.report({"train/predicted_peak_memory_gb": budget.memory(rows).peak / GIB})
        earlier = series.latest(MEMORY).values() if resumed else ()  # No update may have been left.
        context.report({"train/peak_memory_gb": max([peak() / GIB, *earlier])})
        return trained.model_copy(update={"updates": writer.end.update})

    def reads(self) -> list[Path]:
        return checkpoint_files(self.checkpoint.source) if self.checkpoint.source else []

    def team_size(self) -> int:
        return self.workers

    def graphs(self, model: Model) -> tuple[Graph, Update]:
        graph = training_graph(model, self)
        scoring_graph(graph)
        return graph, build_update(graph, self.optimizer, self.clip, self.precision)

    def _expected_budget(self, setting: Setting, model: Model, data: Dataset) -> Budget:
        """From the inputs' types alone, so that the driver and the workers come to the same."""
        _, update = self.graphs(model)
        lengths, _ = row_lengths(model, update.measured, data, self.context)
        return Budget(self, update, setting.backend, lengths)

    def _trained_on(self, context: Context, data: Artifact[Dataset]) -> TrainedOn:
        """Only rank 0 reads through the data."""
        known = TrainedOn.of(data) if context.team.is_rank_zero else TrainedOn()
        return TrainedOn(**context.team.broadcast_arrays(vars(known)))

    def _end(self, setting: Setting, updates: int) -> Position:
        return Position(
            update=updates,
            seed=setting.seed,
            batch_size=self.batch_size,
            optimizer=self.optimizer.op,
        )
