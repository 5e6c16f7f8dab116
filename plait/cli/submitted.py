"""The entry point of a job from `plait submit`: `plait run`, once the cluster is found to match."""

from __future__ import annotations

import sys

from plait.cli import main
from plait.errors import PlaitError
from plait.services.jobs.large_inputs import fetch_all
from plait.services.jobs.submission import Submission
from plait.services.jobs.workspace import enter_job
from plait.services.privacy import restore_home

if __name__ == "__main__":
    try:
        restore_home()
        enter_job()
        Submission.of_job().adopt()
        fetch_all()
    except PlaitError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
    sys.exit(main(["run", *sys.argv[1:]]))
