import pytest

from plait.api.composition import App
from plait.pipelines.plan import compile_plan
from plait.pipelines.training.budget import Budget
from plait.pipelines.training.compiling import reason_not_to_compile
from tests.launching import TINY, run_inline

LONG = "train.steps=1000000"


@pytest.mark.parametrize(
    ("overrides", "ragged", "compiler", "reason"),
    [
        (LONG, False, "sh", None),
        ("train.steps=2000", False, "sh", "too short"),
        (LONG, True, "sh", "differ in length"),
        (LONG, False, "no-such-compiler", "no C++ compiler"),
        (f"{LONG} experiment=mixtral", False, "sh", "cannot compile grouped_matmul"),
        (f"{LONG} train.workers=2 train.strategy=fsdp", False, "sh", "fsdp is not supported"),
        (f"{LONG} backend=metal", False, "sh", "not known to pay on metal"),
    ],
)
def test_auto_compiles_only_what_can_repay_it(
    folder, monkeypatch, overrides, ragged, compiler, reason
):
    monkeypatch.setenv("CXX", compiler)
    plan = compile_plan(App().compose([*overrides.split(), "model.vocab=1024"]))
    planned = plan.steps["train"]
    _, update = planned.step.graphs(plan.types["model"])
    budget = Budget(planned.step, update, planned.setting.backend, {"time": 64})
    found = reason_not_to_compile(budget, ragged=ragged)
    assert found is None if reason is None else reason in found


def test_a_run_says_what_auto_chose_and_shares_its_cache(folder):
    assert run_inline(*TINY).records["train"].notes == [
        "not compiling: the run is too short to repay it"
    ]
    assert run_inline(*TINY, "train.compile=false").result.steps["train"].state == "cached"
