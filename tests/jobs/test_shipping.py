"""Real calls give the same answer when their tasks run in another process."""

import abc
import dataclasses
import enum
import functools
import subprocess
import sys
import types

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import outlast
from outlast.jobs.jobs import Jobs
from outlast.jobs.shipping import pack, unpack

pytestmark = [pytest.mark.filterwarnings("error:This job runs on one core"), pytest.mark.usefixtures("away")]
FLIPS = outlast.Wear("bitflip", when=outlast.Exactly(fraction=0.01))


@pytest.fixture(scope="module")
def two():
    return Jobs(2)


CALLS = {
    "sweep": lambda model, data, jobs: outlast.sweep(model, data[0], runs=4, jobs=jobs),
    "assess": lambda model, data, jobs: outlast.assess(model, data[0], budget=999, memory=20_000, jobs=jobs),
    "harden": lambda model, data, jobs: outlast.harden(model, data, FLIPS, runs=2, jobs=jobs),
    "lifetime": lambda model, data, jobs: outlast.lifetime(
        model, data, "bitflip", strategies=["single", "tmr", "heal-1"], runs=2, horizon=200, jobs=jobs
    ),
}


@pytest.mark.parametrize("call", CALLS)
def test_each_call(call, members, blobs, two):
    here, there = (CALLS[call](members[0], blobs, jobs).to_json() for jobs in (Jobs(1), two))
    assert here == there


def exported(layer):
    return torch.export.export(layer, (torch.ones(2, 3),)).module()


def quantised(layer):
    quantization = pytest.importorskip("torchao.quantization")
    quantization.quantize_(model := nn.Sequential(layer), quantization.Int8WeightOnlyConfig())
    return model


@pytest.mark.parametrize(
    "wrap",
    [
        parametrizations.weight_norm,
        functools.partial(prune.l1_unstructured, name="weight", amount=0.5),
        functools.partial(torch.compile, backend="eager"),
        exported,
        quantised,
    ],
)
def test_each_kind_of_model(wrap, two):
    model, x = wrap(nn.Linear(3, 3)), torch.randn(2, 3)
    with two.start(lambda model: model, model, {}, copy=False) as pool:
        results = pool.map(lambda model, gain: {"y": model(gain * x).detach().numpy()}, [1, 2], "Testing")
    assert [result["y"].tolist() for result in results] == [model(x).tolist(), model(2 * x).tolist()]


def test_the_users_metrics_and_subclasses(two):
    torchmetrics = pytest.importorskip("torchmetrics")

    class Side(enum.Enum):
        HIGH = 1

    class Scoring(abc.ABC):
        @abc.abstractmethod
        def score(self, outputs: torch.Tensor) -> float: ...

    @dataclasses.dataclass(frozen=True)
    class Mine(Scoring, outlast.Jobs):
        metrics: list[object] = dataclasses.field(default_factory=list)
        side: Side = Side.HIGH

        @functools.cached_property
        def targets(self) -> torch.Tensor:
            return torch.zeros(2)

        def score(self, outputs: torch.Tensor) -> float:
            return self.side.value * sum(float(metric(outputs, self.targets)) for metric in self.metrics)

    mine = Mine(metrics=[torchmetrics.MeanSquaredError(), lambda y, _: y.sum()])
    with two.start(lambda mine: mine, mine, {}) as pool:
        results = pool.map(lambda mine, y: {"score": mine.score(torch.full([2], y))}, [1.0, 3.0], "Testing")
    assert [result["score"] for result in results] == [1 + 2, 9 + 6]


def test_tensors_that_share_memory_still_do():
    whole = torch.zeros(4)
    first, second = unpack(pack((whole[:3], whole[1:])))
    first += 1
    assert second.tolist() == [1, 1, 0]


LAZY = """
lazy from settings import GAIN
lazy import not_installed
from outlast.jobs.digest import digest
from outlast.jobs.shipping import pack, unpack

def metric(x):
    return x * GAIN if x else not_installed

print(digest(metric), unpack(pack(metric))(10))
"""


@pytest.mark.skipif(not hasattr(types, "LazyImportType"), reason="needs Python 3.15")
def test_a_lazy_import_counts_and_travels(tmp_path):
    def run(gain):
        (tmp_path / "settings.py").write_text(f"GAIN = {gain}")
        return subprocess.check_output([sys.executable, "-Bc", LAZY], cwd=tmp_path, text=True).split()

    (key, answer), (other_key, other_answer) = run(2), run(3)
    assert (answer, other_answer) == ("20", "30")
    assert key != other_key
