import os
import shutil
import subprocess
import sys

import pytest

from tests.cluster import ROOT

# The disk fills just before a checkpoint, or before the artifact,, and is then freed.
SCRIPT = """
import os, pathlib
from plait.pipelines.training.loop import Loop
from tests.launching import TINY, run_inline

run = [*TINY, "model.dropout=0.1", "checkpoint.every=2"]
expected = run_inline(*run).records["train"].files["model.safetensors"]
filler, update = pathlib.Path("disk/filler"), Loop._update
for full_at, room in ((4, 0), (6, 12_000), (10, 30_000)):
    def fill(loop, number, lr):
        loop.writer.wait()
        if number == full_at:
            free = os.statvfs("disk")
            filler.write_bytes(bytes(free.f_bavail * free.f_frsize - room))
        update(loop, number, lr)

    Loop._update = fill
    trial = run_inline(*run, "store=disk/store", may_fail=True)
    print(trial.result.steps["train"].state, *trial.errors)
    filler.unlink()
Loop._update = update
record = run_inline(*run, "store=disk/store").records["train"]
print("note:", *record.notes)
assert record.files["model.safetensors"] == expected
"""


def test_a_full_disk_is_a_clear_error_and_costs_one_interval(folder):
    (folder / "disk").mkdir()
    mounted = 'mount -t tmpfs -o size=2m none disk && exec "$@"'
    on_small_disk = ["unshare", "--mount", "sh", "-c", mounted, "sh"]
    if not shutil.which("unshare") or subprocess.run([*on_small_disk, "true"]).returncode:
        pytest.skip("cannot mount a small file system")
    done = subprocess.run(
        [*on_small_disk, sys.executable, "-c", SCRIPT],
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("failed steps.train (train.fit): No space left on device") == 3
    assert done.stdout.count("plait cache prune") == 3
    assert "update 8" in done.stdout.partition("note:")[2]
