"""Every task gives one score in every call, and that is the score of a plain loop."""

import copy

import numpy as np
import pytest
import torch
from tasks.task_cases import CASES, GATE, JOBS, broken, called, made, rare_class
from torch.nn.utils import parameters_to_vector

import outlast


def about(value):
    return pytest.approx(np.asarray(value), abs=2e-5)


def many(rows):
    """Enough rows for the anchors that judge health to hold a rare class."""
    if isinstance(rows, dict):
        return {name: many(part) for name, part in rows.items()}
    return tuple(map(many, rows)) if isinstance(rows, tuple) else torch.cat([rows] * 8)


@pytest.fixture(params=CASES, ids=lambda maker: maker.__name__)
def case(request):
    return made(request.param)


@pytest.fixture
def healthy(case):
    return case.plain(case.model)


@pytest.fixture
def damaged(case, healthy):
    score = case.plain(broken(case.model))
    assert score < healthy - 0.08
    return score


def test_evaluate(case, healthy, damaged):
    score = outlast.evaluate(case.model, (case.x, case.y), case.task)
    assert (score.value, score.metric) == (about(healthy), case.name)
    assert score.low <= score.value <= score.high
    with outlast.damage(case.model, outlast.Schedule.from_map({"gate.weight": [[True]]})):
        assert outlast.evaluate(case.model, (case.x, case.y), case.task).value == about(damaged)


def test_replay_and_assess(case):
    task, before = case.strict or case.task, case.outputs(case.model)
    failed = torch.zeros_like(case.model.main.weight, dtype=torch.bool)
    failed[0, :3] = True
    changed, lost = [], []
    for column in range(3):
        model = copy.deepcopy(case.model)
        model.main.weight.data[0, column] = 0
        changed.append(case.changed(before, case.outputs(model)).numpy())
        lost.append(case.plain(case.model) - case.plain(model))
    faults = outlast.Schedule.from_map({"main.weight": failed})
    found = outlast.replay(case.model, case.x, faults, labels=case.y, task=task, jobs=JOBS)
    np.testing.assert_array_equal(found.changed, changed)

    counted = outlast.assess(
        case.model, case.x, "dead", match="gate", exhaustive=True, labels=case.y, task=task, jobs=JOBS
    )
    assert counted.sdc.value == about(case.changed(before, case.outputs(broken(case.model))).float().mean())
    if case.strict is None:
        assert found.to_frame()["accuracy_lost"].tolist() == about(lost)
        assert counted.accuracy_lost.value == about(case.plain(case.model) - case.plain(broken(case.model)))


def test_sweep(case, healthy, damaged):
    found = outlast.sweep(
        case.model,
        case.x,
        "dead",
        rates=[0, 1],
        runs=2,
        match="gate",
        labels=case.y,
        task=case.task,
        jobs=JOBS,
    )
    assert found.scores == about(np.array([[healthy, damaged]] * 2))
    assert case.name in found.conclusion()


def test_harden(case, healthy, damaged):
    data, chip = (case.x, case.y), outlast.Schedule.from_map({"gate.weight": [[True]]})
    method = outlast.Retrain(epochs=25, learning_rate=0.1)
    found = outlast.harden(case.model, data, chip, method, task=case.task, test=data, jobs=JOBS)
    assert found.metric == case.name
    assert (found.before.clean.value, found.before.damaged.value) == about((healthy, damaged))
    assert found.after.damaged.value == about(case.plain(broken(found.model)))
    assert found.after.damaged.value > (healthy + damaged) / 2 - 0.02


def test_lifetime(case, healthy, damaged):
    found = outlast.lifetime(
        *(case.model, (case.x, case.y), GATE),
        task=case.task,
        strategies=["single", "heal-1"],
        stream=case.x,
        horizon=256,
        runs=2,
        jobs=JOBS,
    )
    assert (found.settings.reference, found.settings.score) == (about(healthy), case.name)
    assert found["heal-1"].scores[:, 0] == about([healthy] * 2)
    for scores in found["single"].scores:
        assert scores[0] == about(healthy)
        # A life's end is found from a sample of the rows.
        assert np.nanmin(scores) == pytest.approx(damaged, abs=0.12)
    assert not found["single"].censored.any()


def test_train_descends_the_plain_loss(case):
    trained, plain = copy.deepcopy(case.model), copy.deepcopy(case.model)
    case.loss(called(plain, case.x)).backward()
    slope = parameters_to_vector(each.grad for each in plain.parameters())
    rule = outlast.Backprop(learning_rate=0.1)
    outlast.train(trained, (case.x, case.y), task=case.task, epochs=1, batch_size=1000, rule=rule)
    step = parameters_to_vector(plain.parameters()) - parameters_to_vector(trained.parameters())
    assert torch.cosine_similarity(step, slope, 0) > 0.9999


def test_healer(case, healthy, damaged):
    model = copy.deepcopy(case.model)
    healer = outlast.Healer(model, many(case.x), task=case.task, labels=many(case.y))
    assert case.score(healer.answer(case.x)) == about(healthy)
    assert healer.health().lost.value == about(0)
    with outlast.damage(model, outlast.Schedule.from_map({"gate.weight": [[True]]})):
        assert case.score(healer.answer(case.x)) == about(damaged)
        health = healer.health()
        assert health.metric == case.name
        assert health.warning
        assert abs(health.lost.value - (healthy - damaged)) <= health.lost.high - health.lost.low
        for _ in range(60):
            healer(case.x)
        assert case.plain(model) > (healthy + damaged) / 2


def test_a_few_anchors_that_keep_their_class_do_not_vouch_for_a_model():
    case = made(rare_class)
    model = copy.deepcopy(case.model)
    healer = outlast.Healer(model, case.x, labels=case.y)
    with outlast.damage(model, outlast.Schedule.from_map({"gate.weight": [[True]]})):
        assert healer.health().warning
