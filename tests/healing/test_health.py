"""`health` warns before the score is gone, or says that it cannot tell."""

import copy

import pytest
import torch
from sklearn.metrics import balanced_accuracy_score, roc_auc_score
from torch import nn

import outlast
from outlast import Cluster, Exactly, Healer, Wear, damage

CLASSES = {"task": "classification"}


def worn(healer, x, seed=0, steps=200):
    """Serve `x` while all links die, pausing every few batches."""
    schedule = Wear("dead", when=Exactly(fraction=1)).sample(healer.cluster, steps, seed)
    with damage(healer.cluster, schedule) as damaged:
        for step in range(steps):
            damaged.advance(step)
            healer(x[torch.arange(64 * step, 64 * step + 64) % len(x)])
            if step % 4 == 0:
                yield healer.health()


def accuracy(model, x, y):
    return (model(x).argmax(1) == y).float().mean().item()


@pytest.mark.parametrize("seed", range(3))
def test_it_tracks_the_true_loss_and_warns_before_the_end_of_life(seed, members, blobs):
    cluster = Cluster(members)
    healer, healthy = Healer(cluster, blobs[0], **CLASSES), accuracy(cluster, *blobs)
    assert (healer.health().lost.value, healer.health().metric) == (0, "accuracy")
    seen = [(healthy - accuracy(cluster, *blobs), health) for health in worn(healer, blobs[0], seed)]
    assert not any(health.warning for _, health in seen[:12])
    assert all(health.warning for lost, health in seen if lost > 0.05)
    assert all(abs(health.lost.value - lost) < 0.1 for lost, health in seen)
    assert seen[-1][0] > 0.05


def test_a_few_anchors_do_not_claim_certainty(members, blobs):
    x, model = blobs[0], members[0]
    healers = [Healer(model, x, anchors=96, seed=seed, **CLASSES) for seed in range(40)]
    assert not healers[0].health().warning
    belief = model(x).softmax(1)
    with damage(model, Wear("dead", when=Exactly(fraction=0.35)).sample(model)):
        lost = (belief.amax(1) - belief.gather(1, model(x).argmax(1, keepdim=True))[:, 0]).mean()
        found = [each.health() for each in healers]
    assert lost > 0.02
    assert sum(each.lost.low <= lost <= each.lost.high for each in found) >= 38
    assert all(each.warning for each in found)
    assert not all(each.can_tell for each in found)


@pytest.fixture(scope="module")
def rare():
    """A model that finds a class of one row in a hundred, and its rows."""
    torch.manual_seed(0)
    y = (torch.rand(12_000) < 0.01).long()
    x = 1.1 * torch.randn(2, 12)[y] + torch.randn(len(y), 12)
    model = nn.Sequential(nn.Linear(12, 24), nn.ReLU(), nn.Linear(24, 2))
    outlast.train(model, (x, y), epochs=12, batch_size=256, rule=outlast.Adam(0.01))
    return model.eval(), x, y


def balanced(outputs, y):
    return float((outputs.argmax(1) == y).float()[y == y.max()].mean() + 1) / 2


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("metric", [None, balanced])
def test_a_rare_class_never_vanishes_unannounced(metric, seed, rare):
    model, x, y = copy.deepcopy(rare)
    healer = Healer(model, x, task=outlast.Classification(metric=metric), anchors=512, seed=seed)
    assert not healer.health().warning
    scores = [(balanced_accuracy_score(y, model(x).argmax(1)), each) for each in worn(healer, x, seed)]
    assert scores[-1][0] < scores[0][0] - 0.2
    assert all(health.warning for score, health in scores if score < scores[0][0] - 0.05)


def test_a_rare_class_gets_its_share_of_the_anchors_and_keeps_it_in_a_file(rare, tmp_path):
    model, x, _ = rare
    Healer(model, x, anchors=512, **CLASSES).save(tmp_path / "healer")
    healer = Healer.load(tmp_path / "healer", model)
    assert healer.repair.kept.answers.argmax(1).float().mean() > 0.1
    assert healer.health().metric == "balanced accuracy"


def test_it_cannot_tell_while_the_inputs_lie_where_no_anchor_does(members, blobs):
    x, y = blobs
    healer = Healer(members[0], x[y < 2], **CLASSES)
    for inputs, can_tell in (x[y < 2], True), (x + 3 * (y >= 2)[:, None], False), (x[y < 2], True):
        for batch in inputs[:600].split(20):
            healer(batch)
        assert healer.health().can_tell == can_tell != healer.health().warning
        assert healer.health().uncovered == pytest.approx(0 if can_tell else 0.5, abs=0.15)


def test_it_speaks_in_the_users_metric(members, blobs):
    def auroc(outputs, labels):
        return roc_auc_score(labels == 0, outputs[:, 0])

    (x, y), model = blobs, members[0]
    healer = Healer(model, x, task=outlast.Classification(metric=auroc), labels=y)
    healthy = auroc(model(x).detach(), y)
    with damage(model, Wear("stuck", when=Exactly(fraction=0.3)).sample(model)):
        lost, health = healthy - auroc(model(x).detach(), y), healer.health()
    assert health.metric == "auroc"
    assert lost > 0.02
    assert health.lost.low <= lost <= health.lost.high


def test_the_units_of_a_metric_change_no_warning(members, blobs):
    found = []
    for unit in 1, 2**-14:
        task = outlast.Regression(metric=lambda out, y, unit=unit: -unit * (out - y).abs().mean())
        model = copy.deepcopy(members[0])
        healer = Healer(model, blobs[0], task=task)
        model[2].bias.data[0] += 0.5
        health = healer.health(drop=0.5 * unit)
        found.append((health.warning, health.lost.high / unit))
    assert found[1] == pytest.approx(found[0])
    assert not found[0][0]
