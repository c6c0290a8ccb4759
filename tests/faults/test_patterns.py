import itertools

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

import outlast
from outlast import FIT, BitFlip, Block, Burst, Exactly, InputError, Poisson, StuckBit, Wear, Weibull, damage
from outlast.modules import seeded


def events(wear, model, horizon=0, seed=0):
    """The (index, bit) cells of each injection."""
    failures = wear.sample(model, horizon, seed).failures
    parts = np.split(failures[["index", "bit"]], np.flatnonzero(np.diff(failures["injection"])) + 1)
    return [part.tolist() for part in parts]


def matrix(rows, columns, dtype=torch.float32):
    return nn.Linear(columns, rows, bias=False).to(dtype)


def words(layer):
    return layer.weight.detach().view(torch.int32).numpy().astype(np.uint32).ravel()


@pytest.mark.parametrize(("size", "interleave"), [(1, 1), (3, 1), (2, 2), (5, 4), (40, 3), (2, 9)])
def test_a_burst_is_a_run_of_the_memory_as_it_is_laid_out(size, interleave):
    runs = itertools.batched(range(7 + -7 % interleave), interleave, strict=True)
    memory = [(word, bit) for run in runs for bit in range(16) for word in run]
    bursts = [(memory + memory)[start : start + size] for start, (word, _) in enumerate(memory) if word < 7]
    expected = [[(word, bit) for word, bit in burst if word < 7] for burst in bursts]
    wear = Wear(Burst(size, interleave), when=Exactly(fraction=1))
    assert sorted(events(wear, matrix(1, 7, torch.float16))) == sorted(expected)


def test_sizes_follow_their_shares_and_a_rate_counts_events():
    wear = Wear(Burst({1: 0.9, 2: 0.09, 3: 0.01}), when=Poisson(1e-3, per_component=True))
    sizes = np.bincount(list(map(len, events(wear, matrix(50, 100), horizon=100))))[1:]
    assert wear.expected(matrix(50, 100), 100) == pytest.approx(16_000)
    assert stats.binomtest(sizes.sum(), 10**9, 16_000e-9).pvalue > 0.01
    assert stats.chisquare(sizes, sizes.sum() * np.array([0.9, 0.09, 0.01])).pvalue > 0.01
    assert len(wear.sample(matrix(50, 100), 100).times()) == sizes.sum()


def test_a_burst_strikes_only_the_bits_that_can_fail():
    wear = Wear(Burst(3, fault=StuckBit(1, bits=[4, 5, 31])), when=Exactly(fraction=1))
    assert sorted(events(wear, matrix(1, 1))) == [[(0, 4), (0, 5)], [(0, 5)], [(0, 31)]]


def test_interleaving_lets_a_code_correct_every_burst_that_would_otherwise_beat_it():
    with seeded(0):
        plain, x = nn.Linear(7, 3), torch.randn(20, 7)
    flips = Wear("bitflip", when=Exactly(1))
    coded = outlast.harden(
        plain, (x, plain(x).argmax(1)), flips, "secded", runs=2, jobs=outlast.Jobs(workers=1)
    ).model

    def wrong(interleave):
        schedule = Wear(Burst(2, interleave), when=Exactly(200)).sample(coded)
        return outlast.replay(coded, x, schedule, tolerance=1e-5, jobs=outlast.Jobs(workers=1)).changed.any(1)

    assert wrong(1).mean() > 0.7
    assert not wrong(2).any()


@pytest.mark.parametrize("shape", [(1, 1), (1, None), (None, 1), (2, 5), (9, 99)])
def test_blocks_tile_a_tensor(shape):
    layer, numbers = nn.Conv1d(4, 5, 3, bias=False), np.arange(60).reshape(5, 12)
    rows, columns = shape[0] or 5, shape[1] or 12
    corners = itertools.product(range(0, 5, rows), range(0, 12, columns))
    expected = [numbers[top : top + rows, left : left + columns].ravel().tolist() for top, left in corners]
    wear = Wear(Block("dead", shape), when=Exactly(fraction=1))
    assert wear.components(layer) == len(expected)
    assert sorted([index for index, _ in cells] for cells in events(wear, layer)) == expected


@pytest.mark.parametrize(("bits", "masks"), [(None, [0x3F0]), (4, [0xF0, 0x300]), (1, 16 << np.arange(6))])
def test_a_block_spans_some_bits_of_each_number(bits, masks):
    layer = matrix(3, 2)
    wear, healthy = Wear(Block(BitFlip(range(4, 10)), (None, 1), bits=bits), when=Exactly(1)), words(layer)
    seen = set()
    for seed in range(80):
        with damage(layer, wear.sample(layer, seed=seed)):
            seen.add(tuple((words(layer) ^ healthy).tolist()))
    assert seen == {(*pair,) * 3 for mask in masks for pair in ((mask, 0), (0, mask))}


def test_a_word_that_fails_becomes_random_and_never_stays_as_it_was():
    layer = matrix(40, 50)
    healthy = words(layer)
    with damage(layer, Wear("word", when=Exactly(fraction=1)).sample(layer)):
        flipped = (words(layer) ^ healthy)[:, None] >> np.arange(32) & 1
    assert stats.binomtest(flipped.sum(), flipped.size).pvalue > 0.01
    assert stats.chisquare(flipped.sum(0)).pvalue > 0.01
    assert len(Wear(Block("bitflip", share=1e-9), when=Exactly(50)).sample(layer)) == 50


@pytest.mark.parametrize("when", [Poisson(0.01, per_component=True), Poisson(640), FIT(1e6, 1000)])
def test_at_one_upset_a_bit_the_bits_that_end_up_wrong_are_those_struck_an_odd_number_of_times(when):
    layer = matrix(40, 50)
    schedule, healthy = Wear("bitflip", when=when).sample(layer, horizon=100), words(layer)
    hits = np.bincount(schedule.failures["index"] * 32 + schedule.failures["bit"], minlength=64_000)
    chances = [*stats.poisson.pmf(range(5), 1), stats.poisson.sf(4, 1)]
    assert stats.chisquare(np.bincount(hits.clip(max=5)), 64_000 * np.array(chances)).pvalue > 0.01
    with damage(layer, schedule) as damaged:
        damaged.advance()
        assert np.array_equal(
            (words(layer) ^ healthy)[:, None] >> np.arange(32) & 1, hits.reshape(-1, 32) % 2
        )
    assert np.array_equal(words(layer), healthy)


def test_a_scrubbed_mission_has_as_many_double_errors_late_as_early():
    layer, scrubs = matrix(25, 40), 100
    failures = Wear("bitflip", when=Poisson(1 / scrubs, per_component=True)).sample(layer, scrubs).failures
    upsets = np.zeros((scrubs, 1000), int)
    np.add.at(upsets, (failures["time"].astype(int), failures["index"]), 1)
    for half in np.split(upsets >= 2, 2):
        assert stats.binomtest(half.sum(), half.size, stats.poisson.sf(1, 32 / scrubs)).pvalue > 0.01


@pytest.mark.parametrize(
    ("fault", "when"),
    [("stuckbit", Poisson(0.02, per_component=True)), ("bitflip", Weibull(50)), ("bitflip", Exactly(500))],
)
def test_other_faults_and_laws_strike_no_bit_twice(fault, when):
    frame = Wear(fault, when=when).sample(matrix(4, 5), horizon=100).to_frame()
    assert len(frame) > 450
    assert not frame.duplicated(["index", "bit"]).any()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Burst(0), "size of a burst"),
        (lambda: Burst({2: -1}), "A share"),
        (lambda: Burst({}), "sum of the shares"),
        (lambda: Burst(2, interleave=0), "interleave"),
        (lambda: Burst(2, fault="dead"), "bitflip or stuckbit"),
        (lambda: Block("burst"), "plain fault"),
        (lambda: Block("dead", 4), r"\(rows, columns\)"),
        (lambda: Block("dead", (0, 1)), "rows"),
        (lambda: Block("dead", bits=1), "bit fault"),
        (lambda: Block("dead", share=0), "share"),
        (lambda: outlast.Mixture({Burst(2): 1, BitFlip(): 1}), "add the schedules"),
        (lambda: outlast.Schedule.from_map({"weight": [1]}, Block("dead")), "burst or a block"),
        (lambda: Wear("bitflip", when=Poisson(1e9)).sample(matrix(2, 2), 1e9), "memory"),
    ],
)
def test_bad_input_names_its_cause(make, message):
    with pytest.raises(InputError, match=message):
        make()
