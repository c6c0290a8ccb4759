import pytest
import torch
from missions.flown import BURSTS, X, Y, flown, network
from torch import nn

import outlast
from outlast import Budget, InputError, Upsets

SETTINGS = {"hours": 240, "every": 24, "samples": 32, "jobs": outlast.Jobs(1), "strategies": "reload"}


def test_a_tenth_more_storage_cuts_wrong_answers_a_hundredfold():
    result = outlast.mission(network(), (X, Y), Upsets(1e-6, BURSTS), budget=Budget(storage=0.1), **SETTINGS)
    plain, chosen = result["reload"], result["budget+reload"]
    assert plain.storage_bytes < chosen.storage_bytes <= 1.1 * plain.storage_bytes
    assert 100 * chosen.wrong_per_million.value < plain.wrong_per_million.low
    assert result.tables()["codes"]["code"].to_dict() == chosen.codes


def test_with_no_storage_to_spend_it_guards_the_top_bits_as_whole_missions_show():
    result = outlast.mission(network(), X, upsets := Upsets(6e-4), budget=Budget(storage=0), **SETTINGS)
    assert "spare-bits on 4. They add 0.0%" in result.conclusion()
    wrong = flown(result["budget+reload"].model, "reload", upsets, 8)["wrong_per_million"].mean()
    assert 10 * wrong < result["reload"].wrong_per_million.low


class Integers(nn.Module):
    """Two tables of one size, of which one has no say."""

    def __init__(self, names):
        super().__init__()
        for name in names:
            self.register_buffer(name, torch.randint(-9, 9, (4, 12), generator=torch.manual_seed(0)).char())

    def forward(self, x):
        return x @ (self.heard + 1e-9 * self.muted)


@pytest.mark.parametrize("names", [("heard", "muted"), ("muted", "heard")])
def test_a_budget_for_one_tensor_goes_to_that_which_does_harm(names):
    result = outlast.mission(Integers(names), X, Upsets(6e-4), budget=Budget(storage=0.05), **SETTINGS)
    assert result["budget+reload"].codes == {"heard": "dec"}


def test_a_budget_that_nothing_fits_is_refused():
    with pytest.raises(InputError, match="within 0% more time"):
        outlast.mission(network(), X, Upsets(6e-4), budget=Budget(time=0), **SETTINGS)
