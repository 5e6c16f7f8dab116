import json
import shutil
from pathlib import Path

import pytest
from safetensors.numpy import load_file

from plait.api.composition import App
from plait.backends.parity import differences
from plait.pipelines.planning.plan import compile_plan
from plait.pipelines.training.budget import Budget
from plait.pipelines.training.compiling import reason_not_to_compile
from tests.backends.devices import host
from tests.launching import TINY, run_inline

LONG = "train.steps=1000000"


@pytest.mark.parametrize(
    ("overrides", "ragged", "compiler", "reason"),
    [
        (LONG, False, "sh", None),
        ("train.steps=5000", False, "sh", "too short"),
        ("train.steps=5000 model=llama", False, "sh", None),  # More of it is outside kernels.
        ("train.steps=2000 model=llama model.layers=8", False, "sh", None),
        (LONG, True, "sh", "differ in length"),
        (LONG, False, "no-such-compiler", "no C++ compiler"),
        (f"{LONG} experiment=mixtral", False, "sh", "cannot compile grouped_matmul"),
        (f"{LONG} train.workers=2 train.strategy=fsdp", False, "sh", None),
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
    assert run_inline(*TINY).records["train"].notes[1:] == [
        "not compiling: the run is too short to repay it"
    ]
    assert run_inline(*TINY, "train.compile=false").result.steps["train"].state == "cached"


@pytest.fixture
def trained_apart(project, start_plait):
    """The result of the command, run in a process and a store of its own."""

    def train(*overrides, env):
        apart = ["cluster=none", "store=apart", "hydra.run.dir=out", "tracking.log_model=false"]
        process = start_plait("run", *overrides, *apart, env=env)
        complaints = process.communicate()[1]
        assert process.returncode == 0, complaints
        return json.loads((project / "out/result.json").read_text())

    return train


def assert_same_training(found, expected):
    for name in ("train/loss", "validation/loss"):
        assert found["metrics"][name] == pytest.approx(expected["metrics"][name], abs=1e-5)
    ours, theirs = (
        load_file(Path(result["steps"]["train"]["path"], "model.safetensors"))
        for result in (found, expected)
    )
    assert not list(differences(ours, theirs))


@pytest.mark.skipif(not shutil.which("g++"), reason="compiling for the host needs g++")
@pytest.mark.long
def test_a_compiled_gpt_trains_as_an_eager_one(project, trained_apart):
    gpt = [*TINY, "model.layers=2", "model.dropout=0.1", "optimizer.lr=0.01"]
    cache = project / "inductor"
    compiled = trained_apart(
        *gpt, "train.compile=true", env={"TORCHINDUCTOR_CACHE_DIR": str(cache)}
    )
    assert list(cache.rglob("*.so"))
    assert_same_training(compiled, run_inline(*gpt, "train.compile=false").result.to_json())


@pytest.mark.long
def test_xla_with_its_optimiser_on_trains_as_pytorch_does(trained_apart):
    """conftest.py turns the optimiser off for every other test."""
    host("xla")
    gpt = [*TINY, "model.layers=2", "optimizer.lr=0.01"]
    optimised = trained_apart(*gpt, "backend=xla", env={"XLA_FLAGS": ""})
    assert_same_training(optimised, run_inline(*gpt).result.to_json())
