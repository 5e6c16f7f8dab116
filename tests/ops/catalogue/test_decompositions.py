import numpy as np
import pytest
import torch

from plait import call
from tests.ops.catalogue.research.oracles import close, gradients, refuses

ROOT = np.random.default_rng(0).normal(size=(2, 5, 7))
MATRIX = ROOT @ ROOT.swapaxes(1, 2)


def test_the_factor_is_lower_triangular_and_multiplies_back():
    factor = call("math.cholesky", MATRIX, jitter=0.5)
    close(factor @ factor.swapaxes(1, 2), MATRIX + 0.5 * np.eye(5))
    close(factor, np.linalg.cholesky(MATRIX + 0.5 * np.eye(5)))
    assert call("math.cholesky", np.zeros((0, 3, 3))).shape == (0, 3, 3)


def test_the_gradient_is_torchs():
    matrix = torch.tensor(MATRIX, requires_grad=True)
    torch.linalg.cholesky(matrix).sum().backward()
    close(gradients("math.cholesky", MATRIX)["A"], matrix.grad.numpy())


def test_badly_scaled_variables_are_not_taken_for_a_singular_matrix():
    scale = np.logspace(-8, 8, 5)
    factor = call("math.cholesky", MATRIX * scale * scale[:, None])
    close(factor / scale[:, None], np.linalg.cholesky(MATRIX))


@pytest.mark.parametrize(
    "matrix", [[[1, 2], [2, 1]], [[1, 1], [1, 1]], [[0, 0], [0, 0]], [[2, 1], [0, 2]], [[np.nan]]]
)
def test_other_matrices_are_refused(matrix):
    refuses("A must be .*positive definite", "math.cholesky", np.array(matrix, float))


def test_a_matrix_must_be_square():
    refuses(r"A must be \[..., N, N\], got \[2, 3\]", "math.cholesky", np.ones((2, 3)))
