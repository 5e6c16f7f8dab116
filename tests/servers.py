"""Real servers on loopback: SeaweedFS for S3, PostgreSQL, and MLflow's tracking server.

A test that needs one is skipped if its program is not on PATH. `.ci/run` installs them.
"""

import http.client
import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import urllib.request
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tests.cluster import kill_tree
from tests.launching import wait_for
from tests.ports import free_port


def program(name):
    debian = map(str, Path("/usr/lib/postgresql").glob("*/bin"))
    found = shutil.which(name, path=os.pathsep.join([os.environ["PATH"], *debian]))
    return found or pytest.skip(f"{name} is not installed")


class Server:
    def __init__(self, command, ready, folder, **options):
        self._command, self._ready, self._options = list(map(str, command)), ready, options
        self._folder, self._process = folder, None

    def start(self):
        if self._process:
            return
        log = self._folder / "server.log"
        with log.open("a") as out:
            self._process = subprocess.Popen(
                self._command, cwd=self._folder, stdout=out, stderr=out, **self._options
            )

        def answers():
            assert self._process.poll() is None, log.read_text()[-3000:]
            with suppress(OSError, subprocess.CalledProcessError):
                self._ready()
                return True

        wait_for(answers)

    def stop(self, gently=None):
        """By SIGKILL, unless `gently` is another signal."""
        if self._process:
            self._process.send_signal(gently) if gently else kill_tree(self._process.pid)
            self._process.wait()
            self._process = None

    @contextmanager
    def running(self, gently=None):
        try:
            self.start()
            yield self
        finally:
            self.stop(gently)


@contextmanager
def s3_server():
    """Gives the environment in which `s3://plait/...` is on this server, and on no other."""
    weed, s3fs = program("weed"), pytest.importorskip("s3fs")
    key, secret, port = secrets.token_hex(8), secrets.token_hex(16), free_port()
    env = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": key,
        "AWS_SECRET_ACCESS_KEY": secret,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    with tempfile.TemporaryDirectory(prefix="s3-", dir="/tmp") as name:
        folder, keys = Path(name), [{"accessKey": key, "secretKey": secret}]
        identity = {"name": "plait", "credentials": keys, "actions": ["Admin"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        command = [weed, "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"]
        command += ["-master.telemetry=false", "-master.volumeSizeLimitMB=64", "-volume.max=16"]
        command += ["-s3", "-s3.config=s3.json", f"-s3.port={port}", "-s3.port.iceberg=0"]
        command += [f"-{part}.localSocket={folder}/{part}.sock" for part in ("filer", "s3")]
        command += [f"-{part}.port={free_port()}" for part in ("master", "volume", "filer")]
        command += [f"-{p}.port.grpc={free_port()}" for p in ("master", "volume", "filer", "s3")]

        def ready():
            urllib.request.urlopen(f"{env['AWS_ENDPOINT_URL']}/healthz").close()
            fs = s3fs.S3FileSystem(key=key, secret=secret, endpoint_url=env["AWS_ENDPOINT_URL"])
            fs.makedirs("plait", exist_ok=True)
            fs.pipe_file("plait/ready", b"ready")

        with pytest.MonkeyPatch.context() as patch:
            for variable, value in env.items():
                patch.setenv(variable, value)
            s3fs.S3FileSystem.clear_instance_cache()  # An instance keeps its endpoint.
            with Server(command, ready, folder).running():
                yield env


@contextmanager
def postgres_server():
    """Its `uri` has a password."""
    binaries = Path(program("initdb")).resolve().parent
    pytest.importorskip("psycopg2")
    password, port = secrets.token_hex(12), free_port()
    user = {"user": "nobody"} if os.geteuid() == 0 else {}  # It refuses to run as root.
    with tempfile.TemporaryDirectory(prefix="postgres-", dir="/tmp") as name:
        folder = Path(name)
        if user:
            shutil.chown(folder, "nobody")
        (folder / "password").write_text(password)
        create = [binaries / "initdb", "data", "--username=mlflow", "--pwfile=password"]
        create += ["--auth=scram-sha-256", "--encoding=UTF8", "--locale=C", "--no-sync"]
        subprocess.run(create, cwd=folder, check=True, capture_output=True, **user)
        command = [binaries / "postgres", "-D", "data", "-h", "127.0.0.1", "-p", port, "-F"]
        probe = [binaries / "pg_isready", "--quiet", "--host=127.0.0.1", f"--port={port}"]
        server = Server(
            [*command, "-k", folder], lambda: subprocess.run(probe, check=True), folder, **user
        )
        server.uri = f"postgresql+psycopg2://mlflow:{password}@127.0.0.1:{port}/postgres"
        with server.running(gently=signal.SIGINT):
            yield server


@contextmanager
def mlflow_server(database):

    with tempfile.TemporaryDirectory(prefix="mlflow-") as name:
        uri = f"http://127.0.0.1:{(port := free_port())}"
        command = [sys.executable, "-m", "mlflow", "server", "--host=127.0.0.1", f"--port={port}"]
        command += ["--workers=1", f"--artifacts-destination={name}/artifacts"]
        env = {"MLFLOW_BACKEND_STORE_URI": database, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
        server = Server(
            command,
            lambda: urllib.request.urlopen(f"{uri}/health").close(),
            Path(name),
            env=os.environ | env,
        )
        server.uri, server.artifacts = uri, Path(name, "artifacts")
        with server.running():
            yield server


@contextmanager
def faulty_proxy(upstream):
    """Stands before a server at a URL. `fault(method, path)` may wait, or give a status to answer."""

    class Relay(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def relay(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, headers, data = proxy.fault(self.command, self.path), {}, b""
            if not status:
                server = http.client.HTTPConnection(upstream.removeprefix("http://"))
                server.request(self.command, self.path, body, dict(self.headers))
                reply = server.getresponse()
                status, headers, data = reply.status, reply.headers, reply.read()
                server.close()
            length = headers.get("Content-Length", 0) if self.command == "HEAD" else len(data)
            with suppress(OSError):  # The client has given up.
                self.send_response_only(status)
                for name, value in headers.items():
                    if name.lower() not in ("content-length", "transfer-encoding"):
                        self.send_header(name, value)
                self.send_header("Content-Length", length)
                self.end_headers()
                self.wfile.write(data)

        do_GET = do_HEAD = do_PUT = do_POST = do_PATCH = do_DELETE = relay
        disable_nagle_algorithm = True

    with ThreadingHTTPServer(("127.0.0.1", 0), Relay) as proxy:
        proxy.uri, proxy.fault = f"http://127.0.0.1:{proxy.server_port}", lambda method, path: None
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()


@contextmanager
def chromium_page(server, width=1500, height=900):
    """A page that can reach only that address."""
    from playwright.sync_api import sync_playwright

    quiet = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    quiet += ["--disable-background-networking", "--disable-component-update"]
    own = (f"{server}/", f"blob:{'/'.join(server.split('/')[:3])}/")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program("chromium"), args=quiet)
        context = browser.new_context(viewport={"width": width, "height": height})
        context.route(lambda url: not url.startswith(own), lambda route: route.abort())
        context.set_default_timeout(120_000)  # It only keeps a broken test from hanging.
        yield context.new_page()
        browser.close()
