"""A sweep's table and curves."""

import csv
import io
import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from scipy import stats

from plait.cli import main
from plait.pipelines.reports.curves import Point, _drawn
from plait.pipelines.reports.leaderboard import leaderboard_files
from plait.pipelines.reports.table import p_values
from plait.pipelines.scheduling.sweep import Sweep
from tests.launching import TINY, run_inline

AWKWARD = ("=1+1", "<script>$\\x$\x07語")


def read(text):
    return list(csv.DictReader(io.StringIO(text.removeprefix("\ufeff"))))


def test_gaps_are_tested_as_scipy_does_and_corrected_for_their_number():
    draw = np.random.default_rng(0)
    best, *others = (list(draw.normal(mean, 1, 4)) for mean in (0, 9, 1, 4))
    near, far, middle = (
        stats.ttest_ind(best, others[n], equal_var=False).pvalue for n in (1, 0, 2)
    )
    assert p_values(best, [*others, [5.0]]) == pytest.approx([3 * far, near, 2 * middle, None])
    assert p_values([1, 1], [[1, 1], [2, 2]]) == [1, 0]


def test_settings_that_are_alike_are_seldom_said_to_differ():
    scores = np.random.default_rng(0).normal(size=(150, 4, 3))
    ranked = (sorted(sweep.tolist(), key=np.mean) for sweep in scores)
    assert np.mean([min(p_values(best, others)) < 0.05 for best, *others in ranked]) < 0.08


@pytest.mark.parametrize("flops", [(2e9, 6e10), (2e9, 3e9)])
def test_flops_are_labelled_at_powers_of_ten_alone(flops):
    svg = _drawn({"a": [Point(x, 1, 2, 3) for x in flops]}, "FLOPs", "loss")
    ticks = (g for g in ElementTree.fromstring(svg).iter() if g.get("id", "").startswith("xtick"))
    labels = [text for tick in ticks if (text := "".join("".join(tick.itertext()).split()))]
    assert labels == ["109", "1010", "1011"][: 2 + (max(flops) > 1e10)]


def test_the_files_have_each_settings_figures_and_its_text_as_text(folder):
    trials = []
    for width, name in zip((16, 8), AWKWARD, strict=True):
        for seed in (1, 2):
            trials.append(
                run_inline(*TINY, "train.steps=3", f"model.width={width}", f"seed={seed}")
            )
            trials[-1].varied = (f"+@name={name}", f"model.width={width}", f"seed={seed}")
            trials[-1].result.run_id = f"{width:016}{seed:016}"
    files = leaderboard_files(Sweep(trials[0].plan, folder, (), trials), "<script>")
    rows = {row["model.width"]: row for row in read(files["leaderboard.csv"])}
    assert [rows[width]["'@name"] for width in ("16", "8")] == ["'=1+1", AWKWARD[1]]
    for width, own in (("16", trials[:2]), ("8", trials[2:])):
        row, results = rows[width], [trial.result.metrics for trial in own]
        for metric in ("validation/loss", "validation/perplexity", "train/loss"):
            values = [result[metric] for result in results]
            found = float(row[metric]), float(row[f"{metric}_std"])
            assert found == pytest.approx((np.mean(values), np.std(values, ddof=1)))
        assert (int(row["parameters"]), row["tokens"]) == (results[0]["model/parameters"], "96")
        (announced,) = re.findall(r"(\S+) matmul FLOPs", " ".join(own[0].records["train"].notes))
        assert f"{int(row['flops']):.2e}" == announced and float(row["seconds"]) > 0
        assert row["run_ids"].split() == [trial.result.run_id for trial in own]
    first, second = read(files["leaderboard.csv"])
    gap = float(second["validation/loss"]) - float(first["validation/loss"])
    assert float(second["gap"]) == pytest.approx(gap) and not first["gap"]
    assert (
        second["gap_verdict"]
        == ("exceeds" if float(second["gap_p"]) < 0.05 else "within") + " noise"
    )

    curves = {name: text for name, text in files.items() if name.startswith("curves/")}
    assert {"curves/train-loss-by-update.svg", "curves/train-loss-by-flops.svg"} <= curves.keys()
    for text in curves.values():
        assert "=<script>$\\x$ 語" in "".join(ElementTree.fromstring(text).itertext())
    assert "<script" not in files["leaderboard.html"]


@pytest.mark.long
def test_the_command_prints_the_table_and_where_its_files_are(project, mlflow, capsys):
    grid = [*(o for o in TINY if "steps" not in o), "train.schedule.kind=wsd", "train.steps=5,10"]
    assert main(["run", "-m", *grid, "cluster=none"]) == 0
    printed = capsys.readouterr().out
    assert "updates  11 computed of 15 asked for" in printed and "several seeds" in printed
    paths = [Path(path) for path in re.findall(r"(?m)^(?:table|page|curves) +(.*)", printed)]
    (output,) = project.glob("outputs/*/*")
    assert len(paths) == 4 and all(path.is_file() and output in path.parents for path in paths)
    rows = read(paths[0].read_text())
    assert [row["train.steps"] for row in rows] == ["10", "5"]
    for row in rows:
        history = mlflow.get_metric_history(row["run_ids"], "train/loss")
        assert sorted(point.step for point in history) == [*range(1, int(row["train.steps"]) + 1)]
        assert row["run_ids"][:8] in printed
