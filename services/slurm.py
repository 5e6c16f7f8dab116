"""A launch as a Slurm job, with a private Ray inside one node's allocation."""

from __future__ import annotations

import os
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from plait.errors import InputError
from plait.pipelines.store.home import private_folder

_MOST_REQUEUES = 100
_POLL_SECONDS = 2
_ENDED = re.compile(r"BOOT_FAIL|CANCELLED|COMPLETED|DEADLINE|FAILED|OUT_OF_MEMORY|TIMEOUT")
# A trap runs only while the shell waits, and cuts that wait short.
_SCRIPT = """#!/bin/sh
unset RAY_ADDRESS
trap 'late=1; kill -TERM "$launch"' USR1
trap 'kill -TERM "$launch"' TERM
{command} &
launch=$!
wait "$launch"; status=$?
while kill -0 "$launch" 2>/dev/null; do wait "$launch"; status=$?; done
if [ "$late" ] && [ "$status" -gt 128 ] && [ "${{SLURM_RESTART_COUNT:-0}}" -lt {most} ]; then
  echo "the time limit is near, so the job goes back into the queue"
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
"""


@dataclass(frozen=True)
class SlurmJob:
    """A submitted job, and the file that it prints to."""

    id: str
    log: Path

    @staticmethod
    def submit(
        name: str,
        arguments: Sequence[str],
        options: Sequence[str],
        grace: int,
        variables: Mapping[str, str],
    ) -> SlurmJob:
        """`arguments` are those of `plait run`, and `options` are the user's for sbatch."""
        folder = private_folder(Path("outputs", "slurm").absolute(), "the current folder")
        own = ["--parsable", "--nodes=1", "--ntasks=1", "--requeue", "--open-mode=append"]
        own += [f"--signal=B:USR1@{grace}", f"--output={str(folder).replace('%', '%%')}/%j.log"]
        command = shlex.join([sys.executable, "-m", "plait", "run", *arguments])
        script = _SCRIPT.format(command=command, most=_MOST_REQUEUES)
        done = _call("sbatch", f"--job-name={name}", *options, *own, text=script, env=variables)
        if done.returncode:
            raise InputError(f"Slurm refuses the job: {done.stderr.strip()}", place="--slurm")
        id = done.stdout.strip().partition(";")[0]
        return SlurmJob(id, folder / f"{id}.log")

    def follow(self, show: Callable[[str], object]) -> tuple[str, int]:
        """Show its log until it ends. Gives its state and its exit status."""
        shown = 0
        while True:
            ending = self._ending()
            if self.log.exists():
                with self.log.open(errors="replace") as file:
                    file.seek(shown)
                    show(file.read())
                    shown = file.tell()
            if ending:
                return ending
            time.sleep(_POLL_SECONDS)

    def _ending(self) -> tuple[str, int] | None:
        """None also while the controller does not answer."""
        done = _call("scontrol", "--oneliner", "show", "job", self.id)
        if "Invalid job id" in done.stderr:
            return "no longer known to Slurm", 1
        found = re.search(r" JobState=(\w+) .*? ExitCode=(\d+)", done.stdout)
        if not (found and _ENDED.fullmatch(found[1])):
            return None
        statuses = {"COMPLETED": 0, "CANCELLED": 143}
        return found[1], statuses.get(found[1], 2 if found[2] == "2" else 1)


def _call(
    *command: str, text: str = "", env: Mapping[str, str] | None = None
) -> subprocess.CompletedProcess[str]:
    try:
        variables = {**os.environ, **(env or {})}
        return subprocess.run(command, input=text, env=variables, capture_output=True, text=True)
    except FileNotFoundError:
        hint = "give this command on the cluster's login node"
        raise InputError(f"{command[0]} is not on PATH", place="--slurm", hint=hint) from None
