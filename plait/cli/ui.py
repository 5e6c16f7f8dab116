"""`plait ui`: MLflow's dashboard on this project's runs."""

from __future__ import annotations

import argparse
import signal
import sys
import webbrowser
from collections.abc import Sequence
from contextlib import suppress

from plait.services.tracking.client import is_server, tracking_uri
from plait.services.tracking.dashboard import HOST, landing_page, serving


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("plait ui", description=__doc__)
    parser.add_argument("--port", type=int, default=5000, choices=range(1, 65536), metavar="PORT")
    parser.add_argument("--no-browser", action="store_true", help="only print the address")
    args = parser.parse_args(arguments)
    if is_server(uri := tracking_uri()):
        print("Runs go to the server that MLFLOW_TRACKING_URI names; open that address.")
        return 0
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    print("Starting MLflow ...", flush=True)
    with suppress(KeyboardInterrupt), serving(uri, args.port) as server:
        address = f"http://{HOST}:{args.port}{landing_page(uri)}"
        print(f"MLflow is at {address} (Ctrl-C stops it)", flush=True)
        if sys.stdout.isatty() and not args.no_browser:
            webbrowser.open(address)
        return server.wait()
    return 0
