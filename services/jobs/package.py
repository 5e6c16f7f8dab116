"""The archive that becomes a job's working directory.

Plait chooses its files itself. Ray would send the whole folder, less whatever git ignores.
"""

from __future__ import annotations

import json
import os
import re
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from plait.errors import InputError
from plait.pipelines.planning.local_files import destinations, files_at, files_read
from plait.pipelines.planning.plan import Plan

MAX_BYTES = 90 * 2**20
"""Of the archive's files. Ray takes about 100 MiB."""
CONFIG_DIR = ".config-dir"
"""Where a `--config-dir` is in the job, since it may lie outside the project."""
_KEY_FILE = re.compile(
    r".*\.(env|pem|key|p12|pfx|ppk|jks|keytab)|\.env\..*|id_(rsa|dsa|ecdsa|ed25519)|[._]netrc"
    r"|(credentials|secrets?)(\.(json|ya?ml|toml|ini))?|kaggle\.json",
    re.I,
)


@dataclass(frozen=True)
class Package:
    """The files of a job, and those that it is not given."""

    files: Mapping[Path, Path]
    """The local file for each path in the job."""
    large: Mapping[Path, Path]
    """Likewise, for those that do not fit in the archive, the largest first."""
    expected: Sequence[Path]
    """Named by absolute paths, so the cluster must have them already."""
    withheld: Sequence[Path]
    """They look like keys, and only a folder or a glob took them in."""

    @property
    def size(self) -> int:
        return sum(file.stat().st_size for file in (*self.files.values(), *self.large.values()))

    def write(self, archive: Path, texts: Mapping[str, str]) -> None:
        with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as out:
            for name, file in self.files.items():
                out.write(file, name)
            for title, text in texts.items():
                out.writestr(title, text)
            out.writestr(f"{CONFIG_DIR}/.keep", "")  # The manifest may use none of its files.


def gather(
    plans: Sequence[Plan],
    configs: Sequence[tuple[Path, str]],
    config_dirs: Sequence[Path],
    included: Sequence[str],
    packages: Mapping[Path, Path],
) -> Package:
    """`configs` are the YAML files of the manifests, each by its folder and its name there."""
    named: dict[Path, str] = {}
    moved = dict(packages)
    for folder, name in configs:
        if folder in config_dirs:
            moved[Path(CONFIG_DIR, name)] = Path(os.path.relpath((folder / name).resolve()))
        else:
            named[Path("conf" if folder == Path("conf").absolute() else folder, name)] = "conf"
    for text in map(os.path.relpath, included):
        if not (found := list(files_at(text))):
            raise InputError(f"there is no file at {text}", place="--include")
        named |= dict.fromkeys(found, "--include")
    for plan in plans:
        named |= files_read(plan)
        _refuse_lost_results(plan)
    expected = [path for path in named if path.is_absolute()]
    given = [*map(os.path.relpath, included), *(plan.source.values for plan in plans)]
    withheld = _unnamed_keys([path for path in named if not path.is_absolute()], given)
    sent = {p: place for p, place in named.items() if not (p.is_absolute() or p in withheld)}
    _refuse_outside(sent)
    large = _largest(sent, MAX_BYTES - sum(file.stat().st_size for file in moved.values()))
    files = {Path(os.path.normpath(path)): path for path in sent if path not in large}
    return Package(files | moved, {Path(os.path.normpath(p)): p for p in large}, expected, withheld)


def _unnamed_keys(paths: Sequence[Path], given: object) -> list[Path]:
    """The key files among `paths` whose names end no string in `given`."""
    strings = json.dumps(given, default=str, ensure_ascii=False)
    return [p for p in paths if _KEY_FILE.fullmatch(p.name) and f'{p.name}"' not in strings]


def _refuse_lost_results(plan: Plan) -> None:
    for path, place in destinations(plan).items():
        if not path.is_absolute():
            raise InputError(
                f"{path} would be written to the job's working directory, and vanish with it",
                place=place,
                hint="give an absolute path on storage that the cluster shares",
            )


def _refuse_outside(named: Mapping[Path, str]) -> None:
    shared = "put it on storage that the cluster shares, and name it by its absolute path"
    for path, place in named.items():
        if Path(os.path.normpath(path)).parts[0] == "..":
            raise InputError(
                f"{path} is outside this folder, so it cannot go with the job",
                place=place,
                hint=f"link to it from this folder, or {shared}",
            )


def _largest(named: Mapping[Path, str], room: int) -> dict[Path, int]:
    """The fewest files without which the rest fit. Configs and modules are needed at once."""
    sizes = {path: path.stat().st_size for path in named}
    excess, large = sum(sizes.values()) - room, {}
    for path in sorted(sizes, key=sizes.__getitem__, reverse=True):
        if excess > 0 and named[path] not in ("conf", "imports"):
            large[path] = sizes[path]
            excess -= sizes[path]
    if excess > 0:
        cause = f"the job's packages, modules and configs exceed {MAX_BYTES // 2**20} MiB"
        raise InputError(cause, hint="let the cluster install large packages from an index")
    return large
