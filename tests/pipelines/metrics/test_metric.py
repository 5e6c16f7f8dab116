"""Declared metrics: the example in docs/metrics.md, and what a wrong declaration is told."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file
from scipy import stats
from sklearn.metrics import f1_score

import plait
from plait.cli import main
from plait.errors import InputError
from plait.pipelines.metrics import metric as registry
from plait.pipelines.metrics.evidence import Evidence, interval_of
from plait.pipelines.metrics.names import declaration
from tests.launching import TINY, run_inline
from tests.pipelines.evaluation.test_benchmark import evidence

pytestmark = pytest.mark.usefixtures("folder")

PAGE = Path(__file__).parents[3] / "docs" / "metrics.md"
EXAMPLE = re.search(r"```python\n(# my_metrics.py.*?)```", PAGE.read_text(), re.S)[1]
DIGITS = ["experiment=digits", "model.width=4", "data.limit=200", "train.eval_every=0"]
DIGITS += ["imports=[my_metrics]", "bench.metrics=[accuracy,median_margin]"]
MARGIN = "validation/median_margin"


@pytest.fixture(autouse=True)
def forget_module():
    yield
    sys.modules.pop("my_metrics", None)


def declare(id="mine", goal="min", **members):
    members = {"goal": goal, "statistic": lambda self, values: values.mean(), **members}
    return plait.metric(id)(type("Mine", (plait.Metric,), {"__module__": "__main__", **members}))


def test_the_documented_metric_ranks_a_sweep_and_is_compared(folder, project, capsys):
    (folder / "my_metrics.py").write_text(EXAMPLE)
    grid = [*DIGITS, "cluster=none", f"objective.metric={MARGIN}", "train.steps=2,30"]
    sweep = plait.run(grid, multirun=True)
    results = [trial["metrics"] for trial in sweep["trials"]]
    assert sweep["goal"] == "max"
    assert [row["mean"] for row in sweep["ranking"]] == sorted(r[MARGIN] for r in results)[::-1]

    margins = []
    for trial, result in zip(sweep["trials"], results, strict=True):
        path = Path(trial["steps"]["bench"]["path"], "attachments", "examples.safetensors")
        margins.append(values := Evidence.open(path).rows["median_margin"])
        assert np.mean(values > 0) == result["validation/accuracy"]
        assert np.median(values) == result[MARGIN]
        expected = stats.bootstrap(
            [values], np.median, n_resamples=1000, method="percentile", rng=0
        )
        assert interval_of(MARGIN, result) == pytest.approx(tuple(expected.confidence_interval))

    def verdict():
        """As in a new process."""
        registry._METRICS.pop("median_margin", None)
        sys.modules.pop("my_metrics", None)
        capsys.readouterr()
        assert main(["compare", *(trial["run_id"] for trial in sweep["trials"])]) == 0
        return capsys.readouterr().out.rpartition(MARGIN)[2].splitlines()[0]

    def gap(first, second, axis):
        return np.median(second, axis) - np.median(first, axis)

    size, *_, p = verdict().partition(" the noise")[0].split()[:-1]
    exact = stats.permutation_test(margins, gap, permutation_type="samples", rng=1)
    assert float(size) == pytest.approx(exact.statistic, rel=1e-3)
    assert float(p.lstrip("<")) == pytest.approx(exact.pvalue, abs=0.04)  # 4 standard errors.

    (folder / "my_metrics.py").write_text(EXAMPLE.replace("np.median", "np.mean"))
    assert "not tested" in verdict()
    (folder / "my_metrics.py").unlink()
    assert "not tested" in verdict()


def test_editing_a_metric_scores_again_and_does_not_train_again(folder):
    def states(text):
        (folder / "my_metrics.py").write_text(text)
        steps = run_inline(*DIGITS, "train.steps=2").result.steps
        return steps["train"].state, steps["bench"].state

    assert states(EXAMPLE) == ("ran", "ran")
    declare("unrelated")
    assert states(EXAMPLE + "# A comment.\n") == ("cached", "cached")
    assert states(EXAMPLE.replace("np.median", "np.mean")) == ("cached", "ran")


@pytest.mark.long
def test_a_metric_typed_in_a_notebook_reaches_a_ray_worker(project, ray_cluster):
    for reported in (3, 4):
        cell = f"lambda self, values: {reported}"
        declare(reads=("loss.sum",), statistic=eval(cell, {"__name__": "__main__"}))
        assert plait.run([*TINY, "bench.metrics=[mine]"])["metrics"]["validation/mine"] == reported


def test_f1_over_tokens_has_a_row_for_each_window():
    trial = run_inline(*TINY, "bench.metrics=[f1]", "bench.batch_size=1")
    pairs = evidence(trial).rows["f1"].reshape(-1, 2)
    scored = pairs[pairs[:, 0] >= 0]
    assert len(pairs) > len(scored) == trial.result.metrics["validation/count"]
    expected = f1_score(*scored.T, average="macro")
    assert trial.result.metrics["validation/f1"] == pytest.approx(expected)
    assert evidence(trial).gaps_to(evidence(trial))["f1"].p == 1


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"reads": ("logit",)}, "reads 'logit', which neither"),
        (
            {"values": lambda self, targets, predictions: targets.ravel()},
            "one row for each example",
        ),
        ({"values": lambda self, targets, predictions: targets.astype(str)}, "must give numbers"),
        ({}, "differ in shape from batch to batch"),
        ({"goal": "up"}, "needs a `goal`"),
        ({"id": "a/b"}, "cannot be called"),
        ({"id": "f1"}, "already declared"),
    ],
)
def test_a_wrong_declaration_is_refused(members, message):
    with pytest.raises(InputError, match=message):
        declare(**members) and run_inline(*TINY, "bench.metrics=[mine]", "bench.batch_size=1")


def test_evidence_of_format_1_keeps_its_statistics(folder):
    draw = np.random.default_rng(0)
    found = []
    for name in "ab":
        sums = np.stack([draw.random(30), np.ones(30)], 1)
        rows = {"perplexity": sums, "own": sums.copy(), "f1": draw.integers(3, size=(30, 2))}
        save_file(rows, folder / name, {"split": "validation", "examples": "x", "tokenizer": ""})
        found.append([f1_score(*rows["f1"].T, average="macro"), sums[:, 0].mean()])
        found[-1].append(np.exp(sums[:, 0].mean()))
    gaps = Evidence.open(folder / "a").gaps_to(Evidence.open(folder / "b"))
    assert [gap.size for gap in gaps.values()] == pytest.approx(np.subtract(*found[::-1]))


def test_the_running_ops_agree_with_the_declarations():
    draw = np.random.default_rng(0)
    logits, targets = draw.normal(size=(40, 5)), draw.integers(4, size=40)
    scores = plait.call("objective.classification", logits, targets)
    outputs = {"targets": targets, "predictions": logits.argmax(1)}
    for name in ("loss", "accuracy"):
        outputs[f"{name}.sum"], outputs[f"{name}.count"] = getattr(scores, name)
    for id, config in {"accuracy": {}, "perplexity": {}, "f1": {"average": "macro"}}.items():
        metric = registry.find_metric(id)
        value = metric.statistic(metric.values(*(outputs[name] for name in metric.reads)))
        assert plait.call(f"bench.metric.{id}", logits, targets, **config) == pytest.approx(value)


def test_a_class_may_be_named_like_a_metric():
    assert declaration("other/validation/f1_class/loss").goal == "max"


def test_an_update_computes_no_predictions():
    plan = run_inline(*TINY).plan
    graph, update = plan.steps["train"].step.graphs(plan.types["model"])
    assert "predictions" in graph.outputs
    assert set(update.measured.outputs) == {"loss.sum", "loss.count"}


@pytest.mark.parametrize(("asked", "reported"), [("null", False), ("[perplexity]", True)])
def test_a_loss_that_may_be_no_cross_entropy_has_a_perplexity_only_on_request(asked, reported):
    trial = run_inline(*TINY, "~model.outputs.predictions", f"bench.metrics={asked}")
    assert ("validation/perplexity" in trial.result.metrics) == reported
