"""The step that turns a data set's text into tokens."""

from __future__ import annotations

from collections import Counter
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

import numpy as np
import pyarrow as pa
from pydantic import NonNegativeInt, PositiveInt

from plait.errors import InputError
from plait.ops.types import IGNORED
from plait.pipelines.artifacts import Artifact, ArtifactType
from plait.pipelines.context import Context, Setting
from plait.pipelines.data import storage
from plait.pipelines.data.framing import Framing
from plait.pipelines.data.readers.cells import STRING
from plait.pipelines.data.task import Task, has_pairs, text_task_of, token_columns
from plait.pipelines.data.types import (
    LABEL_FLAGS,
    MASK,
    TARGETS,
    VALIDATION,
    Column,
    Dataset,
    tokenizer_of,
)
from plait.pipelines.step import Step, step
from plait.pipelines.store.shards import open_shards
from plait.pipelines.tokenization.chat import compile_template
from plait.pipelines.tokenization.chunks import ChunkEncoder, Encoded
from plait.pipelines.tokenization.codec import Codec
from plait.pipelines.tokenization.examples import RowEncoder, ends_of
from plait.pipelines.tokenization.packing import Ends, document_ends
from plait.pipelines.tokenization.streams import encode_stream

TEXTS = Dataset(splits={VALIDATION: None}, columns={"text": STRING})


def encode_rows(
    task: Task, codec: Codec, encoded: Dataset, schema: pa.Schema, chunk: pa.RecordBatch
) -> Encoded:
    rows = chunk.to_pylist()
    encoder = RowEncoder(codec, encoded.framing, encoded.labels or ())
    made = zip(rows, task.encode(rows, encoder), strict=True)
    kept = [{**row, **columns} for row, columns in made if columns is not None]
    for role in _label_lists(task):
        for row in kept:
            own = set(row[role])
            row[LABEL_FLAGS] = np.array([label in own for label in encoder.labels])
    scored = (row[name] != IGNORED for row in kept for name in _scored_columns(task))
    tally = {**encoder.tally, "targets": sum(int(np.sum(targets)) for targets in scored)}
    return storage.to_batch(kept, schema), {"tally": tally, "longest": encoder.longest}


@step("tokenizer.encode")
class Encode(Step):
    """Encode a data set, or a list of texts, into the columns that batches hold.

    Where the tokenizer is a model's, what is left unset is as that model was trained.
    """

    seeded = False
    version = 2
    libraries = ("tokenizers", "jinja2")

    texts: tuple[str, ...] | None = None
    add_special_tokens: bool | None = None
    """Whether to add what the tokenizer itself adds, such as BERT's [CLS] and [SEP]."""
    add_bos: bool | None = None
    """Start with the start token even if the tokenizer does not. It is never there twice."""
    add_eos: bool | None = None
    """End with the end token. By default, rows for language modelling do, if there is one."""
    max_length: PositiveInt | None = None
    """The most tokens that a row may give the model; by default the model's context."""
    truncate: bool | None = None
    truncate_side: Literal["right", "left"] | None = None
    chat: bool | None = None
    """Whether prompts and responses go through the chat template, as one exchange."""
    chat_template: str | None = None
    pad_to: Literal["longest"] | PositiveInt = "longest"
    pad_id: NonNegativeInt | None = None

    def check(
        self, setting: Setting, tokenizer: ArtifactType, data: Dataset | None = None
    ) -> Dataset:
        if (data is None) == (not self.texts):
            raise InputError("give either the input `data` or a list of `texts`")
        data, known = data or TEXTS, tokenizer_of(tokenizer)
        task = self._task(data)
        framing = self._framing(tokenizer, task, data).model_copy(
            update={"pair": has_pairs(data, task)}
        )
        if framing.truncate and framing.max_length is None:
            raise InputError("truncate is set without a max_length")
        if self.chat and task.chat is False:
            raise InputError("chat is set, but the data has no prompt and response columns")
        if self.chat_template and task.chat is None and not framing.chat:
            raise InputError("chat_template is set, but chat is false", hint="set chat=true")
        if framing.chat_template:
            compile_template(framing.chat_template)
        elif framing.chat and not known.chat:
            raise InputError(
                "the tokenizer has no chat template",
                hint="use an instruction-tuned model, or set chat_template on this step",
            )
        if task.packs and framing.max_length:
            raise InputError("max_length is set, but packed documents are never cut")
        if known.vocab is not None and (self.pad_id or 0) >= known.vocab:
            raise InputError(f"pad_id is {self.pad_id}, but ids end at {known.vocab - 1}")
        columns, labels = task.columns_for(data.texts_in_a_row), _labels(data, tokenizer)
        made = {n: Column(dtype="int64", shape=(None, *c.shape)) for n, c in columns.items()}
        if _label_lists(task):
            made[LABEL_FLAGS] = Column(dtype="bool", shape=(len(labels or ()),))
        masks: dict[str, str] = {}
        for name, column in columns.items():
            masks.setdefault(column.mask, name)
        made |= dict.fromkeys(masks, MASK)
        kept = {name: column for name, column in data.columns.items() if column.numeric}
        is_stream = data.document or task.packs
        if clash := made.keys() & data.columns.keys():
            raise InputError(
                f"the data already has a column named {min(clash)!r}",
                hint="set data.text, so that only the columns that are needed are kept",
            )
        return Dataset(
            splits=dict.fromkeys(data.splits),
            columns=made if is_stream else {**made, **kept},
            masks=masks if is_stream else {**masks, **data.masks},
            task=task.name or None,
            document=is_stream,
            labelled=data.labelled,
            labels=labels,
            vocab=known.vocab,
            tokenizer=known.digest,
            framing=framing,
            padding={name: c.pad for name, c in columns.items() if c.pad is not None},
            pad_to=None if self.pad_to == "longest" or is_stream else self.pad_to,
            source=data.source,
        )

    def keeps_examples(self, gives: ArtifactType) -> bool:
        return True

    def run(
        self,
        context: Context,
        tokenizer: Artifact[ArtifactType],
        data: Artifact[Dataset] | None = None,
    ) -> Dataset:
        encoded = self.check(context, tokenizer.type, data.type if data else None)
        codec = Codec.open(tokenizer.path)
        if data is not None:
            return self._encode(context, codec, data, encoded)
        with TemporaryDirectory() as folder:
            path = storage.rows_file(Path(folder), VALIDATION)
            with storage.write_rows(path, TEXTS.columns) as writer:
                for text in self.texts or ():
                    writer.add({"text": text})
            return self._encode(context, codec, Artifact(Path(folder), TEXTS), encoded)

    def _task(self, data: Dataset) -> Task:
        # Listed texts are not examples to learn from, so they have no answers.
        return Task() if self.texts else text_task_of(data)

    def _framing(self, tokenizer: ArtifactType, task: Task, data: Dataset) -> Framing:
        trained: Framing = getattr(tokenizer, "framing", Framing())
        usual = trained.model_dump()
        # A head is served the part of a text that it was trained on. Targets are never cut unasked.
        cuts_as_trained = trained.truncate and getattr(tokenizer, "has_head", False)
        if _scored_columns(task) or not cuts_as_trained:
            are_rows = not (task.document or task.packs or self.texts)
            context = getattr(tokenizer, "context", None) if are_rows else None
            usual |= {"max_length": context, "truncate": False, "truncate_side": "right"}
        in_turns = trained.chat or self.chat_template or task.holds_conversations(data)
        usual["chat"] = task.chat is None and bool(in_turns)
        given = self.model_dump(include=set(Framing.model_fields), exclude_none=True)
        return Framing(**{**usual, **given, **({"chat": True} if task.chat else {})})

    def _encode(
        self, context: Context, codec: Codec, data: Artifact[Dataset], encoded: Dataset
    ) -> Dataset:
        task, framing = self._task(data.type), encoded.framing
        ends = document_ends(framing, codec) if task.packs else Ends(*ends_of(framing, codec))
        given = data.type.model_dump(mode="json", include={"columns", "document"})
        made = encoded.model_dump(mode="json", exclude={"source", "splits"})
        recipe = [list(data.type.columns), given, made, codec.type.digest, codec.config]
        with open_shards(context) as shards:
            chunks = ChunkEncoder(shards, recipe, stream=encoded.document)
            tallies = {
                split: encode_stream(chunks, codec, ends, data, split, context.output)
                if encoded.document
                else self._rows(context, chunks, codec, data, split, encoded)
                for split in data.type.splits
            }
            chunks.offer()
        for split, tally in tallies.items():
            if tally["unknown"]:
                context.note(f"{split}: {tally['unknown']:,} token(s) are the unknown token")
        pads = (self.pad_id, codec.special("pad"), codec.special("eos"), 0)
        pad_id = next(index for index in pads if index is not None)
        sizes = {split: tally["bytes"] for split, tally in tallies.items()}
        found = {
            "splits": {split: tally["size"] for split, tally in tallies.items()},
            "vocab": codec.vocab,
            "tokenizer": codec.type.digest,
            "end_token": ends.after[-1] if task.packs else None,
            "padding": dict.fromkeys(token_columns(encoded), pad_id) | encoded.padding,
            "scored_bytes": sizes if TARGETS in task.columns else {},
            "scored_tokens": {split: t["targets"] for split, t in tallies.items() if t["targets"]},
        }
        return encoded.model_copy(update=found)

    def _rows(
        self,
        context: Context,
        chunks: ChunkEncoder,
        codec: Codec,
        data: Artifact[Dataset],
        split: str,
        encoded: Dataset,
    ) -> Counter[str]:
        columns = {**data.type.columns, **encoded.columns}
        stored = {name: column for name, column in columns.items() if name not in encoded.masks}
        schema = storage.schema_of(stored)
        encode = partial(encode_rows, self._task(data.type), codec, encoded, schema)
        tally: Counter[str] = Counter()
        longest = 0
        with storage.write_rows(storage.rows_file(context.output, split), stored) as writer:
            for rows, facts in chunks.of_rows(encode, data.path, split):
                tally.update(facts["tally"])
                longest = max(longest, facts["longest"])
                writer.add_batch(rows)
        tally["size"] = writer.count
        self._account_for(context, split, tally, longest, encoded.framing)
        return tally

    def _account_for(
        self, context: Context, split: str, tally: Counter[str], longest: int, framing: Framing
    ) -> None:
        limit = framing.max_length
        rows = tally["size"] + tally["cut_to_nothing"] + tally["empty"]
        too_long = f"{tally['too_long']:,} of {rows:,} {split} rows"
        if tally["too_long"] and not framing.truncate:
            bound = "max_length" if self.max_length else "the model's context"
            raise InputError(
                f"{too_long} are longer than {bound}, {limit}; the longest has {longest:,} tokens",
                hint=f"shorten them, raise {bound}, or set truncate=true to cut them",
            )
        longest = min(longest, limit or longest)
        if isinstance(self.pad_to, int) and longest > self.pad_to:
            raise InputError(
                f"a {split} row has {longest:,} tokens, which is more than pad_to, {self.pad_to}",
                hint=f"set max_length={self.pad_to} and truncate=true",
            )
        if not tally["size"] and tally["cut_to_nothing"]:
            raise InputError(
                f"truncating to {limit} tokens leaves no {split} row anything to score",
                hint="raise max_length, or set truncate_side=left to cut prompts instead",
            )
        if not tally["size"]:
            raise InputError(f"no {split} row has a token to predict")
        if tally["too_long"]:
            scored = f", {tally['cut_targets']:,} of them targets" if tally["targets"] else ""
            context.note(
                f"{too_long} were cut to {limit} tokens, losing {tally['cut_tokens']:,}{scored}"
            )
            context.report({f"data/{split}_truncated_rows": tally["too_long"]})
        reasons = {"cut_to_nothing": "after truncation", "empty": "in them"}
        for key, reason in reasons.items():
            if tally[key]:
                context.note(f"left out {tally[key]:,} {split} row(s) with no target {reason}")
        if dropped := rows - tally["size"]:
            context.report({f"data/{split}_dropped_rows": dropped})


def _labels(data: Dataset, tokenizer: ArtifactType) -> tuple[str, ...] | None:
    """A task numbers classes of its own as it encodes, so those must be in the head's order."""
    of_head: tuple[str, ...] | None = getattr(tokenizer, "labels", None)
    if data.labelled or not (data.labels and of_head):
        return data.labels
    if unknown := [label for label in data.labels if label not in of_head]:
        raise InputError(
            f"the data has labels that the model does not know: {unknown[:10]}",
            hint=f"the model's labels are {list(of_head[:20])}",
        )
    return of_head


def _label_lists(task: Task) -> list[str]:
    return [role for role, column in task.answers.items() if column == Task.LABELS]


def _scored_columns(task: Task) -> list[str]:
    """Those that hold a target for each token."""
    return [name for name, column in task.columns.items() if column.pad == IGNORED]
