import pytest

from tests.pipelines.data.steps import Steps


@pytest.fixture
def steps(tmp_path):
    return Steps(tmp_path)
