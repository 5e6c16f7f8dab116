"""Carries a running step's checkpoints between its nodes and a store at a URL."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass

from plait.backends.process_group import ALONE, ProcessGroup
from plait.pipelines.store.remote import RemoteStore
from plait.pipelines.store.volume import StoreError


@dataclass(frozen=True)
class CheckpointMirror:
    """The `Mirror` of one key."""

    store: RemoteStore
    key: str
    note: Callable[[str], None]

    def push(
        self, group: ProcessGroup = ALONE, is_own: Callable[[str], bool] = lambda path: True
    ) -> bool:
        """An outage of the store is no reason to give up the work, which is still on the nodes."""
        try:
            own: object = self.store.upload_checkpoints(self.key, is_own)
        except StoreError as error:
            own = str(error)
        answers = [json.loads(answer) for answer in group.gather(json.dumps(own).encode())]
        failure = next((answer for answer in answers if isinstance(answer, str)), "")
        if group.is_rank_zero and not failure:
            try:
                stamps = {name: stamp for answer in answers for name, stamp in answer.items()}
                self.store.list_checkpoints(self.key, stamps)
            except StoreError as error:
                failure = str(error)
        if failure:
            self.note(f"a checkpoint is only on this node for now: {failure}")
        return not group.broadcast(failure.encode())

    def pull(self) -> None:
        self.store.pull_checkpoints(self.key)
