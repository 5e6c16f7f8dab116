"""How long `plait edit` takes to check an edit: composing, compiling and costing."""

from __future__ import annotations

import contextlib
import gc
import statistics
import time

from benchmarks.timing import Bench
from plait.api.editing import Editing
from plait.services.editor.commands import Conditions


def editor(bench: Bench) -> None:
    gc.set_threshold(100_000)  # As the command does.
    print("\n### Checking an edit\n\n| Model | CPU seconds | Range |\n|---|---|---|")
    for name in ("gpt", "llama3_8b"):
        with contextlib.chdir(bench.folder):
            editing = Editing(name)
            text, times = editing.document.to_json()["text"], []
            for edit in range(bench.rounds + 1):  # The first opens it.
                start = time.process_time()
                changed = text.replace("\ncontext: ", f"\ncontext: {edit + 1} + 0 * $width + ")
                assert "totals" in editing.check(changed, Conditions())
                times.append(time.process_time() - start)
        _, *edits = times
        print(f"| {name} | {statistics.median(edits):.2f} | {min(edits):.2f} to {max(edits):.2f} |")
