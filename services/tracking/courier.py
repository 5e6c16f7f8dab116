"""An MLflow client that outlasts an outage, and lets no credential through.

Each write becomes a letter of plain values. Letters go out in order, and wait while the tracking
store does not answer. MLflow takes a letter twice as it takes it once.
"""

from __future__ import annotations

import base64
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, Experiment, InputTag, Metric, Param, Run, RunTag

from plait.credentials import redact, scrub
from plait.errors import PlaitError

LAUNCH_TAG = "plait.launch"
RETRY_SECONDS = 2
_TRIES_WHILE_IT_ANSWERS = 3

Letter = dict[str, Any]
R = TypeVar("R")


class Courier(MlflowClient):
    def __init__(self, direct: MlflowClient, launch: str | None, closing: threading.Event) -> None:
        super().__init__(direct.tracking_uri, direct.tracking_uri)
        self.direct, self._launch, self._closing = direct, launch, closing
        self.backlog: deque[Letter] = deque()
        self.refused: list[Exception] = []
        """Why letters were turned down by a store that was answering."""
        self._down_since: float | None = None

    def create_run(
        self,
        experiment_id: str,
        start_time: int | None = None,
        tags: dict[str, Any] | None = None,
        run_name: str | None = None,
    ) -> Run:
        tags = scrub({**(tags or {}), LAUNCH_TAG: self._launch or ""})
        name = run_name and redact(run_name)
        return self._awaited(lambda: self.direct.create_run(experiment_id, start_time, tags, name))

    def get_experiment_by_name(self, name: str) -> Experiment | None:
        return self._awaited(lambda: self.direct.get_experiment_by_name(name))

    def log_batch(
        self,
        run_id: str,
        metrics: Sequence[Metric] = (),
        params: Sequence[Param] = (),
        tags: Sequence[RunTag] = (),
        synchronous: bool | None = None,
    ) -> None:
        self._post(
            run=run_id,
            metrics=[(m.key, m.value, m.timestamp, m.step) for m in metrics],
            params=scrub({param.key: param.value for param in params}),
            tags=scrub({tag.key: tag.value for tag in tags}),
        )

    def log_metric(self, run_id: str, key: str, value: float, *, step: int = 0) -> None:  # type: ignore[override]
        self.log_batch(run_id, [Metric(key, value, _milliseconds(), step)])

    def set_tag(self, run_id: str, key: str, value: Any, synchronous: bool | None = None) -> None:
        self.log_batch(run_id, tags=[RunTag(key, str(value))])

    def log_artifact(self, run_id: str, local_path: str, artifact_path: str | None = None) -> None:
        """MLflow's `log_text` and `log_dict` come through here too."""
        data = Path(local_path).read_bytes()
        with suppress(UnicodeDecodeError):
            data = redact(data.decode()).encode()
        name, text = Path(local_path).name, base64.b64encode(data).decode()
        self._post(run=run_id, file=name, folder=artifact_path, data=text)

    def log_artifacts(self, run_id: str, local_dir: str, artifact_path: str | None = None) -> None:
        for file in sorted(path for path in Path(local_dir).rglob("*") if path.is_file()):
            folder = Path(artifact_path or "", file.parent.relative_to(local_dir))
            self.log_artifact(run_id, str(file), folder.as_posix() if folder.parts else None)

    def log_inputs(self, run_id: str, datasets: Sequence[DatasetInput] = ()) -> None:  # type: ignore[override]
        self._post(run=run_id, inputs=scrub([used.to_dictionary() for used in datasets]))

    def set_terminated(
        self, run_id: str, status: str | None = None, end_time: int | None = None
    ) -> None:
        self._post(run=run_id, status=status, time=end_time or _milliseconds())

    def unless_down(self, call: Callable[[MlflowClient], object], otherwise: str) -> None:
        """For what cannot be a letter, such as a model's weights. An outage is told, not raised."""
        self.deliver()
        if self._down_since or not self._attempt(lambda: call(self)):
            tell(otherwise)

    def deliver(self, *, at_once: bool = False) -> None:
        """Send the letters that wait, unless the store has only just failed to answer."""
        resting = self._down_since and time.monotonic() - self._down_since < RETRY_SECONDS
        while self.backlog and (at_once or not resting):
            try:
                if not self._attempt(lambda: send(self.direct, self.backlog[0])):
                    return
            except Exception as error:
                self.refused.append(error)
            self.backlog.popleft()

    def _post(self, **letter: Any) -> None:
        self.backlog.append(letter)
        if not self._down_since:
            self.deliver()

    def _awaited(self, call: Callable[[], R]) -> R:
        """For a call whose answer is needed, and which so cannot be put off."""
        while not (self._closing.is_set() and self._down_since):
            if answer := self._attempt(call):
                return answer[0]
            self._closing.wait(RETRY_SECONDS)
        raise PlaitError("the tracking store stopped answering before a run could be made")

    def _attempt(self, call: Callable[[], R]) -> tuple[R] | None:
        """None in an outage. If the store answers other calls, it has refused this one."""
        for tries_left in reversed(range(_TRIES_WHILE_IT_ANSWERS)):
            try:
                answer = call()
            except Exception:
                if not self._answers():
                    break
                if not tries_left:
                    raise
            else:
                if self._down_since:
                    tell("the tracking store answers again")
                self._down_since = None
                return (answer,)
        if not self._down_since:
            tell("the tracking store does not answer; the run goes on, and its metrics are kept")
        self._down_since = time.monotonic()
        return None

    def _answers(self) -> bool:
        with suppress(Exception):
            self.direct.search_experiments(max_results=1)
            return True
        return False


def send(client: MlflowClient, letter: Letter) -> None:
    run = letter["run"]
    if "status" in letter:
        client.set_terminated(run, letter["status"], letter["time"])
    elif "inputs" in letter:
        client.log_inputs(run, [_dataset_input(**used) for used in letter["inputs"]])
    elif "file" in letter:
        with TemporaryDirectory() as folder:
            file = Path(folder, Path(letter["file"]).name)
            file.write_bytes(base64.b64decode(letter["data"]))
            client.log_artifact(run, str(file), letter["folder"])
    else:
        client.log_batch(
            run,
            [Metric(*point) for point in letter["metrics"]],
            [Param(*pair) for pair in letter["params"].items()],
            [RunTag(*pair) for pair in letter["tags"].items()],
        )


def tell(text: str) -> None:
    print(f"[tracking] {redact(text)}", file=sys.stderr, flush=True)


def _dataset_input(dataset: dict[str, Any], tags: dict[str, str]) -> DatasetInput:
    return DatasetInput(Dataset(**dataset), [InputTag(*tag) for tag in tags.items()])


def _milliseconds() -> int:
    return int(time.time() * 1000)
