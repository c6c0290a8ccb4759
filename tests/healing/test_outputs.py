"""Healing does not depend on units, masked classes or padding."""

import copy

import pytest
import torch
from torch import nn

from outlast import BitFlip, Cluster, Exactly, Healer, Wear, damage


def heal(model, inputs, task, fault="dead", fraction=0.3, labels=None):
    """The answers and the health: when new, when damaged, and after healing."""
    healer = Healer(model, inputs, task=task)
    stages = [(healer.answer(inputs), None)]
    with damage(model, Wear(fault, when=Exactly(fraction=fraction)).sample(model)):
        stages.append((healer.answer(inputs), healer.health()))
        for _ in range(60):
            healer(inputs, labels)
        return [*stages, (healer.answer(inputs), healer.health())]


class Then(nn.Module):
    def __init__(self, model, function):
        super().__init__()
        self.model, self.function = copy.deepcopy(model), function

    def forward(self, x):
        return self.function(self.model(x), x)


@pytest.mark.parametrize("units", [[1e-9] * 2, [1e12] * 2, [1e-4, 1e4]])
def test_a_regression_heals_alike_in_any_units(units):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(5, 24), nn.Tanh(), nn.Linear(24, 2)), torch.randn(300, 5)
    units = torch.tensor(units)
    _, (_, hurt), (usual, health) = heal(copy.deepcopy(model), x, "regression")
    _, (_, also_hurt), (scaled, _) = heal(Then(model, lambda y, _: y * units), x, "regression")
    assert health.lost.value < hurt.lost.value / 5
    assert also_hurt.lost.value == pytest.approx(hurt.lost.value, rel=1e-3)
    torch.testing.assert_close(scaled / units, usual, atol=0.01, rtol=0)


@pytest.mark.parametrize("fault", ["dead", "bitflip"])
def test_links_that_carry_the_unit_of_the_inputs_heal_alike(fault, members, blobs):
    x, model, tiny = blobs[0][:400], members[0], copy.deepcopy(members[0])
    tiny[0].weight.data /= 2**14
    agreements = []
    for each, inputs in (model, x), (tiny, x * 2**14):
        kind = BitFlip([26]) if fault == "bitflip" else fault
        (new, _), _, (healed, _) = heal(each, inputs, "classification", kind)
        agreements.append((new.argmax(1) == healed.argmax(1)).float().mean())
    assert min(agreements) > 0.9


@pytest.mark.parametrize("fill", [-1e9, torch.finfo().min])
def test_a_classifier_that_masks_classes_heals(fill, members, blobs):
    x = blobs[0][:400]
    model = Then(
        members[0], lambda y, x: y.masked_fill((x[:, :1] > 0) & (torch.arange(y.shape[1]) == 0), fill)
    )
    (new, _), (hurt, _), (healed, _) = heal(model, x, "classification", fraction=0.6)
    wrong = [(each.argmax(1) != new.argmax(1)).sum() for each in (hurt, healed)]
    assert wrong[1] < wrong[0] / 2


class Tagger(nn.Sequential):
    def forward(self, input_ids, attention_mask):
        return super().forward(input_ids)


@pytest.mark.parametrize("taught", [False, True])
def test_padding_changes_neither_health_nor_healing(taught):
    torch.manual_seed(0)
    model, ids = Tagger(nn.Embedding(40, 12), nn.Linear(12, 4)), torch.randint(1, 40, (200, 3))
    labels, results = model(ids, None).argmax(-1), []
    for padding in (0, 20):
        padded = nn.functional.pad(ids, (0, padding))
        inputs = {"input_ids": padded, "attention_mask": (padded != 0).long()}
        given = nn.functional.pad(labels, (0, padding), value=-100) if taught else None
        _, (_, hurt), (healed, _) = heal(copy.deepcopy(model), inputs, "classification", labels=given)
        results.append((hurt.lost.value, healed[:, :3]))
    assert results[0][0] == pytest.approx(results[1][0], rel=1e-4)
    assert results[0][0] > 0.02
    torch.testing.assert_close(results[0][1], results[1][1], atol=0.01, rtol=0)


def test_loading_clean_weights_does_not_mend_a_healers_dead_links(members, blobs):
    x, cluster = blobs[0], Cluster(members)
    healer, golden = Healer(cluster, x, task="classification"), copy.deepcopy(cluster.state_dict())
    with damage(cluster, Wear("dead", when=Exactly(fraction=0.7)).sample(cluster)):
        damaged = healer.answer(x)
        cluster.load_state_dict(golden)
        assert torch.equal(healer.answer(x), damaged)


def test_an_output_whose_own_links_are_small_heals_as_the_others_do():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(5, 24), nn.Tanh(), nn.Linear(24, 2)), torch.randn(300, 5)
    small, units = copy.deepcopy(model), torch.tensor([1, 1e-3])
    small[2].weight.data *= units[:, None]
    small[2].bias.data *= units
    (new, _), (hurt, _), (usual, _) = heal(model, x, "regression")
    healed = heal(small, x, "regression")[-1][0] / units
    before, expected, found = ((each - new).square().mean(0) for each in (hurt, usual, healed))
    assert (found < before / 5).all()
    assert (found < 2 * expected).all()


def test_an_offset_in_an_output_does_not_hinder_healing():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(5, 24), nn.Tanh(), nn.Linear(24, 2)), torch.randn(300, 5)
    model[2].bias.data += torch.tensor([4885.0, 235.0])
    (new, _), (hurt, _), (healed, _) = heal(model, x, "regression")
    assert (healed - new).square().mean() < (hurt - new).square().mean() / 10


@pytest.mark.parametrize("tail", [nn.Softmax(-1), nn.Tanh(), nn.LayerNorm(4)])
def test_a_wild_weight_is_mended_at_once_behind_a_bounded_output(tail, members, blobs):
    x, model = blobs[0][:64], nn.Sequential(members[0], tail)
    healer = Healer(model, blobs[0], task="classification")
    healthy = [healer(x) for _ in range(80)][-1].argmax(1)
    for answer in healer, healer.answer:
        members[0][0].weight.data[0, 0] = 1e12
        assert (answer(x).argmax(1) == healthy).float().mean() > 0.95
