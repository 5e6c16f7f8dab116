"""How a task is declared, and which one a data set is for. Plait's own are in `pipelines/tasks`."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import Any, ClassVar, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np

from plait.errors import InputError, suggest
from plait.ops.registry import registry_of
from plait.ops.types import IGNORED
from plait.pipelines.data.conversations import Conversation
from plait.pipelines.data.framing import Framing
from plait.pipelines.data.types import LABEL, TARGETS, TEXT, TOKEN_TYPES, TOKENS, Column, Dataset

Cells: TypeAlias = Mapping[str, Any]
"""One row, by role."""
Encoded: TypeAlias = dict[str, np.ndarray] | None
"""A row's new columns, or None to leave the row out."""
Head: TypeAlias = str | Mapping[str, str | tuple[str, ...]]

_TASKS: dict[str, Task] = {}
# Data that names no task is for the first of these whose roles it has.
_OF_TEXT = ("document", "chat", "classify", "language", "instruct")
_OF_NUMBERS = ("classify_arrays", "arrays")


class PerToken(NamedTuple):
    """A column of whole numbers that has an entry for each token of a row."""

    pad: int | None = None
    """None is the tokenizer's pad token."""
    mask: str = "mask"
    """The column that tells its real entries from padding. Columns of one length share it."""
    shape: tuple[int | None, ...] = ()
    """Of one entry. None is the number of texts in a row."""


NO_TOKEN = -1
"""The padding of a column that is its own mask, as where texts stand side by side."""
NEXT_TOKEN = {TOKENS: PerToken(), TARGETS: PerToken(pad=IGNORED)}
"""The columns of a task in which each token predicts the next."""
TEXT_OR_PAIR = {TOKENS: PerToken(), TOKEN_TYPES: PerToken(pad=0)}
"""Those of a task that reads a text, or two as one sequence. Only a pair has the second."""


class Encoder(Protocol):
    """Tokenizes as tokenizer.encode is set to, and keeps count of what it cuts."""

    codec: Any
    """The tokenizer itself, a `Codec`."""
    labels: tuple[str, ...]
    """The classes, in the order of the model's head."""

    def inputs(self, texts: Sequence[str | Sequence[str]]) -> list[Encoded]:
        """`tokens` of texts that the model only reads. A pair also gives `token_types`."""

    def side_by_side(self, rows: Sequence[Sequence[str]]) -> list[Encoded]:
        """`tokens` [time, texts] of texts that are read apart, each padded with `NO_TOKEN`."""

    def words(self, sentences: Sequence[Sequence[str]]) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each one's tokens, and for each token the number of the word that it starts, or -1."""

    def targets(self, examples: Sequence[str | Conversation]) -> list[Encoded]:
        """`tokens` and `targets`. All of a text is scored, and the replies of a conversation."""


class LoadedModel(Protocol):
    """A trained model, as a task's `predict` is given it."""

    labels: tuple[str, ...]

    def outputs(self, inputs: Cells, names: Sequence[str]) -> Mapping[str, Any]:
        """The named outputs of its graph, each with an array for each row."""

    def generate(self, prompts: Sequence[str], options: Mapping[str, Any]) -> list[str]:
        """The text that follows each prompt."""


class Task:
    """What is read from a row, what the model makes of it, and how that is judged and served."""

    TEXT, MESSAGES = Column(dtype="string"), Column(dtype="messages")
    NUMBER, CLASS = Column(dtype="float32"), Column(dtype="int64")
    INDEX = Column(dtype="int32")
    """A position from 0. Unlike a `CLASS`, it is kept as it is written, even as the `label`."""
    TEXTS, WORDS = Column(dtype="texts"), Column(dtype="words")
    TAGS, LABELS = Column(dtype="tags"), Column(dtype="labels")
    """Lists of the data's classes: one for each word, or any number for the row."""

    name: ClassVar[str] = ""
    given: ClassVar[Mapping[str, Column]] = {"text": TEXT}
    """The roles that a prediction is made from. `data.ROLE` names each one's column."""
    answers: ClassVar[Mapping[str, Column]] = {}
    """The roles that only training and scoring have."""
    text_columns: ClassVar[tuple[int, ...]] = (1,)
    """How many columns `data.text` may name. With several, the cell is a list of texts."""
    variant_of: ClassVar[str | None] = None
    """The task whose name stands for this one too, where this one's further roles are set."""
    document: ClassVar[bool] = False
    """Whether it reads one continuous text, and not rows."""
    packs: ClassVar[bool] = False
    """Whether each row's `text`, or each text file, is a document of one stream of tokens."""
    chat: ClassVar[bool | None] = False
    """Whether rows go through the chat template. None is if asked, or as the model was trained."""
    takes_files: ClassVar[bool] = False
    """Whether its MLflow model is sent image files, and not the arrays made of them."""
    columns: ClassVar[Mapping[str, PerToken]] = {TOKENS: PerToken()}
    """Those that `encode` makes. Roles that are numbers are columns as they are."""
    head: ClassVar[Head] = ""
    """YAML to put on the model's body; or one for each body output, of which the first that the
    body declares is taken, and a tuple is merged. With none, the model is used as it is."""
    metrics: ClassVar[tuple[str, ...]] = ()
    """Those to report besides the model's own sums and counts."""
    predicts: ClassVar[Mapping[str, Any]] = {}
    """The columns that `predict` gives, with their Python types."""

    def check(self, row: Cells) -> None:
        """Raise an `InputError` for a row that makes no sense. It is given its file and line."""

    def holds_conversations(self, data: Dataset) -> bool:
        """Where `chat` is None, whether these rows go through the chat template unasked."""
        return False

    def texts(self, row: Cells) -> Iterable[str]:
        """What a new tokenizer learns from."""
        for role, column in self.roles.items():
            if column == self.WORDS:
                yield " ".join(row[role])
            elif column in (self.TEXT, self.TEXTS):
                yield from [row[role]] if isinstance(row[role], str) else row[role]

    def classes(self, rows: Iterable[Cells]) -> Sequence[str] | None:
        """The names of the head's `$classes`, if it has some and they are not those of `label`."""
        return None

    def encode(self, rows: Sequence[Cells], encoder: Encoder) -> Sequence[Encoded]:
        """Each row's `columns`. Rows to predict from have no answers."""
        return encoder.inputs([row["text"] for row in rows])

    def options(self, framing: Framing) -> dict[str, Any]:
        """What a caller of `predict` may set, with the defaults."""
        return {}

    def predict(self, model: LoadedModel, inputs: Cells, options: Cells) -> Mapping[str, Any]:
        """From a column for each given role. By default, the outputs that `predicts` names."""
        outputs = model.outputs(inputs, list(self.predicts))
        return {name: [row.tolist() for row in rows] for name, rows in outputs.items()}

    @classmethod
    def register(cls) -> None:
        if not cls.__module__.startswith("plait."):
            _load_built_in()  # So that a clash is reported at the user's declaration.
        known = registry_of("tasks", _TASKS, cls.__module__)
        if cls.name in known and (other := type(known[cls.name]).__module__) != cls.__module__:
            raise InputError(f"task {cls.name!r} is already declared in {other}")
        known[cls.name] = cls()

    @property
    def roles(self) -> dict[str, Column]:
        return {**self.given, **self.answers}

    @property
    def reads_text(self) -> bool:
        return not all(column.numeric for column in self.given.values())

    def columns_for(self, texts: int) -> dict[str, PerToken]:
        """Its `columns`, for rows of that many texts."""
        return {
            name: column._replace(shape=tuple(size or texts for size in column.shape))
            for name, column in self.columns.items()
            if name != TOKEN_TYPES or texts == 2
        }

    def fits(self, data: Dataset) -> bool:
        columns = dict(data.columns)
        if data.texts_in_a_row > 1 and data.texts_in_a_row in self.text_columns:
            columns[TEXT] = self.TEXT
        has_roles = all(columns.get(role) == column for role, column in self.roles.items())
        has_classes = data.labelled or self.roles.get(LABEL) != self.CLASS
        return has_roles and has_classes and data.document == self.document


T = TypeVar("T", bound=type[Task])


def task(name: str) -> Callable[[T], T]:
    """Register a `Task` subclass under the name that `data.task` takes."""

    def declare(cls: T) -> T:
        cls.name = name
        cls.register()
        return cls

    return declare


@cache
def _load_built_in() -> None:
    package = importlib.import_module("plait.pipelines.tasks")
    for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
        importlib.import_module(module.name)


def all_tasks() -> dict[str, Task]:
    _load_built_in()
    return {**_TASKS, **registry_of("tasks", _TASKS)}


def find_task(name: str) -> Task:
    if name not in (known := all_tasks()):
        hint = f"{suggest(name, known)}; name your own task's module under `imports`"
        raise InputError(f"unknown task {name!r}", hint=hint)
    return known[name]


def usual_tasks() -> list[Task]:
    """Those that need not be named, as the data's roles tell them apart."""
    return [find_task(name) for name in _OF_TEXT + _OF_NUMBERS]


def task_of(data: Dataset) -> Task:
    """What a data set's batches are for. They hold none of its text."""
    if data.task:
        return find_task(data.task)
    by_numbers = [find_task(name) for name in _OF_NUMBERS]
    return next((each for each in by_numbers if each.fits(data)), by_numbers[-1])


def text_task_of(data: Dataset) -> Task:
    """What a data set that is yet to be tokenized is for."""
    if data.tokenizer is not None or TOKENS in data.columns:
        raise InputError("the data is already tokens", hint="connect the step that reads its text")
    for each in map(find_task, [data.task] if data.task else _OF_TEXT):
        if each.reads_text and (data.task or each.fits(data)):
            return each
    raise InputError(
        f"it is not clear which column to tokenize, of: {', '.join(n[:40] for n in data.columns)}",
        hint="set data.text, data.prompt and data.response, or data.messages",
    )


def has_pairs(data: Dataset, task: Task) -> bool:
    """Whether each row is two texts that the model reads as one sequence."""
    return data.framing.pair or TOKEN_TYPES in task.columns_for(data.texts_in_a_row)


def token_columns(data: Dataset) -> dict[str, PerToken]:
    """Those of the data's columns that are as long as a row's tokens."""
    return {name: how for name, how in task_of(data).columns.items() if name in data.columns}
