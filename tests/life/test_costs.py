"""Spares, safe memory, writes, limits, and a chip that has faults from the start."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch

import outlast
from outlast import Exactly, InputError, Jobs, Strategy, Wear
from outlast.life.spares import past_the_spares

ALL_STICK = Wear("stuck", when=Exactly(fraction=1))
LINKS, NUMBERS = 288, 316


def lifetime(members, data, wear=ALL_STICK, **settings):
    return outlast.lifetime(members, data, wear, **{"horizon": 3200, "runs": 6, "jobs": Jobs(1)} | settings)


@pytest.fixture(scope="module")
def life(_trained_on_blobs, blobs):
    names = ["single", "tmr", "spare-cells", "cold-spares", "paper", "heal", "frugal"]
    return lifetime(_trained_on_blobs, blobs, strategies=names, safe_memory=3000)


def test_spare_cells_leave_as_many_links_failed_as_handing_them_out_one_by_one(members):
    wear = Wear("dead", when=outlast.Weibull(scale=70, shape=1))
    pool = [wear.sample(members[0], 100, seed) for seed in range(3)]
    holds = {(0, row.tensor, row.index) for row in ALL_STICK.sample(members[0]).to_frame().itertuples()}
    free, lost = {(copy, *cell[1:]) for cell in holds for copy in (1, 2)}, []
    events = [
        (row.time, (place, row.tensor, row.index))
        for place, each in enumerate(pool)
        for row in each.to_frame().itertuples()
    ]
    for time, cell in sorted(events):
        if cell in free:
            free.remove(cell)
        elif free:
            holds.add(free.pop())
        else:
            lost.append(time)
    assert 0 < len(lost) < LINKS
    assert past_the_spares(pool, LINKS).times().tolist() == lost


def test_spare_cells_last_until_they_run_out_and_then_as_one_network(life):
    spared, single = life["spare-cells"], life["single"]
    assert spared.life.value == pytest.approx(2 / 3 + single.life.value / 3, abs=0.03)
    assert spared.storage_bytes - spared.safe_bytes == life["tmr"].storage_bytes
    assert spared.safe_bytes == single.storage_bytes + np.ceil(LINKS * np.log2(3 * LINKS) / 8)


def test_cold_spares_last_the_sum_of_single_lives(life, members, blobs):
    singles = lifetime(members, blobs, strategies=["single"], runs=18)["single"].times.reshape(3, 6)
    cold = life["cold-spares"]
    np.testing.assert_allclose(cold.times, singles.sum(0), rtol=0.05)
    assert cold.time.low < cold.time.value < cold.time.high
    assert cold.life.value == pytest.approx(cold.time.value / 3200, abs=0.03)
    assert (cold.storage_bytes, cold.safe_bytes, cold.compute, cold.writes) == (12 * NUMBERS, 0, 1, 0)


def test_writes_are_counted_for_every_kind_of_repair(life, members, blobs):
    assert life["paper"].writes == pytest.approx(life["paper"].times.mean() / 64, abs=1)
    assert 10 * life["frugal"].writes < life["heal"].writes < life["heal"].times.mean() / 64

    class Nudge(outlast.Repair):
        def step(self, inputs, labels):
            self.cluster.members[0][2].bias.data += 1e-3

    own = Strategy("own", 1, repair=Nudge())
    wear = Wear(outlast.BitFlip([0]), when=outlast.Poisson(0.002))
    found = lifetime(members, blobs, wear, strategies=[own, "reload", "secded+scrub"], runs=2)
    assert found["own"].writes == pytest.approx(4 * 50 / NUMBERS)
    assert found["reload"].writes == 100
    assert 0 < found["secded+scrub"].writes < 20 / NUMBERS


@pytest.mark.parametrize(
    "limits", [{}, {"safe_memory": 0}, {"writes": 0}, {"safe_memory": 1000, "writes": 5}]
)
def test_the_recommendation_is_the_best_within_the_limits(limits, life):
    limited = copy.copy(life)
    limited.settings = replace(life.settings, **{"safe_memory": None} | limits)
    table = limited.summary()
    fits = (table.safe_bytes <= limits.get("safe_memory", np.inf)) & (
        table.writes <= limits.get("writes", np.inf)
    )
    assert table.within_limits.equals(fits)
    assert table.time[fits][limited.recommended] >= 0.95 * table.time[fits].max()
    assert ("With no limit, the choice would be" in limited.conclusion()) == bool(limits)


def test_the_conclusion_names_costs_assumptions_and_the_fair_baseline(life):
    assert life["frugal"].safe_bytes in range(2900, 3001)
    assert {"of it safe", "writes", "in limits"} <= set(life.overview())
    few = copy.copy(life)
    few.strategies = {name: life[name] for name in ("single", "tmr", "heal")}
    assert few.recommended == "tmr"
    few.settings = replace(life.settings, safe_memory=None)
    for words in (
        "kB of it safe",
        "writes to each",
        "safe memory never fails",
        "backward pass",
        "memory is tmr,",
    ):
        assert words in few.conclusion()
    few.strategies, few.settings = {"heal": life["heal"]}, life.settings
    assert few.recommended is None
    assert "No strategy keeps within 3,000 bytes of safe memory" in few.conclusion()


def test_a_chip_is_mended_before_service_and_kept_mended_in_it(members, blobs):
    (x, y), analog = blobs, outlast.Crossbar().map(members[0])
    chip = Wear("stuck", "cells", Exactly(fraction=0.3)).sample(analog)
    once = Strategy("once", 1, hardening=["compensate"])
    again = Strategy.named("compensate", repair=outlast.Recompensate(400, rows=64))
    found = lifetime(
        analog, blobs, chip=chip, strategies=["single", once, again, "compensate+heal-1"], runs=2
    )
    for name, model in ("single", analog), ("once", found.model("once")):
        with outlast.damage(model, chip):
            assert found[name].healthy_score == pytest.approx(
                (model(x).argmax(1) == y).float().mean().item(), abs=0.04
            )
    assert found["single"].time.value == 0 < found["once"].time.value
    assert found["once"].time.value < min(
        found[name].time.value for name in ("compensate", "compensate+heal-1")
    )
    assert found["once"].failed[0, [0, -1]].tolist() == pytest.approx([0.3, 1], abs=0.002)
    assert found["once"].safe_bytes == 0 < 4 * NUMBERS < found["compensate"].safe_bytes


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"strategies": ["compensate+heal"]}, "needs a fault map"),
        ({"strategies": ["compensate+reload"]}, "would undo"),
        ({"strategies": ["spare-cells"], "wear": "bitflip"}, "use reload"),
        ({"strategies": ["frugal"], "safe_memory": 100}, "more `memory`"),
        ({"chip": outlast.Schedule.from_map({"other": torch.ones(2, 2)})}, "has no tensor"),
        ({"safe_memory": -1}, "safe_memory must be"),
        ({"writes": float("nan")}, "writes must be"),
    ],
)
def test_bad_input_names_its_cause(change, message, members, blobs):
    with pytest.raises(InputError, match=message):
        lifetime(members, blobs, **change)
