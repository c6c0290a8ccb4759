import pytest

from outlast import InputError
from outlast.campaigns import campaign
from outlast.campaigns.graph.route import Graph
from outlast.modules import seeded


@pytest.fixture(autouse=True)
def _seeded_and_held_to_the_graph(monkeypatch):
    """Most jobs here are too small for the graph route, and the plain route would cover for its errors."""
    follow = Graph._follow

    def strictly(*args):
        try:
            return follow(*args)
        except InputError:
            raise
        except Exception as error:
            pytest.fail(f"The graph route raised {error!r}")

    monkeypatch.setattr(campaign, "_FEW_FAULTS", -1)
    monkeypatch.setattr(Graph, "_follow", strictly)
    with seeded(0):
        yield
