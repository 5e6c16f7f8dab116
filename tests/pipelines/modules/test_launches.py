"""A torch module through the real command: on several workers, compiled, and in MLflow."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch

import plait
from tests.launching import logged_folder, run_inline, series
from tests.pipelines.modules import nets
from tests.pipelines.modules.training import TEXT, examples_of, folder_of, plain_loop
from tests.weights import arrays_in

pytestmark = pytest.mark.long


def test_two_workers_train_as_one_and_resume_to_the_same_bits(choose, project, ray_cluster):
    def weights(*overrides):
        result = plait.run([*TEXT, *overrides, "tracking.log_model=false"])
        return project / result["steps"]["train"]["path"]

    one, two = (weights(choose("nets.Net"), f"train.workers={n}") for n in (1, 2))
    torch.testing.assert_close(arrays_in(two), arrays_in(one), atol=1e-4, rtol=1e-4)
    noisy = [choose("nets.Stateful", noise=0.2), "train.workers=2"]
    whole = weights(*noisy, "checkpoint.milestones=[3]")
    (third,) = whole.glob("checkpoints/*3")
    resumed = weights(*noisy, f"checkpoint.resume={third}")
    np.testing.assert_equal(arrays_in(resumed), arrays_in(whole))
    assert (arrays_in(whole)["seen"], arrays_in(whole)["norm.num_batches_tracked"]) == (6, 6)


def test_compiling_changes_only_the_rounding(choose):
    from torch._dynamo.utils import counters

    before = counters["stats"]["unique_graphs"]
    trial = run_inline(*TEXT, choose("nets.Compilable"), "train.compile=true")
    assert counters["stats"]["unique_graphs"] == before + 1
    torch.manual_seed(0)
    net = nets.Compilable(trial.records["tokenizer"].type.vocab)
    assert series(trial, "train/loss") == pytest.approx(plain_loop(net, examples_of(trial)), 1e-5)
    stored = {name: torch.tensor(x) for name, x in arrays_in(folder_of(trial)).items()}
    torch.testing.assert_close(stored, dict(net.state_dict()), atol=1e-4, rtol=1e-4)


def test_mlflow_serves_it_elsewhere_and_its_runs_id_needs_no_imports(
    choose, mlflow, start_plait, tmp_path_factory
):
    run = plait.run([*TEXT, choose("nets.make"), "cluster=none"])["run_id"]
    written, _ = start_plait("generate", run, "--prompt", "the", "--max-tokens", 9).communicate()
    script = (
        "import json, sys, mlflow; model = mlflow.pyfunc.load_model(sys.argv[1]);"
        "print(json.dumps(model.predict(['the'], {'max_tokens': 9})))"
    )
    served = subprocess.run(
        [sys.executable, "-c", script, logged_folder(mlflow, run)],
        cwd=tmp_path_factory.mktemp("elsewhere"),
        capture_output=True,
        text=True,
    )
    assert served.returncode == 0, served.stderr
    assert f"the{json.loads(served.stdout)[0]}\n" == written
