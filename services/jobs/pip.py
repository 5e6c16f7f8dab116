"""The packages that `--pip` asks for, as Ray's runtime environment takes them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote

from plait.credentials import redact
from plait.errors import InputError

_FOLDER = ".plait-packages"
_ARCHIVES = (".whl", ".tar.gz", ".zip")


@dataclass
class Packages:
    """Lines for pip, and the local archives that some of them name."""

    lines: list[str] = field(default_factory=list)
    files: dict[Path, Path] = field(default_factory=dict)
    """The local file for each path in the job."""

    @staticmethod
    def of(specs: Sequence[str]) -> Packages:
        """Each is a requirement, a wheel or a source archive, or a `.txt` file of such."""
        packages = Packages()
        for spec in specs:
            for line in _lines(Path(spec)) if spec.endswith(".txt") else [spec]:
                packages._add(line)
        return packages

    def _add(self, line: str) -> None:
        if redact(line) != line:
            raise InputError(
                "this holds a credential, and Ray shows a job's packages in its list",
                place="--pip",
                hint="set PIP_INDEX_URL or PIP_EXTRA_INDEX_URL on the cluster",
            )
        if line.endswith(_ARCHIVES) and "://" not in line:
            inside = Path(_FOLDER, _existing(Path(line)).name)
            self.files[inside] = Path(line)
            line = f"file://${{RAY_RUNTIME_ENV_CREATE_WORKING_DIR}}/{quote(str(inside))}"
        elif line.startswith((".", "/", "-e", "-r", "-c")):
            hint = "build a wheel with `pip wheel --no-deps`, and name that"
            raise InputError(f"{line} is on this machine alone", place="--pip", hint=hint)
        self.lines.append(line)


def _lines(file: Path) -> list[str]:
    try:
        lines = map(str.strip, _existing(file).read_text("utf-8-sig").splitlines())
    except UnicodeDecodeError:
        raise InputError("is not UTF-8 text", place=str(file), hint="save it as UTF-8") from None
    return [line for line in lines if line and not line.startswith("#")]


def _existing(file: Path) -> Path:
    if not file.is_file():
        raise InputError(f"there is no file {file}", place="--pip")
    return file
