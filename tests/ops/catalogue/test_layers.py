"""Convolution, pooling, normalisation, embedding and projection."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import signal

from plait import call
from plait.backends.call import trace_call
from plait.ops.registry import find_op
from tests.ops.catalogue.twins import close, normal, over_batches, refused, same_as

IMAGES = normal(2, 4, 7, 6)


@pytest.mark.parametrize("axes", [1, 2, 3])
def test_convolution(axes):
    id, x, w = f"convolution.conv{axes}d", normal(2, 4, *[5] * axes), normal(1, 4, *[2] * axes)
    y = call(id, x, out_channels=1, kernel_size=2, bias=False, parameters={"weight": w})
    close(y[0], signal.correlate(x[0], w[0], "valid"))
    geometry = {"stride": 2, "padding": 1, "dilation": 2, "groups": 2}
    twin = partial(getattr(F, f"conv{axes}d"), **geometry)
    same_as(twin, id, x, vary=["B.L"], out_channels=6, kernel_size=2, **geometry)


def test_transposed_convolution_is_the_adjoint():
    geometry = {"stride": (2, 3), "padding": 1, "groups": 2}
    config = {"kernel_size": 3, "bias": False, "parameters": {"weight": normal(6, 2, 3, 3)}}
    forward = call("convolution.conv2d", IMAGES, out_channels=6, **config, **geometry)
    y, id = normal(*forward.shape), "convolution.conv_transpose2d"
    geometry["output_padding"] = (0, 2)
    back = call(id, y, out_channels=4, **config, **geometry)
    close((forward * y).sum(), (IMAGES * back).sum())
    twin = partial(F.conv_transpose2d, **geometry)
    same_as(twin, id, y, vary=["B"], out_channels=4, kernel_size=3, **geometry)


@pytest.mark.parametrize(
    "config, match",
    [
        ({"in_channels": 3}, "in_channels is 3, but the input has 4"),
        ({"groups": 3}, "cannot form 3 groups"),
        ({"kernel_size": 9}, "too small"),
        ({"stride": [1, 1, 1]}, "a list of 2"),
    ],
)
def test_convolution_refuses(config, match):
    refused(
        "convolution.conv2d", IMAGES, match=match, **{"out_channels": 6, "kernel_size": 3, **config}
    )


@pytest.mark.parametrize("ceil_mode", [False, True])
@pytest.mark.parametrize(
    "window",
    [
        {"kernel_size": 2},
        {"kernel_size": 3, "stride": 2, "padding": 1},
        {"kernel_size": (2, 3), "stride": (2, 4), "padding": 1},
    ],
)
def test_pooling(window, ceil_mode):
    def check(name, x, **more):
        config = {**window, "ceil_mode": ceil_mode, **more}
        same_as(partial(getattr(F, name), **config), f"pooling.{name}", x, vary=["B.HW"], **config)

    check("max_pool2d", IMAGES.round())  # Rounded, to have ties.
    check("max_pool2d", IMAGES, dilation=2)
    check("avg_pool2d", IMAGES)
    check("avg_pool2d", IMAGES, count_include_pad=False)


@pytest.mark.parametrize("kind, reduce", [("max", np.max), ("avg", np.mean)])
def test_pooling_by_tiles_and_to_a_size(kind, reduce):
    tiles = IMAGES[:, :, :6].reshape(2, 4, 3, 2, 3, 2)
    close(call(f"pooling.{kind}_pool2d", IMAGES), reduce(tiles, (3, 5)))
    name = f"adaptive_{kind}_pool2d"
    close(call(f"pooling.{name}", IMAGES, output_size=1), reduce(IMAGES, (2, 3), keepdims=True))
    for size in (3, (5, 4), 9):
        twin = partial(getattr(F, name), output_size=size)
        same_as(twin, f"pooling.{name}", IMAGES.round(), vary=["B.H"], output_size=size)
    refused(f"pooling.{kind}_pool2d", IMAGES, padding=2, match="more than half")


@pytest.mark.parametrize(
    "mode, pick",
    [("first", lambda x: x[0]), ("last", lambda x: x[-1]), ("mean", lambda x: x.mean(0))],
)
def test_sequence_pooling_never_reads_padding(mode, pick):
    x, mask = normal(3, 4, 2), np.array([[1, 1, 0, 0], [0, 1, 1, 1], [0, 0, 1, 0]], bool)
    close(call("pooling.sequence", x, mode=mode), [pick(row) for row in x])
    x[~mask] = np.nan

    def twin(x, mask):
        return torch.stack([pick(row[real]) for row, real in zip(x, mask, strict=True)])

    same_as(twin, "pooling.sequence", x, mask, vary=["BL", "BL"], mode=mode)
    refused("pooling.sequence", x, mask & False, mode=mode, match="no real position")


@pytest.mark.parametrize(
    "name, config, twin",
    [
        ("layernorm", {}, lambda x, **p: F.layer_norm(x, [6], **p)),
        ("layernorm", {"bias": False}, lambda x, weight: F.layer_norm(x, [6], weight)),
        ("rmsnorm", {}, lambda x, weight: F.rms_norm(x, [6], weight, 1e-6)),
        ("groupnorm", {"groups": 2}, lambda x, **p: F.group_norm(x, 2, **p)),
        ("instancenorm", {}, F.instance_norm),
        ("instancenorm", {"affine": False}, lambda x: F.group_norm(x, 4)),
        ("batchnorm", {}, lambda x, **p: F.batch_norm(x, None, None, training=True, **p)),
    ],
)
def test_normalisation(name, config, twin):
    same_as(twin, f"math.{name}", IMAGES + 3, vary=["B.H"], training=True, **config)


def test_images_are_normalised_by_channel():
    config = {"mean": [0.1, 0.2, 0.3, 0.4], "std": [0.5], "white": 4}
    mean = np.reshape(config["mean"], (4, 1, 1))
    close(call("image.normalize", IMAGES, **config), (IMAGES / 4 - mean) / 0.5)


def test_normalisation_by_hand():
    x = IMAGES[0, 0]
    close(call("math.layernorm", x), ((x.T - x.mean(1)) / np.sqrt(x.var(1) + 1e-5)).T)
    close(call("math.rmsnorm", x), (x.T / np.sqrt((x**2).mean(1) + 1e-6)).T)
    y = call("math.instancenorm", IMAGES, eps=0)
    close(np.stack([y.mean((2, 3)) + 1, y.var((2, 3))]), np.ones((2, 2, 4)))
    refused("math.groupnorm", IMAGES, match="4 channels cannot be split into 32 groups")


def test_batchnorm_keeps_and_then_uses_running_statistics():
    batches = [np.float32(normal(n, 4, 3) * 2 + 1) for n in (5, 2, 3)]
    layer = torch.nn.BatchNorm1d(4)
    for x in batches:
        layer(torch.tensor(x))
    _, state = over_batches("math.batchnorm", [(x,) for x in batches], training=True)
    close(state["running_mean"], layer.running_mean, 1e-5)
    close(state["running_var"], layer.running_var, 1e-5)
    expected = layer.eval()(torch.tensor(batches[0])).detach()
    close(call("math.batchnorm", batches[0], parameters=state), expected, 1e-5)

    def twin(x, mean, var, weight, bias):
        return F.batch_norm(x, mean.detach(), var.detach(), weight, bias)

    same_as(twin, "math.batchnorm_eval", IMAGES, normal(4), np.exp(normal(4)), vary=["B"])
    refused("math.batchnorm", normal(1, 4), training=True, match="more than one value")
    for training in (False, True):
        graph, _, _ = trace_call(find_op("math.batchnorm"), [IMAGES], {}, training=training)
        assert bool(graph.row_couplers) == training


def test_token_embedding():
    ids, size = np.array([[0, 4, 4], [1, 2, 0]]), {"vocab_size": 5, "d_model": 3}
    same_as(
        lambda ids, weight: F.one_hot(ids, 5).double() @ weight,
        "embedding.token",
        ids,
        vary=["BL"],
        **size,
    )
    refused("embedding.token", [5], match="between 0 and 4", **size)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags(mode):
    ids, config = np.array([3, 0, 4, 4, 1, 2]), {"vocab_size": 5, "d_model": 3, "mode": mode}

    def twin(ids, offsets=None, *, weight):
        return F.embedding_bag(ids, weight, offsets, mode=mode)

    same_as(twin, "embedding.bag", ids.reshape(2, 3), vary=["Bn"], **config)
    same_as(twin, "embedding.bag", ids, np.array([0, 0, 2, 2, 5, 6]), vary=["n", "B"], **config)
    close(call("embedding.bag", ids[:0], [0, 0], **config), np.zeros((2, 3)))
    refused("embedding.bag", ids, [0, 4, 2], match="never fall", **config)
    refused("embedding.bag", ids, [1], match="start at 0", **config)


def test_patches_and_class_token():
    def patches(x, weight, bias):
        return F.linear(F.unfold(x, 2, stride=2).mT, weight.flatten(1), bias)

    config = {"patch_size": 2, "d_model": 5}
    same_as(patches, "embedding.patches", IMAGES[:, :, :4], vary=["B"], **config)
    refused("embedding.patches", IMAGES, match="do not tile", **config)

    def prepend(x, weight):
        return torch.cat([weight.expand(2, 1, 6), x], 1)

    same_as(prepend, "embedding.prepend", IMAGES[:, 0], vary=["BL"])


def test_projections():
    x = normal(2, 3, 4)
    same_as(
        lambda x, weight, bias: x @ weight.T + bias,
        "projection.linear",
        x,
        vary=["BL"],
        out_features=5,
    )

    def separately(x, weight, bias):
        return tuple(F.linear(x, weight[a:b], bias[a:b]) for a, b in ((0, 4), (4, 6), (6, 8)))

    same_as(separately, "projection.fused_qkv", x, vary=["BL"], d_q=4, d_k=2)
    refused("projection.linear", x, out_features=2, in_features=3, match="in_features is 3")
