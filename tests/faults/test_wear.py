import tracemalloc

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

import outlast
from outlast import FIT, BitFlip, Exactly, InputError, Poisson, Wear, Weibull, damage
from outlast.faults.kinds import PRESETS
from outlast.faults.targets import locate


def lopsided():
    return nn.Sequential(nn.Linear(100, 100), nn.LayerNorm(100), nn.Linear(100, 1))


def test_failures_fall_uniformly_over_components_not_layers():
    model, wear = lopsided(), Wear("dead", when=Exactly(50))
    rows = np.concatenate([wear.sample(model, seed=seed).failures for seed in range(400)])
    counts = np.bincount((rows["tensor"] * 10_000 + rows["index"]) // 100, minlength=101)
    assert stats.chisquare(counts).pvalue > 0.01


def test_half_the_links_means_exactly_half():
    model = lopsided()
    with damage(model, Wear("dead", when=Exactly(fraction=0.5)).sample(model)):
        assert sum(int((model[layer].weight == 0).sum()) for layer in (0, 2)) == 5050


@pytest.mark.parametrize(("dtype", "width"), [(torch.float32, 32), (torch.float16, 16), (torch.bfloat16, 16)])
def test_a_bit_error_rate_takes_its_width_from_the_type(dtype, width):
    frame = (
        Wear(BitFlip(), "links", when=Exactly(fraction=0.1)).sample(nn.Linear(50, 20).to(dtype)).to_frame()
    )
    assert len(frame.drop_duplicates(["index", "bit"])) == 100 * width
    assert set(frame.bit) == set(range(width))


def test_chosen_bits_are_the_only_components():
    frame = Wear(BitFlip([30, 31]), "links", when=Exactly(fraction=1)).sample(nn.Linear(2, 2)).to_frame()
    assert sorted(zip(frame["index"], frame.bit, strict=True)) == [(i, b) for i in range(4) for b in (30, 31)]


def test_the_stuck_preset_is_84_percent_dead_and_the_rest_at_either_end_of_the_range():
    model = nn.Linear(200, 100)
    peak = model.weight.abs().max().item()
    with damage(model, Wear("stuck", when=Exactly(fraction=1)).sample(model)):
        values, counts = model.weight.detach().unique(return_counts=True)
    assert values.tolist() == [-peak, 0, peak]
    assert stats.chisquare(counts, [1600, 16800, 1600]).pvalue > 0.01


@pytest.mark.parametrize(
    ("on", "count"),
    [
        ("links", 10_100),
        ("biases", 201),
        ("gains", 100),
        ("parameters", 10_401),
        (("links", "nodes"), 10_201),
    ],
)
def test_components_are_counted_by_kind(on, count):
    assert Wear("dead", on).components(lopsided()) == count


def test_weights_is_another_word_for_links():
    weights, links = (Wear("dead", (on, "biases"), Exactly(50)) for on in ("weights", "links"))
    assert weights == links
    assert weights.sample(lopsided()) == links.sample(lopsided())


def test_patterns_narrow_the_selection():
    assert Wear("dead", match="2").components(lopsided()) == 100
    assert Wear("dead", "parameters", match="*.weight", exclude="0").components(lopsided()) == 200


def test_every_weight_is_found_whatever_its_class():
    class Transposed(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.bias = nn.Parameter(torch.ones(3, 5)), nn.Parameter(torch.ones(5))
            self.register_buffer("codes", torch.ones(2, 2, dtype=torch.int8))
            self.register_buffer("mask", torch.ones(4, 4))

    model = nn.ModuleList([nn.LSTM(2, 3), nn.MultiheadAttention(4, 2), Transposed()])
    assert Wear("dead").components(model) == (24 + 36) + (48 + 16) + (15 + 4)
    assert Wear("dead", "nodes", match="2").components(model) == 5
    with pytest.raises(InputError, match=r"nodes of 0.weight_ih_l0, 0.weight_hh_l0, 1.in_proj_weight"):
        Wear("dead", "nodes").components(model)


def test_weights_that_cannot_be_reached_are_named():
    with pytest.raises(InputError, match=r"Cannot reach the links of 1\.weight"):
        Wear("dead").components(nn.Sequential(nn.Linear(2, 2), nn.LazyLinear(2)))


@pytest.mark.filterwarnings("ignore")
def test_opaque_weights_are_named_and_can_be_left_out():
    model = nn.Sequential(nn.Linear(4, 4), torch.ao.nn.quantized.Embedding(4, 4))
    with pytest.raises(InputError, match=r"Cannot reach the links of 1\._packed_params"):
        Wear("dead").components(model)
    assert Wear("dead", exclude="1").components(model) == 16


def test_sampling_a_billion_weights_needs_memory_only_for_the_failures():
    model = nn.Linear(100_000, 10_000, device="meta")
    tracemalloc.start()
    for when in (Exactly(1000), Poisson(1), Poisson(1e-9, per_component=True), Weibull(1e6), FIT(1, 1000)):
        assert 850 < len(Wear("stuck", when=when).sample(model, horizon=1000)) < 1150
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2e6


def test_one_seed_fixes_the_schedule():
    model, wear = lopsided(), Wear("stuck", when=Poisson(0.5))
    assert (
        wear.sample(model, 100, seed=3) == wear.sample(model, 100, seed=3) != wear.sample(model, 100, seed=4)
    )


@pytest.mark.parametrize(
    ("when", "cdf"),
    [
        (Exactly(fraction=0.5), lambda t: t / 200),
        (Poisson(50), lambda t: t / 200),
        (Poisson(0.02, per_component=True), stats.expon(scale=50).cdf),
        (FIT(1e5, hours=20_000), stats.expon(scale=50).cdf),
        (Weibull(80, 3), stats.weibull_min(3, scale=80).cdf),
    ],
)
def test_failure_times_follow_their_law(when, cdf):
    times = when.times(10_000, 100, np.random.default_rng(1))
    assert len(times) == pytest.approx(10_000 * cdf(100), rel=0.04)
    assert stats.kstest(times, lambda t: cdf(t) / cdf(100)).pvalue > 0.01
    assert stats.kstest(times, lambda t: (cdf(t) / cdf(100)) ** 1.15).pvalue < 0.001


def test_poisson_counts_are_poisson_and_stop_when_nothing_is_left():
    rng = np.random.default_rng(0)
    counts = np.bincount([len(Poisson(0.02).times(4, 100, rng)) for _ in range(4000)])
    chances = [*stats.poisson.pmf(range(4), 2), stats.poisson.sf(3, 2)]
    assert stats.chisquare(counts, 4000 * np.array(chances)).pvalue > 0.01


def test_a_larger_model_suffers_the_same_rate_per_component():
    small, large = nn.Linear(10, 10), nn.Linear(10, 30)
    assert Wear("dead", when=Exactly(5)).at_rate_of(small, large).when == Exactly(15)
    assert Wear("dead", when=Poisson(2)).at_rate_of(small, large).when == Poisson(6)
    assert Wear("dead", when=Weibull(9)).at_rate_of(small, large).when == Weibull(9)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Wear("dead", when=Exactly(1), match="fc*"), "could match: 0.weight, 2.weight"),
        (lambda: Wear("dead", when=Exactly(1), exclude="*"), "exclude all links"),
        (lambda: Wear("dead", when=Exactly(10_101)), "only 10,100"),
        (lambda: Wear("dead", when=Exactly(fraction=1e-6)), "rounds to no failure"),
        (lambda: Wear("dead", when=Poisson(-1)), "rate must be at least 0"),
        (lambda: Wear("dead", when=Poisson(1)), "horizon above 0"),
        (lambda: Wear("dead", when=Exactly(0.5)), "whole number"),
        (lambda: Wear("dead", when=0.5), "`when` must be"),
        (lambda: Wear("dead"), "no `when`"),
        (lambda: Wear("broken"), "Choose from: dead, stuck"),
        (lambda: Wear("dead", on="synapses"), "Choose from: memory, links"),
        (lambda: Wear(BitFlip([32]), when=Exactly(1)), "no bit 32"),
        (lambda: Wear(outlast.Weakened(1.5)), "between 0 and 1"),
        (
            lambda: Wear(outlast.Mixture({outlast.Dead(): 1, BitFlip(): 1}), when=Exactly(1)),
            "same components",
        ),
    ],
)
def test_bad_input_names_its_cause(make, message):
    with pytest.raises(InputError, match=message):
        make().sample(lopsided())


@pytest.mark.parametrize("horizon", [0, 100])
def test_rows_are_in_time_order_and_the_first_ones_are_a_fair_sample(horizon):
    model = nn.Sequential(nn.Linear(100, 100), nn.Linear(100, 100))
    frame = Wear("dead", when=Exactly(fraction=0.5)).sample(model, horizon).to_frame()
    assert frame.time.is_monotonic_increasing
    first = frame[:2000]
    counts = np.bincount((first.tensor == "1.weight") * 10 + first["index"] // 1000, minlength=20)
    assert stats.chisquare(counts).pvalue > 0.01


@pytest.mark.parametrize("horizon", [0, 10])
@pytest.mark.parametrize("fault", PRESETS)
def test_a_sample_does_what_its_table_says(fault, horizon):
    model = lopsided()
    sample = Wear(fault, "parameters", Exactly(30 if fault == "row" else 3000)).sample(model, horizon)
    states = []
    for schedule in (sample, outlast.Schedule.from_frame(sample.to_frame())):
        for target in locate(model, schedule):
            assert (sample.failures["index"][target.rows] == target.hits["index"]).all()
        with damage(model, schedule) as damaged:
            damaged.advance(6)
            states.append(nn.utils.parameters_to_vector(model.parameters()).view(torch.int32))
    assert torch.equal(*states)


def test_failing_half_of_a_tensor_takes_a_few_bytes_a_failure():
    model = nn.Linear(1000, 1000)
    tracemalloc.start()
    with damage(model, Wear("dead", when=Exactly(fraction=0.5)).sample(model)):
        peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 30 * 500_000


def test_noise_is_normal_with_the_deviation_asked_for():
    steps = Wear(outlast.Noise(0.3), when=Exactly(fraction=1)).sample(nn.Linear(200, 100)).to_frame()["value"]
    assert stats.kstest(steps, stats.norm(0, 0.3).cdf).pvalue > 0.01
    assert stats.kstest(steps, stats.norm(0, 0.33).cdf).pvalue < 0.01


@pytest.mark.parametrize(("fault", "width"), [("dead", 1), ("bitflip", 32)])
def test_stages_hold_exact_counts_and_any_component_is_as_likely_in_each(fault, width):
    model, wear = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 4)), Wear(fault, "links")
    counts, seen = [0, 2 * width, 2 * width, 9 * width], np.zeros((4, 18), int)
    for seed in range(300):
        failures = wear.draw_in_stages(wear.groups(model), counts, seed).failures
        words = failures["index"] + 6 * failures["tensor"]
        assert [int((failures["time"] <= stage).sum()) for stage in range(4)] == counts
        assert len(set(zip(words, failures["bit"], strict=True))) == counts[-1]
        np.add.at(seen, (failures["time"].astype(int), words), 1)
    assert (stats.chisquare(seen[[1, 3]], axis=1).pvalue > 0.01).all()
