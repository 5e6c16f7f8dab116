"""What decides each update of a training, and so how far two trainings are one and the same."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class Course:
    """A training, described so that its length appears only where it has an effect."""

    settings: Mapping[str, Any]
    """Those that hold at every update."""
    changes: Mapping[int, Any]
    """The others, by the update at which they take effect, as they read from JSON."""
    done: int
    """The updates of the checkpoint that the manifest has it go on from."""
    length: int
    milestones: frozenset[int]
    """Updates whose checkpoints must be in its result."""
    every: int
    """Updates between its regular checkpoints, or 0."""
    hold_end: int | None
    """The last update at the peak rate, if it holds that. A longer training branches off there."""

    def until(self, update: int) -> Course:
        return replace(
            self,
            changes={n: change for n, change in self.changes.items() if n <= update},
            length=update,
            milestones=frozenset(n for n in self.milestones if n <= update),
        )

    def shared_with(self, changes: Mapping[int, Any]) -> int:
        """How many of its updates are those of a training with its `settings` and these changes."""
        differing = (n for n in {*self.changes, *changes} if self.changes.get(n) != changes.get(n))
        return min([self.length, *(update - 1 for update in differing)])

    def saves(self, update: int) -> bool:
        """Whether it writes that checkpoint when it runs undisturbed from its first update."""
        is_regular = self.every > 0 and update % self.every == 0
        return is_regular or update in self.milestones or update == self.hold_end

    def identity(self) -> dict[str, Any]:
        """Of a step that trains just these updates."""
        changes = {str(update): change for update, change in self.changes.items()}
        return {**self.settings, "changes": changes, "until": self.length}
