"""Brings a source's rows to their stored types, and hashes them, a shard at a time."""

from __future__ import annotations

from array import array
from base64 import b64decode, b64encode
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np

from plait.pipelines.data.conversations import gathered
from plait.pipelines.data.fingerprints import RowHashes, file_hash
from plait.pipelines.data.labels import Labels
from plait.pipelines.data.parts import Part
from plait.pipelines.data.preferences import preference
from plait.pipelines.data.readers.batch import first_rows
from plait.pipelines.data.readers.cells import SchemaInference
from plait.pipelines.data.readers.lists import together
from plait.pipelines.data.readers.rows import Reading, Row, is_preference
from plait.pipelines.data.readers.shards import shards_of
from plait.pipelines.data.readers.sources import Source, Tables
from plait.pipelines.data.splitting import Side
from plait.pipelines.data.storage import RowWriter, write_rows
from plait.pipelines.store.formats import Fields
from plait.pipelines.store.shards import Shards


def rows_of(source: Source, split: str, reading: Reading) -> Iterator[Row]:
    return islice(_by_role(source.rows(split, reading), reading), reading.limit)


def _by_role(rows: Iterator[Row], reading: Reading) -> Iterator[Row]:
    """With one cell for each role, however many columns it came from."""
    if any(name.endswith("]") for name in reading.wanted):
        rows = (together(row, reading.wanted) for row in rows)
    return map(preference if is_preference(reading.wanted) else gathered, rows)


@dataclass(frozen=True)
class Conversion:
    """All that a shard needs to know of the rest of the data."""

    reading: Reading
    schema: SchemaInference
    labels: Labels
    task: str | None
    in_batches: bool
    """Whether the rows are only text, which `schema` has yet to see."""
    hashed: bool
    """Whether there are two splits to keep apart."""
    medium: str | None
    """The column of images or sound, if the files that they came from decide the split."""

    def convert(self, shards: Shards, part: Part) -> tuple[Side, np.ndarray]:
        """A part's rows, and the hash by which each is given a side."""
        name = " and ".join(part.feeds)
        cut = shards_of(part.source, part.split, self.reading)
        named = {f"{part.feeds[0]}-{key}": (sources, part.split) for key, sources in cut.items()}
        files, hashes, given, rows = [], [], [], 0
        for file, facts in shards.map(self._write, named, name):
            files.append(file)
            rows += facts["rows"]
            inputs, openings, opening_rows, of_files = map(_unpacked, facts["hashes"])
            hashes.append(RowHashes(inputs, openings, opening_rows.view(np.int64)))
            given.append(of_files)
            for note in facts["notes"]:
                self.reading.note(note)
            for column, (count, place) in facts["empty"].items():
                self.schema.count_empty(column, count, place)
        side = Side(files, RowHashes.joined(hashes), np.ones(rows, bool))
        return side, np.concatenate(given) if self.medium else side.hashes.groups()

    def _write(self, shard: tuple[Sequence[Source], str], path: Path) -> Fields:
        (sources, split), notes, given = shard, list[str](), array("Q")
        reading, schema = replace(self.reading, note=notes.append), copy(self.schema)
        schema.empty = {}
        columns = schema.columns()
        classes = self.labels.classes() if schema.labelled else ()
        numbers = {label: number for number, label in enumerate(classes)}
        with write_rows(path, columns, "lz4") as writer:
            for source in sources:
                rows = (
                    _store_text(source, split, reading, schema, writer)
                    if self.in_batches
                    else rows_of(source, split, reading)
                )
                for row in rows:
                    values = schema.values(row, columns)
                    if classes:
                        values["label"] = numbers[self.labels.of(row)]
                    elif listed := schema.class_list:
                        values[listed] = self.labels.of_list(row, values[listed])
                    writer.add(values)
                    if self.medium:
                        given.append(file_hash(row.cells[self.medium]))
                writer.flush()  # A file's chunks are then the same beside any other files.
        hashes = RowHashes.of(path, self.task) if self.hashed else RowHashes.joined([])
        packed = [b64encode(each.tobytes()).decode() for each in (*vars(hashes).values(), given)]
        return {"rows": writer.count, "hashes": packed, "notes": notes, "empty": schema.empty}


def _store_text(
    source: Source, split: str, reading: Reading, schema: SchemaInference, writer: RowWriter
) -> Iterator[Row]:
    """Store batches of plain text as they are, and give the rows of others to be converted."""
    assert isinstance(source, Tables)
    for batch in first_rows(source.batches(split, reading), reading.limit):
        if schema.is_plain_text(batch):
            writer.add_batch(batch.columns)
            continue
        for row in _by_role(batch.rows(), reading):
            schema.see(row)
            yield row


def _unpacked(text: str) -> np.ndarray:
    return np.frombuffer(b64decode(text), np.uint64)
