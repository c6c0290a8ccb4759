import numpy as np
import pytest
from scipy import stats

from outlast.stats.estimate import Estimate, mean_of
from outlast.stats.survival import (
    ERRORS,
    median_is_censored,
    median_life,
    median_life_under_error,
    ratio_of_medians,
)


@pytest.mark.parametrize("horizon", [0.8, 100])
@pytest.mark.parametrize("runs", [3, 6, 16])
def test_the_median_interval_covers_the_truth_censored_or_not(runs, horizon):
    lives = np.random.default_rng(0).exponential(size=(2000, runs))
    found = [median_life(np.minimum(row, horizon), row > horizon, np.inf) for row in lives]
    assert np.mean([each.low <= np.log(2) <= each.high for each in found]) >= 0.95


def test_the_interval_is_scipys():
    lives = np.random.default_rng(1).random(16)
    found = median_life(lives, lives > 1, 1)
    assert (found.low, found.high) == tuple(stats.quantile_test(lives).confidence_interval())


def test_runs_that_outlive_the_horizon_leave_only_a_lower_bound():
    lives = np.array([1.0, 2, 5, 5, 5, 5, 5, 5])
    assert median_is_censored(lives, lives == 5)
    assert median_life(lives, lives == 5, np.inf) == Estimate(5, 1, np.inf)
    assert not median_is_censored(np.array([1.0, 2, 5]), np.array([False, False, True]))


def lives_under_error(rng, scale, error):
    """Sixteen lives, all moved by one draw of an error in the scores, and what other errors would give."""
    return scale * rng.weibull(3, 16) * np.exp(error * (rng.normal() + ERRORS[:, None]))


@pytest.mark.parametrize(("error", "widest"), [(0, 2.2), (0.3, 6)])
def test_the_ratio_interval_covers_the_truth(error, widest):
    rng, nobody = np.random.default_rng(0), np.zeros((len(ERRORS), 16), bool)
    found = [
        ratio_of_medians(lives_under_error(rng, 3, error), nobody, lives_under_error(rng, 1, error), nobody)
        for _ in range(200)
    ]
    assert np.mean([each.low <= 3 <= each.high for each in found]) >= 0.93
    assert np.median([each.high / each.low for each in found]) < widest


def test_a_life_covers_the_truth_when_all_runs_share_an_error_in_their_scores():
    rng, nobody, truth = np.random.default_rng(0), np.zeros((len(ERRORS), 16), bool), np.log(2) ** (1 / 3)
    samples = [lives_under_error(rng, 1, 0.3) for _ in range(400)]
    found = [median_life_under_error(each, nobody, np.inf) for each in samples]
    blind = [median_life(each[len(ERRORS) // 2], nobody[0], np.inf) for each in samples]
    assert np.mean([each.low <= truth <= each.high for each in found]) >= 0.93
    assert np.mean([each.low <= truth <= each.high for each in blind]) < 0.75


def test_the_interval_of_a_mean_is_students():
    values = [1.0, 2, 4, 8]
    found = mean_of(values)
    assert (found.low, found.high) == pytest.approx(stats.ttest_1samp(values, 0).confidence_interval())
