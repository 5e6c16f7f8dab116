"""`plait plan`: check a manifest, and show what a launch would do and cost."""

from __future__ import annotations

import argparse
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from plait.cli.display import aligned
from plait.errors import InputError
from plait.ops.costs.tree import CostTree
from plait.pipelines.planning.costing import wording
from plait.pipelines.planning.costing.duration import USUAL_MFU
from plait.pipelines.planning.costing.page import report_page
from plait.pipelines.planning.costing.presets import cost_packaged
from plait.pipelines.planning.costing.report import Report
from plait.pipelines.scheduling.preview import Preview
from plait.pipelines.training.rated_peaks import RATINGS
from plait.terminal import printable

if TYPE_CHECKING:
    from plait.api.composition import App

Row = Sequence[str]


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("plait plan", description=__doc__)
    add = parser.add_argument
    add("overrides", nargs="*", help="as for `plait run`")
    add("--multirun", "-m", action="store_true", help="check a sweep, and show what it shares")
    add("--config-dir", "-cd", help="another folder of config groups")
    add("--from", dest="origin", metavar="RUN", help="start from its manifest, or from such a file")
    add("--model", metavar="NAME", help="cost a preset, file, folder, run or hub model alone")
    add("--json", action="store_true", help="print everything, as JSON")
    add("--depth", type=int, default=3, help="levels of the model's tree to show (default: 3)")
    add("--lowering", action="store_true", help="show which composites run as native kernels")
    add("--html", metavar="FILE", type=Path, help="write the model as a self-contained page")
    add("--device", metavar="NAME", help=f"estimate the time on one of: {', '.join(RATINGS)}")
    add("--mfu", type=float, help=f"the share of its peak to assume (default: {USUAL_MFU})")
    args = parser.parse_intermixed_args(arguments)
    if args.multirun:
        return _sweep(args)
    preview = _preview(args).timed(args.device, args.mfu)
    if (args.html or args.lowering) and not preview.model:
        raise InputError("no step of this pipeline makes a model", hint="give one with --model")
    if args.html and preview.model:
        _write(args.html, report_page(preview.model, args.model or "model"))
    if args.json:
        print(json.dumps(preview.to_json(), indent=2))
        return 0
    blocks = [aligned(list(_steps(preview.steps)))] if preview.steps else []
    if preview.model:
        blocks += [_lowering(preview.model)] if args.lowering else _model(preview.model, args.depth)
    if preview.model and preview.duration:
        blocks += [_section(*wording.timing(preview.model, preview.duration))]
        blocks += [preview.duration.assumption()]
    print(printable("\n\n".join(blocks)))
    return 0


def _sweep(args: argparse.Namespace) -> int:
    from plait.api.planning import preview_grid
    from plait.cli.sweep_plan import sweep_plan

    for flag in ("model", "lowering", "html", "device", "mfu"):
        if getattr(args, flag):
            raise InputError("is for one trial", place=f"--{flag}", hint="leave out -m")
    preview = preview_grid(*_asked(args))
    text = (
        json.dumps(preview.to_json(), indent=2) if args.json else "\n\n".join(sweep_plan(preview))
    )
    print(printable(text))
    return 0


def _preview(args: argparse.Namespace) -> Preview:
    model, has_manifest = args.model, args.overrides or args.config_dir or args.origin
    if model and not has_manifest and (report := cost_packaged(model)):
        return Preview({}, report)
    from plait.api.planning import preview_manifest, preview_model

    app, overrides = _asked(args)
    return (
        preview_manifest(app, overrides) if model is None else preview_model(app, model, overrides)
    )


def _asked(args: argparse.Namespace) -> tuple[App, list[str]]:
    from plait.api.composition import App
    from plait.api.relaunch import adopt

    app = App(args.config_dir)
    overrides = app.as_overrides(args.overrides)
    if args.origin:
        adopt(app, args.origin, overrides)
    return app, overrides


def _write(path: Path, page: str) -> None:
    try:
        path.write_text(page, "utf-8")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}", place="--html") from None


def _steps(steps: Mapping[str, Mapping[str, Any]]) -> Iterator[Row]:
    yield "step", "op", "needs", "backend", "resources", "state"
    for name, step in steps.items():
        asked = {**step["resources"], **step["resources"].get("custom", {})}
        resources = " ".join(f"{key}={n:g}" for key, n in asked.items() if key != "custom")
        needs = ", ".join(dict.fromkeys(step["in"].values()))
        state = "cached" if step["cached"] else f"runs: {step['reason']}"
        yield name, step["op"], needs, step["backend"] or "", resources or "default", state


def _model(report: Report, depth: int) -> Iterator[str]:
    yield wording.conditions(report)
    header = ("node", "op", "output", *wording.COLUMNS)
    yield aligned([header, *_tree(report.tree, depth)], numbers=len(wording.COLUMNS))
    for heading, figures in wording.sections(report).items():
        yield _section(heading, figures)
    yield from wording.caveats(report)


def _section(heading: str, figures: Mapping[str, str]) -> str:
    return f"{heading}\n{aligned([(f'  {key}', n) for key, n in figures.items()], numbers=1)}"


def _tree(part: CostTree, depth: int, indent: str = "") -> Iterator[Row]:
    output = " ".join([*part.outputs[:1], *["..."] * (len(part.outputs) > 1)])
    yield indent + wording.title_of(part), part.op, output, *wording.figures_of(part)
    for child in part.children if depth > 0 else ():
        yield from _tree(child, depth - 1, f"{indent}  ")


def _lowering(report: Report) -> str:
    rows = [(x.op, x.runs, f"{x.count:,}", x.first, x.why) for x in report.lowering]
    header = ("op", "runs as", "calls", "first at", "why")
    return f"{wording.conditions(report)}\n\n{aligned([header, *rows])}"
