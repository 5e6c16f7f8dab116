"""Refusing what cannot fit, choosing a micro-batch size, and what a run logs of its costs."""

import re

import numpy as np
import pytest

import plait
from plait.api.composition import App
from plait.backends.memory import watch_host_peak
from plait.backends.torch import traits as torch_traits
from plait.errors import InputError
from plait.pipelines.planning.costing import memory_check
from plait.pipelines.planning.costing.memory_check import check_memory
from plait.pipelines.planning.plan import compile_plan
from tests.launching import TINY, run_inline, series, states

GIB = 2**30
SMALL = [*TINY, "tokenizer=byte", "train.steps=3", "train.batch_size=12", "train.eval_every=0"]
HUGE = ["model=gpt", "model.layers=1", "model.width=262144", "model.heads=1", "tokenizer=byte"]

pytestmark = pytest.mark.usefixtures("folder")


def planned(*overrides):
    return plait.plan(overrides)["model"]


def room_for(rows, *overrides):
    """Exactly the memory that micro-batches of `rows` need."""
    peak = planned(*SMALL, *overrides, f"train.micro_batch_size={rows}")["memory"]["peak"]
    return f"train.memory_gb={peak / GIB!r}"


def test_a_launch_that_cannot_fit_this_machine_is_refused_before_any_step(folder):
    with pytest.raises(InputError, match=r"(?s)steps\.train .* TiB .*train\.check_memory=false"):
        plait.run(HUGE)
    assert not list(folder.glob(".plait/store/*/*"))


def test_the_driver_does_not_judge_a_remote_cluster_by_its_own_memory():
    remote = [*HUGE, "cluster.address=127.0.0.1:1"]
    assert planned(*remote)["memory"]["available"] is None
    check_memory(compile_plan(App().compose(remote)), local=False)
    check_memory(compile_plan(App().compose([*HUGE, "train.check_memory=false"])), local=True)
    with pytest.raises(InputError, match=r"train\.memory_gb gives 80\.0 GiB"):
        check_memory(compile_plan(App().compose([*remote, "train.memory_gb=80"])), local=False)


def test_the_step_itself_refuses_and_its_advice_works():
    room = room_for(5)
    with pytest.raises(InputError, match=r"it would fit with train\.micro_batch_size=4\n"):
        run_inline(*SMALL, room)
    assert states(run_inline(*SMALL, room, "train.micro_batch_size=4"))["train"] == "ran"
    # None of these settings changes the result, so none is part of the key.
    assert states(run_inline(*SMALL, room, "train.check_memory=false"))["train"] == "cached"


@pytest.mark.parametrize(
    ("gib", "strategy"), [(2.4, "activation_checkpointing=true"), (1.4, "strategy=fsdp")]
)
def test_a_strategy_is_offered_where_no_micro_batch_fits(gib, strategy):
    model = ["backend=cuda", "model.vocab=1000", "model.context=2048", "model.width=768"]
    model += ["model.layers=16", f"train.memory_gb={gib}"]
    refusal = plait.plan(model, model="gpt")["model"]["memory"]["refusal"]
    advice = re.findall(r"train\.\w+=\w+", re.search("it would fit with.*", refusal)[0])
    assert f"train.{strategy}" in advice
    assert plait.plan([*model, *advice], model="gpt")["model"]["memory"]["refusal"] is None


@pytest.mark.parametrize("compiled", ["backend=xla", "train.compile=true"])
def test_compiled_training_is_refused_beforehand_only_for_what_no_compiler_saves(compiled):
    assert planned(*SMALL, room_for(5))["memory"]["refusal"]
    assert planned(*SMALL, room_for(5), compiled)["memory"]["refusal"] is None
    refusal = planned(*SMALL, "train.memory_gb=1e-5", compiled)["memory"]["refusal"]
    assert "for its weights and optimizer state alone" in refusal


def test_xla_is_asked_what_it_needs():
    long = [*SMALL, "backend=xla", "model.context=64", "steps.bench=null"]
    with pytest.raises(InputError, match=r"MiB by the compiler's account, but train\.memory_gb"):
        run_inline(*long, "train.memory_gb=0.0005")


def test_the_host_must_have_room_for_its_workers_checkpoints(monkeypatch):
    large = [*SMALL, "backend=cuda", "model.width=2048", "model.layers=4", "train.workers=4"]
    large += ["train.strategy=fsdp", "steps.bench=null"]
    report = planned(*large)
    # Each worker copies its quarter of the weights and of Adam's two moments.
    assert report["memory"]["host"] == pytest.approx(3 * report["parameters"], rel=1e-3)
    monkeypatch.setattr(memory_check, "host_capacity", lambda: 4 * GIB)
    monkeypatch.setattr(torch_traits, "_gpu_capacity", lambda: 80 * GIB)
    with pytest.raises(InputError, match=r"of the host's memory, but its part .* is 512\.0 MiB"):
        check_memory(compile_plan(App().compose(large)), local=True)


def test_a_model_that_only_fits_in_shards_must_be_scored_in_shards(monkeypatch):
    large = [*SMALL, "backend=cuda", "model.width=2048", "model.layers=16", "train.workers=12"]
    large += ["train.strategy=fsdp"]
    monkeypatch.setattr(memory_check, "host_capacity", lambda: 64 * GIB)
    monkeypatch.setattr(torch_traits, "_gpu_capacity", lambda: 2 * GIB)
    with pytest.raises(InputError, match=r"(?s)steps\.bench .*bench\.strategy=fsdp"):
        check_memory(compile_plan(App().compose(large)), local=True)
    sharded = [*large, "bench.workers=2", "bench.strategy=fsdp"]
    check_memory(compile_plan(App().compose(sharded)), local=True)


def test_auto_takes_the_fewest_passes_that_fit_and_trains_to_the_same_loss():
    auto = run_inline(*SMALL, room_for(7), "train.micro_batch_size=auto")
    assert "the micro-batch size is 6" in auto.records["train"].notes
    whole = run_inline(*SMALL, "cache=false")
    assert whole.records["train"].parts == auto.records["train"].parts
    assert series(auto, "train/loss") == pytest.approx(series(whole, "train/loss"), rel=1e-5)


def test_auto_never_splits_a_batch_whose_result_depends_on_the_split():
    random = [*SMALL, "model.dropout=0.1", "train.micro_batch_size=auto"]
    with pytest.raises(InputError, match=r"(?s)auto never splits.*dropout.*micro_batch_size=6"):
        run_inline(*random, room_for(7, "model.dropout=0.1"))
    assert planned(*random)["settings"]["micro_batch_size"] == 12
    assert planned(*random)["placement_sensitive"]


def test_a_run_logs_its_flop_rate_and_memory():
    trial = run_inline(*SMALL)
    metrics, flops = trial.records["train"].metrics, planned(*SMALL)["flops"]["training"]
    rate = metrics["train/flops_per_second"] / metrics["train/tokens_per_second"]
    assert rate == pytest.approx(flops)
    memory = series(trial, "train/memory_gb")
    assert list(memory) == [1, 2, 3]
    assert 0 < memory[1] <= memory[3] <= metrics["train/peak_memory_gb"]


def test_the_host_gauge_sees_a_peak_that_has_passed_and_forgets_earlier_ones():
    np.ones(200 << 20, np.uint8)
    peak = watch_host_peak()
    np.ones(64 << 20, np.uint8)
    assert peak() == pytest.approx(64 << 20, rel=0.1)
