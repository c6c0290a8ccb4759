import copy
import itertools
import re
import sys
import threading
import types

import numpy as np
import pytest
import torch
from torch import nn

import outlast
from outlast.jobs import code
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


PLACES = {
    "class tensor": "class Net(nn.Module): STD = torch.tensor([@])",
    "class list": "class Net(nn.Module): SIZES = [1, @]",
    "class mapping": "class Net(nn.Module): GAINS = {'a': np.array([@])}",
    "private constant": "class Net(nn.Module): __GAIN = [@]",
    "inner class": "class Net(nn.Module):\n class Settings: gain = @",
    "base class": "class Base: GAINS = [@]\nclass Net(Base, nn.Module): pass",
    "enum": "class Mode(enum.Enum): A = @\nclass Net(nn.Module): mode = Mode.A",
    "dataclass": "@dataclasses.dataclass\nclass Set: gain: int = @\nclass Net(nn.Module): settings = Set()",
    "partial": "class Net(nn.Module): act = functools.partial(torch.add, other=@)",
    "cached property": "class Net(nn.Module): gain = functools.cached_property(lambda self: @)",
    "global": "STD = torch.tensor([@])\nclass Net(nn.Module): forward = lambda self, x: x / STD",
    "cached": "gain = functools.cache(lambda: @)\nclass Net(nn.Module): forward = lambda self: gain()",
    "closure": "class Net(nn.Module): forward = (lambda gains: lambda self: gains)([@])",
    "default": "class Net(nn.Module): forward = lambda self, gain=torch.tensor(@): gain",
    "keyword default": "class Net(nn.Module): forward = lambda self, *, gain=[@]: gain",
    "decorated": "class Net(nn.Module): forward = torch.no_grad()(lambda self: @)",
    "borrowed name": "class Net(nn.Module): forward = functools.wraps(nn.Linear.forward)(lambda self: @)",
    "function attribute": "def f(): return f.gain\nf.gain = @\nclass Net(nn.Module): forward = f",
    "bound method": "class Net(nn.Module): forward = types.MethodType(lambda self: @, 0)",
    "own mapping": "class Set(dict): gain = @\nclass Net(nn.Module): settings = Set()",
}


@pytest.mark.parametrize("place", PLACES)
def test_a_value_counts_wherever_the_code_keeps_it(place):
    def key(value):
        scope = {"__name__": __name__}
        exec("import dataclasses, enum, functools, types, numpy as np, torch; from torch import nn", scope)
        exec(re.sub(r"@(?!data)", value, PLACES[place]), scope)
        before = digest(model := scope["Net"]())
        assert digest(copy.deepcopy(model)) == before
        return before

    assert key("2") == key("2") != key("3")


def test_a_setting_counts_in_a_module_that_the_code_names():
    scope = {"__name__": "notebook", "settings": (settings := types.ModuleType("settings"))}
    exec("def f(): return settings.GAIN", scope)
    keys = []
    for settings.GAIN, settings.UNUSED in (1, 1), (1, 2), (2, 2):
        keys.append(digest(scope["f"]))
    assert keys[0] == keys[1] != keys[2]


def test_a_global_that_the_code_assigns_is_left_out():
    exec("CALLS = 0\ndef f():\n global CALLS\n CALLS += 1", scope := {"__name__": "notebook"})
    before = digest(scope["f"])
    scope["f"]()
    assert digest(scope["f"]) == before


def test_metrics_differ_by_their_code_and_settings():
    torchmetrics = pytest.importorskip("torchmetrics")

    def above(limit):
        return lambda y: y > limit

    def keys():
        accuracies = [torchmetrics.Accuracy("binary", threshold) for threshold in (0.4, 0.5)]
        functions = above(1), above(2), lambda y: y.min(), lambda y: y.max()
        return [digest(metric) for metric in [*accuracies, *functions]]

    assert keys() == keys()
    assert len(set(keys())) == 6


def test_an_installed_package_with_no_version_counts_by_its_text(tmp_path, monkeypatch):
    def key(text):
        (path := tmp_path / "unversioned.py").write_text(text)
        monkeypatch.setitem(sys.modules, "unversioned", module := types.ModuleType("unversioned"))
        module.__file__ = str(path)
        exec(text, vars(module))
        code._release.cache_clear()
        assert not code.is_users_code(module.f)
        return digest(module.f)

    monkeypatch.setattr("site.getsitepackages", lambda: [tmp_path])
    assert key("def f(): return 1") == key("def f(): return 1") != key("def f(): return 2")


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: torch.export.export(model, (torch.ones(2, 2),)).module(),
        lambda model: torch.compile(model, backend="eager"),
    ],
)
def test_an_exported_or_compiled_model_counts_by_its_weights_and_code(wrap):
    def key(seed, activation):
        torch.manual_seed(seed)
        return digest(wrap(nn.Sequential(nn.Linear(2, 2), activation)))

    first = key(0, nn.LeakyReLU(0.1))
    assert first == key(0, nn.LeakyReLU(0.1))
    assert first not in (key(1, nn.LeakyReLU(0.1)), key(0, nn.LeakyReLU(0.2)))
