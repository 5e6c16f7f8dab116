"""`plait ui`: MLflow's dashboard on this project's runs."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from plait.cli.browser import add_page_arguments, shown, until_stopped
from plait.services.runs import RunFinder
from plait.services.tracking.client import dashboard_url, is_server, tracking_uri
from plait.services.tracking.dashboard import landing_page, serving


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("plait ui", description=__doc__)
    parser.add_argument("run", nargs="?", help="open on this run: its id, name or `last`")
    add_page_arguments(parser, port=5000)
    args = parser.parse_args(arguments)
    uri, run = tracking_uri(), args.run and RunFinder().run_id(args.run)
    if is_server(uri):
        print(f"MLflow is at {dashboard_url(uri) or uri}{landing_page(uri, run)}")
        return 0
    print("Starting MLflow ...", flush=True)
    with (
        until_stopped(),
        serving(uri, args.port) as dashboard,
        shown("MLflow", dashboard.address + landing_page(uri, run), browse=not args.no_browser),
    ):
        return dashboard.process.wait()
    return 0
