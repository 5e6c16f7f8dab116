"""Serves pages on loopback to the user's own browser, and to nobody else on the machine.

The token is the first part of every path, so pages must use relative addresses. A cookie would not
do: browsers send it to every port of a host, and so to other users' servers.
"""

from __future__ import annotations

import asyncio
import errno
import logging
import secrets
import socket
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import TypeAlias

from aiohttp import web

from plait.errors import InputError

HOST = "127.0.0.1"
NO_REFERRER = {"Referrer-Policy": "same-origin"}
"""A link must not carry the token."""

Answer: TypeAlias = Callable[[web.BaseRequest, str], Awaitable[web.StreamResponse]]
"""Takes a request, and its path after the token."""


def listen(port: int) -> socket.socket:
    try:
        return socket.create_server((HOST, port))
    except OSError as error:
        cause = "is in use" if error.errno == errno.EADDRINUSE else "may not be used"
        raise InputError(f"port {port} {cause}", hint="choose another with --port") from None


@contextmanager
def guarded(listener: socket.socket, answer: Answer) -> Iterator[str]:
    """Answer from another thread, for the length of the block. It gives the secret address."""
    token = secrets.token_hex(24)

    async def admit(request: web.BaseRequest) -> web.StreamResponse:
        given, slash, path = request.rel_url.raw_path.removeprefix("/").partition("/")
        if not (given.isascii() and secrets.compare_digest(given, token)):
            raise web.HTTPForbidden(text="Open the whole address that Plait printed.")
        own = f"http://{request.host}"
        if request.headers.get("Origin", own) != own:
            raise web.HTTPForbidden(text="Only this server's own pages may call it.")
        if not slash:
            raise web.HTTPFound(f"/{token}/")
        return await answer(request, path)

    async def serve() -> None:
        # aiohttp would log a line for each malformed request, which any user can send.
        quiet = logging.Logger(__name__, logging.CRITICAL)
        server = web.Server(admit, access_log=None, logger=quiet)
        runner = web.ServerRunner(server, shutdown_timeout=1)
        await runner.setup()
        await web.SockSite(runner, listener).start()
        await closing.wait()
        await runner.cleanup()

    address = f"http://{HOST}:{listener.getsockname()[1]}/{token}"
    loop, closing = asyncio.new_event_loop(), asyncio.Event()
    thread = threading.Thread(target=loop.run_until_complete, args=(serve(),), daemon=True)
    thread.start()
    try:
        yield address
    finally:
        loop.call_soon_threadsafe(closing.set)
        thread.join()
        loop.close()
