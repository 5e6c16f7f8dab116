import pytest


@pytest.fixture(autouse=True)
def _pytorchs_own_products(monkeypatch):
    """Costs describe those, on any processor. docs/planning.md says how oneDNN's differ."""
    monkeypatch.setattr("plait.backends.torch.linear._mkl_holds_back", lambda: False)
