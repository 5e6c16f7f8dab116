"""The deployment files, as the programs that will read them do. No container is started."""

import json
import re
import shlex
import shutil
import subprocess

import pytest
import yaml

from plait.api.composition import App
from plait.pipelines.planning.versions import version_of
from tests.cluster import ROOT
from tests.servers import program

DEPLOY = ROOT / "deploy"


def compose(env_file):
    command = [program("docker-compose"), f"--file={DEPLOY}/compose.yaml", f"--env-file={env_file}"]
    command += ["--profile=gpu", "config", "--format=json"]
    return subprocess.run(command, env={}, capture_output=True, text=True)


@pytest.fixture(scope="module")
def credentials(tmp_path_factory):
    subprocess.run(
        [DEPLOY / "make-env", file := tmp_path_factory.mktemp("made") / "env"], check=True
    )
    return file.read_text().splitlines()


@pytest.fixture(scope="module")
def services(credentials, tmp_path_factory):
    (file := tmp_path_factory.mktemp("compose") / "env").write_text("\n".join(credentials))
    done = compose(file)
    assert done.returncode == 0 and not done.stderr, done.stderr
    return json.loads(done.stdout)["services"]


def test_credentials_are_written_privately_and_only_once(tmp_path):
    script, file = shutil.copy(DEPLOY / "make-env", tmp_path), tmp_path / ".env"
    assert subprocess.check_output([script], umask=0) == b""
    written = file.read_text()
    assert file.stat().st_mode & 0o777 == 0o600 and "RAY_AUTH_TOKEN=" in written
    assert subprocess.run([script]).returncode == 2 and file.read_text() == written


def test_no_credential_has_a_default(credentials, tmp_path):
    for line in credentials:
        (tmp_path / "env").write_text("\n".join(set(credentials) - {line}))
        refused = compose(tmp_path / "env")
        assert refused.returncode and line.partition("=")[0] in refused.stderr


def test_ports_are_published_to_loopback_alone(services):
    ports = [port for service in services.values() for port in service.get("ports", ())]
    assert [port["host_ip"] for port in ports] == ["127.0.0.1"] * 3


def test_ray_accepts_the_options_that_it_is_started_with(services):
    from ray.scripts.scripts import start

    for name in ("head", "worker", "gpu-worker"):
        options = start.make_context("start", services[name]["command"][2:]).params
        assert options["block"] and options["head"] == (name == "head")
        assert services[name]["environment"]["RAY_AUTH_MODE"] == "token"


@pytest.mark.parametrize("name", ["cluster", "job"])
def test_rays_autoscaler_finds_each_kind_of_node(name):
    from ray.autoscaler._private.kuberay import autoscaling_config

    resource = yaml.safe_load((DEPLOY / "kuberay" / f"{name}.yaml").read_text())
    spec = resource["spec"].get("rayClusterSpec", resource["spec"])
    cluster = {"metadata": {"name": name, "namespace": "default"}, "spec": spec}
    types = autoscaling_config._derive_autoscaling_config_from_ray_cr(cluster)
    has = {group: node["resources"] for group, node in types["available_node_types"].items()}
    assert (has["cpu"]["CPU"], has["gpu"]["GPU"], has["tpu"]["TPU"]) == (4, 1, 1)
    draining = int(re.search(r"DRAIN_TIMEOUT_S=(\d+)", (DEPLOY / "Dockerfile").read_text())[1])
    for group in spec["workerGroupSpecs"]:
        assert group["template"]["spec"]["terminationGracePeriodSeconds"] > draining > 600
    assert spec["authOptions"] == {"mode": "token"} and spec["rayVersion"] == version_of("ray")
    if entrypoint := resource["spec"].get("entrypoint"):
        assert App().compose(shlex.split(entrypoint)[2:]).values["steps"]
