"""The last commit as users get it: built from any copy of the source, and installed afresh."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import venv
import zipfile
from importlib.metadata import version
from pathlib import Path

import pytest
from packaging.version import Version

from tests.conftest import ROOT

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout"),
]
LINKED = ("backends", "conf", "ops", "pipelines", "services")


def run(*command):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(list(map(str, command)), env=env, text=True, capture_output=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def checkout(folder, *options):
    run("git", "clone", "--quiet", *options, ROOT, folder)
    return folder


def checkout_without_links(folder):
    return checkout(folder, "--config", "core.symlinks=false")


def source_zip(folder):
    """Unpacked as pip does it, which makes each link a file that holds the link's target."""
    run("git", "-C", ROOT, "archive", "--output", archive := folder.with_suffix(".zip"), "HEAD")
    with zipfile.ZipFile(archive) as opened:
        opened.extractall(folder)
    return folder


def build(source, *options):
    """With no options, the wheel is made from the sdist."""
    run(sys.executable, "-m", "build", "--no-isolation", *options, source)
    return next(source.glob("dist/*.whl"))


def assert_whole(wheel):
    tracked = run("git", "-C", ROOT, "ls-tree", "-r", "--name-only", "HEAD", "plait", *LINKED)
    expected = {f"plait/{name.removeprefix('plait/')}" for name in tracked.splitlines()}
    with zipfile.ZipFile(wheel) as opened:
        files = {name for name in opened.namelist() if ".dist-info/" not in name}
    assert files == expected - {f"plait/{link}" for link in LINKED}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    return build(checkout(tmp_path_factory.mktemp("clone")))


def test_a_wheel_from_the_sdist_has_every_file_and_no_other(wheel):
    assert_whole(wheel)


@pytest.mark.parametrize("copy", [source_zip, checkout_without_links])
def test_a_source_without_links_gives_a_whole_package(tmp_path, copy):
    source = copy(tmp_path / "source")
    assert (source / "plait/ops").is_file()
    assert_whole(build(source, "--wheel"))


def test_a_module_that_an_upgrade_deleted_is_not_in_the_next_wheel(tmp_path):
    source = checkout(tmp_path / "source")
    (old := source / "ops/old.py").touch()
    build(source, "--wheel")
    old.unlink()
    assert_whole(build(source, "--wheel"))


@pytest.mark.parametrize("lost", ["ops", "setup.py"])
def test_a_source_that_lacks_a_part_does_not_build(tmp_path, lost):
    source = source_zip(tmp_path / "source")
    (source / lost).rename(tmp_path / lost)
    with pytest.raises(AssertionError, match=r"'ops' does not exist|Multiple top-level packages"):
        build(source, "--wheel")


def pip_install(environment, requirement):
    run(environment / "bin/python", "-m", "pip", "install", "--no-compile", requirement)


@pytest.fixture(scope="module")
def only_torch():
    if not os.environ.get("PLAIT_TEST_INSTALLS"):
        pytest.skip("PLAIT_TEST_INSTALLS is not set; a fresh install downloads every dependency")
    with tempfile.TemporaryDirectory() as folder:
        venv.create(environment := Path(folder, "torch"), symlinks=True, with_pip=True)
        pip_install(environment, f"torch=={Version(version('torch')).public}")
        yield environment


@pytest.fixture
def environment(only_torch):
    """A new environment that holds only PyTorch, whose files it shares by hard links."""
    copy = only_torch.with_name("fresh")
    shutil.copytree(only_torch, copy, symlinks=True, copy_function=os.link)
    yield copy
    shutil.rmtree(copy)


def quickstart_perplexity(environment, *overrides):
    """Runs in the current folder."""
    code = "import plait.ops, importlib.util as u; print(plait.ops.__file__, u.find_spec('ops'))"
    file, generic_name = run(environment / "bin/python", "-c", code).split()
    assert Path(file).is_relative_to(environment) and generic_name == "None"
    run(environment / "bin/plait", "run", *overrides)
    result = json.loads(next(Path().glob("outputs/*/*/result.json")).read_text())
    assert result["status"] == "finished"
    return result["metrics"]["validation/perplexity"]


@pytest.mark.timeout(1200)
@pytest.mark.long
def test_a_fresh_install_of_the_git_url_reaches_the_quickstarts_result(environment, folder):
    pip_install(environment, f"git+{ROOT.as_uri()}")
    assert quickstart_perplexity(environment) < 80


@pytest.mark.timeout(1200)
def test_a_fresh_install_of_the_wheel_learns_more_than_token_frequencies(
    environment, folder, wheel
):
    pip_install(environment, wheel)
    assert quickstart_perplexity(environment, "train.steps=100") < 376
