"""What the commands that serve a page have in common."""

from __future__ import annotations

import argparse
import html
import signal
import sys
import webbrowser
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory


def add_page_arguments(parser: argparse.ArgumentParser, port: int) -> None:
    parser.add_argument("--port", type=int, default=port, choices=range(65536), metavar="PORT")
    parser.add_argument("--no-browser", action="store_true", help="only print the address")


@contextmanager
def until_stopped() -> Iterator[None]:
    """Ctrl-C, SIGTERM or the terminal's closing ends the block, and is no error."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        yield


@contextmanager
def shown(title: str, address: str, *, browse: bool) -> Iterator[None]:
    print(f"{title} is at {address} (Ctrl-C stops it)", flush=True)
    with TemporaryDirectory(prefix="plait-page-") as folder:
        if browse and sys.stdout.isatty():
            # By way of a file, since any user could read the token on the browser's command line.
            page = Path(folder, "open.html")
            page.write_text(f'<meta http-equiv="refresh" content="0; url={html.escape(address)}">')
            webbrowser.open(page.as_uri())
        yield
