"""A run in a few words: a name that says what sets it apart, and a description of its result."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Sequence
from urllib.parse import quote

from plait.credentials import scrub
from plait.pipelines.metrics.evidence import is_bound, with_interval
from plait.pipelines.metrics.metric import all_metrics
from plait.pipelines.pages import figure
from plait.pipelines.planning.plan import Plan
from plait.pipelines.scheduling.sweep import Sweep
from plait.pipelines.scheduling.trial import Trial

_NAME_LENGTH, _VALUE_LENGTH, _ROWS = 200, 24, 12
PLUMBING = re.compile(
    r"(tracking|cluster|hydra|store|objective|search)\b|(name|experiment|cache|imports)$"
    r"|checkpoint\.(every|minutes|keep|milestones)|train\.(log_every|eval_every|check_memory)"
)
"""Keys that change how a run is carried out or filed, and not what it finds."""
_VAGUE = ("op", "name", "kind", "seed", "config", "base", "in", "context", "precision", "workers")


def run_name(plan: Plan, overrides: Sequence[str]) -> str:
    """As in `char_lm lr=0.003 seed=2`. The data comes last, since the dashboard shows it too."""
    origin = plan.manifest.tracking.relaunch_of
    words = [plan.name, *([f"from={origin[:8]}"] if origin else []), *_settings(overrides)]
    return " ".join(words)[:_NAME_LENGTH]


def trial_name(plan: Plan, varied: Sequence[str]) -> str:
    """As in `lr=0.003 seed=2 char_lm`. The dashboard's column shows only a name's beginning."""
    return " ".join([*_settings(varied), plan.name])[:_NAME_LENGTH]


def headline_metrics(metrics: Collection[str]) -> list[str]:
    """Those that score a split, without their intervals and details."""
    splits = [key.removesuffix("/count") for key in metrics if key.endswith("/count")]
    names = (f"{split}/{metric.name}" for split in splits for metric in all_metrics().values())
    return [name for name in dict.fromkeys(names) if name in metrics]


def _settings(overrides: Sequence[str]) -> list[str]:
    given = dict(override.lstrip("+").partition("=")[::2] for override in overrides)
    telling = {key: value for key, value in given.items() if not PLUMBING.match(key)}
    short, words = _shortened(telling), []
    for key in sorted(telling, key=lambda key: key.startswith("data.")):
        value = scrub(telling[key].strip("'\""), key.rpartition(".")[2])
        value = value.rstrip("/").rpartition("/")[2]
        value = value if len(value) <= _VALUE_LENGTH else f"…{value[1 - _VALUE_LENGTH :]}"
        words.append(f"{short[key]}={value}" if value else short[key])
    return words


def sweep_name(sweep: Sweep) -> str:
    """As in `char_lm sweep over lr, seed`."""
    search = sweep.plan.manifest.search
    varied = (o.lstrip("+").partition("=")[0] for trial in sweep.trials for o in trial.varied)
    keys = dict.fromkeys(search.space if search else varied)
    over = f" over {', '.join(_shortened(keys).values())}" if keys else ""
    return f"{sweep.plan.name} {'search' if search else 'sweep'}{over}"[:200]


def describe(trial: Trial) -> str:
    """In Markdown. Its first line is what the table of runs shows."""
    result, paragraphs = trial.result, []
    splits = [key.removesuffix("/count") for key in result.metrics if key.endswith("/count")]
    declared = dict.fromkeys(metric.name for metric in all_metrics().values())
    headlines = sorted(declared, key=lambda name: name == "loss")
    for split in sorted(splits, key=lambda name: name.count("/")):
        scores = [
            f"{name.replace('_', ' ')} {with_interval(f'{split}/{name}', result.metrics)}"
            for name in headlines
            if f"{split}/{name}" in result.metrics
        ]
        paragraphs.append(f"**{literal(split)}**: {', '.join(scores)}")
    if any(map(is_bound, result.metrics)):
        paragraphs[-1] += ". Ranges are 95% bootstrap intervals."
    if not splits and not trial.running:
        listed = list(result.metrics.items())[:_ROWS]
        paragraphs.append(", ".join(f"{literal(key)} {figure(value)}" for key, value in listed))

    by_state: dict[str, list[str]] = {}
    for name, step in result.steps.items():
        seconds = f" ({step.seconds:.1f} s)" if step.state == "ran" else ""
        by_state.setdefault(step.state, []).append(literal(name) + seconds)
    paragraphs.append(" ".join(f"**{s}**: {', '.join(names)}." for s, names in by_state.items()))
    errors = [literal(str(error).splitlines()[0][:300]) for error in dict.fromkeys(trial.errors)]
    if earlier := result.resumed_from:
        paragraphs.append(f"It went on from run [{literal(earlier[:8])}](#/runs/{quote(earlier)}).")
    if result.status in ("failed", "killed", "stopped"):
        paragraphs.insert(0, f"**{result.status.capitalize()}.** {'; '.join(errors[:3])}".strip())
    return "\n\n".join(filter(None, paragraphs))


def describe_sweep(sweep: Sweep) -> str:
    ranking, metric = sweep.ranking(), literal(sweep.metric)
    statuses = Counter(trial.result.status for trial in sweep.trials)
    trials = ", ".join(f"{count} {status}" for status, count in statuses.items())
    if sweep.refusal:
        return f"**Refused**: {literal(sweep.refusal.message)}.\n\nTrials: {trials}."
    if not ranking or ranking[0].mean is None:
        return f"No trial gave {metric}. Trials: {trials or 'none'}."
    best = ranking[0]
    spread = f" ± {best.deviation:.2g} over {best.finished} seeds" if best.deviation else ""
    return (
        f"**Best**: {literal(best.settings or 'all')}, with {metric} {figure(best.mean)}{spread}."
        f"\n\nTrials: {trials}. The ranking and the curves are in the artifact leaderboard.html."
    )


def literal(text: str) -> str:
    """Markdown for exactly this text: no markup, link or emoji comes of it."""
    special = r"[^\w ,.=+/'\"()%-]|(?<![^\W_])_|_(?![^\W_])|(?<=www)\."
    return re.sub(special, lambda found: f"&#{ord(found[0])};", text)


def _shortened(keys: Collection[str]) -> dict[str, str]:
    """Each key's last part, where that is enough to know it by. A step's keeps the step's name."""
    endings = {key: key.rpartition(".")[2] for key in keys}
    uses, short = Counter(endings.values()), {}
    for key, ending in endings.items():
        is_enough = uses[ending] == 1 and ending not in _VAGUE and not key.startswith("~")
        if key.startswith("steps."):
            short[key] = key.removeprefix("steps.").replace(".config.", ".", 1)
        else:
            short[key] = ending if is_enough else key
    return short
