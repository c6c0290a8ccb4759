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
    "global by name": "STD = @\nclass Net(nn.Module): forward = lambda self, x: x / globals()['STD']",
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


@pytest.mark.parametrize(
    "source",
    [
        "def forward():\n from settings import GAIN\n return GAIN",
        "import settings\ndef forward(name, settings=settings): return getattr(settings, name)",
    ],
)
def test_a_module_counts_however_the_code_reaches_it(source, tmp_path, monkeypatch):
    def key(text):
        settings, scope = types.ModuleType("settings"), {"__name__": "notebook"}
        settings.__file__ = str(tmp_path / "settings.py")
        (tmp_path / "settings.py").write_text(text)
        monkeypatch.setitem(sys.modules, "settings", settings)
        exec(text, vars(settings))
        exec(source, scope)
        return digest(scope["forward"])

    assert key("GAIN = 2") == key("GAIN = 2") != key("GAIN = 3")


@pytest.mark.parametrize(
    "source",
    [
        "def f(x, held=settings): return held.GAIN",
        "def g(held): return held.GAIN\ndef f(): return g(settings)",
    ],
)
def test_a_setting_counts_in_a_module_that_is_passed_around(source):
    scope = {"__name__": "notebook", "settings": (settings := types.ModuleType("settings"))}
    exec(source, scope)
    keys = []
    for settings.GAIN, settings.UNUSED in (1, 1), (1, 2), (2, 2):
        keys.append(digest(scope["f"]))
    assert keys[0] == keys[1] != keys[2]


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
