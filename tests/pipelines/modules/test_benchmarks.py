"""A torch module is benchmarked by plain passes, and so are the milestones of its finished run."""

import pytest
import torch

import plait
from plait.pipelines.store import store_at
from plait.pipelines.store.runs import RunResult
from plait.pipelines.tokenization.codec import Codec
from tests.launching import run_inline, series
from tests.pipelines.modules.training import TEXT, folder_of
from tests.pipelines.steps import jsonl


def test_likelihoods_are_the_modules_own_and_milestones_a_curve(choose, folder):
    trained = run_inline(*TEXT, choose("nets.Net"), "bench.milestones=[1]")
    RunResult("finished", run_id := "a" * 32, steps=trained.result.steps).save(store_at())
    (folder / "a.jsonl").write_text(jsonl({"prompt": "the", "response": "fox"}))
    scoring = [f"model.source={run_id}", "imports=[nets]", "data.path=a.jsonl"]
    trial = run_inline("experiment=cloze", *scoring, "bench.milestones=[1]")

    codec = Codec.open(folder_of(trained))
    net = plait.load(str(folder_of(trained)), imports=["nets"]).to_torch()
    ids = torch.tensor(codec.encode(["the fox"]))
    loss = torch.nn.functional.cross_entropy(net(ids[:, :-1])[0, 2:], ids[0, 3:], reduction="sum")
    perplexity = trial.result.metrics["validation/perplexity"]
    assert perplexity == pytest.approx(loss.exp().item(), rel=1e-4)
    [(update, earlier)] = series(trial, "milestones/perplexity", "bench").items()
    assert update == 1 and earlier != perplexity
