"""A real Ray cluster on loopback: several nodes that can be killed, the Jobs API and token auth.

    with Cluster() as cluster:
        node = cluster.add_node(cpus=1)
        job = start_plait("submit", "--address", cluster.url, ..., env=cluster.env)
        cluster.kill(node)

Ray's own test cluster runs in a process apart, so that it leaves the test's process as it was, and
ends with it.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from plait.services.privacy import private_head
from tests.ports import free_port

ROOT = Path(__file__).parent.parent
_SETTINGS = ("PLAIT_HOME", "PLAIT_STORE", "MLFLOW_TRACKING_URI", "RAY_ADDRESS")


def kill_tree(pid):
    """SIGKILL to a process that the test started and all below it, as when a machine goes."""
    with suppress(psutil.NoSuchProcess):
        top = psutil.Process(pid)
        for process in [top, *top.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


@dataclass(frozen=True)
class Node:
    id: str
    pid: int
    """Its raylet, whose descendants are the node's workers."""


class Cluster:
    """`url` is the Jobs API, `address` is for RAY_ADDRESS, and a client of either needs `env`."""

    def __init__(self, cpus=2, env=None, python=sys.executable):
        """Starts the head, with `cpus` of its own. Every node has the variables in `env`."""
        # Ray's socket paths go in here, and must stay under about 100 characters.
        self.folder = Path(tempfile.mkdtemp(prefix="pl", dir="/tmp"))
        head = private_head(self.folder)
        self.env = {name: value for name, value in head.items() if name.startswith("RAY_")}
        inherited = {name: value for name, value in os.environ.items() if name not in _SETTINGS}
        own = {
            "RAY_TMPDIR": str(self.folder),
            "PYTHONPATH": str(ROOT),
            "PATH": f"{Path(python).parent}{os.pathsep}{os.environ['PATH']}",
        }
        with (self.folder / "host.log").open("w") as log:
            self._host = subprocess.Popen(
                [python, "-m", "tests.cluster"],
                env=inherited | head | own | (env or {}),
                cwd=self.folder,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                start_new_session=True,
            )
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        self.head = None
        self.head = self.add_node(
            cpus,
            include_dashboard=True,
            dashboard_host="127.0.0.1",
            dashboard_port=port,
            dashboard_agent_listen_port=free_port(),
            _system_config={"health_check_period_ms": 1000, "health_check_initial_delay_ms": 0},
        )

    def add_node(self, cpus=1, env=None, **options):
        """`options` are Ray's, such as `resources={"licence": 1}`."""
        if self.head:  # As on a machine of its own, it gets its own copy of a job's files.
            options["temp_dir"] = tempfile.mkdtemp(prefix="", dir=self.folder)
        answer = self._ask(env=env or {}, node={"num_cpus": cpus, **options})
        self.address = answer.pop("address")
        return Node(**answer)

    def kill(self, node):
        kill_tree(node.pid)

    def drain(self, node):
        """As Ray does when a node gets SIGTERM."""
        self._ask(drain=node.id)

    def promise(self, *node_types):
        """Report what nodes may come, each as its resources, just as Ray's autoscaler does."""
        self._ask(node_types=node_types)

    def close(self):
        kill_tree(self._host.pid)
        self._host.communicate()
        shutil.rmtree(self.folder, ignore_errors=True)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.close()

    def _ask(self, **request):
        print(json.dumps(request), file=self._host.stdin, flush=True)
        answer = self._host.stdout.readline()
        assert answer, (self.folder / "host.log").read_text()
        return json.loads(answer)


def _host():
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    from ray import cluster_utils
    from ray._raylet import GcsClient
    from ray.core.generated.autoscaler_pb2 import ClusterConfig, DrainNodeReason, NodeGroupConfig

    from plait.services.environment import environment

    cluster = cluster_utils.Cluster()
    for request in map(json.loads, sys.stdin):
        answer = {"address": cluster.address}
        if "node" in request:
            with environment(request["env"]):
                node = cluster.add_node(**request["node"])
            raylet = node.all_processes["raylet"][0].process
            answer = {"address": cluster.address, "id": node.node_id, "pid": raylet.pid}
        elif "drain" in request:
            reason = DrainNodeReason.DRAIN_NODE_REASON_PREEMPTION
            GcsClient(cluster.address).drain_node(request["drain"], reason, "a test", 0)
        else:
            groups = [NodeGroupConfig(resources=r, max_count=1) for r in request["node_types"]]
            config = ClusterConfig(node_group_configs=groups)
            GcsClient(cluster.address).report_cluster_config(config.SerializeToString())
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    _host()
