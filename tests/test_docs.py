"""The manual's examples, run as they are written."""

import re
import shlex
from pathlib import Path

import pytest

from plait.ops import registry
from tests.launching import TINY, run_inline, series

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
