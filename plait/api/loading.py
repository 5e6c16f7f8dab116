"""`plait.load`: a model in this process, to predict and generate with."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from plait.backends.choice import BackendChoice
from plait.backends.interface import Backend
from plait.backends.selection import open_backend
from plait.errors import InputError
from plait.ops.schema import validate
from plait.pipelines.building.locating import Source, locate
from plait.pipelines.data.conversations import question
from plait.pipelines.data.readers.rows import Row, pick
from plait.pipelines.data.task import Cells
from plait.pipelines.inference.prediction import Predictor, Usage
from plait.pipelines.inference.rows import (
    Columns,
    RowPredictor,
    Wanted,
    named_columns,
    usual_columns,
)
from plait.pipelines.planning.code.own_imports import import_for_run
from plait.pipelines.store.run_index import read_run, run_id_in
from plait.pipelines.store.stored_wiring import stored_record
from plait.services.runs import RunFinder

if TYPE_CHECKING:
    import torch

_ROWS_AT_A_TIME = 512


def load(
    model: str | PathLike[str],
    *,
    backend: str = "cpu",
    device: str | None = None,
    revision: str = "main",
    imports: Sequence[str] = (),
    batch_size: int | None = None,
    truncate: bool = False,
) -> OpenModel:
    """Open a run's model, a folder or a hub model.

    `imports` are the modules that declare your own ops or task, which a run of yours remembers.
    With `truncate`, a text that is too long for the model is cut rather than refused.
    """
    choice = validate(BackendChoice, {"name": backend, "device": device})
    if batch_size is not None and batch_size < 1:
        raise InputError(f"should be at least 1, got {batch_size}", place="batch_size")
    name = RunFinder().model(str(model))
    import_for_run(name, instead=[imports] if isinstance(imports, str) else imports)
    return OpenModel(name, locate(name, revision), open_backend(choice), batch_size, truncate)


class OpenModel:
    """A model with its tokenizer or its way of reading images, ready on a backend."""

    def __init__(
        self, name: str, source: Source, backend: Backend, batch_size: int | None, truncate: bool
    ) -> None:
        self.name, self._source = name, source
        self.predictor = Predictor(source, backend, _usage(source, truncate), batch_size)
        self.labels = self.predictor.labels
        """The names of its classes, if it has any."""

    def __repr__(self) -> str:
        return f"<plait model {self.name}: {self.predictor.task.name}>"

    def predict(
        self,
        rows: Any,
        *,
        columns: Columns | None = None,
        outputs: Sequence[str] = (),
        prefix: str = "",
        **options: Any,
    ) -> Any:
        """Each row as a dict, with its own columns and `prediction`. A data frame gives one back.

        A row is a dict, just the text or image, or a tuple, such as of a pair's two texts.
        """
        pandas = sys.modules.get("pandas")
        if pandas and isinstance(rows, pandas.DataFrame):
            records = rows.rename(columns=str).to_dict("records")
            found = self.predict(
                records, columns=columns, outputs=outputs, prefix=prefix, **options
            )
            new = [name for name in (found[0] if found else ()) if name not in records[0]]
            return rows.assign(**{name: [row[name] for row in found] for name in new})
        listed = [Row(f"rows[{n}]", self._cells(row)) for n, row in enumerate(_listed(rows))]
        if not listed:
            return []
        wanted = _first_that_fits(self.column_choices(columns), listed[0])
        predict, found = RowPredictor(self.predictor, wanted, options, outputs, prefix), []
        for first in range(0, len(listed), _ROWS_AT_A_TIME):
            found += predict(listed[first : first + _ROWS_AT_A_TIME], Path(), first)
        return [{**row.cells, **new} for row, new in zip(listed, found, strict=True)]

    def generate(self, prompts: Iterable[Any] | str, **options: Any) -> list[str]:
        """The text that follows each prompt, or that answers each list of messages.

        The options are those of `plait generate`, such as `max_tokens`, `temperature` and `seed`.
        """
        predictor = self.predictor
        if not predictor.takes_prompts:
            raise InputError(
                f"a model for {predictor.task.name!r} writes no text", hint="use predict"
            )
        rows = [Row(f"prompts[{n}]", self._cells(each)) for n, each in enumerate(_listed(prompts))]
        asked = [question(row) for row in rows]
        chat = predictor.options["chat"] or not all(isinstance(each, str) for each in asked)
        return predictor.generate(asked, {"chat": chat, **options})

    def to_torch(self) -> torch.nn.Module:
        """Your own module, or the one that `plait export --format torch` writes, on the CPU."""
        from plait.pipelines.inference.standalone import torch_module

        return torch_module(self._source)

    def column_choices(self, columns: Columns | None) -> list[Wanted]:
        """Those that are named, or else the ones to try: its own run's, and the usual ones."""
        if columns is not None:
            return [named_columns(self.predictor, columns)]
        run = run_id_in(self.name)
        steps = read_run(run).steps.values() if run and not Path(self.name).is_dir() else ()
        records = (stored_record(step) for step in steps if step.op.startswith("data."))
        configs = (record["parts"]["config"] for record in records if record)
        read = [
            {k: v for k, v in (c | c.get("roles", {})).items() if v is not None} for c in configs
        ]
        return usual_columns(self.predictor, read)

    def _cells(self, row: Any) -> Cells:
        roles = list(self.predictor.given)
        if isinstance(row, Mapping):
            return row
        if self.predictor.takes_prompts:
            return {"messages" if isinstance(row, list) else "prompt": row}
        if len(roles) == 1:
            return {roles[0]: row}
        if not (isinstance(row, tuple | list) and len(row) == len(roles)):
            raise InputError(f"each row should be a dict, or a tuple of {', '.join(roles)}")
        return dict(zip(roles, row, strict=True))


def _usage(source: Source, truncate: bool) -> Usage:
    model, codec = source.model(), source.codec
    framing = model.framing
    if truncate:
        length = framing.max_length or model.context
        framing = framing.model_copy(update={"truncate": True, "max_length": length})
    pads = (codec.special("pad"), codec.special("eos")) if codec else ()
    return Usage(framing=framing, pad_id=next((pad for pad in pads if pad is not None), 0))


def _listed(rows: Any) -> list[Any]:
    if isinstance(rows, Mapping):
        raise InputError("expected a list of rows, got a dict", hint="put it in a list")
    one = isinstance(rows, str | bytes | PathLike) or not isinstance(rows, Iterable)
    return [rows] if one else list(rows)


def _first_that_fits(choices: Sequence[Wanted], row: Row) -> Wanted:
    for wanted in choices:
        with suppress(InputError):
            pick(wanted, list(row.cells), row.place)
            return wanted
    raise InputError(
        f"has no column {' and '.join(map(repr, choices[0].values()))}",
        place=row.place,
        hint=f"name the model's input with columns=..., of: {', '.join(row.cells)}",
    )
