"""Several workers against one, in plain processes. For Ray, see services/test_worker_groups.py."""

from collections import Counter

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from torch.distributed.tensor import DTensor
from torch.utils.weak import WeakIdKeyDictionary

from plait.api.composition import App
from plait.backends.choice import BackendChoice
from plait.backends.parallel import Layout
from plait.backends.process_group import ALONE
from plait.backends.selection import open_backend, open_learner, traits_of
from plait.errors import CheckError, InputError
from plait.ops import Init, State, op, registry
from plait.ops.catalogue import objectives
from plait.ops.catalogue.normalisation import batchnorm
from plait.ops.catalogue.optimizers import Rate
from plait.ops.catalogue.projection import linear
from plait.ops.tracing import trace
from plait.ops.types import TensorType
from plait.ops.update import OptimizerSpec, build_update
from plait.pipelines.data.batches import open_split
from plait.pipelines.evaluation.scoring import Evaluator, scoring_graph
from plait.pipelines.metrics.metric import find_metric
from plait.pipelines.models.feed import Feed
from plait.pipelines.models.folder import WEIGHTS_FILE
from plait.pipelines.planning.code.modules import import_modules
from plait.pipelines.planning.plan import compile_plan
from plait.pipelines.scheduling.execution import execute, run_other_rank
from plait.pipelines.scheduling.scheduler import task_for
from plait.services.launch import open_store
from tests.backends.training import BATCH, classifier, labelled, learner_for, stack, text, train
from tests.launching import TINY, run_inline
from tests.templates import model_of
from tests.worker_pool import WorkerPool

GROUPS = [("cpu", 2), ("cpu", 3), ("xla", 2)]
ELEMENTWISE = ["sgd", "adam", "adamw", "adamax", "adagrad", "adadelta", "rmsprop", "lion"]
# Five rows divide evenly neither among the workers nor into their micro-batches.
UNEVEN = [*TINY, "model.layers=3", "train.batch_size=5", "train.micro_batch_size=2"]
SHARDED = ["train.strategy=fsdp", "train.activation_checkpointing=true", "bench.strategy=fsdp"]


@pytest.fixture(scope="module")
def pools():
    started = {(backend, size): WorkerPool(backend, size) for backend, size in GROUPS}
    yield started
    for pool in started.values():
        pool.close()


def assert_close(found, expected, tolerance=1e-5):
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_allclose(found[name], array, rtol=0, atol=tolerance, err_msg=name)


def learn(group, backend, model, batches, rule, *, strategy="ddp", recompute=False, **config):
    """The figures, the variables at the end, and how many bytes of them this worker holds."""
    options = {"group": group, "strategy": strategy, "recompute": recompute}
    backend = open_backend(BackendChoice(name=backend))
    learner = learner_for(backend, model(), rule, options=options, **config)
    own = learner.group.share(len(next(iter(batches[0].values()))))
    figures = train(learner, [{name: x[own] for name, x in b.items()} for b in batches])
    held = (x.addressable_data(0) if hasattr(x, "sharding") else x for x in learner.arrays.values())
    return figures, learner.snapshot(), sum(x.nbytes for x in held)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@pytest.mark.parametrize(("backend", "size"), GROUPS)
def test_rows_of_1_2_9_and_20_targets_are_divided_by_32(pools, backend, size, strategy):
    job = (backend, stack, [text(seed) for seed in range(3)], "sgd")
    config = {"lr": 0.3, "momentum": 0.9, "clip": 0.5}
    figures, variables, whole = learn(ALONE, "cpu", *job[1:], **config)
    workers = pools[backend, size].run(learn, *job, strategy=strategy, **config)
    for their_figures, theirs, held in workers:
        assert their_figures[:, 1].tolist() == [32] * 3
        np.testing.assert_allclose(their_figures, figures, rtol=1e-5)
        assert_close(theirs, variables)
        assert_close(theirs, workers[0][1], tolerance=0)
        assert held == whole if strategy == "ddp" else held < 0.75 * whole


@pytest.mark.parametrize(
    ("backend", "size", "strategy", "rule"),
    [
        *[("cpu", 3, "fsdp", rule) for rule in ELEMENTWISE],
        *[("cpu", 3, "ddp", rule) for rule in ("adamw", "lamb", "lars", "muon")],
        *[("xla", 2, "fsdp", rule) for rule in ("lamb", "muon")],
    ],
)
def test_each_optimizer_moves_as_it_does_on_one_worker(pools, backend, size, strategy, rule):
    job = (classifier, [labelled(seed, rows=7) for seed in range(4)], rule)
    config = {"lr": 0.01, "groups": {"biases": {"ndim": [1], "op": "train.optimizer.adam"}}}
    _, variables, _ = learn(ALONE, "cpu", *job, **config)
    _, theirs, _ = pools[backend, size].run(learn, backend, *job, strategy=strategy, **config)[0]
    assert_close(theirs, variables)


def shared_stack():
    return stack(share_weights=True)


def test_fsdp_keeps_a_weight_that_a_layer_hands_on_to_the_next(pools):
    job = ("cpu", shared_stack, [text(seed) for seed in range(3)], "sgd")
    _, variables, _ = learn(ALONE, *job, lr=0.05)
    assert_close(pools["cpu", 2].run(learn, *job, lr=0.05, strategy="fsdp")[0][1], variables)


def large_vocabulary():
    return model_of("gpt", vocab=4099, layers=1, width=8).graph(training=True)


def test_fsdp_shards_a_head_that_is_fused_with_its_loss(pools):
    job = ("cpu", large_vocabulary, [text(seed) for seed in range(3)], "sgd")
    _, variables, _ = learn(ALONE, *job, lr=0.05)
    found = pools["cpu", 2].run(learn, *job, lr=0.05, strategy="fsdp", recompute=True)
    assert_close(found[0][1], variables)


def tabular(layer):
    def model(x, label):
        logits = linear.at("head")(layer(x), out_features=3)
        return {"loss": objectives.classification(logits, label).loss}

    inputs = {"x": TensorType("float32", (BATCH, 4)), "label": TensorType("int64", (BATCH,))}
    return trace(model, inputs, training=True)


def normalised():
    return tabular(batchnorm.at("norm"))


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@pytest.mark.parametrize("backend", ["cpu", "xla"])
def test_every_worker_has_the_running_mean_of_the_whole_batch(pools, backend, strategy):
    batches = [labelled(seed, rows=7) for seed in range(2)]
    workers = pools[backend, 2].run(learn, backend, normalised, batches, "sgd", strategy=strategy)
    expected = 0.09 * batches[0]["x"].mean(0) + 0.1 * batches[1]["x"].mean(0)
    np.testing.assert_allclose(workers[0][1]["norm.running_mean"], expected, atol=1e-6)
    assert_close(workers[1][1], workers[0][1], tolerance=0)


def counting():
    def layer(x):
        rows = State("rows", (), Init(value=2**40), "int64", merge="sum")
        rows.assign(rows.value + x.shape[0])
        State("centre", (4,), merge="mean").assign(x.mean(0))
        return x

    return tabular(layer)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@pytest.mark.parametrize("backend", ["cpu", "xla"])
def test_a_users_state_is_merged_as_it_says(pools, backend, strategy):
    batches = [labelled(seed, rows=7) for seed in range(2)]
    job = (learn, backend, counting, batches, "sgd")
    for _, state, _ in pools[backend, 2].run(*job, strategy=strategy):
        assert state["rows"] == 2**40 + 14
        np.testing.assert_allclose(state["centre"], batches[1]["x"].mean(0), atol=1e-6)


def learn_by_own_rule(group, **options):
    @op("train.optimizer.own", kind="optimizer", elementwise=True)
    def own(w, g, *, lr: Rate = 0.1):
        last = State("last", w.shape)
        return w - lr * last.assign(g + last.value / 2)

    return learn(group, "cpu", stack, [text(seed) for seed in range(3)], "own", **options)[1]


def test_a_users_elementwise_optimizer_moves_shards(pools, monkeypatch):
    registry.all_ops()
    monkeypatch.setattr(registry, "_OPS", dict(registry._OPS))
    sharded = pools["cpu", 3].run(learn_by_own_rule, strategy="fsdp")[0]
    assert_close(sharded, learn_by_own_rule(ALONE))


def dropping():
    return classifier(p=0.5)


def test_workers_drop_different_units(pools):
    """With the same masks, it would not matter which worker had which half."""
    half, other = labelled(0, rows=8), labelled(1, rows=8)

    def loss(first, second):
        batch = {name: np.concatenate([first[name], second[name]]) for name in first}
        return pools["cpu", 2].run(learn, "cpu", dropping, [batch], "sgd")[0][0][0, 0]

    assert loss(half, other) == loss(half, other) != loss(other, half)


def work(group, task, imports):
    import_modules(imports)
    if group.is_rank_zero:
        return execute(task, join_group=lambda: group)
    return run_other_rank(task, group)


def run(pool, *overrides):
    """Each step's record, or its workers' errors. Nothing comes from the cache."""
    plan = compile_plan(App().compose([*overrides, "cache=false"]))
    store, records = open_store(plan), {}
    for name, planned in plan.steps.items():
        task = task_for(plan, name, records, store)
        many = planned.step.team_size() > 1
        answers = pool.run(work, task, plan.manifest.imports) if many else [execute(task)]
        if isinstance(answers[0], Exception):
            return {name: answers}
        records[name] = answers[0]
    return records


def trained(folder, records, file=WEIGHTS_FILE):
    return load_file(folder / ".plait/store/artifacts" / records["train"].key / file)


def series(records, name):
    return {update: values[name] for update, values in records["train"].series if name in values}


@pytest.mark.parametrize(
    ("backend", "options"),
    [
        ("cpu", ["train.strategy=ddp"]),
        ("cpu", SHARDED),
        ("xla", ["train.strategy=ddp"]),
        ("xla", SHARDED),
        pytest.param("cpu", ["train.strategy=ddp", "train.compile=true"], marks=pytest.mark.long),
        pytest.param("cpu", [*SHARDED, "train.compile=true"], marks=pytest.mark.long),
    ],
)
def test_a_run_on_two_workers_equals_one_on_one(pools, folder, backend, options):
    one = run(None, *UNEVEN, "train.micro_batch_size=null")
    files = {f: trained(folder, one, f) for f in (WEIGHTS_FILE, "optimizer.safetensors")}
    many = ["train.workers=2", "bench.workers=2", "bench.batch_size=5", f"backend={backend}"]
    two = run(pools[backend, 2], *UNEVEN, *many, *options)
    for file, arrays in files.items():
        assert_close(trained(folder, two, file), arrays)
    assert trained(folder, two, f"best/{WEIGHTS_FILE}").keys() == files[WEIGHTS_FILE].keys()
    assert series(two, "train/lr") == series(one, "train/lr")
    assert len(series(two, "train/lr")) == 10
    for name in ("train/loss", "train/gradient_norm", "validation/loss"):
        assert series(two, name) == pytest.approx(series(one, name), abs=1e-5)
    assert two["bench"].metrics == pytest.approx(one["bench"].metrics, rel=1e-5)


def gathered_in(group, task):
    """The largest gather of each type, while training and while validating."""
    largest, gather, whole = Counter(), torch.distributed.all_gather_single, DTensor.full_tensor

    def gathering(output_tensor, input_tensor, **options):
        largest[output_tensor.dtype] = max(largest[output_tensor.dtype], output_tensor.numel())
        return gather(output_tensor, input_tensor, **options)

    def scoring(tensor):
        alive[found := whole(tensor)] = None
        largest["alive"] = max(largest["alive"], sum(each.numel() for each in alive))
        return found

    alive = WeakIdKeyDictionary()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.distributed, "all_gather_single", gathering)
        patch.setattr(DTensor, "full_tensor", scoring)
        return work(group, task, ()), largest


def test_fsdp_gathers_layers_in_bf16_and_never_the_whole_model(pools, folder):
    mixed = [*UNEVEN, "train.precision=bf16", "train.workers=2", "train.steps=3"]
    replicated = run(pools["cpu", 2], *mixed)
    plan = compile_plan(App().compose([*mixed, "train.strategy=fsdp", "cache=false"]))
    task = task_for(plan, "train", replicated, open_store(plan))
    record, largest = pools["cpu", 2].run(gathered_in, task)[0]
    expected = trained(folder, replicated)
    assert largest[torch.bfloat16] == 12 * 16**2 > largest[torch.float32]
    assert 0 < largest["alive"] < sum(array.size for array in expected.values()) / 4
    assert_close(trained(folder, {"train": record}), expected)


def resumed(group, stop):
    """The variables after four updates, by a new learner from update `stop` on."""
    backend, model = open_backend(BackendChoice()), stack()
    update = build_update(model, OptimizerSpec())
    arrays = model.initial_arrays(0) | update.graph.initial_arrays(0)
    for part in (range(stop), range(stop, 4)):
        learner = open_learner(backend, update, arrays, group=group)
        for seed in part:
            learner.step([{n: x[group.share(4)] for n, x in text(seed).items()}], 0.1, seed)
        arrays = learner.snapshot()
    return arrays


def test_three_replicas_add_in_the_same_order_after_a_restart(pools):
    assert_close(*(pools["cpu", 3].run(resumed, stop)[0] for stop in (0, 2)), tolerance=0)


def test_two_workers_see_the_batches_of_a_mixture_that_one_does(pools, folder):
    (folder / "other.txt").write_text("a lazy fox.\n" * 90)
    mixed = [*UNEVEN, "data.mix={a:{weight:3},b:{path:other.txt}}", "train.tokens=400"]
    one, two = run(None, *mixed), run(pools["cpu", 2], *mixed, "train.workers=2", "bench.workers=2")
    for name in ("train/loss", "train/tokens/b", "validation/a/loss", "validation/b/loss"):
        assert series(two, name) == pytest.approx(series(one, name), abs=1e-5)
    assert series(two, "train/tokens/b")[8] == 80
    assert two["bench"].metrics == pytest.approx(one["bench"].metrics, rel=1e-5)


@pytest.mark.long
def test_a_checkpoint_of_two_workers_goes_on_at_three_and_then_at_one(pools, folder):
    whole = [*UNEVEN, "train.schedule.steps=10"]
    expected = trained(folder, run(None, *whole))
    resume = "auto"
    for steps, size, strategy in [(3, 2, "fsdp"), (5, 3, "fsdp"), (7, 2, "ddp"), (10, 1, "ddp")]:
        layout = [f"train.workers={size}", f"train.strategy={strategy}", f"train.steps={steps}"]
        records = run(pools.get(("cpu", size)), *whole, *layout, f"checkpoint.resume={resume}")
        resume = folder / ".plait/store/artifacts" / records["train"].key
    assert list(series(records, "train/loss")) == [8, 9, 10]
    assert_close(trained(folder, records), expected)


PICKY = """
import plait
from plait.ops import tensor as T

@plait.op("test.two_rows", formula="x")
def two_rows(x: plait.Value) -> plait.Value:
    "Refuses a lone row."
    T.check(T.constant(x.shape[0]) > 1, "a row is alone")
    return x
"""


@pytest.mark.parametrize("backend", ["cpu", "xla"])
def test_a_check_that_fails_on_one_worker_stops_all_before_anything_is_saved(
    pools, folder, monkeypatch, backend
):
    registry.all_ops()
    monkeypatch.setattr(registry, "_OPS", dict(registry._OPS))
    (folder / f"picky_{backend}.py").write_text(PICKY)
    picky = [f"imports=[picky_{backend}]", "model.activation.op=test.two_rows"]
    layout = ["train.workers=2", "train.batch_size=3", f"backend={backend}", "checkpoint.every=1"]
    for error in run(pools[backend, 2], *TINY, *picky, *layout)["train"]:
        assert isinstance(error, CheckError)
        assert "mlp.act" in error.place and error.message == "a row is alone"
    assert not list(folder.glob(".plait/store/checkpoints/*/*"))


def score(group, model, data, indices, batch_size):
    backend = open_backend(BackendChoice())
    metrics = [find_metric(id) for id in ("loss", "accuracy", "f1")]
    graph = scoring_graph(model.type.graph(), metrics)
    examples = open_split(data, "validation")
    feed = Feed(model.type, data.type, examples, backend.bucket)
    variables = backend.feed(graph, load_file(model.path / WEIGHTS_FILE))
    return Evaluator(backend, graph, metrics, examples, feed, group)(
        variables, indices, batch_size, 0
    )


def test_sharded_scores_are_each_example_once_and_in_order(pools, folder):
    trial = run_inline("experiment=digits", "model.width=4", "train.steps=2", "train.eval_every=0")
    store = open_store(trial.plan)
    model, data = (
        store.artifact(trial.records[trial.plan.steps["bench"].inputs[name]])
        for name in ("model", "data")
    )
    # A short last batch, and then fewer batches than workers.
    for indices, batch_size in [(range(23), 4), ([9, 2, 5], 2)]:
        alone = score(ALONE, model, data, indices, batch_size)
        assert len(alone.rows["loss"]) == len(indices)
        for joined in pools["cpu", 3].run(score, model, data, indices, batch_size):
            assert_close(joined.rows, alone.rows)
            assert joined.rows["f1"].tolist() == alone.rows["f1"].tolist()


def identity(*overrides):
    plan = compile_plan(App().compose([*TINY, *overrides]))
    model = plan.types["model"].model_copy(update={"sizes": {"vocab": 9}})
    return [plan.steps[name].step.identity({"model": model}) for name in ("train", "bench")]


def test_the_layout_is_in_the_key_only_where_it_changes_the_result(folder):
    many = ["train.workers=2", "bench.workers=2", "train.strategy=fsdp"]
    assert identity() == identity(*many, "train.activation_checkpointing=true")
    dropout = identity("model.dropout=0.1")
    assert dropout == identity(
        "model.dropout=0.1", *many[1:], "train.activation_checkpointing=true"
    )
    assert dropout != identity("model.dropout=0.1", *many)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("train.workers=2 backend=metal", "train.workers: metal.* one worker only"),
        ("bench.workers=2 backend=metal", "bench.workers: metal.* one worker only"),
        ("train.workers=2 backend=xla backend.device=tpu", "xla:tpu runs on one worker only"),
        ("train.workers=2 optimizer=lbfgs train.clip=null", "lbfgs runs on one worker only"),
        ("train.workers=5", "train.batch_size: .* without a row"),
        ("train.workers=2 train.strategy=fsdp optimizer=lamb", "cannot give .*lamb whole"),
        ("train.workers=2 train.strategy=fsdp optimizer=muon", "cannot give .*muon whole"),
        (
            "train.workers=3 train.strategy=fsdp train.micro_batch_size=1",
            "same number of micro-batches",
        ),
        ("train.activation_checkpointing=true backend=metal", "metal does not support it"),
        ("train.activation_checkpointing=true model.layers=0", "repeats none"),
        ("train.strategy=zero", "train.strategy"),
    ],
)
def test_an_untested_combination_is_refused_when_compiling(folder, overrides, message):
    with pytest.raises(InputError, match=message):
        compile_plan(App().compose([*TINY, *overrides.split()]))


def test_local_learning_and_state_that_cannot_be_merged_are_refused():
    def adding(x):
        seen = State("seen", (4,))
        return x + seen.assign(seen.value + x.sum(0))

    for model, rule, message in [
        (classifier(bias=False), "hebbian", "hebbian runs on one worker only"),
        (tabular(adding), "sgd", "changes the state seen"),
    ]:
        update = build_update(model, OptimizerSpec(op=f"train.optimizer.{rule}"))
        with pytest.raises(InputError, match=message):
            Layout(workers=2).refuse_untested(traits_of(BackendChoice()), update)
