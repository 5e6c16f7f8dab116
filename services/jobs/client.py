"""Ray's Jobs API, with its failures put as Plait's errors."""

from __future__ import annotations

import asyncio
import json
import logging
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from plait.credentials import redact
from plait.errors import InputError, PlaitError
from plait.services.cluster import TOKEN_HINT, auth_token
from plait.services.environment import environment

_CONNECT_SECONDS = 10
_RECONNECTIONS = 30
_INSTALL_SECONDS = 3600
# Ray's default of 3 seconds is too short to write a checkpoint and upload it.
_STOP_GRACE = {"RAY_JOB_STOP_WAIT_TIME_S": "900"}


@dataclass(frozen=True)
class Job:
    """A submitted job, as the cluster last saw it."""

    id: str
    status: str
    """Ray's: PENDING, RUNNING, SUCCEEDED, FAILED or STOPPED."""
    user: str | None
    """None for a job that `plait submit` did not send."""
    name: str | None
    step: str
    progress: str
    run_ids: list[str]
    command: str
    started: float
    exit_code: int | None
    message: str

    @property
    def ended(self) -> bool:
        return self.status not in ("PENDING", "RUNNING")

    @property
    def exit_status(self) -> int:
        if self.status == "SUCCEEDED":
            return 0
        if self.status == "STOPPED":
            return 143
        return 2 if self.exit_code == 2 else 1


class Jobs:
    """A client of one cluster's Jobs API."""

    def __init__(self, address: str | None, *, allow_http: bool, secrets: bool = False) -> None:
        """`secrets` says that credentials besides the cluster's token are to be sent."""
        self.address = _api_address(address)
        token = auth_token()
        self.on_loopback = _on_loopback(self.address)
        in_clear = self.address.startswith("http://") and not self.on_loopback
        if in_clear and not allow_http and (token or secrets or "@" in self.address):
            exposed = "the cluster's token" if token else "your credentials"
            raise InputError(
                f"{exposed} would go to {self.address} unencrypted",
                place="--address",
                hint="use https://, or a tunnel to 127.0.0.1 (ssh -L, kubectl port-forward); "
                "on a network that you trust, add --allow-http",
            )
        self.options = f"--address {redact(self.address)}" + " --allow-http" * allow_http
        """What another command needs in order to reach the same cluster."""
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        with self._direct():
            self._greet(headers)
        from ray.job_submission import JobSubmissionClient

        for module in ("dashboard_sdk", "job.sdk"):
            logging.getLogger(f"ray.dashboard.modules.{module}").setLevel(logging.ERROR)
        # Otherwise RAY_ADDRESS would win over the address that the client is given.
        with environment({"RAY_API_SERVER_ADDRESS": self.address}), self._errors():
            self._client = JobSubmissionClient(self.address, headers=headers)

    def submit(
        self,
        name: str,
        entrypoint: str,
        metadata: dict[str, str],
        archive: Path,
        variables: Mapping[str, str],
        packages: list[str],
    ) -> None:
        """`metadata` is how the job is listed, and `archive` becomes its working directory."""
        runtime = {"working_dir": str(archive), "env_vars": {**_STOP_GRACE, **variables}}
        # Each node first copies the cluster's whole virtual environment, PyTorch included.
        installing = {"pip": packages, "config": {"setup_timeout_seconds": _INSTALL_SECONDS}}
        with self._errors():
            self._client.submit_job(
                submission_id=name,
                entrypoint=entrypoint,
                runtime_env=runtime | (installing if packages else {}),
                metadata=metadata,
            )

    def all(self) -> list[Job]:
        with self._errors():
            found = [_job(details) for details in self._client.list_jobs() if details.submission_id]
        return sorted(found, key=lambda job: job.started)

    def get(self, name: str) -> Job:
        with self._errors(name):
            return _job(self._client.get_job_info(name))

    def logs(self, name: str) -> str:
        with self._errors(name):
            return self._client.get_job_logs(name)

    def stop(self, name: str) -> Job:
        with self._errors(name):
            self._client.stop_job(name)
        while not (job := self.get(name)).ended:
            time.sleep(0.2)
        return job

    def follow(self, name: str, show: Callable[[str], object]) -> Job:
        """Show the log from its start until the job ends, also across a broken connection."""
        from aiohttp import ClientError

        self.get(name)
        shown = failures = 0

        async def stream() -> None:
            nonlocal shown, failures
            seen = 0
            async for text in self._client.tail_job_logs(name):
                show(text[max(shown - seen, 0) :])
                seen += len(text)
                shown, failures = max(shown, seen), 0

        while True:
            try:
                asyncio.run(stream())
                if (job := self.get(name)).ended:
                    show(self.logs(name)[shown:])
                    return job
            except (ClientError, OSError, RuntimeError, PlaitError) as error:
                failures += 1
                if failures > _RECONNECTIONS:
                    raise PlaitError(
                        f"lost touch with {self.address}: {error}",
                        hint=f"the job may still be running; try `plait jobs logs -f {name}`",
                    ) from None
            time.sleep(1)

    def _greet(self, headers: Mapping[str, str]) -> str:
        """Ask for its version. Ray's own client would wait for the answer without limit."""
        import requests

        try:
            answer = requests.get(
                f"{self.address}/api/version", headers=headers, timeout=_CONNECT_SECONDS
            )
            if answer.status_code in (401, 403):
                cause = "refuses this token" if headers else "asks for a token"
                raise InputError(f"{self.address} {cause}", hint=TOKEN_HINT)
            return answer.json()["ray_version"]
        except (requests.RequestException, KeyError, TypeError) as error:
            raise InputError(
                f"no Ray Jobs API answers at {self.address} ({type(error).__name__})",
                place="--address",
                hint="give the address of Ray's dashboard, which is usually on port 8265",
            ) from None

    def _direct(self) -> AbstractContextManager[None]:
        """HTTP_PROXY would take even a request for loopback off this machine, with its token."""
        return environment({"no_proxy": "*"} if self.on_loopback else {})

    @contextmanager
    def _errors(self, name: str | None = None) -> Iterator[None]:
        try:
            with self._direct():
                yield
        except (RuntimeError, OSError) as error:
            if name and "status code 404" in str(error):
                raise InputError(f"there is no job {name}", hint="see `plait jobs list`") from None
            last_line = str(error).strip(".\n").rpartition("\n")[2]
            raise PlaitError(f"Ray's Jobs API at {self.address} failed: {last_line}") from None


def _api_address(given: str | None) -> str:
    address = given or os.environ.get("RAY_API_SERVER_ADDRESS") or os.environ.get("RAY_ADDRESS")
    if given and "://" not in given:
        address = f"http://{given}"
    if not address or not address.startswith(("http://", "https://")):
        raise InputError(
            f"{address} is not the address of a Jobs API" if address else "no cluster is named",
            place="--address",
            hint="give the address of Ray's dashboard, such as http://127.0.0.1:8265",
        )
    return address.rstrip("/")


def _on_loopback(address: str) -> bool:
    """By the text alone. What a name resolves to can change before it is used."""
    host = r"localhost|127(\.\d{1,3}){3}|\[::1]"
    return bool(re.fullmatch(rf"https?://([^/\\?#]*@)?({host})(:\d+)?(/.*)?", address, re.I))


def _job(details: Any) -> Job:
    metadata = details.metadata or {}
    return Job(
        id=details.submission_id,
        status=details.status.value,
        user=metadata.get("user"),
        name=metadata.get("job_name"),
        step=metadata.get("step", ""),
        progress=metadata.get("progress", ""),
        run_ids=json.loads(metadata.get("run_ids", "[]")),
        command=metadata.get("command", details.entrypoint),
        started=(details.start_time or 0) / 1000,
        exit_code=details.driver_exit_code,
        message=details.message or "",
    )
