import os
from functools import cache
from pathlib import Path

import pytest

from plait.errors import PlaitError
from plait.pipelines import hub
from tests.pipelines.data.steps import Steps


@pytest.fixture
def steps(tmp_path):
    return Steps(tmp_path)


@pytest.fixture(scope="session")
def real_data():
    if "PLAIT_TEST_DATA" not in os.environ:
        pytest.skip("PLAIT_TEST_DATA does not name the folder of real data")
    return Path(os.environ["PLAIT_TEST_DATA"])


@pytest.fixture(scope="session")
def pretrained(tmp_path_factory):
    """Loads a hub tokenizer once, or skips where the hub cannot serve it."""
    steps = Steps(tmp_path_factory.mktemp("pretrained"))

    @cache
    def load(name):
        try:
            hub.resolve(name)
        except PlaitError as error:
            pytest.skip(str(error))
        return steps.run("tokenizer.load", {"source": name})

    return load
