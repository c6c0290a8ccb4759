import queue
import threading

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import outlast
from outlast.copying import copied
from outlast.jobs.shipping import pack, unpack


def wrapped(model):
    inner = model.forward
    model.forward = lambda x: inner(x) * 2


def hooked(model):
    model.register_forward_hook(lambda _, inputs, output: output + model[0](inputs[0]))


def pruned(model):
    prune.l1_unstructured(model[0], "weight", 0.3)


@pytest.mark.parametrize("alter", [wrapped, hooked, pruned, lambda model: None])
def test_a_copy_answers_alike_and_runs_on_its_own_weights(alter):
    model, x = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)), torch.randn(2, 3)
    model[1].bias = model[0].bias
    alter(model)
    twin, wanted = copied(model), model(x)
    assert torch.equal(twin(x), wanted)
    assert twin[1].bias is twin[0].bias
    for parameter in twin.parameters():
        nn.init.zeros_(parameter)
    assert not twin(x).any()
    assert torch.equal(model(x), wanted)


@pytest.mark.parametrize("alter", [wrapped, pruned])
def test_such_a_model_does_not_live_for_ever(alter):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(8, 4)), torch.randn(400, 8)
    alter(model)
    wear = outlast.Wear("dead", when=outlast.Exactly(fraction=1))
    life = outlast.lifetime(
        model,
        (x, model(x).argmax(1)),
        wear,
        strategies=["single", "heal-1", "guard-weights"],
        runs=3,
        horizon=640,
    )
    assert not life.summary()["survivors"].any()


def test_a_model_that_cannot_be_copied_is_refused():
    model = nn.Linear(2, 2)
    model.steps = (step for step in range(3))
    with pytest.raises(outlast.InputError, match="Cannot copy the model"):
        copied(model)


@pytest.mark.parametrize("copy", [copied, lambda model: unpack(pack(model))])
@pytest.mark.parametrize("alter", [wrapped, lambda model: None])
def test_a_copy_has_locks_of_its_own(copy, alter):
    model, x = nn.Linear(2, 2), torch.randn(3, 2)
    model.lock, model.helpers = threading.Lock(), {"lock": threading.RLock(), "queue": queue.Queue()}
    alter(model)
    with model.lock:
        twin = copy(model)
        assert not twin.lock.locked()
    twin.helpers["queue"].put(1)
    assert (twin.helpers["queue"].get(), model.helpers["queue"].empty()) == (1, True)
    assert torch.equal(twin(x), model(x))


def test_a_lock_changes_no_assessment():
    model, x, jobs = nn.Linear(4, 3), torch.randn(8, 4), outlast.Jobs(1)
    wanted = outlast.assess(model, x, budget=50, jobs=jobs).summary()
    model.lock = threading.Lock()
    assert outlast.assess(model, x, budget=50, jobs=jobs).summary().equals(wanted)


def test_a_closure_is_found_wherever_the_model_keeps_it():
    model = nn.Linear(2, 2)
    model.steps = {"first": [lambda: model.weight]}
    twin = copied(model)
    assert twin.steps["first"][0]() is twin.weight


def test_copies_with_one_memo_share_what_the_originals_share():
    model, memo = nn.Sequential(nn.Linear(2, 2)), {}
    assert copied(model, memo)[0] is copied(model[0], memo) is not model[0]


def test_an_exported_model_has_the_life_of_its_source():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4)), torch.randn(400, 8)
    converted = torch.export.export(model, (x,), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}]).module()
    data, settings = (
        (x, model(x).argmax(1)),
        {"strategies": ["tmr", "heal-1"], "runs": 3, "jobs": outlast.Jobs(1)},
    )
    lives = [
        outlast.lifetime(each, data, horizon=1280, **settings).summary()["life"].tolist()
        for each in (model, converted)
    ]
    assert lives[0] == pytest.approx(lives[1], rel=0.05)


def test_a_hook_may_log_to_an_open_file(tmp_path):
    model = nn.Linear(2, 2)
    with (tmp_path / "log").open("w") as log:
        model.register_forward_hook(lambda *_: print("called", file=log))
        copied(model)(torch.ones(2))
    assert (tmp_path / "log").read_text() == "called\n"
