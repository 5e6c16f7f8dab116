import json
import math
import os
import uuid

import pytest

from plait.cli import main
from plait.pipelines.artifacts import RECORD_FILE
from plait.pipelines.store import store_at
from plait.pipelines.store.launches import attending, presences
from plait.pipelines.store.pruning import EVERYTHING, disposable, entries, prune
from tests.launching import TINY, run_inline, states


@pytest.fixture
def trial(folder):
    return run_inline(*TINY)


def left(trial):
    return {name for name, record in trial.records.items() if store_at().describe(record.key)}


def room_taken(*folders):
    files = (path.stat() for folder in folders for path in folder.rglob("*") if path.is_file())
    return sum({file.st_ino: file.st_size for file in files}.values())


def cache(capsys, *arguments):
    capsys.readouterr()
    assert main(["cache", *arguments, "--json"]) == 0
    return {entry["key"]: entry for entry in json.loads(capsys.readouterr().out)}


def test_pruning_keeps_trained_models_and_checkpoints_unless_asked(trial, capsys):
    store, train = store_at(), trial.records["train"].key
    (store.checkpoints("c" * 32)).mkdir(parents=True)
    (store.checkpoints("c" * 32) / "state").write_text("unfinished")
    (partial := store.folder(f".partial-{'d' * 32}-0")).mkdir()
    (partial / "half").write_text("12345")

    listed = cache(capsys)
    on_disk = room_taken(store.folder(train))
    assert (listed[train]["kind"], listed[train]["size"]) == ("trained model", on_disk)
    assert (listed["d" * 32]["kind"], listed["d" * 32]["size"]) == ("left over", 5)
    announced = cache(capsys, "prune", "--dry-run")
    assert cache(capsys, "prune", "--older-than", "1h").keys() == {"d" * 32}
    assert cache(capsys, "prune").keys() | {"d" * 32} == announced.keys()
    assert "train" in left(trial) and not left(trial) & {"data", "tokens", "model", "bench"}
    assert store.checkpoints("c" * 32).exists() and not partial.exists()
    assert states(run_inline(*TINY))["train"] == "cached"

    cache(capsys, "prune", "--models")
    assert entries(store) == []


def test_what_a_kept_model_points_to_is_kept(trial, capsys):
    def point(name, digest):
        file = f"artifacts/{trial.records[name].key}/{RECORD_FILE}"
        fields = store.volume.read(file)
        store.volume.write(file, fields | {"type": fields["type"] | {"base": digest}})

    store = store_at()
    point("train", trial.records["model"].files["model.index.json"][1])
    point("model", trial.records["tokens"].digest)
    removed = cache(capsys, "prune")
    assert left(trial) == {"train", "model", "tokens"} and len(removed) == 3


def test_a_live_launch_loses_nothing_even_if_it_starts_during_the_prune(trial):
    trial.result.run_id = uuid.uuid4().hex
    trial.result.steps = {"train": trial.result.steps["train"]}
    trial.result.save(store := store_at())
    doomed = disposable(store, EVERYTHING, math.inf)
    assert len(doomed) == 6
    trial.plan.source.values["checkpoint"]["resume"] = trial.result.run_id
    with (
        attending(store, [trial.plan.source.values], "", "plait") as attended,
        store.lease(trial.records["model"].key),
    ):
        attended.pin(trial.records["data"].key)
        list(prune(store, doomed))
        assert left(trial) == {"data", "model", "train"}

        (presence,) = presences(store)
        dead = presence.holder.model_copy(update={"pid": 2**30})
        store.volume.write(presence.file, presence.model_copy(update={"holder": dead}).model_dump())
        list(prune(store, doomed))
        assert left(trial) == {"model"}


@pytest.mark.parametrize(
    ("lost", "kind"),
    [
        ("optimizer.safetensors", "trained model"),
        ("best/model.safetensors", "trained model"),
        (RECORD_FILE, "unknown"),
    ],
)
def test_a_trained_model_that_lost_a_file_is_not_pruned(trial, capsys, lost, kind):
    key = trial.records["train"].key
    (store_at().folder(key) / lost).unlink()
    cache(capsys, "prune")
    assert {key: entry["kind"] for key, entry in cache(capsys).items()} == {key: kind}
    assert (store_at().folder(key) / "model.safetensors").exists()
    assert cache(capsys, "prune", "--all").keys() == {key}


def test_what_a_users_step_made_goes_only_with_all(folder, capsys):
    (folder / "labelling.py").write_text(
        "import plait\n@plait.step('my.labelling')\nclass Label(plait.Step):\n"
        "    def run(self, context):\n        (context.output / 'labels').write_text('costly')\n"
    )
    trial = run_inline(*TINY, "imports=[labelling]", "+steps.mine.op=my.labelling")
    cache(capsys, "prune", "--models")
    assert left(trial) == {"mine"}
    assert [entry["kind"] for entry in cache(capsys, "prune", "--all").values()] == ["user's step"]
    assert entries(store_at()) == []


def test_the_room_reported_is_the_room_freed(trial, folder, capsys):
    store, logged = store_at(), folder / "logged"
    logged.mkdir()
    os.link(store.folder(trial.records["train"].key) / "model.safetensors", logged / "weights")
    run_inline(*TINY, "cache=false")
    for options in ((), ("--models",)):
        before = room_taken(store.root / "artifacts", logged)
        announced = cache(capsys, "prune", "--dry-run", *options)
        removed = cache(capsys, "prune", *options)
        freed = before - room_taken(store.root / "artifacts", logged)
        assert removed == announced and sum(e["size"] for e in removed.values()) == freed > 0
