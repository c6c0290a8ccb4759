"""The 95% interval of `evaluate` covers the score on the whole population."""

import pytest
import torch
from sklearn import metrics
from torch import nn

import outlast

POPULATION, ROWS, TRIALS = 100_000, 300, 200


def normal(*shape):
    return torch.randn(POPULATION, *shape)


def nearly_always_right():
    out = normal(3)
    y = (out + 0.03 * normal(3)).argmax(1)
    return out, y, outlast.Classification(), metrics.accuracy_score(y, out.argmax(1))


def rare_class():
    y = (normal() > 1.2).long()
    out = 2.0 * y - 1.5 + normal()
    task = outlast.Classification(balanced=True)
    return out, y, task, metrics.balanced_accuracy_score(y, out > 0)


def pixels_that_fail_together():
    out = normal(3, 1).expand(-1, -1, 16)
    y = (out + normal(3, 1)).argmax(1)
    return out, y, outlast.Segmentation(), float((out.argmax(1) == y).float().mean())


def mixed_units():
    y = normal(2) * torch.tensor([1.0, 1000.0])
    out = y + normal(2) * torch.tensor([0.7, 200.0])
    return out, y, outlast.Regression(), metrics.r2_score(y, out)


def own_metric():
    def correlation(outputs, targets):
        return torch.stack([outputs, targets]).corrcoef()[0, 1]

    y = normal()
    out = y + normal()
    return out, y, outlast.Regression(metric=correlation), float(correlation(out, y))


@pytest.mark.parametrize(
    "population", [nearly_always_right, rare_class, pixels_that_fail_together, mixed_units, own_metric]
)
def test_coverage(population):
    torch.manual_seed(0)
    out, y, task, truth = population()
    samples = zip(out.split(ROWS)[:TRIALS], y.split(ROWS), strict=False)
    scores = [outlast.evaluate(nn.Identity(), sample, task) for sample in samples]
    assert sum(each.low <= truth <= each.high for each in scores) >= 0.91 * TRIALS  # 95% less 2.6 errors.
    # It does not get there by being wide.
    spread = torch.tensor([each.value for each in scores]).std()
    assert sum(each.high - each.low for each in scores) / TRIALS < 1.5 * 3.92 * spread


def test_a_few_rows_that_are_not_finite_leave_a_metrics_interval_as_wide():
    torch.manual_seed(0)
    y = torch.arange(200) % 2
    scores, task = torch.randn(200, 1) + 1.3 * y[:, None] - 3, outlast.Classification(metric="auroc")

    def width(broken):
        model = torch.nn.Threshold(float(scores.sort(0).values[broken]) - 1e-6, torch.nan)
        found = outlast.evaluate(model, (scores, y), task)
        return found.high - found.low

    assert 0.7 * width(0) < width(5) < 2 * width(0)
