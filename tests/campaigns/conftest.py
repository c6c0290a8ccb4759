import pytest

from outlast.calling import seeded
from outlast.campaigns import campaign


@pytest.fixture(autouse=True)
def _seeded_and_recorded(monkeypatch):
    """The tests' jobs are so small that most would never reach the graph route."""
    monkeypatch.setattr(campaign, "_FEW_FAULTS", -1)
    with seeded(0):
        yield
