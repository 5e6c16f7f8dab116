"""Named tensors in someone else's safetensors files, and the renaming that binds them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from plait.errors import InputError
from plait.ops.lazy import Weight
from plait.pipelines.data.hub import Repository
from plait.pipelines.models.folder import WEIGHTS_FILE
from plait.pipelines.models.stored import TensorFile

_INDEX = ".index.json"


def tensor_files(repository: Repository, file: str = WEIGHTS_FILE) -> list[str]:
    """`file`, or the shards that its index lists. It downloads no weights."""
    index = file if file.endswith(_INDEX) else file + _INDEX
    if file != index and file in repository.files:
        return [file]
    if index not in repository.files:
        pickled = any(name.endswith((".bin", ".pt", ".pth")) for name in repository.files)
        raise InputError(
            f"{repository.name} has no {file}",
            hint="pickled weights are not read: save them as safetensors" if pickled else "",
        )
    places = repository.read_json(index).get("weight_map")
    if not isinstance(places, dict):
        raise InputError(f"{repository.name}/{index} has no weight_map")
    shards = sorted({str(shard) for shard in places.values()})
    if absent := [shard for shard in shards if shard not in repository.files]:
        raise InputError(f"{repository.name} lacks {listed(absent)}, which {index} names")
    return shards


def files_with_index(repository: Repository, file: str = WEIGHTS_FILE) -> list[str]:
    """`tensor_files`, and the index that lists them if they are shards."""
    shards = tensor_files(repository, file)
    return shards if shards == [file] else [file.removesuffix(_INDEX) + _INDEX, *shards]


class Tensors(Mapping[str, Weight]):
    """A tensor of a type that cannot be read is refused only if it is asked for."""

    def __init__(self, repository: Repository, file: str = WEIGHTS_FILE) -> None:
        self._holders: dict[str, TensorFile] = {}
        for shard in tensor_files(repository, file):
            holder = TensorFile(repository.fetch(shard))
            if twice := self._holders.keys() & holder.header:
                raise InputError(f"two shards of {repository.name} both hold {min(twice)}")
            self._holders |= dict.fromkeys(sorted(holder.header), holder)

    def __getitem__(self, name: str) -> Weight:
        return self._holders[name].tensor(name)

    def __contains__(self, name: object) -> bool:
        return name in self._holders

    def __iter__(self) -> Iterator[str]:
        return iter(self._holders)

    def __len__(self) -> int:
        return len(self._holders)


def renamed(name: str, scopes: Mapping[str, str]) -> str | None:
    """`name` under the first of `scopes` that holds it. Each `*` carries one segment across."""
    parts = name.split(".")
    for old, new in scopes.items():
        pattern = old.split(".") if old else []
        pairs = list(zip(pattern, parts, strict=False))
        if len(pairs) == len(pattern) and all(wanted in ("*", part) for wanted, part in pairs):
            carried = (part for wanted, part in pairs if wanted == "*")
            scope = [next(carried, part) if part == "*" else part for part in new.split(".")]
            return ".".join(filter(None, [*scope, *parts[len(pattern) :]]))
    return None


def listed(names: Sequence[str], most: int = 8) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
