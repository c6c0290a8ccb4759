"""A judge, a method and a repair that are written outside the package."""

import copy

import numpy as np
import pytest
import torch
from sklearn import metrics
from tasks import task_cases as cases
from tasks.task_cases import GATE, JOBS, broken, made

import outlast

CHIP = outlast.Schedule.from_map({"gate.weight": [[True]]})


class Boldest(outlast.Judge):
    def forward(self, outputs):
        return outputs.gather(0, outputs.abs().argmax(0, keepdim=True))[0]


class Bypass(outlast.Method):
    """Folds the gated path into the main one."""

    name = "bypass"

    @torch.no_grad()
    def apply(self, model, context):
        for main, side in zip(model.main.parameters(), model.side.parameters(), strict=True):
            main += model.gate.weight[0, 0] * side
            side.zero_()


class Refit(outlast.Repair):
    """Once the gate is dead, gives the main path the weights of both."""

    def start(self, inputs, seed):
        whole = copy.deepcopy(self.cluster.members[0])
        Bypass().apply(whole, None)
        self.state["main"] = whole.main.state_dict()

    def step(self, inputs, labels):
        for member in self.cluster.members:
            if not member.gate.weight.any():
                member.main.load_state_dict(self.state["main"])


@pytest.fixture
def case():
    return made(cases.logits)


def boldest_accuracy(case, members):
    first, second = map(case.outputs, members)
    return metrics.accuracy_score(case.y, first.where(first.abs() >= second.abs(), second).argmax(1))


def lives(case, members, strategy):
    return outlast.lifetime(
        members, (case.x, case.y), GATE, strategies=[strategy], stream=case.x, horizon=4096, runs=2, jobs=JOBS
    )[strategy.name]


def test_a_judge(case):
    members = [copy.deepcopy(case.model), broken(case.model)]
    expected, cluster = boldest_accuracy(case, members), outlast.Cluster(members, judge=Boldest)
    assert outlast.evaluate(cluster, (case.x, case.y)).value == pytest.approx(expected)
    assert case.score(outlast.Healer(cluster, case.x, task=case.task)(case.x)) == expected
    found = lives(case, members, outlast.Strategy("bold", judge=Boldest))
    assert found.healthy_score == pytest.approx(expected)


def test_a_judge_votes_on_every_head():
    case = made(cases.heads_in_a_dict)
    members = [case.model, broken(case.model)]
    verdict = outlast.Cluster(members, judge=Boldest)(case.x)
    for head in ("kind", "size"):
        first, second = (case.outputs(member)[head].abs() for member in members)
        assert torch.equal(verdict[head].abs(), first.maximum(second))


@pytest.mark.parametrize("method", [Bypass(), "bypass"])
def test_a_method(case, method):
    data, healthy = (case.x, case.y), case.plain(case.model)
    found = outlast.harden(case.model, data, CHIP, method, test=data, jobs=JOBS)
    assert found.after.damaged.value == pytest.approx(healthy)
    assert "bypass" in found.conclusion()
    assert lives(case, case.model, outlast.Strategy("folded", hardening=[method])).censored.all()
    assert not lives(case, case.model, outlast.Strategy("plain")).censored.any()


def test_a_repair_in_a_healer_and_across_a_restart(case, tmp_path):
    outlast.Healer(copy.deepcopy(case.model), case.x, task=case.task, repair=Refit()).save(
        tmp_path / "healer"
    )
    healer = outlast.Healer.load(tmp_path / "healer", model := copy.deepcopy(case.model), repair=Refit())
    assert healer.storage_bytes == 4 * (6 * 4 + 4)
    with outlast.damage(model, CHIP):
        assert case.score(healer(case.x)) == case.plain(broken(case.model))
        assert case.score(healer(case.x)) == case.plain(case.model)


def test_a_repair_in_a_lifetime(case):
    found = lives(case, case.model, outlast.Strategy("refit", repair=Refit(), batch_size=8))
    assert found.failed[:, -1].all()
    assert found.scores[:, -1] == pytest.approx(np.full(2, case.plain(case.model)))
