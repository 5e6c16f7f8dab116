"""Stops a training process at a chosen moment, so that a test can kill it just there.

`set_traps` writes a module for a manifest's `imports`, which arms them in Ray's workers. Each
trap springs once, and writes down who is in it.
"""

import json
import os
import sys
import time
from pathlib import Path

from plait.pipelines.checkpoints import contents
from plait.pipelines.training.loop import Loop


def set_traps(project, name, *traps):
    """Gives the override to launch with. A trap is (rank, update, "update" or "checkpoint")."""
    folder = project / "traps"
    folder.mkdir()
    (folder / "traps.json").write_text(json.dumps(traps))
    (project / f"{name}.py").write_text(f"{Path(__file__).read_text()}\narm({str(folder)!r})\n")
    return f"imports=[{name}]"


def caught(project, index):
    """The process in that trap, with its node, or None."""
    path = project / f"traps/{index}.json"
    return json.loads(path.read_text()) if path.exists() else None


def arm(folder):
    ray = sys.modules.get("ray")

    if not (
        ray and ray.is_initialized() and ray.get_runtime_context().worker.mode == ray.WORKER_MODE
    ):
        return
    update, write = Loop._update, contents.Contents.write

    def pass_by(*moment):
        for index, trap in enumerate(json.loads(Path(folder, "traps.json").read_text())):
            if trap == [*moment] and not (path := Path(folder, f"{index}.json")).exists():
                who = {"pid": os.getpid(), "node": ray.get_runtime_context().get_node_id()}
                path.with_suffix(".new").write_text(json.dumps(who))
                path.with_suffix(".new").rename(path)
                while not Path(folder, "released").exists():
                    time.sleep(0.1)
                time.sleep(2)  # A signal is handled when Ray next calls the worker's main thread.

    def trapped_update(self, number, lr):
        self.writer.wait()  # So that each trap finds the same checkpoints every time.
        pass_by(self.context.team.rank, number, "update")
        update(self, number, lr)

    def trapped_write(self, folder, group, **options):
        written = write(self, folder, group, **options)  # All but the marker.
        pass_by(group.rank, self.position.update, "checkpoint")
        return written

    Loop._update, contents.Contents.write = trapped_update, trapped_write
