"""A tiny experiment, and a way to run a manifest's steps in the test's own process."""

import csv
import random
import time
from pathlib import Path

from plait.api.composition import App
from plait.pipelines.planning.plan import compile_plan
from plait.pipelines.scheduling.in_process import InProcessExecutor
from plait.pipelines.scheduling.scheduler import Scheduler
from plait.pipelines.scheduling.trial import Trial
from plait.services.launch import open_store

TEXT = "the quick brown fox jumps over the lazy dog.\n" * 60
TINY = [
    "experiment=char_lm",
    "data.path=text.txt",
    "model.layers=1",
    "model.heads=2",
    "model.width=16",
    "model.context=8",
    "train.steps=10",
    "train.batch_size=4",
    "train.schedule.warmup=2",
    "train.log_every=1",
    "train.eval_every=5",
]


def run_inline(*overrides, may_fail=False):
    """The finished trial, without Ray or MLflow. Use it with the `folder` fixture."""
    trial = Trial(compile_plan(App().compose(overrides)))
    scheduler = Scheduler(open_store(trial.plan), InProcessExecutor([trial.plan]))
    scheduler.add(trial)
    scheduler.run()
    if trial.errors and not may_fail:
        raise trial.errors[0]
    return trial


def states(result):
    steps = result["steps"] if isinstance(result, dict) else result.result.to_json()["steps"]
    return {name: step["state"] for name, step in steps.items()}


def series(trial, metric, step="train"):
    return {n: values[metric] for n, values in trial.records[step].series if metric in values}


def logged_folder(client, run_id):
    """Of the run's model in a local MLflow."""
    (output,) = client.get_run(run_id).outputs.model_outputs
    return Path(client.get_logged_model(output.model_id).artifact_location.removeprefix("file://"))


def wait_for(condition, seconds=180):
    """The limit only keeps a broken test from hanging."""
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.05)
    return found


AWKWARD_LABELS = ("<script>document.title='run'</script>", "=1+1", "plain")
TOPICS = [
    "pipeline=language_model",
    "name=topics",
    "tokenizer=char",
    "data.path=topics.csv",
    "data.text=text",
    "data.label=label",
    "data.validation_fraction=0.25",
    "model.layers=1",
    "model.heads=2",
    "model.width=16",
    "train.steps=30",
    "train.schedule.warmup=2",
    "train.eval_every=15",
    "optimizer.lr=0.01",
]


def write_topics(folder):
    """Rows for `TOPICS`. Their words mostly give their label away."""
    draw, words = random.Random(0), ("<b>the</b>", "123", "first words")
    with (folder / "topics.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["text", "label"])
        for row in range(240):
            own = [words[row % 3]] * 4
            writer.writerow([" ".join(draw.choices([*own, *words], k=3)), AWKWARD_LABELS[row % 3]])
