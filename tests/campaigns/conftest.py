import pytest

from outlast.campaigns import campaign
from outlast.modules import seeded


@pytest.fixture(autouse=True)
def _seeded_and_traced(monkeypatch):
    """Most jobs here are too small for the graph route, which is what they are to test."""
    monkeypatch.setattr(campaign, "_FEW_FAULTS", -1)
    with seeded(0):
        yield
