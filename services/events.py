"""Carries steps' events and what they print to the driver, and its request to stop to them."""

from __future__ import annotations

import io
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from typing import TYPE_CHECKING, Any

import ray
from ray import cloudpickle

from plait.services.signals import told_to_end

if TYPE_CHECKING:
    from plait.pipelines.context import Event

_SECONDS_BETWEEN_ASKING = 0.5


class EventQueue:
    """The actor that holds events until the driver asks. As bytes, so it needs no user's class."""

    def __init__(self) -> None:
        self._events: list[tuple[str, bytes]] = []
        self._nodes: dict[str, set[str]] = {}
        self._stopping: set[str] = set()

    def put(self, key: str, event: bytes) -> None:
        self._events.append((key, event))

    def drain(self, stopping: set[str]) -> tuple[list[tuple[str, bytes]], dict[str, set[str]]]:
        """The events since the last call, and the nodes from which each step has asked."""
        news = self._events, self._nodes
        self._events, self._nodes, self._stopping = [], {}, stopping
        return news

    def stopping(self, key: str, node: str) -> bool:
        self._nodes.setdefault(key, set()).add(node)
        return key in self._stopping or node in self._stopping


class _Lines(io.TextIOBase):
    """A text stream that hands on each line once it is whole."""

    def __init__(self, on_line: Callable[[str], None]) -> None:
        self._on_line, self._unfinished = on_line, ""

    def write(self, text: str) -> int:
        *lines, self._unfinished = (self._unfinished + text).split("\n")
        for line in filter(None, lines):
            self._on_line(line)
        return len(text)


@contextmanager
def reporting(queue: Any, key: str) -> Iterator[Callable[[Event], None]]:
    """Gives the function that sends an event of the step `key`. What it prints becomes notes."""
    from plait.pipelines.context import Note

    last_sent = None

    def emit(event: Event) -> None:
        nonlocal last_sent
        last_sent = queue.put.remote(key, cloudpickle.dumps(event))

    try:
        with redirect_stdout(_Lines(lambda line: emit(Note(line)))):
            yield emit
    finally:
        if last_sent:
            ray.get(last_sent)  # So that no event arrives after the result.


@contextmanager
def watching(queue: Any, key: str) -> Iterator[Callable[[], bool]]:
    """Gives a quick test of whether the driver, or a signal to this worker, asks for an end."""
    asked, over = threading.Event(), threading.Event()
    node = ray.get_runtime_context().get_node_id()

    def watch() -> None:
        with suppress(ray.exceptions.RayError):  # The driver is gone, and this task goes with it.
            while not over.wait(_SECONDS_BETWEEN_ASKING):
                if queue.stopping.remote(key, node).future().result():
                    asked.set()

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield lambda: asked.is_set() or told_to_end.is_set()
    finally:
        over.set()
