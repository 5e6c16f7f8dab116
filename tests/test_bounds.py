"""pyproject.toml declares what the source imports, at the versions that the tests run with."""

import ast
import sys
import tomllib
from importlib.metadata import packages_distributions

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from tests.conftest import ROOT

SETTINGS = tomllib.loads((ROOT / "pyproject.toml").read_text())
CORE = SETTINGS["project"]["dependencies"]
EXTRAS = SETTINGS["project"]["optional-dependencies"]
EVERY = [*CORE, *SETTINGS["build-system"]["requires"], *(r for e in EXTRAS.values() for r in e)]
# The folders that may import more than the core, and the extra that brings it.
EXTRA_OF = {
    "backends/jax": "xla",
    "backends/mlx": "metal",
    "pipelines/evaluation/harness": "harness",
}


def by_name(lines):
    requirements = [Requirement(line) for line in lines if not line.startswith("#")]
    return {canonicalize_name(requirement.name): requirement for requirement in requirements}


TESTED = by_name((ROOT / "constraints.txt").read_text().splitlines())


def imported_names(file):
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.fixture(scope="module")
def imports():
    """Each import of a library: its file, its dotted name, and the library's requirement if any."""
    providers, found = packages_distributions(), []
    for folder in ("plait", "backends", "ops", "pipelines", "services"):
        for file in (ROOT / folder).rglob("*.py"):
            place = file.resolve().relative_to(ROOT.resolve())
            declared = by_name([*CORE, *EXTRAS.get(EXTRA_OF.get(place.parent.as_posix()), ())])
            for name in imported_names(file):
                if (top := name.partition(".")[0]) not in {"plait", *sys.stdlib_module_names}:
                    libraries = map(canonicalize_name, providers.get(top, [top]))
                    requirement = next(filter(None, map(declared.get, libraries)), None)
                    found.append((str(place), name, requirement))
    return found


def test_all_that_the_source_imports_is_declared(imports):
    assert any(name == "torch" for _, name, _ in imports)
    assert [(place, name) for place, name, requirement in imports if not requirement] == []


def test_a_library_whose_private_modules_are_imported_has_one_version(imports):
    for place, name, requirement in imports:
        if requirement and "._" in name:
            assert [bound.operator for bound in requirement.specifier] == ["=="], (place, name)


@pytest.mark.parametrize("line", sorted({line for line in EVERY if not line.startswith("plait[")}))
def test_a_range_is_the_tested_version_and_its_patches(line):
    ((name, requirement),) = by_name([line]).items()
    (pin,) = TESTED[name].specifier
    major, minor, patch = (*Version(pin.version).release, 0)[:3]
    assert str(requirement.specifier) in (f"=={pin.version}", f"~={major}.{minor}.{patch}")
