"""`plait plan`: check a manifest, and show what a launch would do."""

from __future__ import annotations

import argparse
import json
from collections.abc import Sequence

from plait.api import plan


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("plait plan", description=__doc__)
    parser.add_argument("overrides", nargs="*", help="as for `plait run`")
    parser.add_argument("--config-dir", "-cd", help="another folder of config groups")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_intermixed_args(arguments)
    report = plan(args.overrides, config_dir=args.config_dir)
    if args.json:
        print(json.dumps(report, indent=2))
        return 0
    for name, step in report["steps"].items():
        print(f"{name:<12}{step['op']:<20}{step['reason'] or 'cached'}")
    if report["model"]:
        print(f"parameters: {report['model']['parameters']}")
    return 0
