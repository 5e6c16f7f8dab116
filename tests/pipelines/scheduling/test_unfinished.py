"""After an upgrade, training goes on or asks. It never starts again by itself."""

import re
import shlex
from pathlib import Path

import pytest

from plait.errors import InputError, StepError
from plait.pipelines.data.load import LoadData
from plait.pipelines.data.readers.built_in import BUILT_IN
from plait.pipelines.planning import versions
from plait.pipelines.scheduling import unfinished
from plait.pipelines.training.fit import Fit
from plait.pipelines.training.loop import Loop
from tests.launching import TEXT, TINY, run_inline

RUN = [*TINY, "checkpoint.every=4", "model.dropout=0.1"]


@pytest.fixture
def killed(folder, monkeypatch):
    """Leaves the checkpoint of update 4, and then stands for another release of Plait."""

    def kill(*overrides):
        def update(self, update, lr, proceed=Loop._update):
            if update == 6:
                raise StepError("killed")
            proceed(self, update, lr)

        with monkeypatch.context() as patch, pytest.raises(StepError, match="killed"):
            patch.setattr(Loop, "_update", update)
            run_inline(*RUN, *overrides)
        monkeypatch.setattr(unfinished, "plait_digest", lambda: "later")

    return kill


def went_on(trial):
    return "going on from update 4" in trial.records["train"].notes


def weights(trial):
    return Path(trial.result.steps["train"].path, "model.safetensors").read_bytes()


def upgrade_torch(monkeypatch):
    installed = versions.version_of
    monkeypatch.setattr(
        versions, "version_of", lambda name: "99.0" if name == "torch" else installed(name)
    )


def test_the_same_training_goes_on_to_the_same_bits(killed, monkeypatch):
    killed()
    upgrade_torch(monkeypatch)
    monkeypatch.setattr(LoadData, "version", 99, raising=False)  # It comes to the same data.
    resumed = run_inline(*RUN)
    assert went_on(resumed)
    assert not [
        *Path(".plait/store/checkpoints").iterdir(),
        *Path(".plait/store/origins").iterdir(),
    ]
    again = run_inline(*RUN, "cache=false")
    assert not went_on(again) and weights(again) == weights(resumed)


@pytest.mark.parametrize(
    "change",
    [
        "optimizer.lr=0.01",
        "seed=1",
        "data.validation_fraction=0.2",
        "model.width=8",
        "+optimizer.groups.head={match: head, lr: 0.5}",
    ],
)
@pytest.mark.long
def test_another_manifest_never_takes_the_checkpoint(killed, monkeypatch, change):
    killed()
    upgrade_torch(monkeypatch)
    resume = ["checkpoint.resume=never"] if "groups" in change else []
    if resume:  # A setting that is new may be the upgrade's, so this one asks.
        with pytest.raises(InputError, match="stopped after update 4"):
            run_inline(*RUN, change.replace("head,", "embed,"))
    assert not went_on(run_inline(*RUN, change.replace("head,", "embed,"), *resume))
    assert went_on(run_inline(*RUN))


def change_the_loop(monkeypatch):
    monkeypatch.setattr(Fit, "version", 99, raising=False)


def change_the_data(monkeypatch):
    def run(self, context, proceed=LoadData.run):
        made = proceed(self, context)
        (file := context.output / "train.txt").write_text(file.read_text()[::-1])
        return made

    monkeypatch.setattr(LoadData, "version", 99, raising=False)
    monkeypatch.setattr(LoadData, "run", run)


def change_a_packaged_default(monkeypatch):
    Path("conf/optimizer").mkdir(parents=True)
    Path("conf/optimizer/adamw_gpt.yaml").write_text("defaults: [adamw]\nbeta2: 0.95\n")
    monkeypatch.setattr(unfinished, "conf_digest", lambda: "later")


@pytest.mark.parametrize(
    "upgrade, cause",
    [(change_the_loop, "train.fit now computes otherwise"), (change_the_data, "its input `data` now comes out otherwise"), (change_a_packaged_default, "beta2: 0.99 -> 0.95")],
)  # fmt: skip
def test_another_training_stops_and_gives_both_choices(killed, monkeypatch, upgrade, cause):
    killed()
    upgrade(monkeypatch)
    with pytest.raises(InputError, match=f"stopped after update 4 .*{cause}") as refusal:
        run_inline(*RUN)
    assert refusal.value.exit_status == 2
    go_on, start_again = (
        shlex.split(choice)[0] for choice in re.findall(r"add (.*)", refusal.value.hint)
    )
    assert went_on(run_inline(*RUN, go_on))
    assert not went_on(run_inline(*RUN, start_again))


def test_a_run_whose_tokenizer_would_now_differ_goes_on_with_its_own(killed, monkeypatch):
    def run(self, context, proceed=LoadData.run):
        made = proceed(self, context)
        (file := context.output / "train.txt").write_text(file.read_text().replace("z", "s"))
        (file := context.output / "validation.txt").write_text(file.read_text().replace("z", "s"))
        return made

    killed()
    monkeypatch.setattr(LoadData, "version", 99, raising=False)
    monkeypatch.setattr(LoadData, "run", run)
    with pytest.raises(InputError, match="stopped after update 4") as refusal:
        run_inline(*RUN)
    assert went_on(run_inline(*RUN, *shlex.split(re.findall(r"add (.*)", refusal.value.hint)[0])))


def test_built_in_data_that_has_changed_is_no_change_of_the_users(killed, monkeypatch):
    monkeypatch.setitem(BUILT_IN, "python-docs", lambda: TEXT)
    killed("data.path=builtin:python-docs")
    monkeypatch.setitem(BUILT_IN, "python-docs", lambda: TEXT[::-1])
    with pytest.raises(InputError, match="stopped after update 4"):
        run_inline(*RUN, "data.path=builtin:python-docs")


def test_of_two_trainings_the_choice_names_the_one(killed, monkeypatch):
    second = "+steps.tune={op: train.fit, in: {model: train, data: tokens}, base: ${train}}"
    killed(second)
    change_the_loop(monkeypatch)
    with pytest.raises(InputError) as refusal:
        run_inline(*RUN, second)
    trial = run_inline(*RUN, second, re.findall(r"add (.*)", refusal.value.hint)[0])
    assert went_on(trial) and not any("going on" in note for note in trial.records["tune"].notes)
