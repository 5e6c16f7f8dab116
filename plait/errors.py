"""The errors that Plait shows to people: a place, a cause and a way out."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from plait.credentials import redact


class PlaitError(Exception):
    """An expected failure, printed as one message without a traceback."""

    exit_status = 1
    others: Sequence[PlaitError] = ()
    """Further errors that the same check found, which are printed below this one."""

    def __init__(self, message: str, *, place: str = "", hint: str = "") -> None:
        # Here, since a worker may know credentials that the driver does not.
        self.message, self.place, self.hint = redact(message), place, redact(hint)
        super().__init__(self.message)

    def __str__(self) -> str:
        text = f"{self.place}: {self.message}" if self.place else self.message
        text = f"{text}\n  {self.hint}" if self.hint else text
        return redact("\nerror: ".join([text, *map(str, self.others)]))


class InputError(PlaitError, ValueError):
    """The manifest, a file or an argument is wrong, so trying again unchanged cannot help."""

    exit_status = 2


class CheckError(InputError):
    """A graph ran on values that one of its ops does not accept."""


class StepError(PlaitError):
    """A step failed although its manifest and inputs were acceptable."""


class Stopped(PlaitError):
    """A step was asked to stop, and has. The message says what it has saved."""


@contextmanager
def located(place: str) -> Iterator[None]:
    """Give `place` to any Plait error raised inside that has no more exact place of its own."""
    try:
        yield
    except PlaitError as error:
        error.place = error.place or place
        raise


def suggest(name: object, known: Iterable[str]) -> str:
    """A hint for a name that is not among the known ones."""
    names = sorted(known)
    if close := difflib.get_close_matches(str(name), names, n=1):
        return f"did you mean {close[0]!r}?"
    return f"choose from: {', '.join(names)}" if 0 < len(names) <= 20 else ""
