"""How many examples are scored at a time, and how often scoring waits for the device."""

from itertools import groupby
from types import SimpleNamespace

import pytest

from plait.backends.torch.backend import TorchBackend
from plait.backends.torch.traits import torch_traits
from plait.ops.passes import select
from plait.pipelines.evaluation.batch_size import default_batch_size
from plait.pipelines.evaluation.scoring import scoring_graph
from tests.launching import TINY, run_inline
from tests.templates import model_of

TEXT = SimpleNamespace(document=True, tokenizer="bpe")


def test_an_accelerator_takes_large_batches_unless_logits_are_read():
    graph = model_of("gpt2_small", layers=1).graph()
    cpu, cuda = torch_traits("cpu"), torch_traits("cuda")
    assert default_batch_size(cpu, scoring_graph(graph), TEXT, 1024) == 2
    assert default_batch_size(cuda, scoring_graph(graph), TEXT, 1024) == 64
    # A row's logits and their log-softmax are 393 MiB.
    assert default_batch_size(cuda, select(graph, ["logits", "loss.sum"]), TEXT, 1024) == 8


def test_rows_of_unknown_length_stay_few():
    rows, cuda = SimpleNamespace(document=False, tokenizer=None), torch_traits("cuda")
    assert default_batch_size(cuda, scoring_graph(model_of("audio_cnn").graph()), rows, None) == 16


def test_many_batches_are_queued_before_one_is_read(folder, monkeypatch):
    untrained = [o for o in TINY if not o.startswith("train.")]
    untrained += ["steps.train=null", "steps.bench.in.model=model", "bench.context=2"]
    expected = run_inline(*untrained).result.metrics
    events = []

    def watch(name):
        real = getattr(TorchBackend, name)
        monkeypatch.setattr(TorchBackend, name, lambda *a: (events.append(name), real(*a))[1])

    watch("feed"), watch("fetch")
    found = run_inline(*untrained, "bench.batch_size=1").result.metrics
    batches = -(-int(found["validation/count"]) // 2)
    waits = sum(name == "fetch" for name, _ in groupby(events))
    assert batches > 32 and waits == -(-batches // 32)
    assert found["validation/loss"] == pytest.approx(expected["validation/loss"], rel=1e-6)
