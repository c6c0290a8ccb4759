import numpy as np
import pandas as pd
import pytest
import torch
from campaigns.loop import SERIAL, assert_as_in_the_loop, faulty_outputs, some_faults
from faults.formats import BUILDERS, built
from torch import nn

import outlast
from outlast import BitFlip, Block, Burst, Exactly, Schedule, StuckBit, Wear
from outlast.campaigns import campaign
from outlast.campaigns.graph.injection import WeightInjector

HIGH = BitFlip(range(21, 32))


def cnn():
    layers = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(16, 5)
    return nn.Sequential(*layers).eval(), torch.randn(12, 2, 4, 4)


def grouped(schedule, size):
    """Its rows, dealt into injections of about that size."""
    numbers = np.random.default_rng(0).integers(len(schedule) // size, size=len(schedule))
    return Schedule.from_frame(schedule.to_frame().assign(injection=numbers))


@pytest.mark.parametrize("on", ["memory", "nodes", "activations"])
@pytest.mark.parametrize(
    "fault",
    [
        Burst({2: 1, 3: 1}, fault=HIGH),
        Burst(4, 3, StuckBit(bits=range(21, 32))),
        "word",
        "column",
        Block("noise", (1, None)),
        Block("stuck", (2, 2)),
    ],
    ids=str,
)
def test_an_event_does_what_it_does_in_the_loop(fault, on):
    model, x = cnn()
    result = assert_as_in_the_loop(model, x, some_faults(model, x, fault, on))
    assert result.route == "graph"
    assert result.changed.shape == (40, 12)
    assert 0 < result.changed.mean() < 1


@pytest.mark.parametrize(
    ("on", "route"), [("memory", "graph"), ("nodes", "graph, but plain"), ("memory", "plain")]
)
def test_an_injection_may_span_tensors_and_sites(on, route, monkeypatch):
    monkeypatch.setattr(campaign, "_FEW_FAULTS", 99 if route == "plain" else -1)
    model, x = cnn()
    rows = some_faults(model, x, BitFlip([23, 24, 30, 31]), "memory", 60) + some_faults(model, x, "dead", on)
    result = assert_as_in_the_loop(model, x, grouped(rows, 3) + rows[:5], route)
    assert result.route.startswith("graph, but") == (on == "nodes")
    assert 0 < result.changed.mean() < 1


@pytest.mark.parametrize("name", BUILDERS)
def test_bursts_cross_the_words_of_every_number_format(name):
    model, x = built(name)
    schedule = Wear(Burst({2: 1, 9: 1}), when=Exactly(60)).sample(model)
    assert assert_as_in_the_loop(model, x, schedule, tie=1e-2).changed.any()


def test_hits_on_one_word_come_in_the_order_of_their_times():
    model, x = nn.Linear(1, 2, bias=False), torch.ones(1, 1)
    model.weight.data = torch.tensor([[2.0], [1.0]])
    rows = [
        *[(5, 0, "bitflip", 31, None)] * 2,
        (3, 1, "stuck", None, 0.5), (3, 0, "stuck", None, 3),
        (4, 0, "stuck", None, 3), (4, 1, "bitflip", 31, None),
        (None, 0, "bitflip", 31, None),
    ]  # fmt: skip
    frame = pd.DataFrame(rows, columns=["injection", "time", "fault", "bit", "value"])
    schedule = Schedule.from_frame(frame.assign(tensor="weight", index=0))
    table = assert_as_in_the_loop(model, x, schedule).to_frame()
    assert table[["sdc", "without_effect", "failures"]].values.tolist() == [
        [0, True, 2], [1, False, 2], [0, False, 2], [1, False, 1],
    ]  # fmt: skip


def test_a_burst_within_a_word_takes_the_short_cuts(monkeypatch):
    monkeypatch.delattr(WeightInjector, "_rerun")
    model, x = cnn()
    schedule = some_faults(model, x, Burst(2, fault=BitFlip(range(22, 26))), "links")
    assert assert_as_in_the_loop(model, x, schedule).changed.any()


@pytest.mark.parametrize("fault", [Burst(2, 2, BitFlip([29, 30, 31])), Block("dead", (1, None))], ids=str)
def test_assess_counts_every_event_and_samples_around_that(fault):
    model, x = cnn()
    every = Wear(fault, "links", Exactly(fraction=1)).sample(model)
    healthy, faulty = faulty_outputs(model, x, every)
    rates = ((faulty.argmax(-1) != healthy.argmax(-1)) | ~faulty.isfinite().all(-1)).double().mean(1)
    counted = outlast.assess(model, x, fault, on="links", exhaustive=True, jobs=SERIAL)
    assert counted.sdc.value == pytest.approx(rates.mean().item())
    worst = outlast.replay(model, x, counted.worst, jobs=SERIAL).changed.mean(1)
    assert worst == pytest.approx(rates.sort(descending=True).values[: len(worst)].numpy())
    assert len(counted.tables()["worst_faults"]) == len(worst) < len(counted.worst)
    sampled = outlast.assess(model, x, fault, on="links", budget=100, jobs=SERIAL).sdc
    assert sampled.low < counted.sdc.value < sampled.high


def test_events_of_random_sizes_cannot_be_counted():
    with pytest.raises(outlast.InputError, match="at random"):
        outlast.assess(*cnn(), "burst", exhaustive=True)


def test_a_life_counts_events_and_ends_with_the_first_dead_row():
    model, x = nn.Linear(10, 10, bias=False), torch.eye(10).repeat(10, 1)
    model.weight.data = 1 + torch.eye(10)
    wear = Wear(Block("dead", (1, None)), when=Exactly(fraction=0.5))
    options = {"strategies": "single", "stream": x, "runs": 4, "horizon": 10**6, "jobs": SERIAL}
    assert outlast.lifetime(model, (x, x.argmax(1)), wear, **options)["single"].life.value == pytest.approx(
        0.1
    )


def test_a_sweep_fails_whole_rows():
    model, x = nn.Linear(10, 10, bias=False), torch.eye(10)
    model.weight.data = 1 + torch.eye(10)
    result = outlast.sweep(model, x, Block("dead", (1, None)), rates=[0.2, 0.7], runs=3, jobs=SERIAL)
    assert result.scores == pytest.approx(np.array([[0.8, 0.3]] * 3))


@pytest.mark.parametrize("fault", ["burst", "word", "row", "column"])
def test_a_sweep_finds_rates_for_any_preset(fault):
    scores = outlast.sweep(*cnn(), fault, runs=4, jobs=SERIAL).scores.mean(0)
    assert scores[0] > scores[-1]
