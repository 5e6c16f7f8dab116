"""OpenMP's idle team comes while other programs take the cores, and goes afterwards."""

import os
import subprocess
import sys

SCRIPT = """
import os, time, torch
from plait.backends.torch import spinning

x, cores_taken = torch.randn(300_000), 0
calm, count = x.sum(), len(os.listdir("/proc/self/task"))
spinning._SECONDS_BETWEEN_LOOKS = 0.01
spinning._seconds_used_by_others = lambda cpus: cores_taken * time.monotonic()
spinning.stop_spinning_when_busy(2)
cores_taken = cpus = len(os.sched_getaffinity(0))
while len(os.listdir("/proc/self/task")) < count + 2 + cpus:
    time.sleep(0.01)
assert x.sum() == calm and torch.get_num_threads() == 2
cores_taken = 0
while len(os.listdir("/proc/self/task")) > count + 1:
    time.sleep(0.01)
"""


def test_the_team_comes_and_goes_and_changes_no_result():
    env = {name: value for name, value in os.environ.items() if name != "OMP_WAIT_POLICY"}
    subprocess.run(
        [sys.executable, "-c", SCRIPT], env=env | {"OMP_NUM_THREADS": "2"}, check=True, timeout=120
    )
