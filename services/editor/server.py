"""The editor's few routes. The page makes every edit itself, as a change to the file's text."""

from __future__ import annotations

import json
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib.resources import files
from typing import Any, TypeAlias

from aiohttp import web

from plait.errors import PlaitError
from plait.ops.reference import describe
from plait.ops.registry import Op, all_ops
from plait.ops.schema import Config, validate
from plait.services.editor.commands import Conditions
from plait.services.editor.document import ChangedOnDisk, Document
from plait.services.loopback import NO_REFERRER, guarded, listen

Check: TypeAlias = Callable[[str, Conditions], dict[str, Any]]

_STATIC = {
    "": ("index.html", "text/html"),
    "editor.js": ("editor.js", "text/javascript"),
    "editor.css": ("editor.css", "text/css"),
    "licences.txt": ("licences.txt", "text/plain"),
}
_HEADERS = {
    **NO_REFERRER,
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'",
}


class _Draft(Config):
    """A text to check."""

    text: str
    conditions: Conditions = Conditions()


class _Save(Config):
    """A text to save, and the revision of the file that it was made from."""

    text: str
    revision: str
    name: str | None = None
    """To save it as `./conf/model/NAME.yaml`."""


@contextmanager
def serving(document: Document, check: Check, port: int) -> Iterator[str]:
    """Gives the page's address."""

    def call(route: tuple[str, str], body: object) -> object:
        match route:
            case "GET", "api/ops":
                return [
                    _op(declared) for declared in all_ops().values() if declared.kind == "tensor"
                ]
            case "GET", "api/document":
                return document.to_json()
            case "POST", "api/check":
                draft = validate(_Draft, body)
                return check(draft.text, draft.conditions)
            case "POST", "api/save":
                save = validate(_Save, body)
                document.save(save.text, save.revision, save.name)
                return document.to_json()
        raise web.HTTPNotFound

    async def answer(request: web.BaseRequest, path: str) -> web.Response:
        if path in _STATIC:
            name, kind = _STATIC[path]
            content = (files(__package__) / "static" / name).read_bytes()
            return web.Response(body=content, content_type=kind, charset="utf-8", headers=_HEADERS)
        body = await request.read()
        try:
            status, reply = 200, call((request.method, path), json.loads(body or "{}"))
        except (PlaitError, OSError, json.JSONDecodeError, UnicodeError) as error:
            status, reply = 409 if isinstance(error, ChangedOnDisk) else 400, {"error": str(error)}
        except web.HTTPException:
            raise
        except Exception:
            traceback.print_exc()
            status, reply = 500, {"error": "Plait failed on this; its terminal says where"}
        return web.json_response(reply, status=status, headers=_HEADERS)

    with listen(port) as listener, guarded(listener, answer) as address:
        yield f"{address}/"


def _op(declared: Op[..., Any]) -> dict[str, Any]:
    entry = describe(declared)
    # As text, since JSON has no infinity.
    config = (replace(key, default=json.dumps(key.default)) for key in entry.config)
    return {
        "id": entry.op,
        "aliases": entry.aliases,
        "summary": entry.summary,
        "doc": entry.doc,
        "formula": entry.formula,
        "own": not entry.family.startswith("plait."),
        "inputs": [
            {
                "name": key.name,
                "required": key.required,
                "many": given.kind == given.VAR_POSITIONAL,
                "byName": given.kind == given.KEYWORD_ONLY,
            }
            for key, given in zip(entry.inputs, declared.inputs, strict=True)
        ],
        "config": list(map(vars, config)),
    }
