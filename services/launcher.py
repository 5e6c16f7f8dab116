"""Who is launching, from which commit and as which job. A job is told so by its submitter."""

from __future__ import annotations

import getpass
import json
import os
import subprocess

from plait.ops.schema import Config

_INHERITED = "PLAIT_LAUNCHER"


class Launcher(Config):
    """The owner of a launch's runs."""

    user: str
    commit: str = ""
    dirty: bool = False
    """Whether tracked files differ from the commit."""

    @staticmethod
    def here() -> Launcher:
        if inherited := os.environ.get(_INHERITED):
            return Launcher.model_validate_json(inherited)
        commit = _git("rev-parse", "HEAD")
        dirty = bool(commit and _git("status", "--porcelain", "-uno"))
        return Launcher(user=current_user(), commit=commit, dirty=dirty)

    def take_over(self) -> None:
        """In a job, which runs under the cluster's account and outside any repository."""
        os.environ.update({_INHERITED: self.model_dump_json(), "PLAIT_USER": self.user})


def current_user() -> str:
    try:
        return os.environ.get("PLAIT_USER") or getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return f"uid-{os.getuid()}"


def ray_job() -> str | None:
    """The id of the Ray job whose entry point this process is."""
    config = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}"))
    return config.get("metadata", {}).get("job_submission_id")


def current_job() -> str | None:
    return ray_job() or os.environ.get("SLURM_JOB_ID")


def _git(*arguments: str) -> str:
    """Empty outside a repository, or without git."""
    try:
        done = subprocess.run(["git", *arguments], capture_output=True, text=True, timeout=10)
    except (FileNotFoundError, subprocess.TimeoutExpired):
        return ""
    return done.stdout.strip() if done.returncode == 0 else ""
