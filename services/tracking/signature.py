"""What a logged model takes and gives, in MLflow's terms, with an input that fits."""

from __future__ import annotations

import io
from typing import Any, get_args, get_origin

import numpy as np
import pandas
from mlflow.models import ModelSignature
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema, TensorSpec
from mlflow.types.schema import Array, DataType, Map

from plait.errors import InputError
from plait.pipelines.data.framing import Framing
from plait.pipelines.data.task import Task, find_task
from plait.pipelines.data.types import TOKENIZER_FILES, Column, Media
from plait.pipelines.inference.prediction import Usage
from plait.pipelines.reports.product import Product
from plait.pipelines.tokenization.codec import Codec

TEXT_PAIR = "text_pair"
_TEXT = "the first words"
_RAGGED_EXAMPLE = 4096
_SCALARS = {
    str: DataType.string,
    float: DataType.double,
    int: DataType.long,
    bool: DataType.boolean,
}


def interface(product: Product, usage: Usage) -> tuple[ModelSignature, Any]:
    task = find_task(product.model.task)
    if task.takes_files and (media := product.model.media):
        inputs, example = [ColSpec("binary", media.column)], _example_file(media)
    else:
        inputs, example = (
            _rows(product, task, usage) if task.reads_text else _tensors(product, task)
        )
    # A column with no name is a list of strings, or any one column of a data frame.
    if list(task.predicts.values()) == [str]:
        outputs = [ColSpec("string")]
    else:
        outputs = [ColSpec(_mlflow_type(kind), name) for name, kind in task.predicts.items()]
    options = task.options(usage.framing)
    if product.model.media and product.model.media.sample_rate:
        options["sample_rate"] = product.model.media.sample_rate
    params = [ParamSpec(name, _SCALARS[type(usual)], usual) for name, usual in options.items()]
    signature = ModelSignature(
        Schema(list(inputs)),
        Schema(list(outputs)) if outputs else None,
        ParamSchema(params) if params else None,  # type: ignore[arg-type]
    )
    return signature, example


def _mlflow_type(kind: Any) -> Any:
    if container := get_origin(kind):
        return {list: Array, dict: Map}[container](_mlflow_type(get_args(kind)[-1]))
    return _SCALARS[kind]


def _rows(product: Product, task: Task, usage: Usage) -> tuple[list[Any], Any]:
    text, given = _example_text(product), served_columns(task, usage.framing)
    if list(given.values()) == [Task.TEXT]:
        return [ColSpec("string")], [text]
    examples = {float: 0.0, str: text, list[str]: text.split()}
    kinds = {n: float if c.numeric else list[str] if c.is_list else str for n, c in given.items()}
    inputs = [ColSpec(_mlflow_type(kind), name) for name, kind in kinds.items()]
    return inputs, [{name: examples[kind] for name, kind in kinds.items()}]


def served_columns(task: Task, framing: Framing) -> dict[str, Column]:
    """The task's roles, and for a model of pairs a column for the second text."""
    return {**task.given, **({TEXT_PAIR: Task.TEXT} if framing.pair else {})}


def _tensors(product: Product, task: Task) -> tuple[list[Any], Any]:
    assert product.data
    inputs, example = [], {}
    for name in product.model.columns.values():
        if name not in task.answers:
            column = product.data.columns[name]
            shape = (-1, *(size or -1 for size in column.shape))
            inputs.append(TensorSpec(np.dtype(column.dtype), shape, name))
            blank = (1, *(size or _RAGGED_EXAMPLE for size in column.shape))
            example[name] = np.full(blank, name in product.data.masks, column.dtype)
    return inputs, example


def _example_file(media: Media) -> pandas.DataFrame:
    from PIL import Image

    Image.new("RGB", (8, 8), "grey").save(file := io.BytesIO(), "PNG")
    return pandas.DataFrame({media.column: [file.getvalue()]})


def _example_text(product: Product) -> str:
    """One that fits the model's context, and its vocabulary, which may be as small as DNA's."""
    tokenizer, context = product.model.tokenizer, product.model.context
    text = _TEXT[: max(context // 2, 1)] if context else _TEXT
    if tokenizer and (tokenizer.vocab or 0) < 256:
        codec = Codec.open(product.fetch(TOKENIZER_FILES[0]).parent)
        try:
            codec.encode([text])
        except InputError:
            return codec.decode([codec.vocab - 1])
    return text
