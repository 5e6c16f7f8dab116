"""The archive that becomes a job's working directory.

Plait chooses its files itself. Ray would send the whole folder, less whatever git ignores.
"""

from __future__ import annotations

import os
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from plait.errors import InputError
from plait.pipelines.local_files import destinations, files_at, files_read
from plait.pipelines.plan import Plan

MAX_BYTES = 90 * 2**20
"""Ray takes about 100 MiB."""
CONFIG_DIR = ".config-dir"
"""Where a `--config-dir` is in the job, since it may lie outside the project."""


@dataclass(frozen=True)
class Package:
    files: Mapping[Path, Path]
    """The local file for each path in the job."""
    expected: Sequence[Path]
    """Named by absolute paths, so the cluster must have them already."""

    @property
    def size(self) -> int:
        return sum(file.stat().st_size for file in self.files.values())

    def write(self, archive: Path, texts: Mapping[str, str]) -> None:
        with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as out:
            for name, file in self.files.items():
                out.write(file, name)
            for title, text in texts.items():
                out.writestr(title, text)


def gather(plans: Sequence[Plan], config_dir: str | None, included: Sequence[str]) -> Package:
    named = dict.fromkeys(files_at("conf"), "conf")
    for text in included:
        if not (found := list(files_at(os.path.relpath(text)))):
            raise InputError(f"there is no file at {text}", place="--include")
        named |= dict.fromkeys(found, "--include")
    for plan in plans:
        named |= files_read(plan)
        for path, place in destinations(plan).items():
            if not path.is_absolute():
                raise InputError(
                    f"{path} would be written to the job's working directory, and vanish with it",
                    place=place,
                    hint="give an absolute path on storage that the cluster shares",
                )
    sent = {path: place for path, place in named.items() if not path.is_absolute()}
    _refuse_unsendable(sent)
    files = {Path(os.path.normpath(path)): path for path in sent}
    if config_dir:
        folder = Path(config_dir).absolute()
        files |= {CONFIG_DIR / file.relative_to(folder): file for file in folder.rglob("*.yaml")}
    return Package(files, [path for path in named if path.is_absolute()])


def _refuse_unsendable(named: Mapping[Path, str]) -> None:
    shared = "put it on storage that the cluster shares, and name it by its absolute path"
    for path, place in named.items():
        if Path(os.path.normpath(path)).parts[0] == "..":
            raise InputError(
                f"{path} is outside this folder, so it cannot go with the job",
                place=place,
                hint=f"link to it from this folder, or {shared}",
            )
    sizes = {path: path.stat().st_size for path in named}
    if (total := sum(sizes.values())) > MAX_BYTES:
        largest = max(sizes, key=sizes.__getitem__)
        raise InputError(
            f"the job's files come to {total / 2**20:,.0f} MiB, and the limit is "
            f"{MAX_BYTES // 2**20} MiB; the largest is {largest}",
            place=named[largest],
            hint=shared,
        )
