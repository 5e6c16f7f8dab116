"""What building a graph finds out, which lets it go on after a mistake and report them all."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from plait.errors import InputError, PlaitError, located
from plait.ops.graph import members

UNKNOWN = object()
"""The result of a node that has a mistake, or that reads such a node."""
_MOST_NODES_AFTER_A_FAULT = 10_000
"""A definition that uses itself twice would otherwise fail billions of times."""


class Blocked(InputError):
    """Stops an op or a rewrite from going on with a result that is partly or wholly `UNKNOWN`."""

    def __init__(self, result: Any = UNKNOWN) -> None:
        super().__init__("reads a node that has a mistake")
        self.result = result


def is_known(result: object) -> bool:
    return result is not UNKNOWN and all(map(is_known, members(result).values()))


@dataclass(frozen=True)
class Fault:
    """A mistake, at one place where the graph meets it."""

    error: PlaitError
    path: str = ""
    """Of its node, if it is a node's."""
    written: str = ""
    """The same wherever the same YAML is met again, as in each pass of a repeat."""

    @property
    def identity(self) -> tuple[str, str]:
        return self.written, self.error.message


@dataclass
class Findings:
    """The mistakes in a graph, and by its path, what each node came to."""

    goes_on: bool = True
    faults: list[Fault] = field(default_factory=list)
    ops: dict[str, tuple[str, Mapping[str, Any]]] = field(default_factory=dict)
    """The op and the config, with slots and expressions worked out."""
    results: dict[str, Any] = field(default_factory=dict)
    """Of inputs too."""
    bypassed: set[str] = field(default_factory=set)
    """Nodes whose `when` is false."""
    _nodes_after_a_fault: int = 0

    @contextmanager
    def attempt(self, place: str, path: str = "", written: object = "") -> Iterator[None]:
        """Note a mistake in the block, and go on after it."""
        self._nodes_after_a_fault += bool(self.faults)
        try:
            with located(place):
                yield
        except InputError as error:
            if not self.goes_on:
                raise
            for each in (error, *error.others):
                self.faults.append(Fault(each, path, repr(written or each.place)))
            error.others = ()

    @property
    def gave_up(self) -> bool:
        return self._nodes_after_a_fault > _MOST_NODES_AFTER_A_FAULT

    def distinct_faults(self) -> list[Fault]:
        """Each mistake once, where it was first met."""
        first: dict[tuple[str, str], Fault] = {}
        for fault in self.faults:
            first.setdefault(fault.identity, fault)
        return list(first.values())

    def refuse_faults(self) -> None:
        if self.faults:
            first, *others = (fault.error for fault in self.distinct_faults())
            first.others = others
            raise first
