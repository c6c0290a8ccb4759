"""Healing within a chip's limits, and without its fault map."""

import copy

import pytest
import torch
from torch import nn

import outlast
from outlast import Cluster, Exactly, Frugal, Healer, InputError, Wear, damage
from outlast.healing.packing import packed, unpacked
from outlast.healing.readback import read_back

CLASSES = {"task": "classification"}
STUCK = Wear("stuck", when=Exactly(fraction=0.3))


def serve(healer, x, steps):
    for _ in range(steps):
        healer(x[:64])


def error(model, x, healthy):
    return (model(x).softmax(1) - healthy.softmax(1)).abs().sum(1).mean().item()


def links(model):
    return [each for each in model.parameters() if each.ndim > 1]


@pytest.mark.parametrize("repair", [outlast.Anchored(), Frugal(memory=4000)])
def test_a_healer_cannot_tell_simulated_failures_from_real_ones(repair, members, blobs):
    x, simulated, real = blobs[0], members[0], copy.deepcopy(members[0])
    healers = [Healer(each, x, repair=repair, **CLASSES) for each in (simulated, real)]
    with damage(simulated, STUCK.sample(simulated)):
        stuck = [
            (own, own != failed, failed.clone())
            for own, failed in zip(links(real), links(simulated), strict=True)
        ]
        for _ in range(20):
            for weight, mask, values in stuck:
                weight.data[mask] = values[mask]
            for healer in healers:
                healer(x[:64])
        assert healers[0].work.written > 100
        for (weight, mask, _), other in zip(stuck, links(simulated), strict=True):
            assert torch.equal(weight[~mask], other[~mask])


@pytest.mark.parametrize("repair", [outlast.Anchored(), Frugal(memory=6000)])
def test_no_link_is_written_past_its_tensors_range(repair, members, blobs):
    x, cluster = blobs[0], Cluster(members[:2])
    peaks = [each.abs().max().item() for each in links(cluster)]
    healer = Healer(cluster, x, repair=repair, task="regression")
    with damage(cluster, Wear("dead", when=Exactly(fraction=0.8)).sample(cluster)):
        serve(healer, x, 60)
        assert [each.abs().max().item() for each in links(cluster)] == peaks


@pytest.mark.parametrize("levels", [16, 31])
def test_it_heals_on_few_levels_with_few_writes_in_the_memory_it_is_given(levels, members, blobs):
    x, model, plain = blobs[0], members[0], copy.deepcopy(members[0])
    frugal = Healer(model, x, repair=Frugal(memory=2000, levels=levels), **CLASSES)
    grids = [torch.linspace(-1, 1, levels) * each.abs().max() for each in links(plain)]
    healthy, usual, changed = model(x).detach(), Healer(plain, x, **CLASSES), 0
    assert 1950 < frugal.storage_bytes <= 2000
    with damage(model, STUCK.sample(model)), damage(plain, STUCK.sample(plain)):
        before = error(model, x, healthy)
        for _ in range(100):
            old = nn.utils.parameters_to_vector(model.parameters())
            frugal(x[:64]), usual(x[:64])
            changed += int((old != nn.utils.parameters_to_vector(model.parameters())).sum())
        assert error(model, x, healthy) < before / 2
    assert changed <= frugal.work.written < usual.work.written / 10
    for weight, grid in zip(links(model), grids, strict=True):
        assert (weight[..., None] - grid).abs().amin(-1).max() < 1e-6


def test_by_default_it_keeps_no_more_than_one_member_and_leaves_a_healthy_cluster_alone():
    torch.manual_seed(0)
    cluster = Cluster(nn.Sequential(nn.Linear(40, 32), nn.ReLU(), nn.Linear(32, 4)) for _ in range(3))
    healer = Healer(cluster, x := torch.rand(600, 40), repair=Frugal(), task="regression")
    serve(healer, x, 10)
    assert 5500 < healer.storage_bytes <= 4 * (41 * 32 + 33 * 4)
    assert healer.repair.kept.bits < 8
    assert healer.work.written == 0
    with pytest.raises(InputError, match="set aside"):
        healer.health()
    with pytest.raises(InputError, match="give it more `memory`"):
        Healer(cluster, x, repair=Frugal(memory=2500), task="regression")


@pytest.mark.parametrize("bits", [1, 2, 4, 8])
def test_codes_are_packed_without_loss(bits):
    codes = torch.randint(2**bits, (3, 13), generator=torch.Generator().manual_seed(0))
    assert packed(codes, bits).shape == (3, -(13 * bits // -8))
    assert torch.equal(unpacked(packed(codes, bits), bits, 13), codes)


@pytest.mark.parametrize("repair", [Frugal(memory=2000, levels=31), outlast.Recompensate(256, rows=64)])
def test_it_resumes_as_if_unbroken(repair, members, blobs, tmp_path):
    x, first, second = blobs[0], members[0], copy.deepcopy(members[0])
    healer, schedule = Healer(first, x, repair=repair, **CLASSES), STUCK.sample(first)
    with damage(first, schedule), damage(second, schedule):
        serve(healer, x, 5)
        healer.save(tmp_path / "healer")
        resumed = Healer.load(tmp_path / "healer", second)
        for each in healer, resumed:
            serve(each, x, 5)
        assert resumed.work == healer.work
        torch.testing.assert_close(second.state_dict(), first.state_dict())


def test_a_crossbar_is_healed_in_whole_levels(members, blobs):
    x, analog = blobs[0], outlast.Crossbar(levels=16).map(members[0])
    healthy, healer = analog(x).detach(), Healer(analog, x, **CLASSES)
    with damage(analog, Wear("stuck", "cells", Exactly(fraction=0.3)).sample(analog)):
        before = error(analog, x, healthy)
        serve(healer, x, 60)
        assert error(analog, x, healthy) < before / 2
    cells = 15 * analog[0].crossbar.cells.detach()
    torch.testing.assert_close(cells, cells.round().clamp(0, 15))


@pytest.mark.parametrize("fault", ["stuck", "stuckbit", "bitflip"])
def test_reading_back_finds_just_what_is_stuck_and_disturbs_nothing(fault, members):
    model = members[0]
    schedule = Wear(fault, "parameters", Exactly(40)).sample(model)
    with damage(model, schedule):
        held = copy.deepcopy(model.state_dict())
        found = read_back(model)
        torch.testing.assert_close(model.state_dict(), held, rtol=0, atol=0, equal_nan=True)
    if fault == "bitflip":
        assert not len(found)
        return
    with damage(model, found):
        assert len(found) == 40
        torch.testing.assert_close(model.state_dict(), held, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("form", ["float", "crossbar", "int8"])
def test_compensating_in_service_does_as_well_as_with_the_true_map(form, members, blobs):
    x, model, wear = blobs[0][:64], members[0], Wear("stuck", when=Exactly(fraction=0.2))
    if form == "crossbar":
        model = outlast.Crossbar().map(model)
    if form == "int8":
        quantization = pytest.importorskip("torchao.quantization")
        quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
        wear = Wear("stuckbit", "links", Exactly(fraction=0.05))
    healthy, chip = model(x).detach(), wear.sample(model)
    told = outlast.harden(model, x, chip, "compensate", **CLASSES).model
    healer = Healer(model, x, repair=outlast.Recompensate(64), **CLASSES)
    with damage(model, chip), damage(told, chip):
        before = error(model, x, healthy)
        healer(x)
        assert error(model, x, healthy) < min(before / 2, 1.5 * error(told, x, healthy))
