import json

import numpy as np
import pandas as pd
import pytest
import torch
from campaigns.loop import SERIAL, faulty_outputs
from scipy.stats import chisquare
from torch import nn

import outlast
from outlast.campaigns.population import Population
from outlast.modules import seeded


@pytest.fixture(scope="module")
def case():
    """A model, inputs, labels, and what the plain loop finds for each of its 1,312 bit flips."""
    with seeded(0):
        model = nn.Sequential(
            nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 5), nn.ReLU(), nn.Linear(5, 4, bias=False)
        )
        x, labels = 3 * torch.randn(300, 2), torch.randint(4, (300,))
    faults = outlast.Wear("bitflip", when=outlast.Exactly(fraction=1)).sample(model)
    healthy, faulty = faulty_outputs(model, x, faults)
    broken = ~faulty.isfinite().all(-1)
    changed = (faulty.argmax(-1) != healthy.argmax(-1)) | broken
    lost = (healthy.argmax(-1) == labels).double() - ((faulty.argmax(-1) == labels) & ~broken).double()
    columns = {"sdc": changed.double(), "non_finite": broken.double(), "accuracy_lost": lost}
    truth = faults.to_frame().assign(**{name: values.mean(1).numpy() for name, values in columns.items()})
    return model, x, labels, truth.assign(any_input=truth["sdc"] > 0)


def test_an_exhaustive_count_equals_the_loop(case):
    model, x, labels, truth = case
    result = outlast.assess(model, x, exhaustive=True, labels=labels, jobs=SERIAL)
    assert result.exact
    assert result.pairs == len(truth) * len(x)
    for name in ("sdc", "non_finite", "accuracy_lost", "any_input"):
        rate = getattr(result, name)
        assert rate.low == rate.value == rate.high == pytest.approx(truth[name].mean(), abs=1e-12)
    assert result.masked.value == pytest.approx(1 - truth["sdc"].mean())
    np.testing.assert_allclose(
        result.by_layer["sdc"], truth.groupby("tensor")["sdc"].mean()[result.by_layer.index]
    )
    np.testing.assert_allclose(result.by_bit["sdc"], truth.groupby("bit")["sdc"].mean())
    by_both = truth.groupby(["tensor", "bit"])["sdc"].mean()
    np.testing.assert_allclose(result.by_layer_and_bit["sdc"], by_both[result.by_layer_and_bit.index])
    np.testing.assert_allclose(
        outlast.replay(model, x, result.worst).changed.mean(1), truth["sdc"].nlargest(20)
    )


def test_sampled_intervals_cover_the_counted_rate_and_meet_the_margin(case):
    model, x, labels, truth = case
    results = [
        outlast.assess(model, x, relative_margin=0.2, labels=labels, seed=k, jobs=SERIAL) for k in range(30)
    ]
    for name in ("sdc", "non_finite", "accuracy_lost"):
        rates = [getattr(result, name) for result in results]
        assert sum(rate.low <= truth[name].mean() <= rate.high for rate in rates) >= 27
    values = np.array([result.sdc.value for result in results])
    assert abs(values.mean() - truth["sdc"].mean()) < 3 * values.std() / 30**0.5
    assert all(
        0.8 * r.sdc.value <= r.sdc.low < r.sdc.high <= 1.2 * r.sdc.value and r.margin_met for r in results
    )
    cells = pd.concat(result.by_layer_and_bit for result in results)
    true = truth.groupby(["tensor", "bit"])["sdc"].mean().loc[cells.index].to_numpy()
    assert ((cells["low"] <= true) & (true <= cells["high"]))[true > 0].mean() > 0.93
    assert outlast.replay(model, x, results[0].worst).changed.mean() > 5 * truth["sdc"].mean()


def test_inputs_that_share_a_fault_are_not_counted_as_independent():
    model = nn.Linear(20, 2, bias=False)
    model.weight.data = torch.tensor([[1.0] + [0.0] * 19, [0.01] * 20])
    # Identical inputs: a fault corrupts all or none, so 40 faults on 50 inputs are 40 draws, not 2,000.
    result = outlast.assess(model, torch.ones(50, 20), outlast.Noise(1), any_input=True, budget=2000)
    assert result.sdc == result.any_input
    assert result.sdc.high - result.sdc.low > 0.2


def test_the_share_of_faults_that_corrupt_any_input(case):
    model, x, _, truth = case
    result = outlast.assess(model, x, any_input=True, budget=300 * 500, jobs=SERIAL)
    assert result.any_input.low < truth["any_input"].mean() < result.any_input.high
    assert outlast.assess(model, x, budget=100).any_input is None


def test_a_rate_of_zero_has_an_upper_bound_and_sampling_ends(case):
    model, x = case[0], torch.zeros(20_000, 2)
    result = outlast.assess(model, x, outlast.BitFlip([0, 1]), jobs=SERIAL)
    assert result.sdc.low == result.sdc.value == 0
    assert 3.6 / result.pairs < result.sdc.high < 1e-4
    assert not result.margin_met
    assert "short of the margin" in result.conclusion()


def test_a_budget_is_spent_exactly_and_a_small_population_is_counted(case):
    model, x, *_ = case
    assert outlast.assess(model, x, budget=5000).pairs == 5000
    assert outlast.assess(model, x[:3], "dead").exact


def test_one_seed_fixes_the_result_whatever_the_workers(case):
    model, x, *_ = case
    one, two, other = (
        outlast.assess(model, x, budget=2000, memory=20_000, seed=seed, jobs=outlast.Jobs(workers))
        for seed, workers in [(1, 1), (1, 2), (2, 1)]
    )
    assert one.to_json() == two.to_json()
    assert one.worst == two.worst
    assert one.sdc != other.sdc


def test_rows_that_do_not_all_fit_give_the_same_result(case):
    model, x, labels, _ = case
    roomy, tight = (outlast.assess(model, x, budget=3000, labels=labels, memory=m) for m in (1e9, 10_000))
    assert roomy.to_json() == tight.to_json()


def test_a_small_layer_is_drawn_more_often_but_weighs_only_its_share():
    model = nn.Sequential(nn.Linear(300, 1, bias=False), nn.Linear(1, 2, bias=False))
    model[0].weight.data.fill_(1)
    model[1].weight.data = torch.tensor([[1.0], [0.5]])  # Of 302 links, only the death of one matters.
    result = outlast.assess(model, torch.ones(500, 300), "dead", relative_margin=0.2)
    assert result.by_layer["tried"].iloc[1] > 10 * result.pairs * 2 / 302
    assert result.sdc.low < 1 / 302 < result.sdc.high


def test_a_worst_layer_is_named_only_if_the_intervals_set_it_apart():
    model, x = nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(3))), torch.randn(500, 8)
    for layer in model:
        nn.init.eye_(layer.weight)
    assert "No one layer" in outlast.assess(model, x, "dead", budget=2000).conclusion()
    model[2].weight.data = torch.randn(8, 8)
    result = outlast.assess(model, x, "dead", budget=20_000)
    assert "Layer 2.weight has 33%" in result.conclusion()


def test_draws_are_uniform_within_a_stratum_and_widths_come_from_the_type():
    model = nn.Linear(5, 4).half()
    wear = outlast.Wear("bitflip", "links")
    population = Population(wear, wear.groups(model))
    assert population.count == 20 * 16
    drawn = population.draw(np.zeros(4000, int), np.random.default_rng(0)).to_frame()
    assert chisquare(np.bincount(drawn["index"], minlength=20)).pvalue > 0.001


def test_transient_faults_in_activations(case):
    model, x = case[0], case[1][:20]
    rows = [
        (name, index, bit)
        for name, size in [("0", 2), ("2", 5), ("4", 4)]
        for index in range(size)
        for bit in (30, 31)
    ]
    frame = pd.DataFrame(rows, columns=["tensor", "index", "bit"]).assign(fault="bitflip", site="activation")
    healthy, faulty = faulty_outputs(model, x, outlast.Schedule.from_frame(frame))
    changed = (faulty.argmax(-1) != healthy.argmax(-1)) | ~faulty.isfinite().all(-1)
    result = outlast.assess(model, x, outlast.BitFlip([30, 31]), on="activations", exhaustive=True)
    assert result.sdc.value == pytest.approx(changed.double().mean().item())
    assert outlast.assess(model, x, on="activations", match="3", budget=50).by_layer.index.tolist() == ["3"]


def test_a_saved_result_names_its_reference_and_holds_the_heat_map(case, tmp_path):
    model, x, *_ = case
    result = outlast.assess(model, x, budget=500)
    result.save(tmp_path)
    record = json.loads((tmp_path / "result.json").read_text())
    assert record["sdc"] == vars(result.sdc)
    assert any("evaluation mode" in sentence for sentence in record["assumptions"])
    assert (tmp_path / "heat_map.png").stat().st_size
    assert outlast.Schedule.from_frame(pd.read_csv(tmp_path / "worst_faults.csv")) == result.worst


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"match": "conv*"}, "0.weight"),
        ({"on": "activations", "match": "conv*"}, "could match: 0, 1"),
        ({"exhaustive": True, "budget": 5}, "no margin"),
        ({"exhaustive": True, "fault": "noise"}, "at random"),
        ({"relative_margin": 0}, "above 0"),
        ({"relative_margin": 10}, "between"),
        ({"budget": 0.5}, "whole number"),
        ({"budget": 5, "any_input": True}, "300 pairs"),
        ({"fault": "drift"}, "lifetime"),
    ],
)
def test_bad_input_is_named(case, options, message):
    with pytest.raises(outlast.InputError, match=message):
        outlast.assess(case[0], case[1], **options)
