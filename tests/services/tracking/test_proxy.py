"""The dashboard's proxy, in front of a server that only echoes."""

import json
import socket
import tempfile
import threading
from contextlib import contextmanager
from functools import partial
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import UnixStreamServer

import pytest

from plait.cli.browser import shown
from plait.errors import InputError
from plait.services.loopback import guarded
from plait.services.tracking.dashboard import serving
from plait.services.tracking.proxy import forward


@contextmanager
def echoing(path, seen):
    class Echo(BaseHTTPRequestHandler):
        def do_POST(self):
            seen.append(self.path)
            body = self.rfile.read(int(self.headers["Content-Length"] or 0))
            self.send_response(201)
            self.end_headers()
            self.wfile.write(json.dumps([self.path, len(body)]).encode())

        do_GET = do_POST

        def log_message(self, *words):
            pass

    with UnixStreamServer(str(path), Echo) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield
        finally:
            server.shutdown()


@pytest.fixture
def ask():
    def request(method, path, body=None, **headers):
        connection = HTTPConnection("127.0.0.1", request.port)
        connection.request(method, path, body, headers)
        with connection.getresponse() as reply:
            return reply.status, reply.read(), reply.headers

    request.seen = []
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        listener, upstream = socket.create_server(("127.0.0.1", 0)), Path(folder, "echo")
        request.port = listener.getsockname()[1]
        with (
            listener,
            echoing(upstream, request.seen),
            guarded(listener, partial(forward, upstream)) as address,
        ):
            request.token = address.rpartition("/")[2]
            yield request


def test_a_request_with_the_token_passes_as_it_is(ask):
    path, own = "/api/a%2Fb%20c?path=x%2By&n=1", f"http://127.0.0.1:{ask.port}"
    status, body, headers = ask("POST", f"/{ask.token}{path}", b"x" * 3_000_000, Origin=own)
    assert (status, json.loads(body)) == (201, [path, 3_000_000])
    assert headers["Referrer-Policy"] == "same-origin" and "Set-Cookie" not in headers
    assert ask("GET", f"/{ask.token}")[2]["Location"] == f"/{ask.token}/"


def test_no_other_request_reaches_the_server(ask):
    for path in (
        "/",
        "/health",
        "/api/x",
        f"/{ask.token[:-1]}/",
        f"/x/{ask.token}/",
        "/%C3%A9/",
        "//",
    ):
        status, body, _ = ask("GET", path)
        assert status == 403 and ask.token.encode() not in body
    for origin in (f"http://127.0.0.1:{ask.port + 1}", f"http://localhost:{ask.port}", "null"):
        assert ask("POST", f"/{ask.token}/api/x", Origin=origin)[0] == 403
    assert ask.seen == []


def test_a_port_that_is_taken_is_refused(ask):
    with pytest.raises(InputError, match="is in use"), serving("sqlite://", ask.port):
        pass


def test_the_browser_is_not_given_the_token_on_its_command_line(capsys, monkeypatch):
    monkeypatch.setattr("webbrowser.open", (opened := []).append)
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    with shown("MLflow", "http://127.0.0.1:1/secret/#/experiments", browse=True):
        (page,) = opened
        assert "secret" not in page
        assert "url=http://127.0.0.1:1/secret/#/" in Path(page.removeprefix("file://")).read_text()
