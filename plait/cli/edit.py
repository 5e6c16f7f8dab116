"""`plait edit`: build and change a model on a canvas, and see its shapes and costs as you go."""

from __future__ import annotations

import argparse
import threading
from collections.abc import Sequence

from plait.api.editing import Editing
from plait.api.overrides import from_mapping
from plait.cli.browser import add_page_arguments, shown, until_stopped
from plait.cli.model_arguments import add_imports
from plait.services.editor.server import serving


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("plait edit", description=__doc__)
    add = parser.add_argument
    add("model", nargs="?", default="gpt", help="a template, YAML file, run, folder or hub model")
    add("overrides", nargs="*", help="as for `plait run`, such as data.path=book.txt")
    add_imports(parser)
    add_page_arguments(parser, port=0)
    args = parser.parse_intermixed_args(arguments)
    model, overrides = args.model, args.overrides
    if "=" in model:
        model, overrides = parser.get_default("model"), [model, *overrides]
    if args.imports:
        overrides += from_mapping({"imports": args.imports}, sweep=False)
    editing = Editing(model, overrides)
    with (
        until_stopped(),
        serving(editing.document, editing.check, args.port) as address,
        shown("The editor", address, browse=not args.no_browser),
    ):
        threading.Event().wait()
    return 0
