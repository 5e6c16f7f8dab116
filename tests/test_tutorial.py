"""The tutorial, followed from top to bottom as it is written."""

import csv
import json
import re
import shlex
import sys
from pathlib import Path

import pytest

from plait.cli import main
from plait.errors import InputError
from plait.ops import registry

ROOT = Path(__file__).parent.parent
BLOCKS = re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/tutorial.md").read_text("utf-8"), re.S)
SHORTER = ["cluster=none", "data.limit=2000", "model.layers=1"]
SHORTER += ["train.steps=2", "train.eval_every=1", "train.batch_size=4"]


@pytest.fixture
def own_ops(monkeypatch):
    monkeypatch.setattr(registry, "_OPS", registry.all_ops().copy())
    yield
    sys.modules.pop("my_ops", None)


def commands_in(block):
    for line in block.replace("\\\n", "").splitlines():
        program, command, *arguments = shlex.split(line)
        assert program == "plait"
        yield [command, *arguments, *(SHORTER if command in ("plan", "peek", "run") else ())]


def test_the_tutorial_works(project, own_ops, capsys):
    variables = {}
    following = [text for _, text in BLOCKS[1:]] + [""]
    for (language, text), shown in zip(BLOCKS, following, strict=True):
        if named := re.match(r"# (\w+\.\w+)\n", text):
            (project / named[1]).write_text(text)
        elif language == "python":
            exec(text, variables)
        elif language == "sh":
            for command in commands_in(text):
                status, said = main(command), "".join(capsys.readouterr())
                if shown.startswith("error:"):
                    assert status == InputError.exit_status
                    assert said.startswith(shown.removesuffix("...\n"))
                else:
                    assert status == 0, said

    with (project / "scored.csv").open(newline="") as file:
        scored = list(csv.DictReader(file))
    assert [row["id"] for row in scored] == ["1", "2"]
    assert variables["row"]["prediction"] == scored[-1]["prediction"]
    assert variables["row"]["probability"] == pytest.approx(float(scored[-1]["probability"]))

    results = [json.loads(path.read_text()) for path in project.glob("outputs/*/*/result.json")]
    (bolder,) = (result for result in results if result.get("name", "").startswith("bolder"))
    ran = [name for name, step in bolder["steps"].items() if step["state"] == "ran"]
    assert ran == ["train", "bench"]


def test_the_readme_shows_the_tutorials_first_manifest():
    assert BLOCKS[0][1] in (ROOT / "README.md").read_text("utf-8")
