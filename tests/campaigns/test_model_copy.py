"""Models that are hard to copy, or that change as they run."""

import copy
import random
from typing import ClassVar

import numpy as np
import pytest
import torch
from campaigns.loop import SERIAL, assert_as_in_the_loop, faulty_outputs, some_faults
from torch import nn
from torch.nn.utils import prune

import outlast
from outlast.evaluation.model_copy import ModelCopy

HARMFUL = outlast.BitFlip([22, 24, 25, 30, 31])


def mlp():
    return nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6))


def pruned(model):
    prune.l1_unstructured(model[0], "weight", 0.3)


def wrapped(model):
    forward = model[0].forward
    model[0].forward = lambda x: forward(x)


def tied_by_memory(model):
    model[2].weight = nn.Parameter(model[0].weight.data.t())


def all_in_one_vector(model):
    nn.utils.vector_to_parameters(torch.randn(84), model.parameters())


def read_through_data(model):
    model[0].register_forward_hook(lambda layer, args, output: output + layer.weight.data.sum(1))


@pytest.mark.parametrize("route", ["graph", "plain"])
@pytest.mark.parametrize("alter", [pruned, wrapped, tied_by_memory, all_in_one_vector, read_through_data])
def test_faults_reach_a_copy_as_they_reach_the_original(alter, route, monkeypatch):
    if route == "plain":
        monkeypatch.undo()
    model, x = mlp(), 3 * torch.randn(20, 6)
    alter(model)
    assert assert_as_in_the_loop(model, x, some_faults(model, x, HARMFUL, count=32), route).changed.any()


def test_only_a_weight_that_is_written_to_is_copied():
    model = mlp()
    clone = ModelCopy(model, torch.randn(3, 6))
    clone.own("0.weight")
    shared = [
        name
        for name, own in model.named_parameters()
        if clone.sites[name].tensor.data_ptr() == own.data_ptr()
    ]
    assert shared == ["0.bias", "2.weight", "2.bias"]


class ClampedInPlace(nn.Linear):
    def forward(self, x):
        self.weight.data.renorm_(2, 0, 0.3)
        return super().forward(x)


class ClampedByAssignment(nn.Linear):
    def forward(self, x):
        self.weight.data = self.weight.data.renorm(2, 0, 0.3)
        return super().forward(x)


class Remembering(nn.Linear):
    def forward(self, x):
        self.trace = super().forward(x) + getattr(self, "trace", torch.zeros(1, 1))[:1] / 2
        return self.trace


class MergingInEvaluation(nn.Linear):
    def train(self, mode=True):
        self.weight.data += 0.5 * (self.training - mode)
        return super().train(mode)


@pytest.mark.parametrize("kind", [ClampedInPlace, ClampedByAssignment, Remembering, MergingInEvaluation])
def test_each_fault_meets_the_model_as_given_and_the_original_stays_so(kind):
    model, x = nn.Sequential(kind(6, 6), nn.Tanh(), nn.Linear(6, 4)), 3 * torch.randn(20, 6)
    faults, before = some_faults(model, x, HARMFUL, match="2.*"), copy.deepcopy(model.state_dict())
    faults += some_faults(model, x, HARMFUL, "biases")

    def afresh(schedule):
        with outlast.damage(own := copy.deepcopy(model).eval(), schedule), torch.no_grad():
            return own(x)

    faulty = torch.stack([afresh(faults[[place]]) for place in range(len(faults))])
    expected = (faulty.argmax(-1) != afresh(faults[:0]).argmax(-1)) | ~faulty.isfinite().all(-1)
    np.testing.assert_array_equal(outlast.replay(model, x, faults, jobs=SERIAL).changed, expected)
    assert outlast.sweep(model, x, outlast.BitFlip([0]), rates=[0.5], runs=2, jobs=SERIAL).scores.min() == 1
    assert all(value.equal(before[name]) for name, value in model.state_dict().items())


class Leaky(nn.Module):
    """It is cleared through a list on its class, which no copy is in."""

    instances: ClassVar[list] = []

    def __init__(self):
        super().__init__()
        self.register_buffer("charge", torch.zeros(6))
        self.instances.append(self)

    def forward(self, x):
        self.charge = self.charge + x.mean(0)
        return x + self.charge


@pytest.mark.parametrize("call", [outlast.assess, outlast.sweep])
def test_a_copy_that_answers_otherwise_than_the_original_is_refused(call):
    def clear(*_):
        for neuron in Leaky.instances:
            neuron.charge = torch.zeros(6)

    model, x = nn.Sequential(nn.Linear(6, 6), Leaky()).requires_grad_(False), torch.randn(20, 6)
    model.register_forward_pre_hook(clear)
    assert model(x).equal(model(x))
    with pytest.raises(outlast.InputError, match="answers differently from the original"):
        call(model, x, "dead", jobs=SERIAL)


def test_a_campaign_under_autocast_sees_each_fault(monkeypatch):
    monkeypatch.undo()
    model, x = nn.Linear(2, 2, bias=False), torch.tensor([[2.0, 1.0]])
    nn.init.eye_(model.weight)
    with torch.autocast("cpu"):
        assert outlast.assess(model, x, "dead", budget=4).sdc.value == 0.25
        assert outlast.sweep(model, x.flip(1), "dead", rates=[1], runs=1).scores.tolist() == [[0]]


def test_a_model_made_in_inference_mode():
    with torch.inference_mode():
        model, x = mlp(), 3 * torch.randn(20, 6)
        assert assert_as_in_the_loop(model, x, some_faults(model, x, HARMFUL)).changed.any()


def test_a_model_built_for_one_size_of_batch():
    model = nn.Sequential(nn.Linear(6, 4), nn.Flatten(0), nn.Unflatten(0, (20, 4)))
    x = torch.randn(20, 6)
    assert assert_as_in_the_loop(model, x, some_faults(model, x, HARMFUL), "plain").changed.any()


@pytest.mark.parametrize("wrap", [nn.DataParallel, lambda model: torch.compile(model, backend="eager")])
def test_wrappers_change_nothing(wrap):
    model, x = mlp(), 3 * torch.randn(20, 6)
    outer = wrap(model)
    faults, same = (some_faults(each, x, HARMFUL, "activations") for each in (model, outer))
    healthy, faulty = faulty_outputs(model, x, faults)
    expected = (faulty.argmax(-1) != healthy.argmax(-1)) | ~faulty.isfinite().all(-1)
    np.testing.assert_array_equal(outlast.replay(outer, x, same, jobs=SERIAL).changed, expected)


def test_a_model_that_no_fault_could_be_blamed_in_is_refused():
    class Jittery(nn.Linear):
        def forward(self, x):
            return super().forward(x) + random.random()

    class Disguised(nn.Linear):
        def forward(self, x):
            return nn.functional.linear(x, original.weight)

    original, x = Disguised(6, 4), torch.randn(20, 6)
    for model, message in [(Jittery(6, 4), "answers differently"), (original, "original's weights")]:
        with pytest.raises(outlast.InputError, match=message):
            outlast.assess(model, x, jobs=SERIAL)
    with pytest.raises(outlast.InputError, match=r"cannot take these inputs.*shapes"):
        outlast.assess(mlp(), torch.randn(20, 5))
