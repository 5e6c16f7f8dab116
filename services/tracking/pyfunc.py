"""What `mlflow.pyfunc.load_model` calls to open a logged model. It unpickles nothing.

Logged models name this module, so it must keep its name.
"""

from __future__ import annotations

from base64 import b64decode
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas
from mlflow.artifacts import download_artifacts

from plait.backends.choice import BackendChoice
from plait.backends.selection import open_backend
from plait.errors import InputError, located
from plait.ops.schema import validate
from plait.pipelines.data.framing import Framing
from plait.pipelines.data.media.decoding import decoded
from plait.pipelines.data.task import Task
from plait.pipelines.data.types import TEXT, Media
from plait.pipelines.inference.prediction import Predictor, Usage
from plait.pipelines.models.media import check_rate
from plait.pipelines.planning.code.bundled import BundledCode
from plait.pipelines.store.formats import read_json
from plait.services.tracking.models import CODE, USAGE_FILE
from plait.services.tracking.signature import TEXT_PAIR, served_columns


class LoggedModel:
    """A `Predictor` with the inputs and outputs that its MLflow signature states."""

    def __init__(self, predictor: Predictor, code: BundledCode) -> None:
        self._predictor, self._code = predictor, code

    def predict(self, data: Any, params: dict[str, Any] | None = None) -> Any:
        """MLflow has held `data` to the signature, and filled `params` with their defaults."""
        task, options = self._predictor.task, dict(params or {})
        if media := self._predictor.model.media:
            check_rate(media, options.pop("sample_rate", None), "params.sample_rate")
        if media and task.takes_files:
            inputs = {media.column: _decoded_files(data, media)}
        else:
            inputs = (
                _columns(data, task, self._predictor.model.framing) if task.reads_text else data
            )
        with self._code.active():
            found = self._predictor(inputs, options)
        if list(task.predicts.values()) == [str]:
            return list(next(iter(found.values())))
        return pandas.DataFrame(found) if task.predicts else found


def _columns(frame: pandas.DataFrame, task: Task, framing: Framing) -> dict[str, list[Any]]:
    """A task that is given one role takes a column of any name."""
    given = served_columns(task, framing)
    if len(given) == 1:
        if len(frame.columns) != 1:
            raise InputError(f"the model takes one column of texts, not {len(frame.columns)}")
        frame = frame.set_axis(list(given), axis="columns")
    columns = {role: frame[role].tolist() for role in given}
    for role, cells in columns.items():
        for row, cell in enumerate(cells):
            if given[role].is_list and isinstance(cell, list | np.ndarray):
                cells[row] = list(cell)
            elif not (given[role].numeric or isinstance(cell, str)):
                raise InputError(f"row {row} is {cell!r}, not a text")
    if framing.pair:
        columns[TEXT] = list(zip(columns[TEXT], columns.pop(TEXT_PAIR), strict=True))
    return columns


def _decoded_files(frame: pandas.DataFrame, media: Media) -> list[Any]:
    """A server is sent the files' contents. It never follows a name to its own disk."""
    arrays = []
    for row, content in enumerate(frame.iloc[:, 0]):
        # MLflow undoes base 64 in some forms of request only. No image file is valid base 64.
        with suppress(ValueError, TypeError):
            content = b64decode(content, validate=True)
        with located(f"row {row}"):
            if not isinstance(content, bytes | bytearray):
                raise InputError("should be a file's contents, as bytes or in base 64")
            arrays.append(decoded(bytes(content), media))
    return arrays


def _load_pyfunc(path: str, model_config: dict[str, Any] | None = None) -> LoggedModel:
    folder = Path(path)
    fields = read_json(folder / USAGE_FILE)
    usage = Usage.model_validate(fields["usage"])
    code = BundledCode(folder / CODE, usage.imports)
    if fields["weights"]:  # The first release logged a cached run's model without them.
        folder = Path(download_artifacts(fields["weights"]))
    choice = {"name": (model_config or {}).get("backend", "cpu")}
    backend = open_backend(validate(BackendChoice, choice, "model_config"))
    with code.active():
        return LoggedModel(Predictor(folder, backend, usage), code)
