import copy
import itertools
import threading
import types

import numpy as np
import pytest
import torch
from torch import nn

import outlast
from outlast.jobs.digest import digest

SOURCE = """
import torch
GAIN = 2
def squash(x):
    return x.tanh()
class Network(torch.nn.Linear):
    def forward(self, x):
        return squash(super().forward(x)) * GAIN + 1
    @property
    def width(self):
        return 3
"""


def network(source):
    scope = {"__name__": "notebook"}
    exec(source, scope)
    torch.manual_seed(0)
    return scope["Network"](2, 2)


@pytest.mark.parametrize("edit", [("+ 1", "- 1"), ("tanh", "relu"), ("GAIN = 2", "GAIN = 3"), ("n 3", "n 4")])
def test_an_edit_to_the_users_code_changes_it(edit):
    assert digest(network(SOURCE)) == digest(network("# A comment.\n" + SOURCE))
    assert digest(network(SOURCE)) != digest(network(SOURCE.replace(*edit)))


def test_an_edit_to_a_module_that_the_users_code_names_changes_it():
    def caller(source):
        package, scope = types.ModuleType("mine"), {"__name__": "notebook"}
        package.helpers, package.mine = types.ModuleType("mine.helpers"), package
        exec(source, vars(package.helpers))
        exec("def forward(x): return mine.helpers.squash(x)", scope)
        scope["mine"] = package
        return scope["forward"]

    assert digest(caller(SOURCE)) == digest(caller(SOURCE)) != digest(caller(SOURCE.replace("tanh", "relu")))


def test_different_values_differ():
    values = [
        *(0, 0.0, "0", b"0", None, False, (0,), ((0,),), {0}, {0: 0}, ("ab", "c"), ("a", "bc")),
        *(np.zeros(2), np.zeros((1, 2)), np.zeros(2, np.int64), np.array([0, "a"], object), np.float32(3)),
        *(torch.zeros(2), torch.zeros(2, dtype=torch.bfloat16), torch.zeros(1, 2), torch.tensor(0.0)),
        *(nn.ReLU(), nn.Tanh(), nn.Dropout(0.1), nn.Dropout(0.2), nn.Dropout(0.2).eval()),
        *(outlast.Wear("dead"), outlast.Wear("stuck"), outlast.Wear("dead", "nodes")),
        *(
            np.random.default_rng(0),
            np.random.default_rng(1),
            np.random.SeedSequence(1),
            torch.relu,
            torch.tanh,
        ),
    ]
    digests = [digest(value) for value in values]
    assert not [
        pair for pair in itertools.combinations(range(len(values)), 2) if len({digests[i] for i in pair}) < 2
    ]
    assert digests == [digest(value) for value in copy.deepcopy(values)]


def test_tied_weights_differ_from_equal_ones():
    layer = nn.Linear(2, 2)
    assert digest(nn.Sequential(layer, layer)) != digest(nn.Sequential(layer, copy.deepcopy(layer)))


def test_what_decides_no_result_is_left_out():
    def model():
        torch.manual_seed(0)
        module = nn.LSTM(2, 2)
        module.lock = threading.Lock()
        module.register_forward_hook(print)
        return module

    def records(padding):
        array = np.full(16, padding, np.uint8).view(np.dtype("i1,f8", align=True))
        array["f0"], array["f1"] = 1, 2
        return array

    assert digest(model()) == digest(model())
    assert digest(records(0)) == digest(records(255))
    assert digest(torch.eye(3)[:2].T) == digest(torch.eye(3)[:2].T.contiguous())
