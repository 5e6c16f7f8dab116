"""Passes requests on to MLflow, which asks for no login, and so listens only on a Unix socket."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from aiohttp import ClientError, ClientSession, ClientTimeout, UnixConnector, web

from plait.services.loopback import NO_REFERRER

_PER_CONNECTION = ("connection", "keep-alive", "transfer-encoding", "upgrade", "expect")


async def forward(upstream: Path, request: web.BaseRequest, path: str) -> web.StreamResponse:
    async with ClientSession(
        connector=UnixConnector(str(upstream), force_close=True),
        timeout=ClientTimeout(),
        auto_decompress=False,
        skip_auto_headers=("Accept-Encoding", "Content-Type"),
    ) as session:
        try:
            reply = await session.request(
                request.method,
                request.url.with_path(f"/{path}", encoded=True, keep_query=True),
                headers=_end_to_end(request.headers),
                data=request.content if request.body_exists else None,
                allow_redirects=False,
            )
        except ClientError:
            raise web.HTTPBadGateway(text="MLflow's server does not answer.") from None
        async with reply:
            response = web.StreamResponse(status=reply.status, headers=_end_to_end(reply.headers))
            response.headers.update(NO_REFERRER)
            await response.prepare(request)
            async for block in reply.content.iter_any():
                await response.write(block)
    return response


def _end_to_end(headers: Mapping[str, str]) -> list[tuple[str, str]]:
    return [(name, value) for name, value in headers.items() if name.lower() not in _PER_CONNECTION]
