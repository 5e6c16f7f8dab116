"""What a model was trained on, so that no score on that data is called a validation score."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import reduce
from operator import or_
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file

from plait.ops.types import IGNORED
from plait.pipelines.artifacts import Artifact
from plait.pipelines.data import fingerprints, hub, storage
from plait.pipelines.data.fingerprints import NO_HASHES, RowHashes
from plait.pipelines.data.mixture import mixed
from plait.pipelines.data.types import TARGETS, TOKENS, TRAIN, VALIDATION, Dataset
from plait.pipelines.models.folder import TRAINED_ON_FILE
from plait.pipelines.models.weights import write_arrays
from plait.pipelines.store.digests import remembered
from plait.pipelines.store.formats import Damaged
from plait.pipelines.tokenization.codec import Codec

TRAINED_ON = "trained_on"
"""Takes the place of a split's name in metrics, where the split was not held out."""

_PASSAGES_KEPT = 1 << 17
_SHARED_TEXT = 0.05  # Unrelated texts share less than this, in quotations and stock phrases.
_REFRAIN = 4  # What one text says this often is its boilerplate, and fair to score.


@dataclass(frozen=True)
class TrainedOn:
    """Sorted 64-bit hashes, and nothing of the data itself."""

    inputs: np.ndarray = field(default_factory=NO_HASHES.copy)
    openings: np.ndarray = field(default_factory=NO_HASHES.copy)
    """These two are as in `RowHashes`."""
    passages: np.ndarray = field(default_factory=NO_HASHES.copy)
    """Of continuous texts. Past `_PASSAGES_KEPT`, only the least are kept."""

    @staticmethod
    def open(folder: Path) -> TrainedOn:
        """Empty for a model that was trained elsewhere, or not at all."""
        if not (path := folder / TRAINED_ON_FILE).exists():
            return TrainedOn()
        try:
            return TrainedOn(**load_file(path))
        except (SafetensorError, TypeError) as error:
            raise Damaged(f"{path} is missing or damaged ({error})") from None

    @staticmethod
    def of(data: Artifact[Dataset], split: str = TRAIN) -> TrainedOn:
        if data.type.sources:
            sources = storage.sources_of(data, split).values()
            return reduce(or_, (TrainedOn.of(source, split) for source in sources))
        if not data.type.document:
            rows = RowHashes.of(storage.rows_file(data.path, split), data.type.task)
            return TrainedOn(np.unique(rows.inputs), np.unique(rows.openings))
        return TrainedOn(passages=_sample_of_passages(data, split))

    def __or__(self, other: TrainedOn) -> TrainedOn:
        return TrainedOn(
            np.union1d(self.inputs, other.inputs),
            np.union1d(self.openings, other.openings),
            fingerprints.smallest([self.passages, other.passages], _PASSAGES_KEPT),
        )

    def save(self, folder: Path) -> None:
        (folder / TRAINED_ON_FILE).unlink(missing_ok=True)  # It may be a link to another model's.
        if len(self.inputs) or len(self.passages):
            write_arrays(folder / TRAINED_ON_FILE, vars(self))

    def rows_in(self, data: Artifact[Dataset], split: str) -> np.ndarray:
        """Which of a split's rows were trained on."""
        rows = RowHashes.of(storage.rows_file(data.path, split), data.type.task)
        return rows.among(self.inputs, self.openings)

    def share_of_text(self, data: Artifact[Dataset], split: str) -> float:
        """The share of a split's distinct passages that were trained on."""
        sample = _sample_of_passages(data, split)
        if len(self.passages) == _PASSAGES_KEPT:
            sample = sample[sample <= self.passages[-1]]
        shared = np.intersect1d(sample, self.passages)
        if len(shared) > _SHARED_TEXT * len(sample) and TRAIN in data.type.splits:
            shared = shared[_occurrences(shared, data) < _REFRAIN]
        return len(shared) / max(1, len(sample))


def inherit(folder: Path, source: Path | hub.Repository) -> None:
    """Note in a model's folder that it has taken weights from the model at `source`."""
    if isinstance(source, hub.Repository):
        if TRAINED_ON_FILE not in source.files:
            return
        source = source.fetch(TRAINED_ON_FILE).parent
    (TrainedOn.open(folder) | TrainedOn.open(source)).save(folder)


def held_out(
    model: Path, data: Artifact[Dataset], split: str, scratch: Path, note: Callable[[str], None]
) -> tuple[str, Artifact[Dataset]]:
    """The name for a model's scores on a split, and the data to take them from.

    A split that was mostly trained on is scored whole, under `TRAINED_ON`. Any other keeps its name
    and loses the rows that were trained on. What is left is then written to the folder `scratch`.
    """
    if data.type.sources:
        return _held_out_of_each(model, data, split, scratch, note)
    known = TrainedOn.open(model)
    if split == TRAIN or split not in data.type.splits:
        return split, data
    is_text = data.type.document or split in data.type.scored_bytes
    found, not_held_out, seen = "", False, np.zeros(0, bool)
    if len(known.passages) and is_text:  # Rows too, since a stream may have been packed from them.
        share = known.share_of_text(data, split)
        found, not_held_out = f"about {share:.0%} of the {split} text", share > _SHARED_TEXT
    if len(known.inputs) and not (data.type.document or not_held_out):
        seen = known.rows_in(data, split)
        found, not_held_out = f"{seen.sum():,} of the {len(seen):,} {split} rows", seen.mean() > 0.5
    if not_held_out:
        note(
            f"{found} went into the model's training, so its scores are named {TRAINED_ON}/... and "
            f"not {split}/...; for a {VALIDATION} score give other data, or the "
            "data.validation_fraction and data.seed that it was trained with"
        )
        return TRAINED_ON, data
    if not seen.any():
        return split, data
    note(f"{found} went into the model's training, and are not scored")
    return split, _without(seen, data, split, scratch, model)


def _held_out_of_each(
    model: Path, data: Artifact[Dataset], split: str, scratch: Path, note: Callable[[str], None]
) -> tuple[str, Artifact[Dataset]]:
    """Each source is held against the training data of all. One that was trained on taints all."""
    names, types = set(), dict(data.type.sources)
    for source, part in storage.sources_of(data, split).items():
        (folder := storage.source_folder(scratch, source)).mkdir(parents=True)
        name, left = held_out(model, part, split, folder, lambda text: note(f"{source}: {text}"))  # noqa: B023
        if left is part:
            folder.rmdir()
            folder.symlink_to(part.path.absolute())
        names.add(name)
        types[source] = left.type
    return TRAINED_ON if TRAINED_ON in names else split, Artifact(scratch, mixed(types))


def _without(
    seen: np.ndarray, data: Artifact[Dataset], split: str, folder: Path, tokenizer: Path
) -> Artifact[Dataset]:
    whole = storage.rows_file(data.path, split)
    storage.copy_rows([whole], storage.rows_file(folder, split), ~seen)
    for other in data.type.splits.keys() - {split}:
        storage.rows_file(folder, other).symlink_to(storage.rows_file(data.path, other).absolute())
    changes = {"splits": {**data.type.splits, split: int((~seen).sum())}}
    if size := data.type.scored_bytes.get(split):
        codec = Codec.open(tokenizer)
        targets = ([t for t in row[TARGETS] if t != IGNORED] for row in storage.read_rows(whole))
        tokens, sizes = np.array([(len(ids), codec.count_bytes(ids)) for ids in targets]).T
        # Decoding may not give back every space, so the exact total is shared out in proportion.
        size = round(size * sizes[~seen].sum() / max(1, sizes.sum()))
        changes["scored_bytes"] = {**data.type.scored_bytes, split: size}
        changes["scored_tokens"] = {**data.type.scored_tokens, split: int(tokens[~seen].sum())}
    return Artifact(folder, data.type.model_copy(update=changes))


def _streams(data: Artifact[Dataset], split: str) -> Iterator[np.ndarray]:
    """A document's tokens; or those of rows, a chunk at a time, joined as if they were packed."""
    if data.type.document:
        yield np.asarray(np.load(storage.stream_file(data.path, split), mmap_mode="r"))
        return
    for batch in storage.read_batches(storage.rows_file(data.path, split)):
        tokens, targets = (batch[name].flatten().to_numpy() for name in (TOKENS, TARGETS))
        ends = batch[TOKENS].value_lengths().to_numpy().cumsum()
        yield np.insert(tokens, ends, targets[ends - 1])


def _sample_of_passages(data: Artifact[Dataset], split: str) -> np.ndarray:
    """Remembered, since it takes a pass over the corpus, and every trial of a sweep needs it."""
    length = fingerprints.passage_length(data.type.vocab)
    file = (storage.stream_file if data.type.document else storage.rows_file)(data.path, split)

    def sample() -> str:
        streams = _streams(data, split)
        chosen = (block for ids in streams for block in fingerprints.chosen_passages(ids, length))
        # The chosen hashes lean to small values, and the sample must not.
        least = fingerprints.smallest(map(fingerprints.scrambled, chosen), _PASSAGES_KEPT)
        return least.tobytes().hex()

    found = remembered(["passages", length, _PASSAGES_KEPT], [file], sample)
    return np.frombuffer(bytearray.fromhex(found), np.uint64)


def _occurrences(wanted: np.ndarray, data: Artifact[Dataset]) -> np.ndarray:
    """How often the training text has each of these passages, whose hashes are sorted."""
    length, counts = fingerprints.passage_length(data.type.vocab), np.zeros(len(wanted), np.int64)
    for block in (b for ids in _streams(data, TRAIN) for b in fingerprints.passages(ids, length)):
        hashes = np.sort(fingerprints.scrambled(block))
        counts += np.searchsorted(hashes, wanted, "right") - np.searchsorted(hashes, wanted)
    return counts
