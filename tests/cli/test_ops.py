import json
from pathlib import Path

import numpy as np
import pytest
import yaml

import plait
from plait.cli import main
from plait.cli.ops import entries, pages
from plait.ops import examples, registry
from plait.pipelines.step import all_steps

DOCS = Path(__file__).parents[2] / "docs"


@pytest.fixture
def ops(capsys):
    def run(*arguments, status=0):
        assert main(["ops", *map(str, arguments)]) == status
        return "".join(capsys.readouterr())

    return run


def test_lists_every_op_and_step(ops):
    ids = sorted([*registry.all_ops(), *all_steps()])
    assert [schema["op"] for schema in json.loads(ops("--json"))] == ids
    assert [line.split()[0] for line in ops().splitlines()] == ids
    assert all(line.startswith("attention.") for line in ops("attention").splitlines())


def test_describes_one_as_yaml_or_json(ops):
    schema = yaml.safe_load(ops("projection.moe"))
    assert schema == json.loads(ops("projection.moe", "--json"))
    assert schema["inputs"]["x"]["required"] and schema["outputs"] == ["y", "balance_loss"]
    assert schema["config"]["top_k"] == {"type": "int (> 0)", "default": 2}
    assert yaml.safe_load(ops("activation.silu"))["op"] == "activation.swish"
    assert "in pixels" in yaml.safe_load(ops("data.images"))["config"]["size"]["about"]
    assert "did you mean 'data.images'" in ops("data.image", status=2)


def test_the_reference_pages_are_fresh():
    stored = {page.name: page.read_text("utf-8") for page in (DOCS / "ops").iterdir()}
    fresh = pages()
    stale = sorted(name for name in {*stored, *fresh} if stored.get(name) != fresh.get(name))
    assert not stale, "run `make docs`"


def test_writing_pages_spares_what_people_wrote(ops, tmp_path):
    (tmp_path / "notes.md").write_text("mine")
    (tmp_path / "gone.md").write_text(pages()["shape.md"])
    ops("--pages", tmp_path)
    assert {page.name for page in tmp_path.iterdir()} == {"notes.md", *pages()}
    (tmp_path / "README.md").write_text("mine")
    assert "was not generated" in ops("--pages", tmp_path, status=2)
    assert (tmp_path / "README.md").read_text() == "mine"


def test_everything_is_documented_and_its_examples_run_as_printed():
    for entry in entries().values():
        if entry.family.startswith("plait."):
            assert entry.summary, entry.op
            assert entry.kind == "step" or (entry.formula and entry.refs and entry.examples), (
                entry.op
            )
            for example in entry.examples:
                assert eval(example, {**vars(examples), "np": np, "plait": plait}) is not None
