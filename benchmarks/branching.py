"""A sweep of four lengths against each trial alone, undisturbed and with its driver killed.

python -m benchmarks.branching TEXT [OVERRIDES]
"""

from __future__ import annotations

import json
import sys
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil

from benchmarks.kills import FILES, Launch

RUN = "experiment=char_lm train.schedule.kind=wsd cluster.cpus=1 hydra.sweep.dir=out"
LENGTHS = (250, 500, 1000, 2000)


def result(launch: Launch) -> dict[str, Any]:
    if launch.driver.wait():
        raise RuntimeError(f"the run failed, with status {launch.driver.returncode}")
    return json.loads((launch.folder / "out/result.json").read_text())


def outcome(run: dict[str, Any]) -> object:
    """Its files, its curves of losses and its score."""
    folder = Path(run["steps"]["train"]["path"])
    series = json.loads((folder / "artifact.json").read_text())["series"]
    curves = {(n, k): v for n, point in series for k, v in point.items() if k.endswith("/loss")}
    files = [(folder / name).read_bytes() for name in FILES]
    return files, curves, run["metrics"]["validation/loss"]


def kill_while_shared(launch: Launch) -> None:
    """At update 500 of what the two longest share. The trial of 500 saves none there."""
    while launch.driver.poll() is None and not launch.checkpoints("update-000000500"):
        time.sleep(0.5)
    family = launch.driver.children(recursive=True)
    launch.driver.kill()
    launch.driver.wait()
    for orphan in psutil.wait_procs(family, timeout=3)[1]:
        with suppress(psutil.Error):
            orphan.kill()


def report(title: str, sweep: dict[str, Any], alone: list[object]) -> bool:
    same, updates = list(map(outcome, sweep["trials"])) == alone, sweep["updates"]
    verdict = "the same bits as alone" if same else "OTHER BITS"
    print(f"{title}: {updates['computed']} of {updates['asked']} updates, {verdict}", flush=True)
    return same


def main(text: str, *overrides: str) -> int:
    run = " ".join([RUN, f"data.path={Path(text).absolute()}", *overrides])
    grid = f"-m {run} train.steps={','.join(map(str, LENGTHS))}"
    with TemporaryDirectory() as scratch:

        def folder(name: object) -> Path:
            Path(scratch, str(name)).mkdir(exist_ok=True)
            return Path(scratch, str(name))

        calm = result(Launch(folder("calm"), grid))
        alone = [outcome(result(Launch(folder(n), f"{run} train.steps={n}"))) for n in LENGTHS]
        same = report("undisturbed", calm, alone)
        kill_while_shared(Launch(folder("rough"), grid))
        same &= report("after a kill", result(Launch(folder("rough"), grid)), alone)
    return 0 if same else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
