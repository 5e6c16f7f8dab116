"""The manual's examples, run as they are written."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest

import plait
from plait.ops import registry
from tests.launching import TINY, run_inline, series

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)


def test_a_users_op_and_step_work_as_the_manual_shows(folder, monkeypatch):
    registry.all_ops()
    monkeypatch.setattr(registry, "_OPS", dict(registry._OPS))
    op_source, _ = sources = blocks("extending.md", "python")
    assert len(op_source.splitlines()) < 10
    for source in sources:
        (folder / source.splitlines()[0].removeprefix("# ")).write_text(source)
    commands = "".join(blocks("extending.md", "sh")).splitlines()
    cpu, xla, stepped = (run_inline(*TINY, *shlex.split(command)[2:]) for command in commands)

    losses = series(cpu, "train/loss")
    assert losses[10] < losses[1]
    assert series(xla, "train/loss") == pytest.approx(losses, rel=1e-5)
    assert cpu.result.metrics["model/parameters"] == stepped.result.metrics["model/parameters"] + 64
    assert (
        stepped.result.metrics["model/size"]
        == 4 * stepped.result.metrics["model/parameters"] / 1024
    )


def test_the_manuals_model_trains(folder):
    (folder / "conf/model").mkdir(parents=True)
    (folder / "conf/model/mine.yaml").write_text(blocks("manifests.md", "yaml")[-1])
    overrides = [override for override in TINY if not override.startswith("model.")]
    losses = series(run_inline(*overrides, "model=mine"), "train/loss")
    assert losses[10] < losses[1]


def test_the_python_pages_op_gives_what_it_says(monkeypatch):
    registry.all_ops()
    monkeypatch.setattr(registry, "_OPS", dict(registry._OPS))
    *declaration, call = blocks("python.md", "python")[-1].splitlines()
    exec("\n".join(declaration), variables := {"__name__": "mine"})
    expression, shown = call.split("#")
    assert eval(expression, variables) == pytest.approx(np.array(json.loads(shown)))


def test_the_python_page_has_every_public_name():
    page = (ROOT / "docs/python.md").read_text("utf-8")
    code = " ".join(re.findall(r"`([^`\n]+)`", page))
    assert {*plait.__all__, *plait.ops.__all__} - set(re.findall(r"\w+", code)) == set()


def prose_of(page):
    """Without code blocks, whether fenced or indented."""
    return re.sub(r"(?ms)^```.*?^```|^ {4}[^\n]*", "", page.read_text("utf-8"))


def anchors_in(page):
    """As GitHub makes them of the headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose_of(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links_in(page):
    """The file and the anchor of each relative link."""
    text = re.sub(r"`[^`\n]*`", "", prose_of(page))
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        yield (page.parent / path).resolve() if path else page, anchor


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    broken = [
        f"{target.name}#{anchor}"
        for target, anchor in links_in(page)
        if not target.exists() or (anchor and anchor not in anchors_in(target))
    ]
    assert broken == []


def test_the_readme_links_to_every_page():
    linked = {target for target, _ in links_in(ROOT / "README.md")}
    assert {page.resolve() for page in ROOT.glob("docs/*.md")} - linked == set()
