"""Installed copies, which hold real files where the checkout has links, run outside it."""

import json
import os
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
pytestmark = pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")


def run(*command, **options):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(
        list(map(str, command)), env=env, text=True, capture_output=True, **options
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel_from_sdist(folder):
    run("git", "clone", "--quiet", ROOT, folder / "clone")
    # With no flags, `build` makes the sdist and then the wheel from it.
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, folder / "clone")
    return next(folder.glob("*.whl"))


@pytest.mark.parametrize(
    "source", [wheel_from_sdist, lambda _: f"git+{ROOT.as_uri()}"], ids=["wheel", "git"]
)
def test_an_installed_copy_runs_the_quickstart(project, tmp_path_factory, source):
    scratch = tmp_path_factory.mktemp("install")
    venv.create(scratch / "venv", symlinks=True)
    python = scratch / "venv/bin/python"
    # The dependencies are borrowed as a plain path, which leaves the editable install's hook out.
    packages = next(scratch.glob("venv/lib/*/site-packages"))
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    options = ["--quiet", "--no-deps", "--no-build-isolation", "--ignore-installed"]
    run(python, "-m", "pip", "install", *options, source(scratch))

    code = "import plait.ops, importlib.util as u; print(plait.ops.__file__, u.find_spec('ops'))"
    assert run(python, "-c", code).split() == [str(packages / "plait/ops/__init__.py"), "None"]
    run(scratch / "venv/bin/plait", "run", "train.steps=5", "model.layers=1")
    result = json.loads(next(project.glob("outputs/*/*/result.json")).read_text())
    assert result["status"] == "finished"
    assert result["metrics"]["validation/perplexity"] < 1100
