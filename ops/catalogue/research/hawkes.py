"""Hawkes processes with K event types and exponential kernels.

Events are sorted `times` [..., n], with `marks` (all 0 by default) and a `mask` that is false at
padding. mu [K] holds the base rates. alpha[k, j] is the jump in type k's rate at an event of type
j, which decays at the rate beta, a scalar or [K, K]. Scalars mean K = 1.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated, NamedTuple

from pydantic import Field, PositiveFloat, PositiveInt

from plait.ops import Init, Size, Value, op, parameter
from plait.ops import tensor as T
from plait.ops.catalogue.attention import sdpa
from plait.ops.catalogue.research.conventions import agree, check_non_negative, flags, unless_scalar
from plait.ops.primitives.control import Values
from plait.ops.primitives.sources import common
from plait.ops.sizes import PositiveSize

_REFS = ["Hawkes (1971), doi:10.1093/biomet/58.1.83"]
_TIMES = "uniform(0.1, 0.5, 2, 4).cumsum(-1)"
_MARKED = "marks=integers(2, 2, 4), mask=np.array([[1, 1, 1, 1], [1, 1, 0, 0]]) > 0"
_KERNEL = "uniform(0.1, 0.4, 2, 2), uniform(1, 2, 2, 2)"
# Storing events copies the whole output on eager backends, so it is done once for this many.
_PROPOSALS_PER_ROUND = 64


@dataclass(frozen=True)
class _Events:
    """All [..., n], and 0 at padding."""

    times: Value
    marks: Value
    mask: Value
    gaps: Value
    """The time since the real event before, or 0 for the first."""


def _events(times: Value, marks: Value | None, mask: Value | None, types: Size = 1) -> _Events:
    batch = agree(times=(times, "..., n"), marks=(marks, "..., n"), mask=(mask, "..., n"))
    shape = (*batch, times.shape[-1])
    mask = T.broadcast(T.constant(True) if mask is None else flags(mask, "mask"), shape)
    times = T.where(mask, T.to_float(times), 0)
    marks = T.checked_index(T.where(mask, 0 if marks is None else marks, 0), types, "marks")
    # Padding may stand anywhere, so the real times are packed to look up each one's predecessor.
    number = T.where(mask, T.cumsum(mask), 0)
    packed = T.scatter_add(T.full((*batch, shape[-1] + 1), 0, times.dtype), number, times)
    gaps = T.where(number > 1, times - T.take_along(packed, T.maximum(number - 1, 0)), 0)
    T.check(T.is_finite(times) & (gaps >= 0), "times must be finite and sorted, or masked out")
    return _Events(times, marks, mask, gaps)


def _kernel(alpha: Value, beta: Value) -> list[Value]:
    """alpha and beta, both [K, K]."""
    alpha, beta = (x.reshape(1, 1) if x.shape == (1,) else x for x in (alpha, beta))
    alpha = alpha if alpha.ndim else alpha.reshape(1, 1)
    agree(alpha=(alpha, "K, K"), beta=(unless_scalar(beta), "K, K"))
    check_non_negative(alpha, "alpha")
    T.check((beta > 0) & T.is_finite(beta), "beta must be finite and above 0")
    return common(T.to_float(alpha), T.broadcast(beta, alpha.shape))


def _process(mu: Value, alpha: Value, beta: Value) -> list[Value]:
    alpha, beta = _kernel(alpha, beta)
    mu = mu if mu.ndim else mu[None]
    agree(alpha=(alpha, "K, K"), mu=(mu, "K"))
    T.check((mu > 0) & T.is_finite(mu), "mu must be finite and above 0")
    return common(mu, alpha, beta)


def _decayed(alpha: Value, beta: Value, delay: Value, acts: Value) -> Value:
    # Masking only afterwards would let exp overflow at negative delays, and spoil the gradient.
    return T.where(acts, alpha * T.exp(-beta * T.where(acts, delay, 0)), 0)


@op(
    "hawkes.intensity",
    formula="mu[k] + sum over t_i < query of alpha[k, m_i] * exp(-beta[k, m_i] * (query - t_i))",
    refs=_REFS,
    example=f"{_TIMES}, uniform(0, 2, 3), uniform(0.5, 1, 2), {_KERNEL}, {_MARKED}",
    numerics="full",
)
def intensity(
    times: Value,
    query: Value,
    mu: Value,
    alpha: Value,
    beta: Value,
    marks: Value | None = None,
    mask: Value | None = None,
) -> Value:
    """Each type's rate [..., Q, K] at the times `query` [..., Q], from strictly earlier events."""
    mu, alpha, beta = _process(mu, alpha, beta)
    events = _events(times, marks, mask, mu.shape[0])
    agree(times=(events.times, "..., n"), query=(query, "..., Q"))
    T.check(T.is_finite(query), "query must be finite")
    delay = query[..., None] - events.times[..., None, :]
    acts = (delay > 0) & events.mask[..., None, :]
    jump, rate = (T.take(x.swap(), events.marks[..., None, :]) for x in (alpha, beta))
    return mu + _decayed(jump, rate, delay[..., None], acts[..., None]).sum(-2)


@op(
    "hawkes.kernel_matrix",
    formula="M[i, j] = alpha[m_i, m_j] * exp(-beta[m_i, m_j] * (t_i - t_j)) if t_j < t_i, else 0",
    refs=_REFS,
    example=f"{_TIMES}, {_KERNEL}, {_MARKED}",
    numerics="full",
)
def kernel_matrix(
    times: Value, alpha: Value, beta: Value, marks: Value | None = None, mask: Value | None = None
) -> Value:
    """How much each event j adds to the rate at each event i, as [..., n, n]."""
    alpha, beta = _kernel(alpha, beta)
    events = _events(times, marks, mask, alpha.shape[0])
    delay = events.times[..., None] - events.times[..., None, :]
    acts = (delay > 0) & events.mask[..., None] & events.mask[..., None, :]
    pair = events.marks[..., None] * alpha.shape[0] + events.marks[..., None, :]
    jump, rate = (T.take(x.reshape(-1), pair) for x in (alpha, beta))
    return _decayed(jump, rate, delay, acts)


def _history(events: _Events, beta: Value) -> Value:
    """[..., n, K, K]: exp(-beta[k, j] * delay), summed over strictly earlier events of type j."""
    gaps = events.gaps[..., None, None]
    decay = T.exp(-beta * gaps)
    arrival = T.one_hot(events.marks, beta.shape[0]) & events.mask[..., None]

    def advance(carry: Values, event: Values) -> tuple[Values, Values]:
        (earlier, so_far), (decay, later, arrival) = carry, event
        so_far = so_far * decay
        earlier = T.where(later, so_far, earlier)  # Events at one time do not excite each other.
        return (earlier, so_far + arrival), (earlier,)

    empty = T.full((*events.times.shape[:-1], *beta.shape), 0, decay.dtype)
    steps = [
        T.move_axis(x, -3, 0) for x in (decay, gaps > 0, arrival[..., None, :].to(decay.dtype))
    ]
    _, (history,) = T.scan(advance, (empty, empty), steps)
    return T.move_axis(history, 0, -3)


@op(
    "hawkes.log_likelihood",
    formula="sum_i log intensity[m_i](t_i) - integral from 0 to horizon of sum_k intensity[k]",
    refs=[*_REFS, "Ozaki (1979), doi:10.1007/BF02480272"],
    example=[
        f"{_TIMES}, 3, 0.5, 0.4, 1.5",
        f"{_TIMES}, 3, uniform(0.5, 1, 2), {_KERNEL}, {_MARKED}",
    ],
    numerics="full",
)
def log_likelihood(
    times: Value,
    horizon: Value,
    mu: Value,
    alpha: Value,
    beta: Value,
    marks: Value | None = None,
    mask: Value | None = None,
) -> Value:
    """The log-likelihood [...] of events seen from 0 to `horizon`, at a cost linear in n."""
    mu, alpha, beta = _process(mu, alpha, beta)
    events = _events(times, marks, mask, mu.shape[0])
    agree(times=(events.times, "..., n"), horizon=(horizon, "..."))
    check_non_negative(horizon, "horizon")
    left = horizon[..., None] - events.times
    T.check((events.times >= 0) & (left >= 0), "times must lie between 0 and the horizon")
    rates = mu + (alpha * _history(events, beta)).sum(-1)
    at_events = T.log(T.take_along(rates, events.marks[..., None])[..., 0])
    branching, rate = (T.take(x.swap(), events.marks) for x in (alpha / beta, beta))
    offspring = -(branching * T.expm1(-rate * left[..., None])).sum(-1)
    return T.where(events.mask, at_events - offspring, 0).sum(-1) - horizon * mu.sum()


def _spectral_radius(matrix: Value) -> Value:
    """Of a matrix with no negative entry, by Gelfand's formula with repeated squaring."""

    def square(carry: Values, _: Values) -> tuple[Values, Values]:
        power, log_radius, weight = carry
        norm = power.max()
        power = power / T.where(norm > 0, norm, 1)
        return (power @ power, log_radius + weight * T.log(norm), weight / 2), ()

    start = (matrix, T.constant(0, matrix.dtype), T.constant(1, matrix.dtype))
    return T.exp(T.scan(square, start, length=24)[0][1])


class Simulation(NamedTuple):
    """Each [batch, max_events], with a row's events first and then zeros."""

    times: Value
    marks: Value
    mask: Value


@op(
    "hawkes.simulate",
    formula="wait Exp(total rate), then accept type k with probability intensity[k] / that rate",
    refs=["Ogata (1981), doi:10.1109/TIT.1981.1056305"],
    example=f"uniform(0.5, 1, 2), {_KERNEL}, horizon=2, batch=2, max_events=40",
    differentiable=False,
    numerics="full",
)
def simulate(
    mu: Value,
    alpha: Value,
    beta: Value,
    *,
    horizon: Annotated[float, Field(gt=0, allow_inf_nan=False)],
    batch: PositiveSize = 1,
    max_events: PositiveInt = 100_000,
) -> Simulation:
    """Draws independent histories by Ogata's thinning. More than `max_events` is an error."""
    mu, alpha, beta = map(T.stop_gradient, _process(mu, alpha, beta))
    types, kinds = mu.shape[0], T.arange(mu.shape[0])

    def propose(carry: Values, draws: Values) -> tuple[Values, Values]:
        (elapsed, excitation), (exponential, uniform) = carry, draws
        bound = mu.sum() + excitation.sum((1, 2))
        wait = exponential / bound
        excitation = excitation * T.exp(-beta * wait[:, None, None])
        # One draw both thins and marks: it falls in a type's share of the bound, or past them all.
        mark = (T.cumsum(mu + excitation.sum(2)) <= (uniform * bound)[:, None]).sum(1)
        excitation = excitation + T.where(T.equal(mark[:, None, None], kinds), alpha, 0)
        return (elapsed + wait, excitation), (elapsed + wait, mark)

    def unfinished(carry: Values) -> Value:
        now, _, count, *_ = carry
        return valid & (now <= horizon).any() & (count <= max_events).all()

    def extend(carry: Values) -> Values:
        now, excitation, count, times, marks = carry
        first, second = (T.uniform((_PROPOSALS_PER_ROUND, batch), mu.dtype) for _ in range(2))
        (elapsed, excitation), drawn = T.scan(
            propose, (zeros, excitation), (-T.log1p(-first), second)
        )
        time, mark = now[:, None] + drawn[0].swap(), drawn[1].swap()
        kept = (mark < types) & (time <= horizon)
        slot = T.clamp(count[:, None] + T.cumsum(kept) - 1, 0, max_events - 1)
        times = T.scatter_add(times, slot, T.where(kept, time, 0))
        marks = T.scatter_add(marks, slot, T.where(kept, mark, 0))
        return now + elapsed, excitation, count + kept.sum(1), times, marks

    # Checks are raised after the call, so the loop must itself end on parameters that they refuse.
    valid = (mu > 0).all() & ((alpha >= 0) & (beta > 0)).all()
    valid = valid & T.is_finite(mu.sum() + alpha.sum() + beta.sum())
    zeros, shape = T.full((batch,), 0, mu.dtype), (batch, max_events)
    calm = T.full((batch, types, types), 0, mu.dtype)
    start = (zeros, calm, zeros.to("int64"), T.full(shape, 0, mu.dtype), T.full(shape, 0))
    _, _, count, times, marks = T.while_loop(unfinished, extend, start)
    T.check(
        count <= max_events,
        f"a history has more than max_events = {max_events} events; the spectral radius of "
        "alpha / beta is {}. From 1 up the process explodes; below 1, raise max_events",
        T.round_even(_spectral_radius(alpha / beta) * 1000) / 1000,
    )
    return Simulation(times, marks, T.arange(max_events) < count[:, None])


@op(
    "block.hawkes.attention",
    formula="causal attention with log(mu + alpha * exp(-beta * (t_i - t_j))) added to the scores",
    refs=[*_REFS, "arXiv:2108.12409"],
    example=f"normal(2, 2, 4, 3), normal(2, 2, 4, 3), normal(2, 2, 4, 3), {_TIMES}",
)
def attention(
    q: Value,
    k: Value,
    v: Value,
    times: Value,
    mask: Value | None = None,
    *,
    mu: PositiveFloat = 1.0,
    alpha: PositiveFloat = 1.0,
    beta: PositiveFloat = 1.0,
) -> Value:
    """Attention [B, H, L, D] that favours recent events, by their times [B, L].

    It learns a positive mu, alpha and beta for each head, which start at the values given.
    """
    heads = "B, H, L, D"
    agree(q=(q, heads), k=(k, heads), v=(v, "B, H, L, Dv"), times=(times, "B, L"))
    events = _events(times, None, mask)
    base, jump, rate = (
        parameter(name, q.shape[1:2], Init(value=start), "positive")[:, None, None]
        for name, start in (("mu", mu), ("alpha", alpha), ("beta", beta))
    )
    delay = T.clamp(events.times[:, None, :, None] - events.times[:, None, None, :], 0)
    bias = T.log(base + jump * T.exp(-rate * delay))
    return sdpa(q, k, v, T.where(events.mask[:, None, None], bias, float("-inf")), causal=True)
