"""Reaching Ray: where its token may be sent, and a private one that does not start."""

import os
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from plait.cli import main
from plait.errors import PlaitError
from plait.pipelines.planning.manifest import Cluster
from plait.services import cluster
from plait.services.jobs.variables import Variables
from tests.launching import TINY
from tests.ports import free_port


@pytest.fixture
def proxied(folder, monkeypatch):
    """What a proxy on loopback was asked for. It passes nothing on, and no name can be looked up."""
    asked = []

    class Refuse(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append((self.path, self.headers["Authorization"]))
            self.send_error(502)

    def only_loopback(host, *rest, lookup=socket.getaddrinfo, **options):
        assert host == "127.0.0.1"
        return lookup(host, *rest, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    monkeypatch.setenv("RAY_AUTH_TOKEN", "made-up-token")
    with HTTPServer(("127.0.0.1", 0), Refuse) as proxy:
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.server_port}")
        threading.Thread(target=proxy.serve_forever, args=(0.01,)).start()
        yield asked
        proxy.shutdown()


@pytest.mark.parametrize(
    "address",
    [
        "head.invalid:8265",
        "http://127.0.0.1.invalid",
        "http://localhost@head.invalid",
        "http://head.invalid\\@127.0.0.1",
        "http://head.invalid/@127.0.0.1",
    ],
)
def test_the_token_does_not_leave_this_machine_unencrypted(proxied, capsys, address):
    assert main(["jobs", f"--address={address}"]) == 2
    assert "add --allow-http" in capsys.readouterr().err and proxied == []


def test_nor_do_a_jobs_variables(proxied, capsys, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_MODE", "disabled")
    assert main(["submit", *TINY, "--address=head.invalid", "--env=LOGIN=made-up"]) == 2
    assert "your credentials would go to" in capsys.readouterr().err and proxied == []


def test_unless_the_user_allows_it(proxied):
    main(["jobs", "--address=head.invalid", "--allow-http"])
    assert proxied == [("http://head.invalid/api/version", "Bearer made-up-token")]


def test_a_request_for_loopback_does_not_go_by_way_of_a_proxy(proxied, capsys):
    assert main(["jobs", f"--address=127.0.0.1:{free_port()}"]) == 2
    assert "no Ray Jobs API answers" in capsys.readouterr().err and proxied == []


def test_the_job_list_shows_only_variables_that_a_process_needs_as_it_starts():
    given = {"OMP_NUM_THREADS": "2", "RAY_AUTH_TOKEN": "made-up-token", "LOGIN": "made-up-login"}
    shown, texts = Variables.of(given).sealed()
    assert shown["OMP_NUM_THREADS"] == "2" and "made-up" not in str([shown, texts])


def test_a_private_ray_that_times_out_is_an_error_with_a_way_out(monkeypatch):
    def time_out(**options):
        folders.append(os.path.dirname(options["_temp_dir"]))
        raise Exception("The current node timed out during startup.")

    folders = []
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setattr("ray.init", time_out)
    failure = pytest.raises(PlaitError, match=r"(?s)did not start: .* timed out.*cluster=none")
    with failure as caught, cluster.connected(Cluster()):
        pass
    assert caught.value.exit_status == 1 and not os.path.exists(*folders)
