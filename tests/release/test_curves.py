"""Results change only together with a step's version."""

import json
from pathlib import Path

import pytest

from tests.release.curves import EXPERIMENTS, STORED, TOLERANCE, measure

NEED_A_HUB_MODEL = {"classify", "evaluate_classifier", "evaluate_lm", "instruct", "lora"}
NEED_A_HUB_MODEL |= {"embed", "regress", "tag"}
NEED_A_HUB_MODEL |= {"cloze", "dpo", "exact_match", "harness", "multiple_choice", "post_training"}


def test_every_offline_experiment_has_a_curve():
    packaged = {file.stem for file in Path(__file__).parents[2].glob("conf/experiment/*.yaml")}
    assert set(json.loads(STORED.read_text())) == set(EXPERIMENTS) == packaged - NEED_A_HUB_MODEL


@pytest.mark.parametrize("experiment", EXPERIMENTS)
def test_the_stored_curve_holds(folder, experiment):
    stored, found = json.loads(STORED.read_text())[experiment], measure(experiment)
    assert found["versions"] == stored["versions"], "run python -m tests.release.curves"
    assert found["losses"] == pytest.approx(stored["losses"], rel=TOLERANCE)
