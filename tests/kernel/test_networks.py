"""The kernel against autograd, `outlast.damage` and the PyTorch judges."""

import copy
import pickle
from itertools import pairwise

import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from torch import nn

import outlast
from outlast.cluster.judges import JUDGES
from outlast.kernel.logistic import Logistic
from outlast.kernel.networks import Networks
from outlast.kernel.patterns import Patterns, Shuffled
from outlast.kernel.plan import UnsuitableError
from outlast.kernel.settings import Learning
from outlast.modules import seeded

STEPS = 40
ANALOG = outlast.Mixture(
    {outlast.Dead(): 2, outlast.Saturated(): 1, outlast.Weakened((0.1, 0.9)): 2, outlast.Noise(): 1}
)
ON_NODES = outlast.Mixture({outlast.Dead(): 1, outlast.Stuck(0.7): 1, outlast.Weakened(0.4): 1})


def network(sizes, hidden=nn.Sigmoid, last=nn.Sigmoid, seed=0):
    with seeded(seed):
        layers = [layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), hidden())]
    return nn.Sequential(*layers[:-1], last())


def cluster(members, seed=0):
    return nn.ModuleList(network((3, 5, 4), seed=10 * seed + member) for member in range(members))


def examples(inputs, outputs):
    rng = np.random.default_rng(0)
    y = rng.dirichlet(np.ones(outputs), STEPS)
    return torch.tensor(rng.normal(size=(STEPS, inputs))).float(), torch.tensor(y).float()


def flat(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach().numpy()


def overlapping(model, seed):
    """Failures of several kinds, some of which strike one weight or node twice."""
    weights = outlast.Wear(ANALOG, ["links", "biases"], outlast.Exactly(fraction=0.3))
    nodes = outlast.Wear(ON_NODES, "nodes", outlast.Exactly(2))
    first, *others = (wear.sample(model, STEPS, [seed, k]) for k, wear in enumerate([weights, nodes] * 2))
    return sum(others, first)


LOSSES = {
    "squared": (lambda out, y: (out - y).square().sum() / 2, lambda out: out),
    "cross_entropy": (nn.functional.cross_entropy, lambda out: out.softmax(-1)),
    "binary_cross_entropy": (nn.BCEWithLogitsLoss(reduction="sum"), torch.sigmoid),
}


@pytest.mark.parametrize("faulty", [False, True])
@pytest.mark.parametrize(
    ("sizes", "hidden", "last", "loss", "runs", "learning"),
    [
        ((4, 3, 3), nn.Sigmoid, nn.Sigmoid, "squared", 1, Learning(0.5, 0.5)),
        ((9, 3, 3), nn.Sigmoid, nn.Sigmoid, "squared", 157, Learning(0.5, 0.5)),
        ((4, 3, 3), lambda: Logistic(2.5), nn.Tanh, "squared", 19, Learning(0.2, 0.9, weight_decay=0.02)),
        ((20, 5, 18, 3), nn.Tanh, nn.Identity, "cross_entropy", 16, Learning(0.1, anneal_until=STEPS)),
        ((6, 40, 17, 20), nn.ReLU, nn.Identity, "cross_entropy", 2, Learning(0.1, max_norm=0.3)),
        ((33, 18, 2), nn.LeakyReLU, nn.Identity, "binary_cross_entropy", 1, Learning(0.1, 0.5, max_norm=1)),
        ((6, 9, 3), nn.Tanh, nn.Identity, "squared", 2, Learning(0.1, anneal_until=STEPS, max_step=0.03)),
        ((5, 4), None, nn.Identity, "squared", 3, Learning(0.05, weight_decay=0.1)),
    ],
)
def test_learning_agrees_with_autograd(sizes, hidden, last, loss, runs, learning, faulty):
    models = [network(sizes, hidden or nn.Identity, last, seed) for seed in range(runs)]
    schedules = [overlapping(model, seed)[: None if faulty else 0] for seed, model in enumerate(models)]
    x, y = examples(sizes[0], sizes[-1])
    order = np.random.default_rng(1).integers(STEPS, size=(runs, STEPS))
    networks = Networks(models, loss=loss)
    networks.wear(schedules)
    networks.present(Patterns(x, y, order), STEPS, learning)

    for run in {0, runs - 1}:
        model, (loss_of, reading) = models[run], LOSSES[loss]
        before, optimiser = (
            flat(model),
            torch.optim.SGD(model.parameters(), 1, learning.momentum, weight_decay=learning.weight_decay),
        )
        with outlast.damage(model, schedules[run]) as damaged:
            for step, row in enumerate(order[run]):
                damaged.advance(step)
                optimiser.zero_grad()
                loss_of(model(x[[row]]), y[[row]]).backward()
                share = 1 - step / (learning.anneal_until or np.inf)
                optimiser.param_groups[0]["lr"] = rate = learning.learning_rate * share
                nn.utils.clip_grad_norm_(
                    model.parameters(), learning.max_norm or (learning.max_step or 1e9) / rate
                )
                optimiser.step()
            damaged.advance(STEPS)
            np.testing.assert_allclose(networks.outputs(x)[run, 0], reading(model(x)).detach(), atol=1e-4)
        np.testing.assert_allclose(networks.weights()[run], flat(model), atol=1e-4)
        assert np.abs(flat(model) - before).max() > 0.01


@pytest.mark.parametrize("members", [4, 5])
@pytest.mark.parametrize("feedback", ["none", "judge", "sharpened"])
@pytest.mark.parametrize("name", ["mean", "median", "weighted"])
def test_feedback_agrees_with_autograd_and_the_judges(name, feedback, members):
    model, judge = cluster(members), JUDGES[name](members)
    schedule = outlast.Wear(ANALOG, when=outlast.Exactly(fraction=0.3)).sample(model, STEPS)
    (x, y), taught = examples(3, 4), np.arange(7) == 2
    networks = Networks([model] * 5, judge=name)
    networks.wear([schedule] * 5)
    networks.present(Patterns(x, y, taught=taught), STEPS, Learning(0.5, 0.5, feedback=feedback))

    optimiser = torch.optim.SGD(model.parameters(), 0.5, 0.5)
    with outlast.damage(model, schedule) as damaged:
        for step in range(STEPS):
            damaged.advance(step)
            outputs = torch.stack([member(x[[step]]) for member in model])
            target = judge(outputs.detach())
            judge.observe(outputs)
            if feedback == "sharpened":
                target = target**2 / (target**2).sum()
            if taught[step % 7] or feedback != "none":
                optimiser.zero_grad()
                ((outputs - (y[step] if taught[step % 7] else target)).square().sum() / 2).backward()
                optimiser.step()
        damaged.advance(STEPS)
        verdict = judge(torch.stack([member(x) for member in model]).detach())
    np.testing.assert_allclose(networks.judged(x)[4], verdict, atol=2e-5)
    np.testing.assert_allclose(networks.weights()[4], flat(model), atol=2e-5)


def test_the_printed_rule_agrees_with_the_formula():
    networks, (x, _) = Networks([cluster(5)], judge="printed"), examples(3, 4)
    weights = np.full(5, 0.2)
    for outputs in networks.outputs(x[:3])[0].transpose(1, 0, 2):
        deviations = np.linalg.norm(weights @ outputs - outputs, axis=1)
        weights = weights * 1.1 * deviations.mean() / deviations
        weights /= weights.sum()
    networks.present(Patterns(x), 3)
    np.testing.assert_allclose(networks.judge_weights()[0], weights, rtol=1e-3)
    np.testing.assert_allclose(
        networks.judged(x)[0], np.tensordot(weights, networks.outputs(x)[0], 1), atol=1e-4
    )


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("judge", ["mean", "median", "weighted", "printed"])
def test_a_member_that_is_not_finite_has_no_say(judge, poison):
    members = [network((3, 5, 4), last=nn.Identity, seed=seed) for seed in range(4)]
    members[0][2].bias.data[1] = poison
    x, _ = examples(3, 4)
    with_it, without = (Networks([nn.ModuleList(each)], judge=judge) for each in (members, members[1:]))
    for networks in (with_it, without):
        networks.present(Patterns(x), 3, Learning(0.1, feedback="judge"))
    # The weighted judge's floor is a mean over all members, so it differs a little.
    np.testing.assert_allclose(
        with_it.judged(x), without.judged(x), atol=0.01 if judge == "weighted" else 1e-5
    )
    assert np.isnan(Networks([nn.ModuleList(members[:1])], judge=judge).judged(x)).all()


def test_a_link_stuck_at_infinity_poisons_no_other_weight():
    model = network((3, 5, 4))
    networks = Networks([model])
    networks.wear([outlast.Wear(outlast.Stuck(np.inf), when=outlast.Exactly(2)).sample(model)])
    networks.present(Patterns(*examples(3, 4)), STEPS, Learning(0.5, 0.5))
    assert np.isfinite(networks.weights()).all()


def test_the_sigmoid_is_accurate_everywhere():
    model = nn.Sequential(nn.Linear(1, 1), nn.Sigmoid())
    model.load_state_dict({"0.weight": torch.ones(1, 1), "0.bias": torch.zeros(1)})
    x = torch.cat([torch.linspace(-40, 40, 20_001), torch.tensor([-3e38, 3e38])])[:, None]
    np.testing.assert_allclose(Networks([model]).judged(x)[0], x.double().sigmoid(), rtol=3e-6, atol=1e-12)


def lived(pauses, threads=1, between=lambda networks: networks):
    model = cluster(3)
    networks = Networks.random(model, 40, judge="weighted")
    networks.wear(
        [outlast.Wear(ANALOG, when=outlast.Exactly(20)).sample(model, 200, run) for run in range(40)]
    )
    patterns = Patterns(*examples(3, 4), Shuffled(STEPS, range(40)), taught=[True, False, False])
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    for pause in pauses:
        networks.present(patterns, pause, Learning(0.5, 0.5, feedback="judge", anneal_until=300))
        networks.judged(np.ones((3, 3)))
        networks = between(networks)
    torch.set_num_threads(before)
    return networks.weights()


def test_threads_pauses_and_copies_change_nothing():
    unbroken = lived([200])
    np.testing.assert_array_equal(lived([200], threads=3), unbroken)
    for between in (Networks.copy, copy.deepcopy, lambda networks: pickle.loads(pickle.dumps(networks))):
        np.testing.assert_array_equal(lived([0, 1, 57, 57, 200], between=between), unbroken)


def test_damage_without_learning_stores_the_same_bits():
    model, twin = network((4, 3, 3)), network((4, 3, 3), seed=1)
    schedule, (x, _) = overlapping(model, 0), examples(4, 3)
    networks = Networks([model])
    networks.wear([schedule])
    networks.advance()
    with outlast.damage(model, schedule) as damaged:
        damaged.advance()
        np.testing.assert_allclose(networks.judged(x)[0], model(x).detach(), atol=1e-6)
    networks.store([twin])
    np.testing.assert_array_equal(flat(twin), flat(model))


def test_resampled_failures_are_exact_in_number_uniform_and_leave_nothing_behind():
    model, runs = network((4, 3), last=nn.Identity), 600
    networks = Networks([model] * runs)
    networks.resample(outlast.Wear("dead", when=outlast.Exactly(5)), range(runs))
    x, y = torch.ones(1, 4), torch.full((1, 3), 9.0)
    networks.present(Patterns(x, y), 1, Learning(0.1))
    dead = networks.weights()[:, :12] == flat(model)[:12]
    assert (dead.sum(axis=1) == 5).all()
    assert chisquare(dead.sum(axis=0)).pvalue > 0.01

    with outlast.damage(model, outlast.Schedule.from_map({"0.weight": dead[7].reshape(3, 4)})):
        ((model(x) - y).square().sum() / 2).backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
    np.testing.assert_allclose(networks.weights()[7], flat(model), atol=1e-6)
    np.testing.assert_allclose(networks.judged(x)[7], model(x).detach(), atol=1e-5)


def test_shuffling_gives_every_order_alike():
    orders = Shuffled(4, range(3), firsts=[0, 0, 8]).rows(slice(3), 0, 4 * 2400).reshape(-1, 4, 3)
    assert (np.sort(orders, axis=1) == np.arange(4)[:, None] + [0, 0, 8]).all()
    counts = np.unique(orders[:, :, 0], axis=0, return_counts=True)[1]
    assert len(counts) == 24
    assert chisquare(counts).pvalue > 0.01
    assert (orders[:, :, 0] == orders[:, :, 1]).all(axis=1).mean() < 0.06


def hooked():
    model = network((3, 4))
    model[0].register_forward_hook(lambda *_: None)
    return model


@pytest.mark.parametrize(
    "build",
    [
        hooked,
        lambda: nn.Linear(3, 4),
        lambda: network((3, 4)).double(),
        lambda: network((3, 4)).requires_grad_(False),
        lambda: network((3, 4), last=nn.GELU),
        lambda: nn.Sequential(nn.Linear(3, 4, bias=False)),
        lambda: nn.Sequential(nn.Linear(3, 4), nn.Linear(5, 2)),
        lambda: nn.ModuleList([network((3, 4))] * 2),
        lambda: nn.ModuleList([network((3, 4)), network((3, 5, 4))]),
    ],
)
def test_unsuitable_networks_are_refused(build):
    with pytest.raises(UnsuitableError):
        Networks([build()])


@pytest.mark.parametrize(("fault", "on"), [("bitflip", "links"), ("drift", "links"), ("saturated", "nodes")])
def test_unsuitable_faults_are_refused(fault, on):
    model, wear = network((3, 4)), outlast.Wear(fault, on, outlast.Exactly(2))
    with pytest.raises(UnsuitableError):
        Networks([model]).wear([wear.sample(model)])
    with pytest.raises(UnsuitableError):
        Networks([model]).resample(wear, [0])


@pytest.mark.parametrize(
    ("patterns", "cause"),
    [
        (lambda: Patterns(np.ones((5, 2))), "3 inputs"),
        (lambda: Patterns(np.ones((5, 3)), np.ones((5, 1))), "4 outputs"),
        (lambda: Patterns(np.ones((5, 3)), order=[0, 5]), "5 rows"),
        (lambda: Patterns(np.ones((5, 3)), order=Shuffled(5, [0], 1)), "5 rows"),
        (lambda: Patterns(np.ones((5, 3)), order=[[0], [1]]), "2 orders"),
        (lambda: Patterns(np.ones((5, 3)), taught=[True]), "needs targets"),
        (lambda: Patterns(np.full((5, 3), np.nan)), "NaN"),
    ],
)
def test_patterns_that_do_not_fit_are_refused(patterns, cause):
    with pytest.raises(outlast.InputError, match=cause):
        Networks([network((3, 4))]).present(patterns(), 1)
