"""Where a `source` lives: a local folder, or a Hugging Face repository at one commit.

A local source never touches the network, nor imports the hub's client.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from plait.errors import InputError, PlaitError, suggest
from plait.pipelines.artifacts import digest_json
from plait.pipelines.files import write_text
from plait.pipelines.store.digests import known_digest

_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_COMMIT = re.compile(r"[0-9a-f]{40}")
_TIMEOUT_SECONDS = 30


@contextmanager
def switched(settings: object, name: str, value: object) -> Iterator[None]:
    """Set one of a Hugging Face library's switches, which the calling program may use too."""
    before = getattr(settings, name)
    setattr(settings, name, value)
    try:
        yield
    finally:
        setattr(settings, name, before)


@dataclass(frozen=True)
class Repository:
    """A local folder if `commit` is None, otherwise a hub repository as of that commit."""

    name: str
    commit: str | None
    files: tuple[str, ...]
    """The names at a folder's top level, or all the paths in a hub repository."""
    kind: str = "model"
    revision: str = "main"
    offline: bool = False
    """Whether the commit comes from the hub's cache, and not from the hub."""

    def fetch(self, file: str) -> Path:
        """The file on this machine, downloaded into the hub's cache if need be."""
        if self.commit is None and (path := Path(self.name, file)).is_file():
            return path
        if self.commit is None or file not in self.files:
            raise InputError(f"{self.name} has no {file}", hint=suggest(file, self.files))
        from huggingface_hub import hf_hub_download

        with hub_errors(self.name, self.kind):
            path = Path(hf_hub_download(self.name, file, repo_type=self.kind, revision=self.commit))
        self.remember()
        return path

    def remember(self) -> None:
        """Note in the hub's cache which commit `revision` names, and its files, for offline use.

        Asked for a commit, the hub's client notes neither.
        """
        if self.commit is None or self.offline:
            return
        root = _cache_folder(self.name, self.kind)
        notes = {_listing(root, self.commit): json.dumps(self.files)}
        if self.revision != self.commit:
            notes[root / "refs" / self.revision] = self.commit
        with suppress(OSError):  # A shared cache may be read-only.
            (root / "snapshots" / self.commit).mkdir(parents=True, exist_ok=True)
            for path, text in notes.items():
                if not path.is_file() or path.read_text() != text:
                    write_text(path, text)

    def read_json(self, file: str) -> dict[str, Any]:
        """The object in a JSON file, or an empty one if there is no such file."""
        if file not in self.files:
            return {}
        path = self.fetch(file)
        try:
            contents = json.loads(path.read_bytes())
        except ValueError as error:
            raise InputError(f"not valid JSON: {error}", place=str(path)) from error
        if not isinstance(contents, dict):
            raise InputError("expected a JSON object", place=str(path))
        return contents

    def identity(self, files: Iterable[str]) -> str:
        """Changes whenever the contents of those of `files` that exist do."""
        if self.commit is not None:
            return f"{self.name}@{self.commit}"
        paths = {file: Path(self.name, file) for file in files}
        return digest_json({f: known_digest(path) for f, path in paths.items() if path.is_file()})


def is_hub_name(source: str) -> bool:
    """Whether `source` reads as `owner/name`, rather than as a path that may be mistyped."""
    path = Path(source)
    in_local_folder = len(path.parts) > 1 and Path(path.parts[0]).is_dir()
    return bool(_NAME.fullmatch(source)) and not path.exists() and not in_local_folder


def is_downloaded(model: str) -> bool:
    return _cache_folder(model, "model").is_dir()


def resolve(source: str, revision: str = "main", kind: str = "model") -> Repository:
    """Find a folder, or pin a hub "model" or "dataset" to the commit that `revision` names now."""
    path = Path(source).expanduser()
    if path.is_dir():
        return Repository(str(path), None, tuple(sorted(p.name for p in path.iterdir())), kind)
    if path.exists():
        raise InputError(f"{source} is a file", hint="give the folder that holds it")
    if not is_hub_name(source):
        raise no_such_path(source)
    return _pin(source, revision, kind)


def no_such_path(source: str) -> InputError:
    path = Path(source).expanduser()
    beside = [p.name for p in path.parent.glob("[!.]*")]
    where = "" if path.is_absolute() else f" (looked in {Path.cwd()})"
    return InputError(f"no such file or folder: {source}{where}", hint=suggest(path.name, beside))


@cache  # One launch sees one commit, however many of its steps ask.
def _pin(name: str, revision: str, kind: str) -> Repository:
    from huggingface_hub import HfApi, constants

    if constants.HF_HUB_OFFLINE:
        return _from_cache(name, revision, kind)
    with hub_errors(name, kind):
        info = HfApi().repo_info(name, revision=revision, repo_type=kind, timeout=_TIMEOUT_SECONDS)
    files = tuple(sorted(sibling.rfilename for sibling in getattr(info, "siblings", None) or ()))
    repository = Repository(name, str(info.sha), files, kind, revision)
    # A branch must not come to name a commit of which nothing is here.
    if (_cache_folder(name, kind) / "snapshots" / str(info.sha)).is_dir():
        repository.remember()
    return repository


def _cache_folder(name: str, kind: str) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE, "--".join([f"{kind}s", *name.split("/")]))


def _listing(root: Path, commit: str) -> Path:
    return root / f"files-{commit}.json"


def _from_cache(name: str, revision: str, kind: str) -> Repository:
    root = _cache_folder(name, kind)
    reference = root / "refs" / revision
    commit = reference.read_text().strip() if reference.is_file() else revision
    snapshot = root / "snapshots" / commit
    if not _COMMIT.fullmatch(commit) or not snapshot.is_dir():
        held = [path.name for path in root.glob("snapshots/*")]
        raise InputError(
            f"HF_HUB_OFFLINE is set, and the hub's cache has no {name} at revision {revision}",
            hint=f"set revision to one that it has: {', '.join(held)}" if held else "unset it",
        )
    files = [p.relative_to(snapshot).as_posix() for p in snapshot.rglob("*") if p.is_file()]
    # A file that was never downloaded must not pass for one that the commit lacks.
    if (listing := _listing(root, commit)).is_file():
        files = json.loads(listing.read_text())
    return Repository(name, commit, tuple(sorted(files)), kind, revision, offline=True)


@contextmanager
def hub_errors(name: str, kind: str) -> Iterator[None]:
    """Goes around every call to the hub: no telemetry, and errors that say what to do."""
    from huggingface_hub import constants, errors

    try:
        with switched(constants, "HF_HUB_DISABLE_TELEMETRY", True):
            yield
    except errors.GatedRepoError as error:
        raise InputError(
            f"the hub {kind} {name} is gated", hint="accept its terms on the hub, and set HF_TOKEN"
        ) from error
    except errors.RevisionNotFoundError as error:
        raise InputError(
            f"the hub {kind} {name} has no such revision", hint="give a branch, a tag or a commit"
        ) from error
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        if status not in (401, 403, 404):
            raise PlaitError(f"the hub answered {status} for {name}", hint="try again") from error
        raise InputError(
            f"{name} is neither a local path nor a {kind} that the hub will serve (HTTP {status})",
            hint="check the spelling; a private repository needs HF_TOKEN",
        ) from error
    except errors.HFValidationError as error:
        raise no_such_path(name) from error
    except Exception as error:
        # The client's HTTP library differs between its versions, but not this class's name.
        bases = {base.__name__ for base in type(error).__mro__}
        if not bases & {"TransportError", "ConnectionError", "LocalEntryNotFoundError"}:
            raise
        if constants.HF_HUB_OFFLINE:
            raise InputError(
                f"HF_HUB_OFFLINE is set, and the hub's cache lacks part of {name} at this revision",
                hint="unset it for one run, to download the rest",
            ) from error
        raise PlaitError(
            f"{name} is not a local path, and the hub cannot be reached: {error}",
            hint="give a local folder, or set HF_HUB_OFFLINE=1 to use what is already downloaded",
        ) from error
