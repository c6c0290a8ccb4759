"""Every call gives on a GPU what it gives on the CPU."""

import copy

import numpy as np
import pytest
import torch
from campaigns.loop import SERIAL, assert_as_in_the_loop, some_faults
from tasks.task_cases import CASES, made
from torch import nn

import outlast
from outlast import Exactly, Wear, batches
from outlast.jobs.numerics import without_tf32

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

DEAD = Wear("dead", when=Exactly(fraction=0.3))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.core, self.head = nn.LSTM(4, 32, batch_first=True), nn.Linear(32, 5)

    def forward(self, x):
        return 10 * self.head(self.core(x)[0][:, -1])


def convolutional():
    layers = nn.Conv2d(16, 64, 3), nn.BatchNorm2d(64), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(64, 32, 2)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(128, 5))


def attention():
    block = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    return nn.Sequential(block, nn.Flatten(), nn.Linear(96, 5))


MODELS = [(convolutional, (16, 8, 8)), (Recurrent, (6, 4)), (attention, (6, 16))]


def on_gpu(batch):
    return batches.each(torch.Tensor.cuda, batch)


@pytest.mark.parametrize("on", ["parameters", "activations"])
@pytest.mark.parametrize("precision", ["highest", "high"])
@pytest.mark.parametrize(("build", "shape"), MODELS)
def test_replay_takes_the_graph_route_and_equals_the_loop(build, shape, precision, on, request):
    torch.manual_seed(0)
    model, x = build().eval().cuda(), torch.randn(48, *shape).cuda()
    faults = some_faults(model, x, outlast.BitFlip([24, 26, 30, 31]), on, count=200)
    with without_tf32():
        expected = assert_as_in_the_loop(model, x, faults, tie=1e-4)
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision(precision)
    found = outlast.replay(model, x, faults)
    assert found.route.startswith("graph")
    assert found.changed.any()
    np.testing.assert_array_equal(found.changed, expected.changed)
    assert torch.get_float32_matmul_precision() == precision


@pytest.mark.parametrize("maker", CASES, ids=lambda maker: maker.__name__)
def test_every_task_scores_alike(maker):
    case = made(maker)

    def scores(model, x, y):
        settings = {"task": case.task, "runs": 2, "jobs": SERIAL}
        life = outlast.lifetime(
            model, (x, y), DEAD, strategies=["single", "teacher-1"], horizon=256, **settings
        )
        return [
            outlast.evaluate(model, (x, y), case.task).value,
            outlast.sweep(model, x, "dead", rates=[0.3], labels=y, **settings).summary()["mean"].item(),
            outlast.harden(model, (x, y), DEAD, outlast.Resample(epochs=1), **settings).before.damaged.value,
            life["single"].life.value,
        ]

    expected = scores(case.model, case.x, case.y)
    with without_tf32():
        found = scores(copy.deepcopy(case.model).cuda(), on_gpu(case.x), on_gpu(case.y))
    assert found == pytest.approx(expected, abs=5e-3)


@pytest.mark.parametrize("feedback", ["anchors", "paper"])
@pytest.mark.parametrize("judge", ["mean", "median", "weighted"])
@pytest.mark.parametrize(("build", "shape"), MODELS)
def test_a_healer_mends_a_member_and_takes_batches_from_the_host(build, shape, judge, feedback, tmp_path):
    torch.manual_seed(0)
    model, x = build().eval().cuda(), torch.randn(512, *shape)
    cluster = outlast.Cluster([copy.deepcopy(model) for _ in range(2)], judge).cuda()
    healer = outlast.Healer(cluster, x, task="regression", feedback=feedback)
    healthy, worn = healer.answer(x), cluster.members[0]
    with outlast.damage(worn, DEAD.sample(worn)):
        before = (healer.answer(x) - healthy).square().mean()
        for batch in x.repeat(8, 1, *[1] * (len(shape) - 1)).split(64):
            healer(batch, model(batch.cuda()).detach().cpu())
        assert (healer.answer(x) - healthy).square().mean() < 0.8 * before
        healer.save(tmp_path / "healer")
        resumed = outlast.Healer.load(tmp_path / "healer", copy.deepcopy(cluster))
        torch.testing.assert_close(resumed.answer(x), healer.answer(x), atol=1e-3, rtol=1e-3)
        assert feedback == "paper" or healer.health().lost.value > 0
