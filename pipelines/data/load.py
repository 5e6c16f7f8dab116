"""The step that reads data, and splits it before anything is fitted to it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar

from pydantic import Field, model_validator

from plait.errors import InputError, StepError, located, suggest
from plait.pipelines.artifacts import ArtifactType, digest_json
from plait.pipelines.context import Context, Setting
from plait.pipelines.data.converting import Conversion, rows_of
from plait.pipelines.data.document import check_start, store_document
from plait.pipelines.data.fingerprints import MEDIA_COLUMNS
from plait.pipelines.data.labels import Labels
from plait.pipelines.data.parts import Part, Splits, describe
from plait.pipelines.data.readers.cells import STRING, SchemaInference
from plait.pipelines.data.readers.lists import spread
from plait.pipelines.data.readers.remote import answer_for
from plait.pipelines.data.readers.rows import (
    ROLES,
    Dialect,
    Reading,
    Row,
    Selector,
    Selectors,
    is_preference,
)
from plait.pipelines.data.readers.sources import Source, Tables, find_source
from plait.pipelines.data.roles import check_roles, types_of, with_task
from plait.pipelines.data.splitting import Side, hold_out, leave_out_shared
from plait.pipelines.data.storage import (
    classes_in,
    copy_rows,
    read_rows,
    rows_file,
)
from plait.pipelines.data.task import Task, find_task, usual_tasks
from plait.pipelines.data.types import FILE_BREAK, TRAIN, VALIDATION, Column, Dataset, with_masks
from plait.pipelines.step import Step, step
from plait.pipelines.store.shards import open_shards

_CHECKED_ROWS = 2000


@step("data.huggingface")
class LoadData(Step, Dialect):
    """Read text, CSV, TSV, JSON, Parquet or a hub data set into train and validation splits."""

    version = 3
    seeded = False
    libraries: ClassVar[tuple[str, ...]] = ("pyarrow",)

    path: str = Field(min_length=1)
    validation: str | None = Field(None, min_length=1)
    validation_fraction: float = Field(0.1, ge=0, le=1)
    seed: int = Field(0, ge=0)
    task: str | None = None
    """By default the one that reads the roles that are set."""
    roles: dict[str, Selectors] = Field(default_factory=dict)
    """The columns for that task's other roles. In YAML each is a key like those below."""
    text: Selectors | None = None
    label: Selector | None = None
    prompt: Selectors | None = None
    response: Selector | None = None
    messages: Selector | None = None
    fields: tuple[Selector, ...] | None = None
    columns: dict[str, Column] = Field(default_factory=dict)
    classes: tuple[str | bool | int | float, ...] | None = None
    config: str | None = None
    splits: Splits = Field(default_factory=Splits)
    revision: str = "main"
    limit: int | None = Field(None, ge=1)
    mix: None = Field(None, exclude=True)
    """Only a step with `each: {key: mix}` takes a mapping here, and is then one step a source."""

    @model_validator(mode="before")
    @classmethod
    def _gather_roles(cls, config: Any) -> Any:
        return with_task(config, cls.model_fields) if isinstance(config, dict) else config

    def identity(self, inputs: Mapping[str, ArtifactType]) -> dict[str, Any]:
        sources = {"path": self.path, "validation": self.validation}
        digests = {key: path and self._source(path).digest() for key, path in sources.items()}
        return {**self.model_dump(mode="json", exclude={"revision"}), **digests}

    def packaged_fields(self) -> list[str]:
        paths = {"path": self.path, "validation": self.validation or ""}
        return [name for name, path in paths.items() if path.startswith("builtin:")]

    def reads(self) -> list[Path]:
        paths = filter(None, (self.path, self.validation))
        return [file for path in paths for file in self._source(path).files()]

    def check(self, setting: Setting) -> Dataset:
        parts = self._parts()
        if not all(part.files for part in parts):
            return self._check(parts)
        files = [file for part in parts for file in part.files]
        question = [self.version, repr(self), repr(self.column_types), list(map(str, files))]
        found = answer_for(question, files, lambda: self._check(parts).model_dump_json())
        return Dataset.model_validate_json(found)

    def _check(self, parts: list[Part]) -> Dataset:
        reading = self._reading(limit=min(self.limit or _CHECKED_ROWS, _CHECKED_ROWS))
        sizes = dict.fromkeys(split for part in parts for split in part.feeds)
        if parts[0].source.document:
            for part in parts:
                check_start(part, reading, self.limit)
            return Dataset(splits=sizes, columns={"text": STRING}, document=True, task=self.task)
        schema, _ = self._infer_schema(parts, reading, _CHECKED_ROWS)
        columns, masks = with_masks(schema.columns())
        return Dataset(
            splits=sizes, columns=columns, masks=masks, task=self.task, labelled=schema.labelled
        )

    def run(self, context: Context) -> Dataset:
        notes: dict[str, None] = {}  # Sources may be read twice, and would say everything twice.
        parts = self._parts()
        for line in describe(parts):
            context.note(line)
        reading = replace(self._reading(limit=self.limit), note=notes.setdefault)
        store = self._store_document if parts[0].source.document else self._store_rows
        source = _digest(parts)
        stored = store(context, parts, reading)
        if _digest(parts) != source:
            raise StepError(f"{self.path} changed while it was being read", hint="run again")
        for note in notes:
            context.note(note)
        if self.task and not (stored.document or stored.labels):
            files = (rows_file(context.output, split) for split in stored.splits)
            classes = find_task(self.task).classes(row for f in files for row in read_rows(f))
            stored = stored.model_copy(update={"labels": classes and tuple(classes)})
        return stored.model_copy(update={"source": source, "task": self.task})

    @property
    def _roles(self) -> dict[str, Selectors]:
        usual = {role: getattr(self, role) for role in ROLES if getattr(self, role) is not None}
        return usual | self.roles

    @property
    def _task(self) -> Task | None:
        return find_task(self.task) if self.task else None

    def _reading(self, *, limit: int | None = None) -> Reading:
        check_roles(self._roles, [self._task] if self._task else usual_tasks())
        wanted = spread(self._roles)
        if len(set(wanted.values())) < len(wanted):
            raise InputError(f"data.{' and data.'.join(wanted)} are the same column")
        others = {str(field): field for field in self.fields or () if field not in wanted.values()}
        if clash := others.keys() & self._roles.keys():
            raise InputError(
                f"data.fields lists {min(clash)!r}, a name that data.{min(clash)} takes"
            )
        file_break = FILE_BREAK if self._packs else ""
        return Reading(self, {**wanted, **others}, limit=limit, file_break=file_break)

    @property
    def _packs(self) -> bool:
        return self._task is not None and self._task.packs

    def _source(self, path: str) -> Source:
        return find_source(path, self._reading(), self.config, self.revision)

    def _parts(self) -> list[Part]:
        source, fraction = self._source(self.path), Fraction(str(self.validation_fraction))
        if source.document and dict(self._reading().wanted) not in ({}, {"text": "text"}):
            raise InputError(
                f"{self.path} is one continuous text, and has no columns",
                hint="set data.path to a table",
            )
        if self.task and not self._packs and find_task(self.task).document != source.document:
            found = "one continuous text" if source.document else "rows"
            raise InputError(f"{self.path} is {found}, which the task {self.task!r} does not read")
        other = self._source(self.validation) if self.validation else None
        if other and fraction == 1:
            raise InputError(
                "with a validation_fraction of 1, all of data.path is the validation split",
                hint="give the data to score as data.path, and leave data.validation out",
            )
        if other and other.document != source.document:
            raise InputError("data.path and data.validation must both be texts, or both tables")
        return self.splits.parts(source, other, fraction)

    def _store_document(self, context: Context, parts: list[Part], reading: Reading) -> Dataset:
        sizes = store_document(context.output, parts, reading, self.limit)
        return Dataset(splits=sizes, columns={"text": STRING}, document=True)

    def _new_inference(self, reading: Reading) -> SchemaInference:
        return SchemaInference(reading.wanted, self.column_types, self.decimal)

    @property
    def column_types(self) -> dict[str, Column]:
        """Those that are declared: by the task for its roles, or else by the user."""
        return {**self._role_types, **self.columns}

    @property
    def _role_types(self) -> dict[str, Column]:
        joined = {role: STRING for role, given in self._roles.items() if isinstance(given, tuple)}
        return joined | types_of(self._roles, self._task)

    @property
    def _checks_rows(self) -> bool:
        return self._task is not None and type(self._task).check is not Task.check

    def _declared_classes(self, schema: SchemaInference) -> Sequence[str | float] | None:
        """Labels that each have a column are those columns."""
        columns = self._roles.get(schema.class_list or "")
        return self.classes or (list(map(str, columns)) if isinstance(columns, tuple) else None)

    def _see(self, row: Row, schema: SchemaInference, labels: Labels) -> None:
        """What a task's roles need beyond their types."""
        assert self._task
        values = schema.typed(row)
        if listed := schema.class_list:
            values[listed] = labels.see_list(row, values[listed])
        with located(row.place):
            self._task.check(values)

    def _infer_schema(
        self, parts: list[Part], reading: Reading, most: int | None = None
    ) -> tuple[SchemaInference, Labels]:
        """The columns' types and the classes, from the first `most` rows of each part."""
        schema = self._new_inference(reading)
        labels = Labels(self._declared_classes(schema), self.decimal)
        sees_roles = self._task and (schema.class_list or self._checks_rows)
        complete = TRAIN in parts[0].feeds
        for part in parts:
            size, found = 0, set()
            for row in islice(rows_of(part.source, part.split, reading), most):
                schema.see(row)
                if schema.labelled:
                    found.add(labels.see(row))
                if sees_roles:
                    self._see(row, schema, labels)
                size += 1
            if not size:
                raise InputError(f"{part.source.name} has no rows")
            if size == self.limit and size > len(found) == 1:
                raise InputError(
                    f"the first {size:,} rows of {part.source.name} all have the label "
                    f"{found.pop()!r}, so data.limit leaves one class",
                    hint="raise data.limit, or shuffle the rows",
                )
            complete = complete and size != most
        for name in self.columns.keys() - schema.columns().keys():
            raise InputError(
                f"data.columns gives a type to {name!r}, which is not a column that is kept",
                hint=suggest(name, schema.columns()),
            )
        labels.check(complete=complete)
        return schema, labels

    def _is_only_text(self, parts: list[Part], reading: Reading) -> bool:
        """If so, the first row tells the columns, and the source is read once and as batches."""
        are_tables = all(isinstance(part.source, Tables) for part in parts)
        by_row = "label" in reading.wanted or self._checks_rows or is_preference(reading.wanted)
        if by_row or not are_tables:
            return False
        return self._infer_schema(parts, reading, 1)[0].only_text

    def _store_rows(self, context: Context, parts: list[Part], reading: Reading) -> Dataset:
        once = self._is_only_text(parts, reading)
        schema, labels = self._infer_schema(parts, reading, 1 if once else None)
        stored = schema.columns()
        classes = labels.classes() if schema.labelled or schema.class_list else None
        if classes == ():
            raise InputError(f"no row of {self.path} has any {schema.class_list}")
        medium = next((n for n in MEDIA_COLUMNS if n in stored and stored[n].numeric), None)
        files = {split: rows_file(context.output, split) for part in parts for split in part.feeds}
        divided = len(files) > len(parts)
        conversion = Conversion(
            reading, schema, labels, self.task, once, len(files) > 1, medium if divided else None
        )
        sides: dict[str, Side] = {}
        with open_shards(context) as shards:
            for part in parts:
                rows, hashes = conversion.convert(shards, part)
                sides[part.feeds[0]] = rows
                if divided:
                    share, labelled = part.held_out, schema.labelled
                    sides = hold_out(rows, hashes, share, self.seed, labelled=labelled)
            # Two files may hold one picture, so Plait's own split of them is searched as well.
            if len(parts) > 1 or conversion.medium:
                sides[TRAIN] = leave_out_shared(sides[TRAIN], sides[VALIDATION], context)
            for split, side in sides.items():
                copy_rows(side.files, files[split], side.kept)
        rare = _rare_labels(files, classes) if classes and schema.labelled else ()
        for note in [*schema.warnings(), *labels.warnings(), *rare]:
            reading.note(note)
        columns, masks = with_masks(stored)
        sizes: dict[str, int | None] = {
            split: int(side.kept.sum()) for split, side in sides.items()
        }
        return Dataset(
            splits=sizes, columns=columns, masks=masks, labelled=schema.labelled, labels=classes
        )


def _digest(parts: list[Part]) -> str:
    digests = [source.digest() for source in dict.fromkeys(part.source for part in parts)]
    return digest_json(digests) if len(digests) > 1 else digests[0]


def _rare_labels(files: Mapping[str, Path], classes: Sequence[str]) -> Iterator[str]:
    counts = {split: Counter(classes[n] for n in classes_in(file)) for split, file in files.items()}
    if len(counts) == 2 and (unseen := sorted(counts[VALIDATION].keys() - counts[TRAIN].keys())):
        named = ", ".join(f"{label!r} ({counts[VALIDATION][label]:,})" for label in unseen[:10])
        yield f"{len(unseen):,} validation label(s) never occur in training: {named}"
    total = sum(counts.values(), Counter[str]())
    if lone := sorted(label for label, count in total.items() if count == 1):
        yield f"{len(lone):,} label(s) occur only once: {', '.join(map(repr, lone[:10]))}"
