"""`plait ui`: MLflow's dashboard on this project's runs."""

from __future__ import annotations

import argparse
import html
import signal
import sys
import webbrowser
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from plait.services.runs import RunFinder
from plait.services.tracking.client import dashboard_url, is_server, tracking_uri
from plait.services.tracking.dashboard import landing_page, serving


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("plait ui", description=__doc__)
    parser.add_argument("run", nargs="?", help="open on this run: its id, name or `last`")
    parser.add_argument("--port", type=int, default=5000, choices=range(1, 65536), metavar="PORT")
    parser.add_argument("--no-browser", action="store_true", help="only print the address")
    args = parser.parse_args(arguments)
    uri, run = tracking_uri(), args.run and RunFinder().run_id(args.run)
    if is_server(uri):
        print(f"MLflow is at {dashboard_url(uri) or uri}{landing_page(uri, run)}")
        return 0
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    print("Starting MLflow ...", flush=True)
    with suppress(KeyboardInterrupt), serving(uri, args.port) as dashboard:
        address = dashboard.address + landing_page(uri, run)
        print(f"MLflow is at {address} (Ctrl-C stops it)", flush=True)
        if sys.stdout.isatty() and not args.no_browser:
            _open(address, dashboard.folder)
        return dashboard.process.wait()
    return 0


def _open(address: str, folder: Path) -> None:
    """By way of a file, since any user could read the token on the browser's command line."""
    page = folder / "open.html"
    page.write_text(f'<meta http-equiv="refresh" content="0; url={html.escape(address)}">')
    webbrowser.open(page.as_uri())
