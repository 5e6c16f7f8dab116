import numpy as np
import pytest
from scipy import stats
from sklearn.linear_model import LinearRegression, Ridge

from plait import call
from tests.ops.catalogue.research.oracles import close, refuses

RNG = np.random.default_rng(0)
ROWS = 2000
HIDDEN, Z, CONTROL, *NOISE = RNG.normal(size=(6, ROWS))
X = Z + 2 * HIDDEN + CONTROL + NOISE[0] + 3
Y = -1.5 * X + 6 * HIDDEN + CONTROL + NOISE[1] - 2


def table(*shape):
    return RNG.dirichlet(np.ones(shape[-1]), shape[:-1])


def columns(*vectors):
    return np.stack(vectors, -1)


def least_squares(y, *vectors):
    return LinearRegression().fit(columns(*vectors), y)


def test_the_back_door_table_is_that_of_the_model_with_its_edge_cut():
    p_z, p_y = table(3), table(2, 3, 4)
    cut = np.zeros((2, 4))
    for x, z, y in np.ndindex(2, 3, 4):
        cut[x, y] += p_z[z] * p_y[x, z, y]
    close(call("causal.backdoor_adjustment", p_y, p_z), cut)
    refuses(r"P\(z\) must sum to 1", "causal.backdoor_adjustment", p_y, 2 * p_z)
    refuses("with Z = 3", "causal.backdoor_adjustment", p_y, table(4))
    refuses("mode=linear takes y, x and z", "causal.backdoor_adjustment", p_y, p_z, p_z)


def test_adjusting_recovers_a_negative_effect_that_the_plain_slope_misses():
    given = Y, columns(X), columns(HIDDEN, CONTROL)
    found = call("causal.backdoor_adjustment", *given, mode="linear")
    close(found, least_squares(Y, X, HIDDEN, CONTROL).coef_[:1])
    assert abs(found[0] + 1.5) < 4 / np.sqrt(2 * ROWS) and least_squares(Y, X).coef_[0] > 0
    penalised = Ridge(50).fit(columns(X, HIDDEN, CONTROL), Y).coef_[:1]
    close(call("causal.backdoor_adjustment", *given, mode="linear", ridge=50), penalised)


def test_float32_keeps_its_accuracy_with_large_offsets_and_mixed_scales():
    given = [np.float32(v) for v in (Y, columns(X + 1e3), columns(HIDDEN * 1e-4, CONTROL * 1e4))]
    exact = call("causal.backdoor_adjustment", *map(np.float64, given), mode="linear")
    found = call("causal.backdoor_adjustment", *given, mode="linear")
    np.testing.assert_allclose(found, exact, rtol=1e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("z", [columns(0.3 * X + 1), np.full((ROWS, 1), 0.1), columns(Z, X - Z)])
def test_a_singular_regression_is_refused_unless_there_is_a_ridge(z, dtype):
    given = [v.astype(dtype) for v in (Y, columns(X), z)]
    refuses(
        "y on x and z: the system is singular", "causal.backdoor_adjustment", *given, mode="linear"
    )
    assert np.isfinite(call("causal.backdoor_adjustment", *given, mode="linear", ridge=1))


def test_too_few_rows_and_missing_values_are_refused():
    op = "causal.backdoor_adjustment"
    for rows in (0, 2):
        refuses("singular", op, Y[:rows], columns(X)[:rows], columns(Z)[:rows], mode="linear")
    refuses("must be finite", op, Y * np.nan, columns(X), columns(Z), mode="linear")


def test_the_front_door_sees_through_a_hidden_confounder():
    p_u, p_x, p_m, p_y = table(3), table(3, 2), table(2, 4), table(3, 4, 5)
    seen = np.einsum("u,ux,xm,umy->xmy", p_u, p_x, p_m, p_y)
    given = p_m, seen / seen.sum(-1, keepdims=True), seen.sum((1, 2))
    close(call("causal.frontdoor_adjustment", *given), np.einsum("u,xm,umy->xy", p_u, p_m, p_y))

    m = 0.5 * X + NOISE[2]
    y = -2 * m + HIDDEN
    found = call("causal.frontdoor_adjustment", y, X, m, mode="linear")
    close(found, least_squares(m, X).coef_[0] * least_squares(y, m, X).coef_[0])
    assert abs(found + 1) < 4 * 2 / np.sqrt(ROWS * X.var())


def test_cate_recovers_a_planted_effect():
    x, query = RNG.normal(size=(2, 30, 2)), RNG.normal(size=(4, 2))
    w = x[..., 1] + RNG.normal(size=(2, 30)) > 0
    y = 3 - x[..., 1] + w * (1 + 2 * x[..., 0])
    effect, mean = call("causal.cate", x, w, y)
    close(effect, 1 + 2 * x[..., 0])
    close(mean, effect.mean(-1))
    close(call("causal.cate", x[0], w[0] * 1.0, y[0], query).effect, 1 + 2 * query[:, 0])
    close(call("causal.cate", X, Y), X - Y)
    refuses("the control arm empty", "causal.cate", x, w | True, y)
    refuses("w must hold only 0 and 1", "causal.cate", x, w * 2, y)


def test_one_instrument_gives_the_ratio_of_covariances():
    slope, f = call("causal.iv_estimate", columns(Z), columns(X), Y)
    close(slope, [np.cov(Z, Y)[0, 1] / np.cov(Z, X)[0, 1]])
    first = stats.linregress(Z, X)
    close(f, [(first.slope / first.stderr) ** 2])
    assert abs(slope[0] + 1.5) < 4 * np.std(Y + 1.5 * X) / np.sqrt(ROWS)
    same = call("causal.iv_estimate", columns(X), columns(X), Y)
    close(same.coefficients, least_squares(Y, X).coef_)


def test_several_instruments_treatments_and_controls():
    z, x = (Z, NOISE[0], NOISE[2]), (X, NOISE[2] - Z + HIDDEN)
    slopes, f = call("causal.iv_estimate", columns(*z), columns(*x), Y, columns(CONTROL))
    fitted = [least_squares(v, *z, CONTROL).predict(columns(*z, CONTROL)) for v in x]
    close(slopes, least_squares(Y, *fitted, CONTROL).coef_[:2])
    for v, with_z, found in zip(x, fitted, f, strict=True):
        without_z = least_squares(v, CONTROL).predict(columns(CONTROL))
        full, restricted = (((v - fit) ** 2).sum() for fit in (with_z, without_z))
        close(found, (restricted - full) / 3 / (full / (ROWS - 5)))


def test_instruments_that_cannot_identify_the_effect_are_refused():
    op = "causal.iv_estimate"
    refuses("1 instruments for the 2 treatments", op, columns(Z), columns(X, Y), Y)
    refuses("x on z and the controls", op, columns(Z, 2 * Z), columns(X), Y)
    unrelated = X - least_squares(X, Z).predict(columns(Z))
    refuses("y on the fitted x", op, columns(Z), columns(unrelated), Y)
