"""Choosing a token from logits [..., V], and random tensors."""

from __future__ import annotations

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt

from plait.errors import InputError
from plait.ops import Size, Value, op
from plait.ops import tensor as T
from plait.ops.catalogue.probability import Probability, softmax
from plait.ops.sizes import Shape, show, smaller

# Rounding in a running sum must not let in one more token when the mass is exactly p.
_MASS_TOLERANCE = 1e-6


def _expect_choice(logits: Value) -> None:
    T.expect_axes(logits, "logits", "..., V")
    T.check(T.is_finite(logits.max(-1)), "logits hold NaN or +inf, or a row is all -inf")


def draw(
    logits: Value, temperature: float, k: int | None, p: float = 1.0, point: Value | None = None
) -> Value:
    """`point` [..., 1], from 0 to 1, takes the place of a random number."""
    if not temperature:
        return greedy(logits)
    logits = T.to_float(logits)
    _expect_choice(logits)
    ranking = T.argsort(-logits)
    if k is not None:
        ranking = T.narrow(ranking, -1, 0, smaller(k, logits.shape[-1]))
    ranked = T.take_along(logits, ranking)
    mass = softmax((ranked - ranked[..., :1]) / temperature)
    if p < 1:
        mass = T.where(T.cumsum(mass) - mass < max(p - _MASS_TOLERANCE, 1e-30), mass, 0)
    reached = T.cumsum(mass)
    point = T.uniform((*logits.shape[:-1], 1), mass.dtype) if point is None else point
    point = point * reached[..., -1:]
    last = T.maximum((mass > 0).sum(-1, keepdim=True) - 1, 0)
    return T.take_along(ranking, T.minimum((reached <= point).sum(-1, keepdim=True), last))[..., 0]


@op("sampling.greedy", formula="argmax logits", refs=["torch.argmax"], differentiable=False)
def greedy(logits: Value) -> Value:
    """The most likely token, and the lowest of several."""
    _expect_choice(logits)
    return T.argmax(logits)


@op(
    "sampling.top_k",
    formula="a draw from softmax(logits / temperature) over the k largest logits",
    refs=["arXiv:1805.04833"],
    example="normal(3, 5), k=2, temperature=0.7",
    differentiable=False,
    numerics="full",
)
def top_k(logits: Value, *, k: PositiveInt = 50, temperature: NonNegativeFloat = 1.0) -> Value:
    """Draws one of the k most likely tokens. Temperature 0 is greedy."""
    return draw(logits, temperature, k)


@op(
    "sampling.top_p",
    formula="a draw from the fewest most likely tokens whose probability reaches p",
    refs=["arXiv:1904.09751"],
    example="normal(3, 5), p=0.6, k=4",
    differentiable=False,
    numerics="full",
)
def top_p(
    logits: Value,
    *,
    p: Probability = 0.9,
    temperature: NonNegativeFloat = 1.0,
    k: PositiveInt | None = None,
) -> Value:
    """Nucleus sampling, after the temperature and then `k`. Temperature 0 is greedy."""
    return draw(logits, temperature, k, p)


def _shape(like: Value | None, axes: int | None, shape: Shape) -> Shape:
    leading = () if like is None else like.shape
    if axes is not None and axes > len(leading):
        raise InputError(f"axes is {axes}, but like is {show(leading)}")
    if any(isinstance(size, int) and size < 0 for size in shape):
        raise InputError(f"shape {show(shape)} has a negative size")
    return (*leading[:axes], *shape)


_SHAPES = ("shape=[2, 3]", "normal(3, 4), axes=1")


@op(
    "random.normal",
    formula="Normal(mean, std^2)",
    refs=["torch.normal"],
    example=_SHAPES,
    differentiable=False,
)
def normal(
    like: Value | None = None,
    *,
    axes: NonNegativeInt | None = None,
    shape: tuple[Size, ...] = (),
    mean: float = 0.0,
    std: NonNegativeFloat = 1.0,
) -> Value:
    """Fresh normal draws, shaped as the first `axes` of `like` (all by default), then `shape`."""
    return mean + std * T.normal(_shape(like, axes, shape))


@op(
    "random.uniform",
    formula="Uniform(low, high)",
    refs=["torch.rand"],
    example=_SHAPES,
    differentiable=False,
)
def uniform(
    like: Value | None = None,
    *,
    axes: NonNegativeInt | None = None,
    shape: tuple[Size, ...] = (),
    low: float = 0.0,
    high: float = 1.0,
) -> Value:
    """Fresh uniform draws, shaped as the first `axes` of `like` (all by default), then `shape`."""
    if low > high:
        raise InputError(f"low ({low}) must not exceed high ({high})")
    return low + (high - low) * T.uniform(_shape(like, axes, shape))
