"""The fleet and the kernel give what plain serving does."""

import copy
from contextlib import ExitStack
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import outlast
from outlast import Exactly, Jobs, Strategy, Wear
from outlast.evaluation.scorer import Scorer
from outlast.files.scaling import Scale, Unscale
from outlast.life.compiled import KernelServing
from outlast.life.design import designs_for
from outlast.life.fleet import FleetServing
from outlast.life.runs import Runs
from outlast.life.service import Service
from outlast.life.serving import Serving
from outlast.life.simulation import fastest_backend
from outlast.life.strategies import STRATEGIES
from outlast.modules import evaluating

WEAR = Wear("stuck", ("links", "biases"), Exactly(fraction=0.3))


@evaluating()
def answers(backend, strategy, networks, blobs, runs, until=640, probabilities=False, wear=WEAR):
    """What each run answers half-way through its life, and the backend that `lifetime` would choose."""
    (x, y), task = blobs, outlast.Classification(probabilities=probabilities)
    scorer = Scorer(task, partial(task.predict, networks[0]), x[:40], y[:40])
    service = Service(x, y, scorer, horizon=2 * until, seed=0, drop=0.05)
    (design,) = designs_for([strategy], networks, wear, service, Jobs(1))
    with ExitStack() as cleanup:
        hardware = backend(Runs(design, service, runs), cleanup)
        hardware.advance(until // 3)
        hardware.advance(until)
        found = hardware.predict(np.arange(len(runs)), x[:40]).view(len(runs), 40, -1)
        torch.testing.assert_close(hardware.predict(np.array([len(runs) - 1]), x[:40]), found[-1])
    return found, fastest_backend(design, service)[0]


def one_at_a_time(strategy, networks, blobs, runs, **settings):
    return torch.cat(
        [answers(Serving, strategy, networks, blobs, range(k, k + 1), **settings)[0] for k in range(runs)]
    )


@pytest.mark.parametrize("name", [name for name in STRATEGIES if "spare" not in name])
@pytest.mark.parametrize("judge", ["mean", "median"])
def test_a_fleet_equals_runs_made_one_at_a_time(name, judge, members, blobs):
    strategy = Strategy.named(name, judge=judge)
    together, chosen = answers(FleetServing, strategy, members, blobs, range(3))
    assert chosen is FleetServing
    assert not torch.allclose(together[0], together[1], atol=0.1)
    torch.testing.assert_close(together, one_at_a_time(strategy, members, blobs, 3), atol=5e-3, rtol=0)


@pytest.mark.parametrize("name", ["single", "tmr", "heal"])
def test_scaling_fails_in_a_fleet_as_in_one_run(name, members, blobs):
    torch.manual_seed(0)
    first, last = Scale(torch.randn(8), torch.rand(8) + 0.5), Unscale(torch.randn(4), torch.rand(4) + 0.5)
    networks = [copy.deepcopy(nn.Sequential(first, nn.Flatten(), each, last)) for each in members]
    wear = Wear(outlast.BitFlip(range(18, 23)), "buffers", Exactly(fraction=0.5))
    together, chosen = answers(FleetServing, Strategy.named(name), networks, blobs, range(3), wear=wear)
    assert chosen is FleetServing
    assert not torch.allclose(together[0], together[1], atol=0.1)
    expected = one_at_a_time(Strategy.named(name), networks, blobs, 3, wear=wear)
    torch.testing.assert_close(together, expected, atol=5e-3, rtol=0)


@pytest.mark.parametrize(("judge", "teacher"), [("mean", False), ("weighted", False), ("median", True)])
def test_the_kernel_equals_pytorch(judge, teacher, blobs):
    torch.manual_seed(0)
    networks = [nn.Sequential(nn.Linear(8, 5), nn.Sigmoid(), nn.Linear(5, 4), nn.Sigmoid()) for _ in range(3)]
    rule, settings = outlast.Backprop(0.5, 0.5), {"until": 90, "probabilities": True}
    strategy = Strategy.named("paper", judge=judge, teacher=teacher, rule=rule, batch_size=1)
    compiled, chosen = answers(KernelServing, strategy, networks, blobs, range(2), **settings)
    assert chosen is KernelServing
    expected = one_at_a_time(strategy, networks, blobs, 2, **settings)
    torch.testing.assert_close(compiled, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    "networks",
    [
        [nn.Sequential(nn.Linear(8, 4), nn.Softmax(dim=1)) for _ in range(2)],
        [nn.Sequential(nn.Linear(8, 4), activation) for activation in (nn.ReLU(), nn.Tanh())],
        [nn.Sequential(nn.Linear(8, width), nn.Linear(width, 4)) for width in (3, 5)],
        [nn.Sequential(nn.Unflatten(1, (2, 2, 2)), nn.Conv2d(2, 4, 2), nn.Flatten())],
    ],
)
def test_what_cannot_be_batched_runs_one_at_a_time(networks, blobs):
    found, chosen = answers(Serving, Strategy.named("heal"), networks, blobs, range(1), until=128)
    assert chosen is Serving
    assert found.shape == (1, 40, 4)
