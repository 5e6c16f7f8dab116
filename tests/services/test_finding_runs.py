"""Every command and key takes a run by its id, a prefix, its name or `last`."""

import json
import shutil
from pathlib import Path

import pytest

import plait
from plait.api.composition import App
from plait.cli import main
from plait.errors import InputError
from plait.pipelines.store import store_at
from plait.pipelines.store.runs import RunResult, StepResult
from plait.services.runs import RunFinder
from tests.launching import TINY

OLD, NEW, OTHER = "12e4" + "a" * 28, "12e4" + "b" * 28, "c" * 32
HERE = [*TINY, "cluster=none", "tracking.log_model=false"]


@pytest.fixture
def indexed(folder):
    for run_id, name, started in ((NEW, "lm lr=0.1", 3), (OLD, "lm", 1), (OTHER, "lm2", 2)):
        RunResult("finished", run_id, name=name, started=started).save(store_at())


@pytest.mark.parametrize(
    ("reference", "found"),
    [("last", NEW), (OLD, OLD), ("12e4a", OLD), ("lm2", OTHER), ("lm lr=0.1", NEW)],
)
def test_each_form_finds_its_run(indexed, reference, found):
    assert RunFinder().model(reference) == found


@pytest.mark.parametrize("name", ["ccc", "l", "gpt2", "owner/lm2", "text.txt"])
def test_anything_else_is_left_for_a_path_or_the_hub(indexed, folder, name):
    assert RunFinder().model(name) == name
    assert not (folder / ".plait" / "mlflow.db").exists()


@pytest.mark.parametrize("reference", ["12e4", "lm"])
def test_an_ambiguous_one_lists_the_candidates(indexed, reference):
    with pytest.raises(InputError, match=f"(?s)model.source: .*2 runs.*{NEW}.*lr=0.1.*{OLD}"):
        App().compose(["experiment=evaluate_lm", f"model.source={reference}"])


def test_a_resumed_run_takes_over_the_name_and_last_is_the_users_own(indexed):
    first, second = "d" * 32, "e" * 32
    RunResult("killed", first, name="long", started=4).save(store_at())
    RunResult("finished", second, name="long", started=5, resumed_from=first).save(store_at())
    RunResult("finished", "f" * 32, started=6, user="a colleague").save(store_at())
    assert RunFinder().model("long") == RunFinder().model("last") == second


@pytest.mark.parametrize(
    ("earlier", "later", "gives_way"),
    [
        (("finished", "a", "me"), ("finished", "a", "me"), True),
        (("failed", None, "me"), ("finished", "a", "me"), True),
        (("finished", "b", "me"), ("finished", "a", "me"), False),
        (("finished", "a", "me"), ("failed", None, "me"), False),
        (("running", None, "me"), ("finished", "a", "me"), False),
        (("failed", None, "me"), ("finished", "a", "a colleague"), False),
    ],
)
def test_a_name_passes_only_to_a_run_that_repeats_or_mends_the_first(
    folder, earlier, later, gives_way
):
    for started, (run_id, (status, path, user)) in enumerate({OLD: earlier, NEW: later}.items(), 1):
        steps = {"train": StepResult("train.fit", path=path)}
        RunResult(status, run_id, steps=steps, name="lm", started=started, user=user).save(
            store_at()
        )
    for reference, exactly in [("lm", True), ("12e4", False)] + [("lm", False)] * (not gives_way):
        with pytest.raises(InputError, match="matches 2 runs"):
            RunFinder().run_id(reference, exactly=exactly)
    if gives_way:
        assert RunFinder().model("lm@best") == f"{NEW}@best"


def test_a_run_does_not_take_the_place_of_the_hub_model_that_it_is_named_for(
    indexed, folder, monkeypatch
):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(folder / "hub"))
    (folder / "hub" / "models--lm2").mkdir(parents=True)
    with pytest.raises(InputError, match="both a hub model and run"):
        RunFinder().model("lm2")


def test_last_is_this_projects_and_stays_the_same_through_a_launch(indexed):
    store_at().volume.write(f"runs/{'d' * 32}.json", RunResult(started=9).to_json())
    app, overrides = App(), ["checkpoint.resume=last", "name=last"]
    assert app.compose(overrides).linked["checkpoint"]["resume"] == NEW
    RunResult("running", "e" * 32, started=10).save(store_at())
    assert app.compose(overrides).values["train"]["checkpoint"]["resume"] == NEW
    assert app.runs.with_ids(overrides) == [f"checkpoint.resume='{NEW}'", "name=last"]
    with pytest.raises(InputError, match="may be another run on the cluster"):
        app.runs.with_ids([])


def test_commands_and_keys_take_them_from_the_store_or_else_mlflow(project, capsys):
    first = plait.run([*HERE, 'name="it\'s"', "store=elsewhere"])
    scoring = ["experiment=evaluate_lm", "data.path=text.txt", "cluster=none"]
    scored = plait.run([*scoring, "model.source=last"])
    record = json.loads(Path(scored["steps"]["model"]["path"], "artifact.json").read_text())
    assert record["parts"]["config"]["source"] == first["run_id"]
    assert main(["generate", first["run_id"], "--max-tokens", "9"]) == 0
    text = capsys.readouterr().out

    for index in (".plait/runs", ".plait/store/runs"):
        shutil.rmtree(index)
    assert RunFinder("elsewhere").model("last") == first["run_id"]
    assert RunFinder().model("last") == scored["run_id"]
    for reference in (first["run_id"], first["run_id"][:8], "it's"):
        shutil.rmtree(".plait/found")
        assert main(["generate", reference, "--max-tokens", "9"]) == 0
        assert capsys.readouterr().out == text
    assert plait.plan(model="it's")["model"]["parameters"] == first["metrics"]["model/parameters"]
    assert main(["compare", "it's", "last"]) == 0
    assert scored["run_id"] in capsys.readouterr().out

    longer = ["train.steps=12", f"checkpoint.resume={first['run_id'][:8]}"]
    assert main(["run", "--from", "it's", *longer]) == 0
    assert "going on from update 10" in "".join(capsys.readouterr())
