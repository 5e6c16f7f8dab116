"""The step that runs a graph over a data set, or simulates one, and stores the outputs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field, NonNegativeInt, PositiveInt

from plait.backends.interface import Backend, derive_seed
from plait.backends.selection import open_backend, traits_of
from plait.errors import InputError, located, suggest
from plait.ops.assembly import refuse_unused_settings
from plait.ops.graph import Arrays, Graph
from plait.ops.passes import select
from plait.ops.schema import validate
from plait.ops.sizes import Size, symbol, symbols
from plait.ops.spec import ModelSpec
from plait.ops.types import Precision
from plait.pipelines.artifacts import Artifact, ArtifactType
from plait.pipelines.context import Context, Setting
from plait.pipelines.data.batches import open_split
from plait.pipelines.data.storage import rows_file, write_rows
from plait.pipelines.data.types import LABEL, TRAIN, VALIDATION, Dataset, with_masks
from plait.pipelines.inference.graph_outputs import (
    MAX_METRICS,
    Axes,
    Stored,
    as_metrics,
    check_constant,
    column_for,
    mask_of,
    row_columns,
    rows_of,
)
from plait.pipelines.models.feed import Feed, check_feed
from plait.pipelines.models.folder import at_checkpoint, weights_of
from plait.pipelines.models.model import Model
from plait.pipelines.models.soundness import check_precision
from plait.pipelines.step import Step, step
from plait.pipelines.store.run_model import WhichCheckpoint


@dataclass(frozen=True)
class _Job:
    """What a graph.run step comes to, once it is checked."""

    model: Model
    graph: Graph
    stored: dict[str, Stored]
    kept: tuple[str, ...]
    reported: tuple[str, ...]
    result: Dataset


@step("graph.run")
class RunGraph(Step):
    """Run a graph in evaluation mode: over `data`, for `rows` simulated rows, or else once.

    Outputs whose first axis is the batch become columns, and one called NAME_mask trims NAME to a
    ragged column. The others are reported as metrics.
    """

    uses_backend = True

    spec: dict[str, Any] | None = None
    """A graph, written as a model is; by default the input `model`. Given both, it may use that
    model's settings and definitions, and takes its weights from it by name."""
    outputs: Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    """By default all of the graph's."""
    keep: tuple[str, ...] | None = None
    """Numeric columns of the data to store beside them; by default its label."""
    splits: Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    """By default all of the data's."""
    rows: PositiveInt | None = None
    """How many to simulate. The graph makes `$batch` of them in each call."""
    validation_fraction: Annotated[float, Field(ge=0, lt=1)] = 0.1
    """The share of simulated rows that is held out."""
    batch_size: PositiveInt = 64
    precision: Precision = "fp32"
    checkpoint: WhichCheckpoint = "last"
    """Which weights of the input `model`."""
    seed: NonNegativeInt | None = None
    """By default the manifest's. Set it to simulate the same rows throughout a sweep of seeds."""

    def check(
        self, setting: Setting, model: Model | None = None, data: Dataset | None = None
    ) -> Dataset:
        return self._job(setting, model, data).result

    def keeps_examples(self, gives: ArtifactType) -> bool:
        """Features that keep their labels are still those examples."""
        return isinstance(gives, Dataset) and gives.labelled

    def graphs_run(self, setting: Setting, inputs: Mapping[str, Any]) -> list[Graph]:
        return [self._job(setting, inputs.get("model"), inputs.get("data")).graph]

    def run(
        self,
        context: Context,
        model: Artifact[Model] | None = None,
        data: Artifact[Dataset] | None = None,
    ) -> Dataset:
        job = self._job(context, model.type if model else None, data.type if data else None)
        seed = context.seed if self.seed is None else self.seed
        graph = job.graph
        if self.rows:  # No input tells a simulation's batch size, so it is built in.
            sizes = {"batch": min(self.batch_size, self.rows)}
            graph = select(self._graph(job.model, sizes), graph.outputs)
        if model:
            arrays = weights_of(at_checkpoint(model, self.checkpoint))
        else:
            arrays = graph.initial_weights(seed)
        backend = open_backend(context.backend)
        context.record(device=backend.device)
        execute = backend.bind(backend.fitted(graph, arrays), arrays)

        columns = {name: how.column for name, how in job.stored.items()}
        counts: dict[str, int | None] = {}
        outputs: Arrays = {}
        for split, size in job.result.splits.items():
            total, batches = (
                self._batches(job, data, split, backend) if data else self._draws(size or 0)
            )
            with write_rows(rows_file(context.output, split), columns) as writer:
                for batch, inputs in batches:
                    outputs = execute(inputs, derive_seed(seed, writer.count, *split.encode()))
                    outputs |= {name: batch[name] for name in job.kept}
                    rows = rows_of(outputs, batch, job.stored) if data or self.rows else [outputs]
                    for _, row in zip(range(total - writer.count), rows, strict=False):
                        writer.add({n: row[n][()] for n in columns})
                    context.progress(writer.count, total, split)
            counts[split] = writer.count
        context.report(as_metrics({n: outputs[n] for n in job.reported if n in outputs}))
        return job.result.model_copy(update={"splits": counts})

    def _draws(self, total: int) -> tuple[int, Iterator[tuple[Arrays, Arrays]]]:
        return total, (({}, {}) for _ in range(0, total, self.batch_size))

    def _batches(
        self, job: _Job, data: Artifact[Dataset], split: str, backend: Backend
    ) -> tuple[int, Iterator[tuple[Arrays, Arrays]]]:
        """A split's size, and each batch with the graph's inputs for it."""
        check_precision(job.model, job.graph, data, split)
        examples = open_split(data, split, context=job.model.context)
        feed, every = Feed(job.model, data.type, examples, backend.bucket), range(len(examples))
        batches = (
            examples.batch(every[i : i + self.batch_size]) for i in every[:: self.batch_size]
        )
        return len(every), ((batch, feed(batch)) for batch in batches)

    def _model(self, given: Model | None) -> Model:
        if self.spec is None:
            if given is None:
                raise InputError(
                    "there is no graph to run", hint="set `spec`, or connect a `model`"
                )
            return given
        spec = validate(ModelSpec, self.spec, "spec")
        if given is None:
            refuse_unused_settings(spec, "spec", allowed=["context"])
            return Model(spec=spec)
        own = given.spec
        spec = spec.model_copy(update={"definitions": {**own.definitions, **spec.definitions}})
        refuse_unused_settings(spec, "spec", allowed=["context", *own.settings])
        spec = spec.model_copy(update={"settings": {**own.settings, **spec.settings}})
        return given.model_copy(update={"spec": spec})

    def _graph(self, model: Model, sizes: Mapping[str, Size] | None) -> Graph:
        place = "model" if self.spec is None else "spec"
        return model.graph(precision=self.precision, sizes=sizes, place=place)

    def _job(self, setting: Setting, given: Model | None, data: Dataset | None) -> _Job:
        if data and self.rows:
            raise InputError("`rows` is for simulating, and cannot be set with an input `data`")
        if not data and (self.keep or self.splits):
            raise InputError("`keep` and `splits` need an input `data`")
        model = self._model(given)
        sizes = {"batch": symbol("batch")} if self.rows else None
        whole = self._graph(model, sizes)
        if given and self.spec:
            _check_weights(whole, given.graph(precision=self.precision))
        for name in self.outputs or ():
            if name not in whole.outputs:
                hint = suggest(name, whole.outputs)
                raise InputError(f"the graph has no output {name!r}", hint=hint)
        graph = select(whole, self.outputs or whole.outputs)
        traits_of(setting.backend).refuse_unsupported(graph)
        if data:
            check_feed(model, graph, data, *(self.splits or ()))
        elif graph.inputs:
            raise InputError(
                f"nothing feeds the graph's inputs: {', '.join(graph.inputs)}",
                hint="connect `data`, or choose `outputs` that do not need them",
            )
        if data or self.rows:
            return self._row_job(model, graph, Axes.of(model.spec, whole, data), data)
        stored = {}
        for name, value in graph.outputs.items():
            with located(f"outputs.{name}"):
                stored[name] = Stored(
                    column_for(value, [0 if symbols(n) else n for n in value.shape])
                )
        result = Dataset(splits={TRAIN: 1}, columns={n: how.column for n, how in stored.items()})
        return _Job(model, graph, stored, (), _small(graph, list(stored)), result)

    def _row_job(self, model: Model, graph: Graph, axes: Axes, data: Dataset | None) -> _Job:
        stored = row_columns(graph, axes, [name for name, n in model.sizes.items() if n is None])
        if not stored:
            raise InputError(
                "no output has the batch as its first axis, so there are no rows to store",
                hint="a simulation makes `$batch` rows at a time, as with {batch: $batch}",
            )
        others = [name for name, v in graph.outputs.items() if v.shape[:1] != (axes.rows,)]
        for name in others:
            check_constant(graph, name)
        if too_large := set(others) - set(_small(graph, others)):
            raise InputError(
                f"has no batch axis, and more than {MAX_METRICS} numbers to report as metrics",
                place=f"outputs.{min(too_large)}",
            )
        kept = self._kept(data, stored) if data else {}
        columns, masks = with_masks({name: how.column for name, how in (stored | kept).items()})
        labelled = bool(data and data.labelled and LABEL in kept)
        result = Dataset(
            splits=self._sizes(data),
            columns=columns,
            masks=masks,
            labelled=labelled,
            labels=data.labels if data and labelled else None,
            padding={n: pad for n, pad in data.padding.items() if n in kept} if data else {},
        )
        return _Job(model, graph, stored | kept, tuple(kept), tuple(others), result)

    def _kept(self, data: Dataset, outputs: Mapping[str, Stored]) -> dict[str, Stored]:
        default = [LABEL] if data.labelled and LABEL not in outputs else []
        numeric = [
            n for n, column in data.columns.items() if column.numeric and n not in data.masks
        ]
        kept = {}
        for name in default if self.keep is None else self.keep:
            if name not in numeric:
                hint = suggest(name, numeric)
                raise InputError(f"keep: the data has no numeric column {name!r}", hint=hint)
            if name in outputs:
                raise InputError(f"keep: {name!r} is also an output", hint="rename the output")
            column = data.columns[name]
            kept[name] = Stored(column, data_mask=mask_of(data, name) if column.ragged else None)
            if column.ragged and not kept[name].data_mask:
                raise InputError(f"keep: the ragged column {name!r} has no mask to trim it by")
        return kept

    def _sizes(self, data: Dataset | None) -> dict[str, int | None]:
        if data:  # A document's rows are its windows, which are counted as they are run.
            return {
                s: None if data.document else data.splits[s] for s in self.splits or data.splits
            }
        rows = self.rows or 0
        held_out = round(rows * self.validation_fraction)
        if self.validation_fraction and not 0 < held_out < rows:
            raise InputError(
                f"a validation_fraction of {self.validation_fraction} of {rows} rows leaves a "
                "split empty",
                hint="simulate more rows, or set validation_fraction to 0",
            )
        return {TRAIN: rows - held_out, VALIDATION: held_out} if held_out else {TRAIN: rows}


def _small(graph: Graph, names: list[str]) -> tuple[str, ...]:
    sizes = {name: graph.outputs[name].type.size for name in names}
    return tuple(name for name, n in sizes.items() if not isinstance(n, int) or n <= MAX_METRICS)


def _check_weights(graph: Graph, trained: Graph) -> None:
    """With a model connected, nothing may quietly start from random weights."""
    for name, variable in graph.variables.items():
        if name not in trained.variables:
            hint = suggest(name, trained.variables) or "name its nodes as the model does"
            raise InputError(f"the model has no weight {name!r}", place="spec", hint=hint)
        wanted, found = (
            f"{v.constraint or ''} {v.value.type}".strip()
            for v in (variable, trained.variables[name])
        )
        if wanted != found:
            raise InputError(f"{name} is {wanted}, but the model's is {found}", place="spec")
