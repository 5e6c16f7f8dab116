"""Kills a training at seeded random times, and checks that it ends at the undisturbed run's bits.

python -m benchmarks.kills [KILLS_FOR_EACH_LAYOUT [SEED]]
"""

from __future__ import annotations

import json
import os
import random
import signal
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

RUN = "experiment=char_lm data.path=text.txt model.layers=2 model.width=256 model.context=16"
RUN += " model.dropout=0.1 train.batch_size=4 train.eval_every=7 train.compile=false"
RUN += " checkpoint.every=5 cluster.retries=99 steps.bench=null tracking.log_model=false"
LAYOUTS = {"one worker": ("", 55), "two under fsdp": ("train.workers=2 train.strategy=fsdp", 35)}
"""Each with the updates that it is given for a kill, so that the last finds it still training."""
FILES = ("model.safetensors", "optimizer.safetensors", "best/model.safetensors", "checkpoint.json")


class Launch:
    """The real command, on a private Ray."""

    def __init__(self, folder: Path, overrides: str) -> None:
        command = [sys.executable, "-m", "plait", "run", "hydra.run.dir=out", *overrides.split()]
        variables = os.environ | {"PLAIT_HOME": str(folder / "home")}
        self.folder = folder
        self.driver = psutil.Popen(command, cwd=folder, env=variables, stdout=sys.stderr)

    def workers(self) -> list[psutil.Process]:
        found = []
        for process in self.driver.children(recursive=True):
            with suppress(psutil.Error):
                found.append(("".join(process.cmdline()).strip(), process))
        ranks = [process for title, process in found if title.startswith("ray::RayTrainWorker")]
        return ranks or [process for title, process in found if title.endswith(": train")]

    def checkpoints(self, pattern: str) -> set[Path]:
        return set(self.folder.glob(f"home/store/checkpoints/*/{pattern}"))

    def wait_until(self, condition: Callable[[], object]) -> None:
        while not condition():
            if self.driver.poll() is not None:
                raise RuntimeError(f"the run ended early, with status {self.driver.returncode}")
            time.sleep(0.005)

    def wait_for_a_checkpoint(self) -> None:
        before = self.checkpoints("update-*")
        self.wait_until(lambda: self.checkpoints("update-*") - before)

    def result(self) -> list[bytes]:
        if self.driver.wait():
            raise RuntimeError(f"the run failed, with status {self.driver.returncode}")
        steps = json.loads((self.folder / "out/result.json").read_text())["steps"]
        return [Path(steps["train"]["path"], name).read_bytes() for name in FILES]


def strike(launch: Launch, draw: random.Random) -> tuple[str, str, str]:
    """Once it is training again. Gives who was hit, by what, and when."""
    left_over = launch.checkpoints(".partial-*")
    launch.wait_for_a_checkpoint()  # It may be the one that a SIGTERM asked for.
    launch.wait_for_a_checkpoint()
    who, how = draw.choice(("driver", "worker")), draw.choice((signal.SIGKILL, signal.SIGTERM))
    family, target = launch.driver.children(recursive=True), launch.driver
    target = draw.choice(launch.workers()) if who == "worker" else target
    time.sleep(draw.uniform(0, 0.3))
    if draw.random() < 0.4:
        launch.wait_until(lambda: launch.checkpoints(".partial-*") - left_over)
    when = "while saving" if launch.checkpoints(".partial-*") - left_over else "between saves"
    target.send_signal(how)
    # A worker that is told to end saves and is given the step again, which takes a moment.
    psutil.wait_procs([target], timeout=60 if who == "driver" else 1)
    if who == "driver":
        for orphan in psutil.wait_procs(family, timeout=3)[1]:
            with suppress(psutil.Error):
                orphan.kill()
    return who, how.name, when


def main(kills: int = 15, seed: int = 0) -> int:
    draw, same = random.Random(seed), []
    text = " ".join(draw.choices(["the", "quick", "brown", "fox", "jumps", "over"], k=1500))
    for name, (layout, updates) in LAYOUTS.items():
        run, seen = f"{RUN} {layout} train.steps={kills * updates}", Counter[str]()
        with TemporaryDirectory() as calm, TemporaryDirectory() as rough:
            for folder in (calm, rough):
                Path(folder, "text.txt").write_text(text)
            expected = Launch(Path(calm), run).result()
            launch = Launch(Path(rough), run)
            for _ in range(kills):
                seen[", ".join(blow := strike(launch, draw))] += 1
                launch = Launch(Path(rough), run) if blow[0] == "driver" else launch
            same.append(launch.result() == expected)
        print(f"{name}: {'the same bits' if same[-1] else 'OTHER BITS'} after {kills} kills")
        print(
            *(f"  {count} x {blow}" for blow, count in sorted(seen.items())), sep="\n", flush=True
        )
    return 0 if all(same) else 1


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
