"""Who may read what Plait writes."""

import os
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from plait.api.composition import App
from plait.cli import main
from plait.pipelines.store.home import writable_home
from plait.services.processes import compile_caches
from tests.conftest import ROOT
from tests.launching import TINY, run_inline


def mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)


@pytest.fixture(autouse=True)
def _group_may_write():
    before = os.umask(0o002)
    yield
    os.umask(before)


def test_folders_that_plait_makes_are_private_and_git_leaves_them_out(folder):
    subprocess.run(["git", "init", "--quiet"], check=True)
    (_, output), (_, sweep) = App().job(TINY), App().jobs([*TINY, "seed=1,2"])
    (writable_home() / "copy.txt").write_text("private")
    made = (folder / ".plait", folder / "outputs", output, sweep)
    assert [mode(path) for path in made] == [0o700] * 4
    status = subprocess.check_output(["git", "status", "--porcelain", "-uall"], text=True)
    assert status == "?? text.txt\n"


@pytest.mark.parametrize(("before", "after"), [(0o755, 0o700), (0o2770, 0o2770)])
def test_an_older_plaits_home_is_closed_unless_it_was_shared(folder, monkeypatch, before, after):
    monkeypatch.delenv("PLAIT_HOME")
    (folder / ".plait" / "runs").mkdir(parents=True)
    (folder / ".plait").chmod(before)
    assert mode(writable_home()) == after and (folder / ".plait" / ".gitignore").exists()


def test_a_users_folder_keeps_its_mode_and_all_in_it_follows_the_umask(folder, monkeypatch):
    shared = {name: folder / name for name in ("home", "out", "export")}
    for path in shared.values():
        path.mkdir()
        path.chmod(0o2770)
    monkeypatch.setenv("PLAIT_HOME", str(shared["home"]))
    compile_caches()

    App().job([*TINY, "hydra.run.dir=out"])
    model = run_inline(*TINY, "train.steps=2").result.steps["train"].path
    assert main(["export", model, "--out", "export"]) == 0

    assert [mode(path) for path in shared.values()] == [0o2770] * 3
    assert mode(shared["home"] / "compiled") & 0o777 == 0o700
    written = [*shared["home"].glob("store/artifacts/**/*"), *shared["out"].rglob("*")]
    written += shared["export"].iterdir()
    assert len([path for path in written if path.suffix == ".safetensors"]) >= 5
    assert {mode(path) & 0o777 for path in written if path.is_file()} == {0o664}
    assert {mode(path) & 0o777 for path in written if path.is_dir()} == {0o775}
    assert not [*folder.glob("*/.gitignore")]


# Root may write anywhere, so it becomes another user once all is imported.
AS_A_USER = """
import os, plait.cli.run
from plait.api import plan
from plait.cli import main
run = ["run", "cluster=none", "data.path=text.txt", "model.layers=1"]
os.chdir(os.environ["FOLDER"])
plan(run[1:])
if os.getuid() == 0:
    os.setuid(65534)
print(main(run), main([*run, "-m"]), main([*run, "hydra.run.dir=open/out"]))
"""


def test_a_read_only_working_folder_is_refused_with_the_way_out(folder):
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        Path(name, "text.txt").write_text((folder / "text.txt").read_text())
        Path(name, "open").mkdir()
        os.chmod(f"{name}/open", 0o777)
        os.chmod(name, 0o555)
        env = {**os.environ, "FOLDER": name, "PLAIT_HOME": "", "PYTHONPATH": str(ROOT)}
        command = [sys.executable, "-c", AS_A_USER]
        done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.stdout == "2 2 2\n", done.stderr
    for setting in ("hydra.run.dir", "hydra.sweep.dir", "PLAIT_HOME"):
        assert f"Permission denied\n  set {setting} to a folder that you may" in done.stderr
