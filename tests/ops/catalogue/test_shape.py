"""Shapes and control."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from plait import call
from plait.ops.catalogue.projection import linear
from tests.ops.catalogue.twins import close, normal, refused, same_as

X = normal(2, 5, 6)


@pytest.mark.parametrize(
    "name, config, twin",
    [
        ("reshape", {"shape": [-1, 3]}, lambda x: x.reshape(-1, 3)),
        ("flatten", {}, lambda x: x.flatten(1)),
        ("flatten", {"start_dim": 0, "end_dim": 1}, lambda x: x.flatten(0, 1)),
        ("unsqueeze", {"dim": [-1, 1]}, lambda x: x[:, None, ..., None]),
        ("transpose", {}, lambda x: x.mT),
        ("transpose", {"dim0": 0, "dim1": 1}, lambda x: x.swapaxes(0, 1)),
        ("permute", {"dims": [2, 0, 1]}, lambda x: x.permute(2, 0, 1)),
        ("split", {"split_size": 4}, lambda x: x.split(4, -1)),
        ("split", {"split_size": [1, 0, 5]}, lambda x: x.split([1, 0, 5], -1)),
        ("select", {"dim": 1, "index": -2}, lambda x: x[:, -2]),
        (
            "pad",
            {"dim": 1, "before": 1, "after": 2, "value": 3},
            lambda x: F.pad(x, (0, 0, 1, 2), value=3),
        ),
        ("upsample", {"factor": 3}, partial(F.interpolate, scale_factor=3)),
        ("view_as_heads", {"num_heads": 2}, lambda x: x.reshape(2, 5, 2, 3).swapaxes(1, 2)),
    ],
)
def test_matches_pytorch(name, config, twin):
    same_as(twin, f"shape.{name}", X, vary=["BL"], **config)


@pytest.mark.parametrize("start", [0, 2, -2, -9, 9])
@pytest.mark.parametrize("end", [None, 1, 4, -1, 9])
def test_slices_as_python_does(start, end):
    config = {"dim": 1, "start": start, "end": end}
    close(call("shape.slice", X, **config), X[:, start:end])
    same_as(lambda x: x[:, start:end], "shape.slice", X, vary=["BL"], **config)


def test_round_trips():
    close(call("shape.concat", *call("shape.split", X, split_size=2, dim=1), dim=1), X)
    close(call("shape.merge_heads", call("shape.view_as_heads", X, num_heads=3)), X)
    same_as(lambda *xs: torch.cat(xs, 1), "shape.concat", X, X[:, :2], vary=["BL", "BS"], dim=1)


def test_look_ups():
    index = np.array([[[4, 0], [1, 1]]])
    same_as(lambda x, i: x[:, i], "shape.take", X, index, dim=1)
    same_as(lambda x, i: x.take_along_dim(i, -1), "shape.gather", X[:, :2], index)
    same_as(partial(F.interpolate, scale_factor=2), "shape.upsample", X[None])
    assert call("tensor.positions", X).tolist() == [0, 1, 2, 3, 4]
    assert call("tensor.cast", [-1.7, 2.9], dtype="int32").tolist() == [-1, 2]


@pytest.mark.parametrize(
    "name, inputs, config, match",
    [
        ("reshape", [X], {"shape": [-1, 7]}, "cannot reshape"),
        ("reshape", [X], {"shape": [-1, -1, 60]}, "cannot reshape"),
        ("split", [X], {"split_size": [2, 2]}, "cannot split"),
        ("concat", [X, X[:1]], {}, "cannot join"),
        ("concat", [], {}, "at least one"),
        ("select", [X], {"dim": 0, "index": 2}, "out of range"),
        ("take", [X, [-1]], {}, "between 0 and 1"),
        ("view_as_heads", [X], {"num_heads": 4}, "cannot be split into 4 heads"),
    ],
)
def test_refuses(name, inputs, config, match):
    refused(f"shape.{name}", *inputs, match=match, **config)


def test_repeat():
    close(call("control.repeat", X, count=3, dim=1), np.tile(X, (1, 3, 1)))
    config = {"count": 2, "body": partial(linear, out_features=6, bias=False)}
    same_as(lambda x, **w: x @ w["0_weight"].T @ w["1_weight"].T, "control.repeat", X, **config)
    config["share_weights"] = True
    same_as(lambda x, **w: x @ w["0_weight"].T @ w["0_weight"].T, "control.repeat", X, **config)
