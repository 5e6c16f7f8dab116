"""A thread that makes MLflow's calls in order, so that they never hold up a run."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, TypeVar

from plait.errors import InputError, PlaitError
from plait.services.tracking.client import open_client

if TYPE_CHECKING:
    from mlflow import MlflowClient

R = TypeVar("R")


class Writer:
    """It opens the store at once, which so overlaps with Ray's start."""

    def __init__(self, uri: str) -> None:
        self.uri = uri
        self.failure: PlaitError | None = None
        """The first call that failed."""
        self._calls: queue.Queue[tuple[Callable[[MlflowClient], Any], Future[Any]] | None]
        self._calls = queue.Queue()
        self._thread = threading.Thread(target=self._serve, name="mlflow", daemon=True)
        self._thread.start()

    def submit(self, call: Callable[[MlflowClient], R]) -> Future[R]:
        future: Future[R] = Future()
        self._calls.put((call, future))
        return future

    def close(self) -> None:
        """Wait until every call has been made."""
        self._calls.put(None)
        self._thread.join()

    def _serve(self) -> None:
        client, refusal = None, None
        try:
            client = open_client(self.uri)
        except Exception as error:
            refusal = InputError(f"cannot open MLflow's store: {error}", place="tracking.uri")
        for call, future in iter(self._calls.get, None):
            try:
                if client is None:
                    raise refusal or AssertionError
                future.set_result(call(client))
            except Exception as error:
                known = error if isinstance(error, PlaitError) else None
                failure = known or PlaitError(f"logging to MLflow failed: {error}")
                self.failure = self.failure or failure
                future.set_exception(failure)
