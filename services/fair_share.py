"""Whose turn it is, among the launches that share a cluster.

Ray serves tasks as they come, so a sweep's would all go before a later job's. Here the launch that
has the smallest share of what it wants goes first, and of equal ones that which has waited longest.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from pydantic import ConfigDict, Field

from plait.ops.schema import Config
from plait.services.resources import Amounts, in_words

_ROUNDING = 1e-6


class Claim(Config):
    """What one launch tells the others. They may run other versions of Plait."""

    model_config = ConfigDict(extra="ignore")

    owner: str
    """As people would name it, by user, experiment and job."""
    held: dict[str, float] = Field(default_factory=dict)
    wanted: dict[str, float] = Field(default_factory=dict)
    """By its first waiting step."""
    short: frozenset[str] = frozenset()
    """The resources that it waits for."""
    nodes: frozenset[str] = frozenset()
    """Those on which it could run."""
    since: float = 0
    """When it began to wait, or last had a turn."""
    written: float = 0


def added(amounts: Iterable[Amounts]) -> Counter[str]:
    total = Counter[str]()
    for each in amounts:
        total.update(each)
    return total


@dataclass(frozen=True)
class Contention:
    """A launch's claim beside the others', on a cluster with `total` resources."""

    total: Amounts
    own: Claim
    others: Sequence[Claim]

    def has_room(self, need: Amounts) -> bool:
        taken = added([self.own.held, *(other.held for other in self.others), need])
        return all(taken[name] <= self.total.get(name, 0) + _ROUNDING for name in need)

    def reserved(self, need: Amounts) -> frozenset[str]:
        """The nodes on which it would take something from a launch whose turn it is."""
        return frozenset().union(*(other.nodes for other in self._ahead(need)))

    def owed(self, need: Amounts, nodes: Iterable[str], waiting_since: float) -> Claim | None:
        """A launch that has waited for what a step of this one holds on `nodes`, and that would
        still have no more than this one if it got it."""
        left = {name: n - need.get(name, 0) for name, n in self.own.held.items()}
        for other in self.others:
            would_help = other.short.intersection(need) and other.nodes.intersection(nodes)
            served = self._share(added([other.held, other.wanted]), other.short)
            is_fair = self._share(left, other.short) >= served - _ROUNDING
            if would_help and is_fair and other.since <= waiting_since:
                return other
        return None

    def holders(self, need: Amounts) -> str:
        """In words."""
        claims = [(other.owner, other.held) for other in self.others]
        found = [
            f"{owner} holds {in_words(held)}"
            for owner, all_held in (*claims, ("this launch", self.own.held))
            if (held := {name: n for name, n in all_held.items() if n and name in need})
        ]
        found += [f"{other.owner} is next" for other in self._ahead(need)]
        return "; ".join(found) or "it is held by work that Plait did not launch"

    def _ahead(self, need: Amounts) -> list[Claim]:
        """One that waits for a GPU does not keep CPUs from a step that needs only those."""
        return [
            other
            for other in self.others
            if other.short.intersection(need)
            and self._rank(other, other.short) < self._rank(self.own, other.short)
        ]

    def _rank(self, claim: Claim, among: Iterable[str]) -> tuple[float, float]:
        return self._share(claim.held, among), claim.since

    def _share(self, held: Amounts, among: Iterable[str]) -> float:
        """Its largest part of any of these resources."""
        present = (name for name in among if self.total.get(name))
        return max((held.get(name, 0) / self.total[name] for name in present), default=0)
