"""Weights as plain arrays, wherever and however a folder has them."""

import numpy as np

from plait.ops.lazy import widened
from plait.pipelines.models.folder import weights_of
from plait.pipelines.models.weights import open_weights, weight_files, write_weights


def read_weights(model):
    return {name: np.array(widened(weight)) for name, weight in weights_of(model).items()}


def arrays_in(folder, stem="model"):
    return {name: np.array(weight) for name, weight in open_weights(folder, stem=stem).items()}


def overwrite(model, arrays):
    for name in weight_files(file.name for file in model.path.iterdir()):
        (model.path / name).unlink()
    write_weights(model.path, arrays)
