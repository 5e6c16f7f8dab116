"""The real command with a private Ray: what it prints, whom it contacts, and what it leaves."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import uuid
from contextlib import suppress

import psutil
import pytest

from tests.conftest import ROOT
from tests.launching import TINY, states, wait_for


@pytest.fixture
def proxy():
    """Records any request that would have left the machine."""
    requests = []
    with socket.create_server(("127.0.0.1", 0)) as server:

        def record():
            with suppress(OSError):
                while True:
                    with server.accept()[0] as connection:
                        requests.append(connection.recv(200))

        threading.Thread(target=record, daemon=True).start()
        yield f"http://127.0.0.1:{server.getsockname()[1]}", requests


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE


class Marked:
    """Finds every process that a launch has started, orphans included, by a variable."""

    def __init__(self):
        self.env = {"PLAIT_TEST_MARK": uuid.uuid4().hex}
        self._seen = set()

    def processes(self):
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if self.env.items() <= process.environ().items():
                    # Ray's workers and agents overwrite their variables with their titles.
                    self._seen |= {process, *process.children(recursive=True)}
        return [process for process in self._seen if is_alive(process)]

    def addresses(self):
        found = set()
        for process in self.processes():
            with suppress(psutil.Error):
                found |= {
                    end.ip for c in process.net_connections() for end in (c.laddr, c.raddr) if end
                }
        return found


def last_result(folder):
    return json.loads(max(folder.glob("outputs/*/*/result.json")).read_text())


def test_a_run_is_quiet_private_and_tidy_and_its_rerun_starts_no_ray(
    folder, start_plait, proxy, monkeypatch
):
    # The product must set the switches itself, and MLflow is silent anyway if it sees a test.
    for name in list(os.environ):
        if name.startswith(("RAY_", "MLFLOW_", "HF_", "PYTEST_")) or name.upper() in (
            "CI",
            "NO_PROXY",
        ):
            monkeypatch.delenv(name)
    address, requests = proxy
    (home := folder / "home").mkdir()
    marked = Marked()
    env = {**marked.env, "HOME": str(home), "no_proxy": "127.0.0.1,localhost"}
    env |= dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"), address)

    process = start_plait("run", *TINY, env=env)
    addresses = set()
    while process.poll() is None:
        addresses |= marked.addresses()
        with suppress(Exception):
            process.wait(0.5)
    out, err = process.communicate()
    assert (process.returncode, err) == (0, "")
    assert all(line.startswith(("[", "view it  ")) for line in out.split("\n\n")[0].splitlines())
    assert "tokens/s" in out
    assert "validation/perplexity" in out
    assert "plait ui" in out
    assert addresses
    assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert not marked.processes()
    assert not list(home.iterdir())

    process = start_plait("run", *TINY, env={**env, "PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.split("|")[-1].strip() for line in process.communicate()[1].splitlines()}
    assert set(states(last_result(folder)).values()) == {"cached"}
    assert "mlflow" in imported
    assert not imported & {"ray", "torch"}
    assert requests == []


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
@pytest.mark.long
def test_an_interrupted_sweep_is_killed_and_leaves_nothing(
    project, start_plait, mlflow, number, status
):
    marked = Marked()
    endless = ["train.steps=1000000", "train.log_every=20", "train.eval_every=null"]
    endless += ["checkpoint.every=0", "cluster.cpus=2"]
    process = start_plait("run", "-m", *TINY, *endless, "optimizer.lr=1e-3,2e-3", env=marked.env)
    experiment = wait_for(lambda: mlflow.get_experiment_by_name("plait")).experiment_id
    training = set()
    while len(training) < 2:
        if "tokens/s" in (line := next(process.stdout)):
            training.add(line.partition(":")[0])
    wait_for(lambda: len(mlflow.search_runs([experiment])) == 3)
    assert {run.info.status for run in mlflow.search_runs([experiment])} == {"RUNNING"}

    os.killpg(process.pid, number)
    out, err = process.communicate()
    assert (process.returncode, err.splitlines()[1:]) == (status, ["interrupted"])
    assert out.count("saved update") == 2
    assert len(list(project.glob(".plait/store/checkpoints/*/update-*"))) == 2
    assert [run.info.status for run in mlflow.search_runs([experiment])] == ["KILLED"] * 3
    assert (
        json.loads(next(project.glob("outputs/*/*/0/result.json")).read_text())["status"]
        == "killed"
    )
    assert not marked.processes()


IMPORTED_RAY_FIRST = """
import logging, os, signal, time, ray
from plait.pipelines.planning.manifest import Cluster
from plait.services.cluster import connected

def settings():
    outward = ray._private.ray_constants.ENABLE_RAY_CLUSTER
    token = ray._raylet.AuthenticationTokenLoader.instance().has_token(ignore_auth_mode=True)
    level = logging.getLogger("ray").level
    return dict(os.environ), signal.getsignal(signal.SIGTERM), level, outward, token

before = settings()
with connected(Cluster(cpus=1)):
    pass
assert settings() == before
with connected(Cluster(cpus=1)):
    home = ray.get(ray.remote(os.getenv).remote("HOME"))
    busy = ray.remote(lambda: time.sleep(600)).remote()
    print(home, flush=True)
    ray.get(busy)
"""


def status_line(port):
    with socket.create_connection(("127.0.0.1", port), 60) as connection:
        connection.sendall(b"GET /metrics HTTP/1.0\r\n\r\n")
        with suppress(ConnectionError):
            return connection.recv(12)


@pytest.mark.slow
@pytest.mark.long
def test_a_private_ray_restores_settings_keeps_to_itself_and_dies_with_its_driver(tmp_path, proxy):
    address, requests = proxy
    marked = Marked()
    env = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    env |= {**marked.env, "HOME": str(tmp_path), "PYTHONPATH": str(ROOT), "no_proxy": "127.0.0.1"}
    env |= dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"), address)
    command = [sys.executable, "-c", IMPORTED_RAY_FIRST]
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as driver:
        try:
            head_home = driver.stdout.readline().strip()
            assert head_home.startswith("/tmp/plait-")
            assert marked.addresses() <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
            sockets = [c for process in marked.processes() for c in process.net_connections()]
            answers = {status_line(c.laddr.port) for c in sockets if c.status == "LISTEN"}
            assert b"HTTP/1.0 401" in answers and b"HTTP/1.0 200" not in answers
        finally:
            driver.kill()
    wait_for(lambda: not marked.processes())
    shutil.rmtree(head_home)
    assert requests == [] and not list(tmp_path.iterdir())
