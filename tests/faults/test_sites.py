"""What a model stores, and what a wear leaves out."""

from dataclasses import replace

import pandas as pd
import pytest
import torch
from faults.formats import INPUTS, built, network
from torch import nn
from torch.nn.utils import parametrizations, prune

import outlast
from outlast import Exactly, InputError, Schedule, Wear, damage

SERIAL = outlast.Jobs(1)


def test_the_inventory_adds_up_to_all_that_is_stored_and_bit_faults_reach_it_all():
    model = network()
    model.register_buffer("table", torch.zeros(4, 4, dtype=torch.uint8))
    model.register_buffer("cache", torch.zeros(5, dtype=torch.bool), persistent=False)
    inventory = outlast.inventory(model)
    stored = 8 * sum(each.nbytes for each in (*model.parameters(), *model.buffers()))
    assert inventory.bits.sum() == stored == Wear("bitflip").components(model)
    assert inventory.set_index("tensor").kind[["table", "1.weight", "1.running_var"]].tolist() == [
        *("weight", "gain", "buffer")
    ]


def test_a_quantised_model_has_its_true_size():
    inventory = outlast.inventory(built("int8")[0]).set_index("tensor")
    assert inventory.bits[["0.weight", "0.weight.scale", "0.weight.zero_point"]].tolist() == [96 * 8, 96, 24]
    model, x = built("int8")
    life = outlast.lifetime(
        model, (x, model(x).argmax(1)), stream=x, strategies=["single"], runs=1, jobs=SERIAL
    )
    assert life["single"].storage_bytes == inventory.bits.sum() / 8


def test_the_floats_that_pt2e_leaves_behind_do_not_count():
    model, _ = built("int8 by PT2E")
    weights = outlast.inventory(model).query("kind == 'weight'")
    assert "0.weight" in model.state_dict()
    assert (set(weights.format), weights.numbers.sum()) == ({"int8"}, 54 + 6 + 24)


@pytest.mark.parametrize("view", [lambda w: w, torch.t, lambda w: w[1:3]])
def test_memory_that_is_shared_counts_once_under_either_name(view):
    model = nn.ModuleDict({"a": nn.Linear(4, 4, bias=False), "b": nn.Linear(4, 4, bias=False)})
    model.b.weight = nn.Parameter(view(model.a.weight.data))
    assert Wear("dead").components(model) == Wear("dead", match="b").components(model) == 16
    second = Schedule.from_frame(pd.DataFrame({"tensor": ["b.weight"], "index": 1, "fault": "dead"}))
    with damage(model, second):
        assert model.b.weight[0, 1] == 0 == model.a.weight.count_nonzero() - 15


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "wrap", [parametrizations.weight_norm, nn.utils.weight_norm, lambda m: prune.identity(m, "weight")]
)
def test_nodes_fail_however_their_weight_is_made(wrap):
    model = nn.Sequential(wrap(nn.Linear(32, 5)))
    with damage(model, Wear("dead", "nodes", Exactly(2)).sample(model)):
        assert (model(INPUTS) == 0).all(0).sum() == 2


def test_a_bit_that_only_some_formats_have_strikes_those():
    model, _ = built("int8")
    struck = set(Wear(outlast.BitFlip([30]), when=Exactly(fraction=1)).sample(model).to_frame().tensor)
    assert "0.weight.scale" in struck
    assert "0.weight" not in struck
    with pytest.raises(InputError, match="no bit 30"):
        Wear(outlast.BitFlip([30]), match="0.weight.zero_point").components(model)


def test_all_that_is_out_of_reach_is_named_at_once():
    model = nn.Sequential(nn.LazyLinear(2), nn.Linear(2, 2))
    model[1].register_buffer("graph", torch.eye(2).to_sparse())
    for call in outlast.inventory, Wear("bitflip").components:
        with pytest.raises(InputError, match=r"0\.weight, 0\.bias, 1\.graph"):
            call(model)
    assert Wear("bitflip", exclude=["0", "*graph"]).components(model) == 6 * 32


def test_every_conclusion_says_what_was_left_out():
    model, x = network(), INPUTS.repeat(5, 1)
    data, settings = (x, model(x).argmax(1)), {"jobs": SERIAL, "runs": 2}

    def conclusions(on):
        wear = Wear("bitflip", on, Exactly(2))
        yield outlast.assess(model, x, on=on, budget=50, jobs=SERIAL).conclusion()
        yield outlast.sweep(model, x, on=on, rates=[0.01], **settings).conclusion()
        yield outlast.harden(model, data, wear, "guard-weights", **settings).conclusion()
        yield outlast.lifetime(model, data, wear, strategies=["single"], **settings).conclusion()

    share = (3 + 3 + 3 + 3 + 6 + 2) / (96 + 9 + 20)
    assert all(f"biases, gains, buffers ({share:.2%} of" in each for each in conclusions("links"))
    assert not any("Left out" in each for each in conclusions(None))


def test_a_flip_in_a_stored_index_leaves_no_answer():
    class Positions(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(3, 32)
            self.register_buffer("places", torch.arange(3), persistent=False)

        def forward(self, x):
            return x @ self.table(self.places).T

    curve = outlast.sweep(Positions(), INPUTS, on="buffers", rates=[0, 0.5], runs=3, jobs=SERIAL)
    assert curve.summary()["mean"].tolist() == [1, 0]


def test_faults_survive_loading_or_it_raises():
    model, clean = network(), network().state_dict()
    with damage(model, Wear("dead", when=Exactly(fraction=1)).sample(model)):
        model.load_state_dict(clean)
        assert not model[0].weight.any()  # Before any hook of a forward pass, which compiled code skips.
        with pytest.raises(InputError, match=r"0\.weight was replaced"):
            model[0].load_state_dict(network()[0].state_dict(), assign=True)


def test_a_format_of_ones_own_is_one_registration():
    class Crumbs(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("codes", torch.tensor([[0b11100100]], dtype=torch.uint8))

    @outlast.register_sites(Crumbs)
    def crumbs(module, sites):
        two_bits = outlast.NumberFormat.integers(2, torch.uint8, signed=False, packed=True)
        return {"codes": replace(sites["codes"], format=two_bits)}

    model = Crumbs()
    assert outlast.inventory(model).numbers.tolist() == [4]
    with damage(model, Schedule.from_map({"codes": [0, 1, 0, 1]}, outlast.Stuck(2))):
        assert model.codes.item() == 0b10101000
