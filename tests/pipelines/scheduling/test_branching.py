"""Trainings that begin alike share that beginning, and each comes to what it would alone."""

import itertools
import math
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import plait
from plait.api import prepare
from plait.api.composition import App
from plait.pipelines.course import Course
from plait.pipelines.data.types import Dataset
from plait.pipelines.scheduling.branching import Branching
from plait.pipelines.scheduling.in_process import InProcessExecutor
from plait.pipelines.scheduling.scheduler import Scheduler
from plait.pipelines.scheduling.trial import Observer
from plait.pipelines.store import pruning
from plait.pipelines.training import compiling, courses
from plait.pipelines.training.loop import Loop
from plait.pipelines.training.settings import Training
from plait.services.environment import environment
from plait.services.launch import open_store
from tests.launching import TEXT, TINY, run_inline
from tests.servers import s3_server

BASE = [
    *TINY,
    "model.dropout=0.2",
    "train.log_every=3",
    "train.eval_examples=4",
    "steps.bench=null",
]
WSD, CONSTANT = "train.schedule.kind=wsd", "train.schedule.kind=constant"
MEASURED = ("_per_second", "memory_gb", "cpu_percent")


class Curves(Observer, dict):
    """The points that a tracker is told of."""

    def on_event(self, trial, name, event):
        for metric, value in getattr(event, "values", {}).items():
            if getattr(event, "step", None) and not metric.endswith(MEASURED):
                self[metric, event.step] = value


def launch(*overrides, interrupt_at=None):
    """The trials of a grid, and the updates that it made, which a spy on the loop confirms."""
    own = {override.partition("=")[0]: override for override in (*BASE, *overrides)}
    sweep = prepare(App(), list(own.values()), multirun=True)
    branching = Branching(InProcessExecutor(sweep.plans))
    scheduler, made, update = Scheduler(open_store(sweep.plan), branching), [], Loop._update

    def spy(loop, number, lr):
        made.append(number)
        if len(made) == interrupt_at:
            scheduler.interrupt()
        update(loop, number, lr)

    for trial in sweep.trials:
        trial.observers.append(Curves())
        scheduler.add(trial)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Loop, "_update", spy)
        if interrupt_at:
            with pytest.raises(KeyboardInterrupt):
                scheduler.run()
        else:
            scheduler.run()
    assert branching.computed == len(made) or any(trial.errors for trial in sweep.trials)
    return sweep.trials, len(made)


def assert_as_alone(trials):
    """Alone, and in a store of its own. The digest covers the weights, the optimizer and the best."""
    for trial in trials:
        with environment({"PLAIT_STORE": str(Path("alone").absolute())}):
            alone = run_inline(*trial.plan.source.overrides).records["train"]
        record = trial.records["train"]
        assert (record.key, record.digest) == (alone.key, alone.digest)
        assert record.facts == alone.facts
        points = {(k, n): v for n, values in alone.series for k, v in values.items()}
        assert trial.observers[0] == {
            k: v for k, v in points.items() if not k[0].endswith(MEASURED)
        }
        assert record.metrics.keys() == alone.metrics.keys()
        assert record.metrics["train/loss"] == alone.metrics["train/loss"]


def case(overrides, computed, *marks):
    return pytest.param(overrides, computed, marks=marks, id=overrides.replace("train.", ""))


LONG = pytest.mark.long
MIX = "++data.mix={a:{path:text.txt},b:{path:other.txt,weight:{1:1,13:1}}}"
IDLE = "optimizer.lr=1e-30 train.patience=2"


@pytest.mark.parametrize(
    ("overrides", "computed"),
    [
        case(f"{WSD} train.steps=5,10,20 checkpoint.milestones=[3,7] checkpoint.every=6", 23),
        case(f"{CONSTANT} train.steps=7,10,16 checkpoint.every=4", 16, LONG),
        case(f"{CONSTANT} {IDLE} train.steps=20,30", 15, LONG),
        case(f"{CONSTANT} train.steps=4,6 train.norms_every=0,3", 12, LONG),
        case(f"{CONSTANT} train.steps=4,6 train.profile=1", 10, LONG),
        case(f"{WSD} train.steps=20 train.schedule.cooldown=0.2,0.5 train.schedule.final=0,0.5", 44, LONG),
        case("train.schedule.kind=cosine,linear", 18, LONG),
        case("train.schedule.steps=20 train.steps=8,20 checkpoint.keep=3 checkpoint.every=3", 20, LONG),
        case(f"{WSD} train.tokens=320,640", 22, LONG),
        case(f"{CONSTANT} train.epochs=0.1,0.2", 16, LONG),
        case(f"{WSD} train.steps=10,20 cache=false train.eval_every=0", 22, LONG),
        case(f"{WSD} train.steps=10,20 seed=1,2", 44, LONG),
        case(f"{WSD} train.steps=10,20 backend=xla", 22, LONG),
        case(f"{CONSTANT} train.steps=16 {MIX} ++data.mix.b.weight={{1:1,9:0}},{{1:1,9:5}}", 24, LONG),
        case(f"{WSD} train.steps=10,20 train.schedule.warmup=null", 30, LONG),  # Tenths, of 1 and 2.
        case(f"{WSD} train.eval_every=4,5", 20, LONG),
        case(f"{WSD} train.steps=10,20 checkpoint.resume=never", 30, LONG),
    ],
)  # fmt: skip
def test_each_trial_is_its_solo_run(folder, overrides, computed):
    (folder / "other.txt").write_text(TEXT[::-1])
    trials, made = launch(*overrides.split())
    assert made == computed
    assert_as_alone(trials)


@LONG
@pytest.mark.parametrize("interrupt_at", [6, 8, 14])
def test_an_interrupted_sweep_makes_no_update_twice(folder, interrupt_at):
    trials, before = launch(WSD, "train.steps=10,20", interrupt_at=interrupt_at)
    assert list(Path(trials[1].result.steps["train"].checkpoints).glob("update-*"))
    trials, after = launch(WSD, "train.steps=10,20")
    assert before + after == 22
    assert_as_alone(trials)


@pytest.mark.parametrize(
    ("kind", "computed"), [(CONSTANT, 7), pytest.param(WSD, 8, marks=LONG)], ids=["constant", "wsd"]
)
def test_twice_as_long_goes_on_from_the_store_until_that_is_pruned(folder, kind, computed):
    (first,), _ = launch(kind, "train.steps=7")
    files = Path(first.result.steps["train"].path).rglob("optimizer.safetensors")
    assert len({file.stat().st_ino for file in files}) == 1 + (kind == WSD)
    longer, made = launch(kind, "train.steps=14")
    assert made == computed
    assert_as_alone(longer)
    store = open_store(first.plan)
    list(pruning.prune(store, pruning.disposable(store, pruning.MODELS, math.inf)))
    assert not store.volume.names("courses")
    assert launch(kind, "train.steps=9")[1] == 9


@LONG
def test_no_checkpoint_is_used_that_is_damaged_or_past_a_missing_milestone(folder):
    launch(CONSTANT, "checkpoint.milestones=[4]")
    longer, made = launch(CONSTANT, "train.steps=12", "checkpoint.milestones=[4,6]")
    assert made == 8
    assert_as_alone(longer)
    Path(longer[0].result.steps["train"].path, "checkpoints/update-000000012/series.json").unlink()
    longest, made = launch(CONSTANT, "train.steps=14", "checkpoint.milestones=[6]")
    assert made == 8
    assert_as_alone(longest)
    assert launch(CONSTANT, "train.steps=15", "cache=false")[1] == 15


@LONG
def test_trials_that_go_on_from_one_checkpoint_share_what_follows_it(folder):
    path = run_inline(*BASE).result.steps["train"].path
    trials, made = launch(WSD, "train.steps=20,30", f"checkpoint.resume={path}")
    assert made == 24
    assert_as_alone(trials)


@LONG
def test_another_machine_finds_a_branch_point_in_a_store_at_a_url(folder, monkeypatch):
    with s3_server():
        monkeypatch.setenv("PLAIT_STORE", "s3://plait/branches")
        assert launch(CONSTANT, "train.steps=4,7", "checkpoint.milestones=[2]")[1] == 7
        monkeypatch.setenv("PLAIT_HOME", str(folder / "elsewhere"))
        longer, made = launch(CONSTANT, "train.epochs=0.1,0.2", "checkpoint.milestones=[2]")
    assert made == 16 - 7
    assert_as_alone(longer)


def test_a_failure_of_the_beginning_is_each_trials(folder):
    trials, _ = launch(WSD, "train.steps=10,20", "optimizer.lr=1e30")
    assert [trial.result.status for trial in trials] == ["failed"] * 2


def test_lengths_on_either_side_of_autos_choice_share_nothing(folder, monkeypatch):
    found = plait.plan([*BASE, WSD, "train.steps=20,40,10000000,20000000"], multirun=True)
    shared = [stretch for stretch in found["tree"] if stretch["branches"]]
    assert [(each["end"], each["trials"]) for each in shared] == [(16, [0, 1]), (8_000_000, [2, 3])]
    monkeypatch.setattr(compiling, "_fusible_elements", lambda budget: 0)
    found = plait.plan([*BASE, WSD, "train.steps=20,10000000"], multirun=True)
    assert found["updates"] == {"asked": 10_000_020, "computed": 10_000_004}


SCHEDULES = st.fixed_dictionaries(
    {
        "kind": st.sampled_from(["cosine", "linear", "constant", "wsd"]),
        "default_warmup": st.sampled_from([0, 3]),
        "final": st.sampled_from([0.1, 0.3]),
        "cooldown": st.sampled_from([0.01, 0.2, 0.5, 1]),
        "steps": st.sampled_from([None, 12]),
    }
)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(st.tuples(st.integers(1, 30), SCHEDULES), min_size=2, max_size=2))
def test_what_is_shared_is_the_run_of_equal_rates(pair):
    rates, described = [], []
    for steps, schedule in pair:
        training = Training(steps=steps, batch_size=1, schedule=schedule)
        rates.append([training.schedule.factor(done, steps) for done in range(steps)])
        changes = courses._changes(training, steps, Dataset(splits={}, columns={}))
        warmup = {"warmup": training.schedule.warmup}
        described.append(Course(warmup, changes, 0, steps, frozenset(), 0, None).until(steps))
    one, other = described
    shared = min(one.shared_with(other.changes), other.length) * (one.settings == other.settings)
    equal = len(
        list(itertools.takewhile(lambda both: both[0] == both[1], zip(*rates, strict=False)))
    )
    # A decay's first update is still at the peak.
    assert equal - 1 <= shared <= equal or one.settings != other.settings
