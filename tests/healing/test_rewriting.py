import copy

import numpy as np
import pytest
import torch
from faults.formats import BUILDERS, INPUTS, built, network
from torch import nn

import outlast
from outlast import Cluster, Exactly, Healer, InputError, Reload, Vote, Wear, damage
from outlast.copying import copied


def flips(model, count=40, seed=0, fault="bitflip", horizon=0, **where):
    return Wear(fault, when=Exactly(count), **where).sample(model, horizon, seed)


def bits(model):
    tensors = model.state_dict().values()
    return np.unpackbits(np.concatenate([each.reshape(-1).view(torch.uint8).numpy() for each in tensors]))


def hardened(methods):
    wear = Wear("bitflip", when=Exactly(1))
    return outlast.harden(network(), INPUTS.repeat(4, 1), wear, methods, task="classification", runs=2).model


@pytest.mark.parametrize("name", BUILDERS)
def test_flips_go_in_every_format(name):
    model, x = built(name)
    healthy, copies = model(x), [copied(model) for _ in range(4)]
    for repair, served in (Reload(12), copies[0]), (Vote(12), Cluster(copies[1:])):
        healer = Healer(served, x, repair=repair)
        with damage(member := healer.cluster.members[0], flips(member, 200)):
            healer(x)
            assert not torch.equal(member(x), healthy)
            healer(x)
            assert torch.equal(member(x), healthy)


@pytest.mark.filterwarnings("ignore")
def test_flips_in_packed_layers_stay_gone():
    model = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(32, 3)))
    healthy, healer = model(INPUTS), Healer(model, INPUTS, repair=Reload(1))
    with damage(model, flips(model, horizon=2, on="links")) as damaged:
        damaged.advance(1)
        healer(INPUTS)
        assert torch.equal(model(INPUTS), healthy)
        early = damaged.failed
        damaged.advance(2)
        codes = model[0].weight().int_repr()
    changed = np.unpackbits((codes ^ model[0].weight().int_repr()).numpy().view(np.uint8))
    assert changed.sum() == 40 - early


@pytest.mark.parametrize("fault", ["stuckbit", "dead", "weakened", "noise"])
def test_lasting_faults_stay(fault):
    model = network()
    clean, healer = bits(model), Healer(model, INPUTS, repair=Reload(1))
    with damage(model, flips(model, fault=fault)):
        broken = bits(model)
        for _ in range(2):
            healer(INPUTS)
            assert (bits(model) == broken).all()
    assert (broken != clean).any()
    assert (bits(model) == clean).all()


@pytest.mark.parametrize("count", [3, 4, 5])
def test_a_vote_takes_each_bit_by_majority(count):
    cluster = Cluster(network() for _ in range(count))
    healer = Healer(cluster, INPUTS, repair=Vote(1))
    with damage(cluster, flips(cluster, 1000 * count)):
        before = np.array(list(map(bits, cluster.members)))
        healer(INPUTS)
        ones = 2 * before.sum(0, dtype=int)
        assert (list(map(bits, cluster.members)) == np.where(ones == count, before, ones > count)).all()


def test_check_bits_are_reloaded():
    model = hardened("secded")
    clean, healer = bits(model), Healer(model, INPUTS, repair=Reload(1))
    with damage(model, flips(model, 300)):
        healer(INPUTS)
        assert (bits(model) == clean).all()


@pytest.mark.parametrize(
    "build", [lambda: hardened("checksum"), lambda: Cluster([network(), network()], tolerance=0)]
)
def test_an_alarm_reloads_at_once_and_reaches_the_caller(build):
    model = build()
    healthy, healer = model(INPUTS), Healer(model, INPUTS, repair=Reload())
    with damage(model, flips(model, 100)), outlast.alarms(model) as heard:
        healer(INPUTS)
        assert heard.any
        assert torch.equal(healer(INPUTS), healthy)
        assert not heard.any
    assert healer.repair.alarms == 1


@pytest.mark.parametrize("name", ["float32", "int8"])
@pytest.mark.parametrize(("repair", "count"), [(Reload(18), 1), (Vote(18), 3)])
def test_a_restart_keeps_the_clock_and_the_clean_copy(name, repair, count, tmp_path):
    model, x = built(name)
    first, second = (Cluster(copied(model) for _ in range(count)) for _ in range(2))
    healer = Healer(first, x, repair=repair)
    with damage(first.members[0], flips(model, 200)):
        healer(x)
        healer.save(tmp_path / "healer")
    healer = Healer.load(tmp_path / "healer", second)
    healer(x)
    assert not torch.equal(second.members[0](x), model(x))
    healer(x)
    assert torch.equal(second.members[0](x), model(x))


def test_copies_share_one_clean_copy():
    model = nn.Linear(32, 3)
    for members, copies in ([model, copy.deepcopy(model)], 1), ([model, nn.Linear(32, 3)], 2):
        assert Healer(Cluster(members), INPUTS, repair=Reload(1)).storage_bytes == copies * 99 * 4


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Reload(0), "above 0"),
        (lambda: Healer(network(), INPUTS, repair=Reload()), "never act"),
        (lambda: Healer(network(), INPUTS, repair=Vote(1)), "three or more copies"),
        (lambda: Healer(Cluster(nn.Linear(32, 3) for _ in range(3)), INPUTS, repair=Vote(1)), "one network"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(InputError, match=message):
        make()
