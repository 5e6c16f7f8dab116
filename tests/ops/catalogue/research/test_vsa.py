import numpy as np
import pytest
from scipy import linalg, stats
from scipy.spatial.distance import cdist

from plait import call
from plait.ops.assembly import build_graph
from plait.ops.spec import ModelSpec
from tests.backends.devices import CPU
from tests.ops.catalogue.research.oracles import all_finite, close, gradients, refuses

RNG = np.random.default_rng(0)
A, B, C = RNG.normal(size=(3, 7))


def bipolar(*shape):
    return RNG.choice([-1.0, 1.0], shape)


def test_binding_by_product_is_undone_by_the_conjugate():
    key = bipolar(7)
    close(call("vsa.bind", call("vsa.bind", A, key), key), A)
    phasor = np.exp(1j * B)
    close(call("vsa.bind", call("vsa.bind", A, phasor), phasor, inverse=True), A)
    refuses("with D = 7", "vsa.bind", A, [1.0])


@pytest.mark.parametrize("b", [B, B + 1j * C])
def test_circular_binding_is_a_convolution(b):
    found = call("vsa.bind", A, b, mode="circular")
    close(found, linalg.circulant(b) @ A)
    close(found, np.fft.ifft(np.fft.fft(A) * np.fft.fft(b)))
    close(call("vsa.bind", A, b, mode="circular", inverse=True), linalg.circulant(b).T @ A)
    assert found.dtype == b.dtype


def test_bundling_is_a_weighted_sum_in_any_order():
    close(call("vsa.bundle", A, B, C), call("vsa.bundle", np.stack([C, A, B])))
    close(call("vsa.bundle", A, B, weights=[[2, -1], [0, 3]]), [2 * A - B, 3 * B])
    close(call("vsa.bundle", A, B, normalize="l2"), (A + B) / np.linalg.norm(A + B))
    close(call("vsa.bundle", [1, -1, -1], [-1, -1, 3], normalize="sign"), [1, -1, 1])
    close(call("vsa.bundle", np.zeros((0, 7))), np.zeros(7))
    refuses("weights must be .* with n = 2", "vsa.bundle", A, B, weights=C)


def test_yaml_can_name_the_vectors_beside_their_weights():
    node = {"op": "vsa.bundle", "in": {"vectors": ["a", "b"], "weights": "w"}}
    inputs = {"a": {"shape": [7]}, "b": {"shape": [7]}, "w": {"shape": [2]}}
    spec = ModelSpec(inputs=inputs, graph={"y": node}, outputs={"y": "y"})
    found = CPU.run(build_graph(spec, precision="fp64"), {"a": A, "b": B, "w": np.array([2, -1])})
    close(found["y"], 2 * A - B)


def test_a_bundle_resembles_each_of_its_parts():
    parts = bipolar(16, 4096)
    cosines = call("vsa.similarity", call("vsa.bundle", parts), parts)
    assert abs(cosines - 1 / 4).max() < 4 / 64


def test_zero_vectors_stay_zero_and_extreme_ones_keep_their_angle():
    close(call("vsa.bundle", A, -A, normalize="l2"), np.zeros(7))
    close(call("vsa.similarity", 0 * A, B), 0)
    assert all_finite(gradients("vsa.similarity", 0 * A, B))
    assert call("vsa.similarity", np.float32(A * 1e-30), np.float32(A * 1e30)) == pytest.approx(1)


@pytest.mark.parametrize("k", [0, 1, -3, 16])
def test_permuting_rolls(k):
    close(call("vsa.permute", A, k=k), np.roll(A, k))
    close(call("vsa.inverse_permute", np.roll(A, k), k=k), A)


def test_similarity_matches_scipy():
    a, b = RNG.normal(size=(2, 4, 7))
    expected = {
        "cosine": 1 - cdist(a, b, "cosine"),
        "dot": a @ b.T,
        "hamming": 1 - cdist(a > 0, b > 0, "hamming"),
    }
    for metric, table in expected.items():
        close(call("vsa.similarity", a, b[:3], metric=metric, pairwise=True), table[:, :3])
        close(call("vsa.similarity", a, b, metric=metric), np.diag(table))
    close(call("vsa.similarity", np.exp(1j * A), np.exp(1j * B)), np.cos(A - B).mean())


def test_random_vectors_are_nearly_orthogonal():
    cosines = call("vsa.similarity", *bipolar(2, 1000, 256))
    assert abs(cosines.mean()) < 4 * stats.sem(cosines)
    assert abs(cosines.std() * 16 - 1) < 4 / np.sqrt(2 * 1000)


def test_a_record_recalls_every_value_and_no_stranger():
    keys, values = bipolar(11, 10_000), bipolar(10, 10_000)
    record, similarities, best = call("block.vsa.bind_bundle_query", keys[:10], values, keys)
    assert best[:10].tolist() == list(range(10))
    assert abs(similarities - np.eye(11, 10) / np.sqrt(10)).max() < 4 / 100
    close(record, (keys[:10] * values).sum(0))


def test_a_circular_record_equals_its_expansion():
    keys, values, codebook = RNG.normal(size=(3, 4, 7))
    found = call("block.vsa.bind_bundle_query", keys, values, A, codebook, mode="circular")
    record = sum(linalg.circulant(key) @ value for key, value in zip(keys, values, strict=True))
    close(found.similarities, 1 - cdist([linalg.circulant(A).T @ record], codebook, "cosine")[0])
