import numpy as np
import pytest
from scipy.stats import binomtest

from outlast.stats.rates import bounded_mean, share_of
from outlast.stats.strata import Goal, Survey


@pytest.mark.parametrize(("events", "draws"), [(0, 1), (1, 1), (0, 300), (1, 300), (17, 40), (40, 40)])
def test_equal_weights_give_clopper_and_pearson(events, draws):
    rate, exact = bounded_mean(np.arange(draws) < events), binomtest(events, draws).proportion_ci()
    assert (rate.value, rate.low, rate.high) == pytest.approx((events / draws, exact.low, exact.high))
    assert share_of(events / draws, draws) == rate


def surveyed(sizes, rates, goal, seed):
    """A survey whose first guess is wrong: it expects the events in stratum 0."""
    rng, places = np.random.default_rng(seed), np.arange(len(sizes))
    survey = Survey(sizes, places % 8, np.where(places == 0, 0.25, 1e-4))
    while count := goal.next_round(int(survey.draws.sum()), survey.rate("event")):
        strata = survey.allocate(count, "event", rng)
        survey.record(strata, {"event": (rng.random(count) < rates[strata]) * 1.0})
    return survey.rate("event")


SIZES = np.repeat([10, 300, 5000, 20_000], 8)
POPULATIONS = {
    "concentrated": np.tile([0, 0, 0, 0, 0, 0, 0.3, 0], 4),
    "scattered": np.full(32, 0.004),
    "a loud small stratum and a quiet large one": np.where(
        SIZES == 10, 1, np.where(SIZES == 20_000, 0.0006, 0)
    ),
    "nearly always": np.full(32, 0.995),
}


@pytest.mark.parametrize("goal", [Goal(relative_margin=0.4), Goal(margin=0.01), Goal(budget=3000)], ids=str)
@pytest.mark.parametrize("name", POPULATIONS)
def test_intervals_cover_the_truth_however_sampling_stops(name, goal):
    rates = POPULATIONS[name]
    truth = SIZES @ rates / SIZES.sum()
    found = [surveyed(SIZES, rates, goal, seed) for seed in range(100)]
    assert sum(rate.low <= truth <= rate.high for rate in found) >= 92
    assert all(0 <= rate.low < rate.high <= 1 for rate in found)
    if goal.budget:
        values = np.array([rate.value for rate in found])
        assert abs(values.mean() - truth) < 3 * values.std() / 10
