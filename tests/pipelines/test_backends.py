"""One manifest on every backend, with its steps run as plain functions."""

import pytest
from safetensors.numpy import load_file

from plait.api.composition import App
from plait.backends.parity import differences
from plait.errors import InputError
from plait.pipelines.planning.plan import compile_plan
from plait.services.resources import request_for
from tests.backends.devices import host
from tests.launching import TINY, run_inline, series

pytestmark = pytest.mark.usefixtures("folder")
TWENTY = [*TINY, "train.steps=20", "train.schedule.steps=20", "optimizer.lr=0.01"]


def on(name):
    if name != "cpu":
        host(name)
    return [f"backend={name}", "backend.device=cpu"]


def result(trial):
    return trial.result.to_json()


def loss(trial):
    return result(trial)["metrics"]["validation/loss"]


def checkpoint(trial):
    return result(trial)["steps"]["train"]["path"]


def weights(trial):
    return load_file(f"{checkpoint(trial)}/model.safetensors")


@pytest.mark.parametrize("name", ["xla", "metal"])
def test_the_backend_changes_neither_the_curve_nor_the_score(name):
    reference, other = run_inline(*TWENTY), run_inline(*TWENTY, *on(name))
    assert series(other, "train/loss") == pytest.approx(series(reference, "train/loss"), abs=1e-5)
    assert loss(other) == pytest.approx(loss(reference), abs=1e-5)
    assert loss(other) < series(other, "train/loss")[1] - 0.5
    assert result(other)["steps"]["train"]["state"] == "ran"
    assert other.records["train"].facts["device"] == "cpu"


def test_a_run_goes_on_under_each_backend_in_turn():
    resume = []
    for steps, name in ((5, "cpu"), (10, "xla"), (15, "metal"), (20, "cpu")):
        trial = run_inline(*TWENTY, *on(name), f"train.steps={steps}", *resume)
        assert list(series(trial, "train/loss"))[-5:] == list(range(steps - 4, steps + 1))
        resume = [f"checkpoint.resume={checkpoint(trial)}"]
    assert not list(differences(weights(trial), weights(run_inline(*TWENTY)), 1e-4))


def test_a_model_trained_on_one_backend_is_scored_on_another():
    host("xla")
    reference, mixed = run_inline(*TINY), run_inline(*TINY, "steps.bench.backend=xla")
    states = {name: step["state"] for name, step in result(mixed)["steps"].items()}
    assert (states["train"], states["bench"]) == ("cached", "ran")
    assert loss(mixed) == pytest.approx(loss(reference), abs=1e-5)


def test_the_schedule_advances_once_an_update_whatever_the_micro_batch():
    whole = run_inline(*TINY)
    split = run_inline(*TINY, *on("xla"), "train.micro_batch_size=1")
    assert series(split, "train/lr") == series(whole, "train/lr")
    assert len(set(series(split, "train/lr").values())) == 10
    assert not list(differences(weights(split), weights(whole)))


def test_a_resumed_xla_run_with_dropout_reaches_the_same_bits():
    noisy = [*TWENTY, *on("xla"), "model.dropout=0.2", "train.eval_every=0"]
    half = run_inline(*noisy, "train.steps=10")
    resumed = run_inline(*noisy, f"checkpoint.resume={checkpoint(half)}")
    assert not list(differences(weights(resumed), weights(run_inline(*noisy)), 0))


RATES = {"sgd": 0.5, "adadelta": 1, "lars": 10, "lamb": 0.05, "lion": 0.003}
FIRST_ORDER = [*RATES, "adam", "adamw", "adamax", "adagrad", "rmsprop", "muon"]


@pytest.mark.parametrize("name", FIRST_ORDER)
def test_every_gradient_rule_trains_from_the_manifest(name):
    trial = run_inline(*TWENTY, f"optimizer={name}", f"optimizer.lr={RATES.get(name, 0.01)}")
    assert loss(trial) < series(trial, "train/loss")[1] - 0.1


@pytest.mark.parametrize("name", ["cpu", "xla", "metal"])
def test_lbfgs_fits_the_digits_in_four_updates(name):
    trial = run_inline("experiment=digits_lbfgs", "train.eval_every=0", *on(name))
    assert result(trial)["metrics"]["validation/accuracy"] > 0.9


def test_ojas_rule_gives_better_features_than_the_random_ones_it_starts_from():
    learned, random = (
        run_inline("experiment=digits_hebbian", "train.eval_every=0", *rate)
        for rate in ([], ["optimizer.lr=1e-12"])
    )
    assert loss(learned) < 0.85 * loss(random)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["optimizer=lbfgs", "train.clip=null", "model.dropout=0.1"], "draws random numbers"),
        (["optimizer=hebbian"], "hebbian"),
        (["backend=metal", "backend.device=cpu", "train.precision=fp64"], "has no float64"),
        (["backend=xla", "backend.device=tpu", "train.precision=fp64"], "has no float64"),
        (["backend.device=gpu"], "cpu cannot use a gpu"),
    ],
)
def test_what_cannot_work_is_refused_when_compiling(overrides, message):
    with pytest.raises(InputError, match=message):
        compile_plan(App().compose([*TINY, *overrides]))


@pytest.mark.parametrize(("more", "chips"), [([], 4), (["+steps.train.resources.custom.TPU=1"], 1)])
def test_a_step_on_a_tpu_asks_for_all_the_chips_of_a_host(more, chips):
    plan = compile_plan(App().compose([*TINY, "backend=xla", "backend.device=tpu", *more]))
    nodes = [{"CPU": 4}, {"CPU": 8, "TPU": 4}]
    assert request_for(plan.steps["train"], nodes, concurrent_steps=1)["TPU"] == chips
