import pytest

from plait.errors import PlaitError
from plait.pipelines import hub
from tests.pipelines.data.steps import Steps


@pytest.fixture
def steps(tmp_path):
    return Steps(tmp_path)


@pytest.fixture(scope="session")
def on_hub():
    """Gives the name back, or skips where the hub cannot serve it."""

    def check(name):
        try:
            hub.resolve(name)
        except PlaitError as error:
            pytest.skip(str(error))
        return name

    return check
