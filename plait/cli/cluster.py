"""`plait cluster`: make this machine a cluster's head, or one of its workers.

It runs until it gets SIGTERM, and then lets trainings save first. Other options go to `ray start`.
"""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from plait.services.node_start import ensure_token, join_head, start_head


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("plait cluster", description=__doc__)
    actions = parser.add_subparsers(dest="action", required=True)
    actions.add_parser("start", help="start the head")
    join = actions.add_parser("join", help="join a head as a worker")
    join.add_argument("address", metavar="HEAD:6379")
    args, for_ray = parser.parse_known_args(arguments)
    if args.action == "join":
        join_head(args.address, for_ray)
    if file := ensure_token():
        print(f"wrote a new token to {file}; every worker and every submitter needs a copy")
    start_head(for_ray)
