"""Which scores a sweep ranks, by what, and which way."""

import json
import random
import re

import pytest

import plait
from plait.api import prepare
from plait.api.composition import App
from plait.cli import main
from plait.errors import InputError
from plait.pipelines.planning.manifest import Objective
from plait.pipelines.reports.curves import charts, curve
from plait.pipelines.reports.leaderboard import leaderboard_files
from plait.pipelines.scheduling.comparison import bits_per_loss
from plait.pipelines.scheduling.in_process import InProcessExecutor
from plait.pipelines.scheduling.scheduler import Scheduler
from plait.pipelines.scheduling.search import Searcher
from plait.pipelines.scheduling.sweep import Referee
from plait.services.launch import open_store
from tests.launching import TINY, TOPICS, run_inline, states, write_topics

pytestmark = pytest.mark.usefixtures("folder")

WORDS = [*TINY, "data.path=words.txt", "cluster=none", "tracking.log_model=false"]
DIGITS = [
    "experiment=digits",
    "model=mlp",
    "data.limit=60",
    "train.steps=1",
    "train.batch_size=4",
]


@pytest.fixture(autouse=True)
def _words(folder):
    """A model that sees whole words has the higher loss a token, and the lower loss a byte."""
    draw = random.Random(0)
    words = ["".join(draw.choices("abcdefgh", k=9)) for _ in range(40)]
    for name in ("words.txt", "other.txt", "held.txt"):
        (folder / name).write_text(" ".join(draw.choices(words, k=800)))


def swept(*overrides):
    """A grid, run without Ray or MLflow."""
    own = {override.partition("=")[0]: override for override in overrides}
    sweep = prepare(App(), list(own.values()), multirun=True)
    plans = [trial.plan for trial in sweep.trials]
    scheduler = Scheduler(open_store(sweep.plan), InProcessExecutor(plans))
    referee = Referee(sweep, scheduler.stop)
    for trial in sweep.trials:
        trial.observers.append(referee)
        scheduler.add(trial)
    scheduler.run()
    return sweep


def assert_directions_are_declared(sweep):
    lower = ("loss", "perplexity", "bits_per_byte", "memory_gb", "padding")
    amounts = "/(count|parameters|tokens|examples|epochs)$"
    for name in sweep.trials[0].result.metrics:
        if not re.search(f"/interval/|^data/|{amounts}", name):
            assert Objective(metric=name).direction() == ("min" if name.endswith(lower) else "max")


def test_tokenizers_are_ranked_registered_and_compared_by_bits_per_byte(mlflow, capsys):
    grid = [o for o in WORDS if not o.startswith(("data.path=text", "tracking"))]
    sweep = plait.run([*grid, "tokenizer=char,bpe", "tracking.register_as=lm"], multirun=True)
    char, bpe = (trial["metrics"] for trial in sweep["trials"])
    assert char["validation/loss"] < bpe["validation/loss"]
    assert sweep["objective"] == "validation/bits_per_byte"
    assert [(row["settings"], row["mean"]) for row in sweep["ranking"]] == [
        ("tokenizer=bpe", bpe["validation/bits_per_byte"]),
        ("tokenizer=char", char["validation/bits_per_byte"]),
    ]
    (version,) = mlflow.search_model_versions("name = 'lm'")
    assert version.run_id == sweep["trials"][1]["run_id"]
    assert mlflow.get_run(sweep["run_id"]).data.metrics == {
        "best/validation/bits_per_byte": pytest.approx(bpe["validation/bits_per_byte"])
    }

    assert main(["compare", *(trial["run_id"] for trial in sweep["trials"])]) == 0
    gaps = dict(re.findall(r"(?m)^(\S+) +[\d.]+ +[\d.]+ +(.*?) *$", capsys.readouterr().out))
    assert gaps["validation/loss"] == gaps["train/loss"] == "different tokenizers"
    gap = bpe["validation/bits_per_byte"] - char["validation/bits_per_byte"]
    assert float(gaps["validation/bits_per_byte"]) == pytest.approx(gap, rel=1e-3)


def test_different_data_is_refused_before_training_and_nothing_is_registered(mlflow, folder):
    grid = [o for o in TINY if not o.startswith("data.path")]
    grid += ["cluster=none", "data.path=words.txt,other.txt", "tracking.register_as=lm"]
    with pytest.raises(InputError, match=r"words\.txt\] and .* have different validation data"):
        plait.run(grid, multirun=True)
    (saved,) = (json.loads(path.read_text()) for path in folder.glob("outputs/*/*/result.json"))
    assert saved["status"] == "failed" and "different validation data" in saved["refusal"]
    assert [states(trial)["train"] for trial in saved["trials"]] == ["skipped"] * 2
    assert not mlflow.search_registered_models()


@pytest.mark.parametrize(
    "overrides, cause",
    [
        ("data.path=words.txt,other.txt data.validation=held.txt objective.metric=train/loss", "different train data"),
        ("tokenizer=char,bpe objective.metric=validation/accuracy", "different tokenizers"),
        ("tokenizer=char,bpe objective.metric=train/tokens_per_second", "different tokenizers"),
    ],
)  # fmt: skip
def test_scores_that_do_not_compare_are_not_ranked(overrides, cause):
    sweep = swept(*WORDS, *overrides.split())
    assert cause in sweep.refusal.message
    assert cause in leaderboard_files(sweep, "")["leaderboard.html"]
    assert {states(trial)["train"] for trial in sweep.trials} == {"skipped"}
    assert [standing.mean for standing in sweep.ranking()] == [None, None]


@pytest.mark.parametrize(
    "overrides, metric",
    [
        ("data.path=words.txt,other.txt data.validation=held.txt", "validation/loss"),
        ("data.path=words.txt,other.txt objective.check_data=false", "validation/loss"),
        ("tokenizer=char,bpe bench.metrics=[accuracy] objective.metric=validation/perplexity", "validation/bits_per_byte"),
    ],
)  # fmt: skip
def test_scores_that_compare_are_ranked(overrides, metric):
    sweep = swept(*WORDS, "train.steps=3", *overrides.split())
    assert sweep.metric == metric and [standing.finished for standing in sweep.ranking()] == [1, 1]


def test_a_classifier_is_ranked_by_its_loss_whatever_its_tokenizer(folder):
    write_topics(folder)
    sweep = swept(*TOPICS, "train.steps=3", "tokenizer=char,byte")
    assert sweep.metric == "validation/loss" and sweep.ranking()[1].finished
    assert_directions_are_declared(sweep)


def test_a_classifier_is_ranked_across_image_sizes_and_a_denoiser_is_not():
    assert swept(*DIGITS, "data.size=4,8").ranking()[1].finished
    assert swept("experiment=diffusion", "data.limit=60", "data.size=4,8").refusal


def test_each_seed_may_have_its_own_data_if_every_setting_finishes_them_all():
    sweep = swept(*DIGITS, "data.seed=${seed}", "seed=1,2", "optimizer.lr=1e-3,1e-2")
    assert [standing.finished for standing in sweep.ranking()] == [2, 2]
    sweep.trials[0].result.status = "failed"
    assert [(s.settings, s.finished) for s in sweep.ranking()] == [
        ("optimizer.lr=0.01", 2),
        ("optimizer.lr=0.001", 0),
    ]


def test_models_that_were_trained_on_different_parts_of_the_split_are_not_ranked():
    models = [run_inline(*DIGITS, f"data.limit={n}").result.steps["train"].path for n in (20, 60)]
    scoring = ["pipeline=image_classifier", "data=digits", "model=pretrained", "steps.train=null"]
    scoring += ["steps.bench.in.model=model", "data.limit=200", "data.validation_fraction=1"]
    sweep = swept(*scoring, f"model.source={','.join(models)}")
    assert "left out different validation rows" in sweep.refusal.message
    assert [standing.mean for standing in sweep.ranking()] == [None, None]


def test_truncation_makes_other_data_of_a_language_models_rows(folder):
    lines = [f"row {n} says {'x' * (n % 7)}" for n in range(60)]
    (folder / "rows.txt").write_text("\n".join(lines))
    rows = [*WORDS, "data.path=rows.txt", "data.format=lines", "model.context=32", "train.steps=3"]
    cut = ["+steps.tokens.config.truncate=true", "+steps.tokens.config.max_length=6,9"]
    assert "different targets" in swept(*rows, *cut).refusal.message
    sweep = swept(*rows, cut[0], "+steps.tokens.config.max_length=30,32")
    metrics = sweep.trials[0].result.metrics
    assert sweep.ranking()[1].finished
    assert metrics["validation/loss"] * bits_per_loss(sweep.trials[0], "validation/loss") == (
        pytest.approx(metrics["validation/bits_per_byte"])
    )


def test_curves_across_tokenizers_are_in_bits_per_byte():
    sweep = swept(*WORDS, "tokenizer=char,bpe", "train.eval_examples=null")
    for trial in sweep.trials:
        last = curve([trial], "validation/bits_per_byte")[-1]
        assert last.mean == pytest.approx(trial.result.metrics["validation/bits_per_byte"])
    drawn = {chart.metric for chart in charts(sweep)}
    assert drawn == {"validation/bits_per_byte", "train/bits_per_byte"}
    assert_directions_are_declared(sweep)


@pytest.mark.parametrize(
    "order, status", [(("char", "bpe"), "finished"), (("bpe", "char"), "stopped")]
)
def test_a_search_stops_the_tokenizer_that_is_worse_by_the_byte(order, status):
    search = "+search={trials:2,concurrent:1,random_trials:1,space:{tokenizer:[char,bpe]}}"
    manifest = prepare(App(), [*WORDS, search], multirun=False).plan.manifest
    searcher = Searcher(manifest.search, manifest.objective)
    for tokenizer in order:
        searcher.ask()
        trial = prepare(App(), [*WORDS, f"tokenizer={tokenizer}"], multirun=False)
        scheduler = Scheduler(open_store(trial.plan), InProcessExecutor([trial.plan]))
        searcher.watch([trial], scheduler.stop)
        scheduler.add(trial)
        scheduler.run()
        searcher.tell([trial])
    assert trial.result.status == status


def test_a_search_over_different_data_is_refused(project):
    search = "+search={trials:3,concurrent:3,space:{data:{path:[words.txt,other.txt]}}}"
    with pytest.raises(InputError, match="different validation data"):
        plait.run([*WORDS, search])


def test_any_other_metric_needs_a_goal():
    with pytest.raises(InputError, match=r"objective\.goal: is required"):
        plait.run([*TINY, "objective.metric=validation/auc"], multirun=True)
    for metric in ("recall", "validation/f1_error", "accuracy_gap", "model/parameters"):
        with pytest.raises(InputError, match="is required"):
            Objective(metric=metric).direction()
        assert Objective(metric=metric, goal="max").direction() == "max"
    assert Objective(metric="before/test/f1_class/loss").direction() == "max"


def test_a_users_metric_is_ranked_by_its_goal_and_held_to_one_data(folder):
    (folder / "judge.py").write_text(
        "from plait.pipelines.step import Step, step\n"
        "@step('ranking.judge')\n"
        "class Judge(Step):\n"
        "    auc: float = 0\n"
        "    def run(self, context, data):\n"
        "        context.report({'auc': self.auc})\n"
    )
    steps = [f"steps.{name}=null" for name in ("tokenizer", "tokens", "model", "train", "bench")]
    steps += ["imports=[judge.py]", "+steps.judge={op:ranking.judge,in:data}"]
    judged = [
        "experiment=char_lm",
        "data.path=words.txt",
        *steps,
        "objective={metric:auc,goal:max}",
    ]
    sweep = swept(*judged, "+steps.judge.config.auc=0.6,0.9")
    assert [standing.mean for standing in sweep.ranking()] == [0.9, 0.6]
    assert swept(*judged, "data.path=words.txt,other.txt").refusal
