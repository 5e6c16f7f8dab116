"""The arrays of equal layers, held as one with a leading axis, and still known by their names."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, MutableMapping
from typing import NamedTuple, TypeAlias

import jax
from jax import Array, lax

Names: TypeAlias = tuple[str, ...]
"""Those of a stack's members, in order."""


def stack_name(members: Names) -> str:
    """It ends in a mark, so that a prefix such as `gradient.` may be put before either."""
    return f"{members[0]}[:]"


def is_stack(name: str) -> bool:
    return name.endswith("[:]")


class Member(NamedTuple):
    """One layer's part of a stack, not yet copied out of it."""

    stack: Array
    layer: int

    @property
    def ndim(self) -> int:
        return self.stack.ndim - 1

    @property
    def nbytes(self) -> int:
        return self.stack.nbytes // len(self.stack)


@jax.jit
def _take(stack: Array, layer: int) -> Array:
    return lax.dynamic_index_in_dim(stack, layer, keepdims=False)


def taken(array: Array | Member) -> Array:
    if not isinstance(array, Member):
        return array
    with jax.enable_x64(True):
        return _take(*array)


class Layout:
    """Where each name lies. JAX compares it on every call, so it is equal only to itself."""

    def __init__(self, stacks: list[Names]) -> None:
        self.members = {stack_name(members): members for members in stacks}
        self.places = {
            member: (name, layer)
            for name, members in self.members.items()
            for layer, member in enumerate(members)
        }

    def holder(self, name: str) -> str:
        """The name of its stack, or else its own."""
        return self.places[name][0] if name in self.places else name


@jax.tree_util.register_pytree_node_class
class Stacked(MutableMapping[str, Array]):
    """Arrays by their own names. To JAX it is a tree of what is `held`: stacks, and the rest."""

    def __init__(self, layout: Layout, held: dict[str, Array]) -> None:
        self.layout, self.held = layout, held

    def in_place(self, name: str) -> Array | Member:
        if name not in self.layout.places:
            return self.held[name]
        stack, layer = self.layout.places[name]
        return Member(self.held[stack], layer)

    def __getitem__(self, name: str) -> Array:
        return taken(self.in_place(name))

    def __setitem__(self, name: str, array: Array) -> None:
        if name in self.layout.places:
            name, layer = self.layout.places[name]
            with jax.enable_x64(True):
                array = self.held[name].at[layer].set(array)
        self.held[name] = array

    def __delitem__(self, name: str) -> None:
        del self.held[name]

    def __contains__(self, name: object) -> bool:
        return self.layout.holder(str(name)) in self.held

    def __iter__(self) -> Iterator[str]:
        return (name for key in self.held for name in self.layout.members.get(key, (key,)))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __or__(self, more: Mapping[str, Array]) -> Stacked:
        """`more` names what is held, so a stack and not its members."""
        return Stacked(self.layout, {**self.held, **more})

    def tree_flatten(self) -> tuple[tuple[dict[str, Array]], Layout]:
        return (self.held,), self.layout

    @classmethod
    def tree_unflatten(cls, layout: Layout, children: tuple[dict[str, Array]]) -> Stacked:
        return cls(layout, *children)


_UNSTACKED = Layout([])


def as_stacked(arrays: Mapping[str, Array]) -> Stacked:
    if isinstance(arrays, Stacked):
        return arrays
    return Stacked(_UNSTACKED, {name: taken(array) for name, array in arrays.items()})
