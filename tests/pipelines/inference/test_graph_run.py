import tempfile
from pathlib import Path

import numpy as np
import pytest

from plait.backends.choice import BackendChoice
from plait.errors import InputError
from plait.pipelines.artifacts import Artifact
from plait.pipelines.context import Context, Setting
from plait.pipelines.data.storage import write_arrays
from plait.pipelines.step import find_step
from tests.backends.devices import host
from tests.pipelines.steps import Steps, rows
from tests.weights import arrays_in

SERIES = [np.arange(n, dtype=np.float32) + n for n in (3, 1, 0, 5, 2)]
POINTS = np.random.default_rng(0).normal(size=(5, 3)).astype(np.float32)
RAGGED = {
    "inputs": {"series": {"shape": ["batch", "n"]}},
    "graph": {
        "grown": {"op": "math.add", "in": ["series", 1]},
        "total": {"op": "reduce.sum", "in": "series", "config": {"dim": -1}},
    },
    "outputs": {"grown": "grown", "total": "total"},
}
LINEAR = {
    "width": 2,
    "inputs": {"x": {"shape": ["batch", 3], "column": "points"}},
    "definitions": {
        "head": {
            "graph": {
                "map": {"op": "projection.linear", "in": "x", "config": {"out_features": "$width"}}
            }
        }
    },
    "graph": {"head": {"op": "head", "in": "x"}},
    "outputs": {"y": "head"},
}
EVENTS = {
    "graph": {
        "events": {
            "op": "hawkes.simulate",
            "in": [1.0, 0.5, 2.0],
            "config": {"horizon": 4, "batch": "$batch", "max_events": 60},
        }
    },
    "outputs": {"times": "events.times", "times_mask": "events.mask"},
}


@pytest.fixture
def steps(tmp_path):
    return Steps(tmp_path)


@pytest.fixture
def data(tmp_path):
    columns = {"series": SERIES, "points": POINTS, "label": np.array([0, 1, 1, 0, 1])}
    splits = {"train": columns, "validation": {name: c[:2] for name, c in columns.items()}}
    return Artifact(tmp_path, write_arrays(tmp_path, splits, labels=["no", "yes"]))


def column(data, name, split="train"):
    return [row[name] for row in rows(data, split)]


def run_on(folder, config, seed=0, backend="cpu", **inputs):
    output = Path(tempfile.mkdtemp(dir=folder))
    choice = BackendChoice(name=backend, device="cpu")
    step = find_step("graph.run").model_validate(config)
    return Artifact(output, step.run(Context(output=output, seed=seed, backend=choice), **inputs))


@pytest.mark.parametrize(
    ("backend", "batch_size"), [("cpu", 1), ("cpu", 2), ("xla", 8), ("metal", 3)]
)
def test_ragged_outputs_lose_their_padding_however_they_are_batched(
    tmp_path, data, backend, batch_size
):
    if backend != "cpu":
        host(backend)
    made = run_on(tmp_path, {"spec": RAGGED, "batch_size": batch_size}, backend=backend, data=data)
    assert column(made, "grown") == [list(series + 1) for series in SERIES]
    assert column(made, "total") == [series.sum() for series in SERIES]
    assert column(made, "label", "validation") == ["no", "yes"]
    assert made.type.splits == {"train": 5, "validation": 2}
    assert made.type.masks == {"grown_mask": "grown"}


def test_chosen_outputs_splits_and_kept_columns(steps, data):
    config = {"spec": RAGGED, "outputs": ["total"], "keep": ["series"], "splits": ["validation"]}
    made = steps.run("graph.run", config, data=data)
    assert rows(made, "validation") == [{"total": s.sum(), "series": list(s)} for s in SERIES[:2]]
    assert made.type.splits == {"validation": 2} and not made.type.labelled


def test_a_model_runs_with_its_weights_and_lends_them_to_another_graph(steps, data):
    model = steps.run("model.build", LINEAR)
    weights = arrays_in(model.path)
    expected = POINTS @ weights["head.map.weight"].T + weights["head.map.bias"]
    made = steps.run("graph.run", {"seed": 7}, model=model, data=data)
    np.testing.assert_allclose(column(made, "y"), expected, rtol=1e-5, atol=1e-6)

    graph = {"head": {"op": "head", "in": "x"}, "less": {"op": "math.neg", "in": "head"}}
    spec = {"inputs": LINEAR["inputs"], "graph": graph, "outputs": {"y": "less"}}
    made = steps.run("graph.run", {"spec": spec, "seed": 7}, model=model, data=data)
    np.testing.assert_allclose(column(made, "y"), -expected, rtol=1e-5, atol=1e-6)

    renamed = {**spec, "graph": {"less": {"op": "head", "in": "x"}}}
    with pytest.raises(InputError, match=r"the model has no weight 'less\.map\.weight'"):
        steps.run("graph.run", {"spec": renamed}, model=model, data=data)
    with pytest.raises(InputError, match=r"is float32\[4, 3\], but the model's is float32\[2, 3\]"):
        steps.run("graph.run", {"spec": {**spec, "width": 4}}, model=model, data=data)


def test_a_simulation_has_distinct_rows_that_its_seed_repeats(tmp_path):
    config = {"spec": EVENTS, "rows": 10, "batch_size": 3, "validation_fraction": 0.2}
    made = run_on(tmp_path, config)
    assert made.type.splits == {"train": 8, "validation": 2}
    histories = column(made, "times") + column(made, "times", "validation")
    assert len({tuple(times) for times in histories}) == 10
    assert all(times == sorted(times) and times[0] > 0 and times[-1] <= 4 for times in histories)
    assert rows(run_on(tmp_path, config)) == rows(made) != rows(run_on(tmp_path, config, seed=1))
    assert rows(run_on(tmp_path, {**config, "seed": 0}, seed=1)) == rows(made)


def test_outputs_without_a_batch_axis_are_metrics(steps, data):
    weight = {
        "op": "tensor.parameter",
        "config": {"shape": [2], "init": 3, "constraint": "positive"},
    }
    spec = {
        "inputs": RAGGED["inputs"],
        "graph": {**RAGGED["graph"], "weight": weight},
        "outputs": {"total": "total", "weight": "weight"},
    }
    model = steps.run("model.build", spec)
    for inputs in ({"data": data}, {}):
        steps.events.clear()
        outputs = None if inputs else ["weight"]
        made = steps.run("graph.run", {"outputs": outputs}, model=model, **inputs)
        assert steps.metrics == pytest.approx({"weight/0": 3, "weight/1": 3})
    assert column(made, "weight") == [pytest.approx([3, 3])]


def with_node(node):
    return {"inputs": RAGGED["inputs"], "graph": {**RAGGED["graph"], "y": node},
            "outputs": {"total": "total", "y": "y"}}  # fmt: skip


@pytest.mark.parametrize(
    ("config", "fed", "message"),
    [
        ({}, True, "no graph to run"),
        ({"spec": RAGGED}, False, "nothing feeds the graph's inputs: series"),
        ({"spec": RAGGED, "rows": 4}, True, "`rows` is for simulating"),
        ({"spec": RAGGED, "outputs": ["totl"]}, True, "did you mean 'total'"),
        ({"spec": RAGGED, "keep": ["point"]}, True, "did you mean 'points'"),
        ({"spec": RAGGED, "splits": ["test"]}, True, "no test split"),
        ({"spec": {**RAGGED, "widht": 2}}, True, "spec.widht: nothing in the model uses this"),
        ({"spec": {**LINEAR, "inputs": {"x": {"shape": ["batch", 4], "column": "points"}}}}, True,
         r"the column 'points' is float32\[batch, 3\]"),
        ({"spec": with_node({"op": "reduce.sum", "in": "series"})}, True,
         "outputs.y: .* differs from batch to batch"),
        ({"spec": with_node({"op": "math.outer", "in": ["series", "series"]})}, True,
         "outputs.y: has an axis of size n"),
        ({"spec": {**EVENTS, "batch": 3}, "rows": 30}, False, "no output has the batch"),
        ({"spec": EVENTS, "rows": 2}, False, "leaves a split empty"),
        ({"spec": {**EVENTS, "outputs": {"t": "events.times", "t_mask": "events.marks"}},
          "rows": 30},
         False, "t_mask must be boolean"),
    ],
)  # fmt: skip
def test_mistakes_are_refused_when_compiling(data, config, fed, message):
    step = find_step("graph.run").model_validate(config)
    with pytest.raises(InputError, match=message):
        step.check(Setting(), data=data.type if fed else None)
