"""Masked, corrected, detected or silent, held to a loop of `damage` and `alarms`."""

import copy

import numpy as np
import pytest
import torch
from campaigns.loop import SERIAL, faulty_outputs, some_faults
from hardening.shortcuts import hardened
from torch import nn

import outlast

FLIP = outlast.BitFlip([30, 31])
WEAR = outlast.Wear(FLIP, when=outlast.Exactly(fraction=1))
X = torch.randn(5, 2, generator=torch.Generator().manual_seed(1))


def network():
    torch.manual_seed(3)
    return nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 3, bias=False)).eval()


def changes(model, faults):
    healthy, faulty = faulty_outputs(model, X, faults)
    return ((faulty.argmax(-1) != healthy.argmax(-1)) | ~faulty.isfinite().all(-1)).numpy()


def alarms_under(model, faults):
    found = []
    for row in range(len(faults)):
        with outlast.damage(model, faults[[row]]), outlast.alarms(model) as alarms, torch.no_grad():
            model(X)
        found.append(alarms.rows.numpy())
    return np.stack(found)


def assert_ends(model, would_change, route):
    faults = WEAR.sample(model)
    changed, alarmed = changes(model, faults), alarms_under(model, faults)
    saved = would_change(faults)
    ends = {
        "masked": ~changed & ~saved,
        "corrected": ~changed & saved,
        "detected": changed & alarmed,
        "silent": changed & ~alarmed,
        "sdc": changed,
    }
    result = outlast.assess(model, X, FLIP, exhaustive=True, jobs=SERIAL)
    assert result.route.startswith(route)
    tensors = faults.to_frame()["tensor"].to_numpy()
    for name, pairs in ends.items():
        assert getattr(result, name).value == pytest.approx(pairs.mean())
        by_layer = [pairs[tensors == layer].mean() for layer in result.by_layer.index]
        np.testing.assert_allclose(result.by_layer[name], by_layer, atol=1e-12)
    np.testing.assert_array_equal(outlast.replay(model, X, faults, jobs=SERIAL).alarmed, alarmed)
    return result


def test_a_guard_and_a_checksum_on_some_layers():
    model = hardened(network(), "guard-weights", WEAR, X, layers=("0.weight",))
    model = hardened(model, "checksum", WEAR, X, layers=("2",))
    result = assert_ends(model, lambda faults: changes(network(), faults), "graph")
    assert min(result.corrected.value, result.detected.value, result.silent.value) > 0
    assert "detected" in result.conclusion()


@pytest.mark.parametrize(("judge", "size", "end"), [("median", 3, "corrected"), ("mean", 2, "detected")])
def test_copies_under_a_vote(judge, size, end):
    cluster = outlast.Cluster([network() for _ in range(size)], judge, tolerance=0).eval()

    def would_change(faults):
        found = []
        for row, name in enumerate(faults.to_frame()["tensor"]):
            with outlast.damage(cluster, faults[[row]]):
                own = cluster.members[int(name.split(".")[1])](X)
            found.append((own.argmax(1) != network()(X).argmax(1)) | ~own.isfinite().all(1))
        return torch.stack(found).numpy()

    result = assert_ends(cluster, would_change, "graph, but plain for changed")
    assert getattr(result, end).value > 0 == result.silent.value


def test_a_code_corrects_what_would_have_been_wrong():
    model, options = network(), {"exhaustive": True, "jobs": SERIAL}
    coded = outlast.assess(hardened(model, "secded", WEAR, X), X, FLIP, **options)
    plain = outlast.assess(model, X, FLIP, **options)
    assert (coded.sdc.value, coded.corrected, coded.masked) == (0, plain.sdc, plain.masked)
    assert (plain.silent, plain.corrected.high, plain.detected.high) == (plain.sdc, 0, 0)


def test_a_sample_of_activation_faults_adds_up_even_with_a_dead_member():
    cluster = outlast.Cluster([network() for _ in range(4)], "median").eval()
    cluster.members[0][0].bias.data.fill_(torch.nan)
    result = outlast.assess(cluster, X, on="activations", budget=300, jobs=SERIAL)
    rates = result.masked, result.corrected, result.detected, result.silent
    assert sum(rate.value for rate in rates) == pytest.approx(1)
    assert result.corrected.low > 0


def test_a_model_that_is_already_damaged_always_raises_the_alarm():
    model = copy.deepcopy(hardened(network(), "checksum", WEAR, X))
    model[0].bias.data += 1
    faults = some_faults(model, X, outlast.StuckBit(0), count=8) + some_faults(
        model, X, FLIP, "activations", 2
    )
    result = outlast.replay(model, X, faults, jobs=SERIAL)
    assert result.alarmed.all()
    assert result.to_frame()["without_effect"].any()
