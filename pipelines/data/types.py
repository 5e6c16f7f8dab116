"""What is known of a data set or a tokenizer without opening it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal

from pydantic import Field, PositiveInt, field_validator

from plait.errors import InputError
from plait.ops.schema import Config
from plait.pipelines.artifacts import ArtifactType
from plait.pipelines.data.framing import Framing

TRAIN, VALIDATION = "train", "validation"
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")
TOKENS, TARGETS = "tokens", "targets"
"""The columns of a text's ids, and of the id that each of those is to predict."""
TOKEN_TYPES = "token_types"
"""The column that tells which text of a pair each token is from."""
TEXT = "text"
TAG_IDS = "tag_ids"
"""The column of each word's tag, at its first token."""
LABEL_FLAGS = "label_flags"
"""The column that tells, for each of the model's classes, whether a row has that label."""
LABEL = "label"
"""The column of a row's class."""
IMAGE = "image"
FILE_BREAK = "\0"
"""Stands between the files of a continuous text whose task packs them. No text may hold it."""

_LIST_TYPES = ("texts", "words", "tags", "labels")
_TEXT_TYPES = ("string", "messages", *_LIST_TYPES)
_NUMBER_TYPES = (
    *("bool", "uint8", "uint16", "uint32", "int8", "int16", "int32", "int64"),
    *("float16", "float32", "float64"),
)


class Column(Config):
    """The type of one column of a data set."""

    dtype: str
    """A NumPy name, "string", "messages" for a conversation, or one of the lists of strings."""
    shape: tuple[int | None, ...] = ()
    """The shape of one row's value. None, on the first axis only, differs from row to row."""

    @field_validator("dtype")
    @classmethod
    def _known(cls, dtype: str) -> str:
        if dtype not in _TEXT_TYPES + _NUMBER_TYPES:
            raise ValueError(f"should be one of {', '.join(_TEXT_TYPES + _NUMBER_TYPES)}")
        return dtype

    @field_validator("shape")
    @classmethod
    def _ragged_first(cls, shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        if None in shape[1:]:
            raise ValueError("only the first axis may differ from row to row")
        return shape

    @property
    def numeric(self) -> bool:
        return self.dtype not in _TEXT_TYPES

    @property
    def is_list(self) -> bool:
        return self.dtype in _LIST_TYPES

    @property
    def lists_classes(self) -> bool:
        return self.dtype in ("tags", "labels")

    @property
    def ragged(self) -> bool:
        return None in self.shape


MASK = Column(dtype="bool", shape=(None,))


Resample = Literal["nearest", "lanczos", "bilinear", "bicubic", "box", "hamming"]
"""In the order of Pillow's numbers for them."""


class Resize(Config):
    """How an image is scaled, before its central square is cut out."""

    side: PositiveInt
    keep_aspect: bool = True
    """Whether only its shorter side becomes `side` pixels, rather than both."""
    resample: Resample = "bicubic"


class Media(Config):
    """The form that a column's images or clips were brought to, and how their files were read."""

    column: str
    shape: tuple[int | None, ...]
    sample_rate: int | None = None
    """In hertz, for sound."""
    truncate: bool = False
    resize: Resize | None = None
    """By default, an image's largest central square is scaled to the shape."""
    white: float | None = None
    first_frame: bool = False


class Dataset(ArtifactType):
    """Splits of rows, or of one continuous text, as `data/storage.py` writes them."""

    kind = "dataset"

    splits: dict[str, int | None]
    """Each split's rows; for a document its characters, or its tokens once encoded."""
    columns: dict[str, Column]
    """Batches hold exactly the numeric ones."""
    masks: dict[str, str] = Field(default_factory=dict)
    """The columns that are not stored, but tell a ragged column's real entries from padding."""
    document: bool = False
    """Whether each split is one continuous text or token stream, rather than rows."""
    task: str | None = None
    """The one that `data.task` named, or that it was encoded for. Else its columns tell."""
    labelled: bool = False
    """Whether the `LABEL` column holds indices into `labels`."""
    labels: tuple[str, ...] | None = None
    """The names of the classes."""
    vocab: int | None = None
    tokenizer: str | None = None
    """The digest of the tokenizer that encoded it."""
    framing: Framing = Framing()
    """How that tokenizer was applied."""
    end_token: int | None = None
    """The id that ends each document, in a stream that was packed from documents."""
    padding: dict[str, int] = Field(default_factory=dict)
    """What a ragged column is padded with, where that is not zero."""
    pad_to: int | None = None
    """The length of every batch of tokens, if not that of its longest row."""
    scored_bytes: dict[str, int] = Field(default_factory=dict)
    """The UTF-8 size of the text that each split's targets stand for."""
    scored_tokens: dict[str, int] = Field(default_factory=dict)
    """How many targets that is."""
    media: Media | None = None
    source: str | None = None
    """A digest of the files, or the hub commit, that it was read from."""
    sources: dict[str, Dataset] = Field(default_factory=dict)
    """If it is a mixture, the data sets in it, by name. They have the files."""

    @property
    def texts_in_a_row(self) -> int:
        """How many columns `data.text` named, until it is encoded."""
        column = self.columns.get(TEXT)
        return (column.shape[0] or 1) if column and column.is_list and column.shape else 1


class Tokenizer(ArtifactType):
    """A folder that holds `TOKENIZER_FILES`."""

    kind = "tokenizer"

    vocab: int | None = None
    digest: str | None = None
    """Equal for two tokenizers exactly when they have the same pipeline and vocabulary."""
    expected_vocab: int | None = None
    """The size that training aims for, for estimates made while `vocab` is unknown."""
    chat: bool = False
    """Whether it has a chat template."""


def tokenizer_of(type: ArtifactType) -> Tokenizer:
    """The tokenizer that an artifact is or, like a model, carries."""
    found = type if isinstance(type, Tokenizer) else getattr(type, "tokenizer", None)
    if not isinstance(found, Tokenizer):
        raise InputError(
            f"the input `tokenizer` is a {type.kind} with no tokenizer in it",
            hint="connect tokenizer.train, tokenizer.load or a model that has a tokenizer",
        )
    return found


def with_masks(stored: Mapping[str, Column]) -> tuple[dict[str, Column], dict[str, str]]:
    """`Dataset.columns` and `Dataset.masks`, with a `<name>_mask` for each ragged column."""
    masks = {f"{name}_mask": name for name, column in stored.items() if column.ragged}
    masks = {mask: name for mask, name in masks.items() if mask not in stored}
    return {**stored, **dict.fromkeys(masks, MASK)}, masks
