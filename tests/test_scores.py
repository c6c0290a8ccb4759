import pytest
import torch
from sklearn.datasets import load_digits
from sklearn.metrics import accuracy_score, balanced_accuracy_score, r2_score

from outlast import InputError
from outlast.answers import class_axis
from outlast.scores import Scorer

NAN, INF = float("nan"), float("inf")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def test_a_non_finite_output_is_never_scored_as_a_class():
    outputs = torch.tensor([[NAN, 0], [INF, 0], [1, -INF], [1, 0]])
    assert Scorer(torch.zeros(4, dtype=torch.long), torch.zeros(4, 2))(outputs) == 0.25


def test_stacked_outputs_get_a_score_each():
    healthy = torch.eye(3)
    assert Scorer(torch.arange(3), healthy)(torch.stack([healthy, healthy.roll(1, 0)])).tolist() == [1, 0]


def test_classes_lie_along_the_last_axis_of_a_sequence():
    outputs = torch.randn(4, 7, 5)
    assert Scorer(outputs.argmax(-1), outputs)(outputs) == 1


@pytest.mark.parametrize("squash", [torch.sigmoid, torch.clone])
def test_one_output_is_a_logit_or_a_probability(squash):
    outputs = squash(torch.tensor([[-2.0], [-0.1], [0.1], [3.0]]))
    assert Scorer(torch.tensor([0, 0, 1, 0]), outputs)(outputs) == 0.75


def test_balanced_accuracy_agrees_with_scikit_learn():
    outputs, targets = torch.randn(60, 3), torch.tensor([0] * 50 + [2] * 10)
    outputs[:, 1] = -9
    score = Scorer(targets, outputs, balanced=True)
    assert score(outputs).item() == pytest.approx(balanced_accuracy_score(targets, outputs.argmax(1)))
    assert (score.constant, Scorer(targets, outputs).constant) == (0.5, 50 / 60)


def test_r2_agrees_with_scikit_learn_and_has_a_floor():
    targets = torch.randn(50, 2) * torch.tensor([1, 3])
    outputs = targets + torch.randn(50, 2)
    score = Scorer(targets, outputs)
    assert score(outputs) == pytest.approx(r2_score(targets, outputs), rel=1e-5)
    assert score(outputs * NAN) == score(outputs * INF) == -1


@pytest.mark.parametrize("shape", [(50, 3), (50, 24), (50, 6, 3), (50, 3, 4, 4)])
def test_r2_is_the_same_in_any_units(shape):
    targets, noise = torch.randn(2, *shape)
    units = torch.logspace(-6, 9, shape[class_axis(targets)])
    units = units[:, None, None] if len(shape) == 4 else units
    errors = noise * torch.linspace(0, 1, len(units)).reshape(units.shape)
    by_output = zip(*(each.unbind(class_axis(each)) for each in (targets, targets + errors)), strict=True)
    each = [
        r2_score(*(one.reshape(50, -1) for one in two), multioutput="variance_weighted") for two in by_output
    ]
    outputs = (targets + errors) * units
    assert Scorer(targets * units, outputs)(outputs) == pytest.approx(sum(each) / len(each), abs=1e-4)


def test_the_pixels_of_a_flattened_image_share_one_variance():
    pixels = torch.tensor(load_digits().data)
    outputs = pixels + torch.randn_like(pixels)
    pooled = 1 - (outputs - pixels).square().mean() / pixels.var(0, correction=0).mean()
    assert Scorer(pixels, outputs)(outputs) == pytest.approx(pooled)


def test_a_constant_output_earns_nothing_and_may_not_go_wrong():
    targets = torch.stack([torch.randn(50), torch.full((50,), 7.1)], 1)
    outputs = targets + torch.randn(50, 2) * torch.tensor([0.5, 1e-3])
    score = Scorer(targets, outputs)
    assert score(outputs) == pytest.approx(r2_score(targets[:, 0], outputs[:, 0]), abs=1e-4)
    assert score(outputs * torch.tensor([1, 0])) < 0


@pytest.mark.parametrize(("shape", "axis"), [((5, 3, 3, 3), 1), ((5, 4, 4, 3), -1), ((5, 3, 7), 1)])
def test_class_maps_are_read_along_the_axis_of_their_classes(shape, axis):
    outputs = torch.randn(shape)
    labels = torch.randint_like(outputs.argmax(axis), 3)
    right = (outputs.argmax(axis) == labels).double().mean().item()
    assert Scorer(labels, outputs)(torch.stack([outputs, outputs * NAN])).tolist() == [right, 0]


@pytest.mark.parametrize("balanced", [False, True])
def test_positions_without_a_label_are_left_out(balanced):
    outputs, labels = torch.randn(30, 6, 3), torch.randint(3, (30, 6))
    known = torch.rand(30, 6) < 0.6
    outputs[~known], labels[~known] = NAN, -100
    expected = balanced_accuracy_score if balanced else accuracy_score
    found = Scorer(labels, outputs, balanced)(outputs)
    assert found == pytest.approx(expected(labels[known], outputs[known].argmax(-1)))


def test_the_variance_of_balanced_accuracy_is_that_of_two_recalls():
    labels = torch.tensor([0] * 980 + [1] * 20)
    outputs = torch.tensor([-1.0] * 970 + [1.0] * 22 + [-1.0] * 8)
    score = Scorer(labels, outputs, balanced=True)
    expected = (970 * 10 / 980**3 + 12 * 8 / 20**3) / 4
    assert score.variance(outputs, float(score(outputs))) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("targets", "message"),
    [
        (torch.tensor([0, 3]), "3 classes"),
        (torch.tensor([0.0, 1.0]), "do not fit"),
        (torch.ones(2, 3), "the same"),
    ],
)
def test_targets_that_do_not_fit_are_refused(targets, message):
    with pytest.raises(InputError, match=message):
        Scorer(targets, torch.zeros(2, 3))
