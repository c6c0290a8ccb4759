import copy

import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import outlast
from outlast.modules import seeded
from outlast.training import train as training
from outlast.training.resampled import FreshFailures, Resampled
from outlast.training.rules import Adam, Backprop
from outlast.training.train import train

with seeded(0):
    X = torch.randn(240, 4)
LABELS = X[:, :3].argmax(1)


def network(seed=0, hidden=16, outputs=3):
    with seeded(seed):
        return nn.Sequential(nn.Linear(4, hidden), nn.Tanh(), nn.Linear(hidden, outputs))


def flat(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def accuracy(model, schedule):
    with outlast.damage(model, schedule) as damaged:
        damaged.advance()
        return float((model(X).argmax(1) == LABELS).float().mean())


def dead(fraction, on="links"):
    return outlast.Wear("dead", on, outlast.Exactly(fraction=fraction))


def test_full_batches_agree_with_a_plain_loop():
    model, twin = network(), network()
    schedule = train(model, (X, LABELS), dead(0.3), epochs=12, batch_size=240, rule=Adam(0.01, anneal=True))
    optimiser = torch.optim.Adam(twin.parameters(), 0.01)
    annealing = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, 12)
    with outlast.damage(twin, schedule) as damaged:
        for step in range(12):
            damaged.advance(step)
            optimiser.zero_grad()
            F.cross_entropy(twin(X), LABELS).backward()
            optimiser.step()
            annealing.step()
    torch.testing.assert_close(flat(model), flat(twin))
    assert len(schedule) == 34
    assert 6 < schedule.to_frame()["time"].max() <= 12


@pytest.mark.parametrize("batch_size", [1, 16])
@pytest.mark.parametrize(
    ("targets", "loss", "reading"),
    [
        (X[:, :3].softmax(1), "cross_entropy", lambda out: out.softmax(1)),
        (X[:, :3].sigmoid(), "binary_cross_entropy", torch.sigmoid),
        (X[:, :3] / 3, None, lambda out: out),
        (X[:, 0] / 3, None, torch.ravel),
    ],
)
def test_it_learns_soft_graded_and_real_targets(targets, loss, reading, batch_size):
    model = network(outputs=targets[0].numel())
    train(
        model,
        (X, targets),
        epochs=10,
        batch_size=batch_size,
        rule=Backprop(0.05, 0.8, loss=loss, anneal=True),
    )
    assert (reading(model(X)) - targets).square().mean() < 0.05 * targets.var()


@pytest.mark.parametrize("wear", [None, dead(0.2), dead(0.2, "nodes")])
@pytest.mark.parametrize(
    "rule",
    [
        Backprop(0.05, 0.5, weight_decay=0.01),
        Backprop(0.2, loss=None, anneal=True, max_norm=0.5),
        Backprop(0.2, anneal=True, max_step=0.05),
    ],
)
def test_the_kernel_is_picked_and_gives_what_autograd_gives(rule, wear, monkeypatch):
    data = [(X[rows], LABELS[rows]) for rows in (slice(20), slice(20, 40), slice(40, 55))]
    fast, slow = ([network(seed) for seed in range(3)] for _ in range(2))
    for model in slow:
        model.register_forward_hook(lambda *_: None)  # The kernel leaves models with hooks alone.
    expected = train(slow, data, wear, epochs=2, batch_size=1, rule=rule)
    monkeypatch.delattr(training, "train_by_autograd")
    assert train(fast, data, wear, epochs=2, batch_size=1, rule=rule) == expected
    for ours, theirs in zip(fast, slow, strict=True):
        torch.testing.assert_close(flat(ours), flat(theirs), atol=2e-5, rtol=0)


@pytest.mark.parametrize("fault", ["saturated", "noise"])
def test_the_returned_schedule_restores_the_values_that_training_saw(fault):
    model, twin = network(), network()
    schedule = outlast.Wear(fault, when=outlast.Exactly(9)).sample(model)
    used = train(model, (X, LABELS), schedule, epochs=9, batch_size=240, rule=Backprop(2.0, loss=None))
    with outlast.damage(twin, schedule), outlast.damage(model, used):
        train(twin, (X, LABELS), epochs=9, batch_size=240, rule=Backprop(2.0, loss=None))
        torch.testing.assert_close(flat(model), flat(twin), atol=1e-4, rtol=0)
    assert model[2].weight.abs().max() > 2 * network()[2].weight.abs().max()


def test_faults_that_the_kernel_lacks_go_to_autograd():
    model, wear = network(), outlast.Wear("drift", when=outlast.Exactly(5))
    train(model, (X[:10], LABELS[:10]), wear, epochs=1, batch_size=1, rule=Backprop(0.05))
    assert not torch.equal(flat(model), flat(network()))


def test_training_around_a_fault_map_beats_ignoring_it():
    adapted, plain = network(), network()
    schedule = dead(0.6).sample(plain)
    assert train(adapted, (X, LABELS), schedule, rule=Adam(0.03)) == schedule
    train(plain, (X, LABELS), rule=Adam(0.03))
    assert accuracy(adapted, schedule) > max(0.9, accuracy(plain, schedule) + 0.1)


@pytest.mark.parametrize(
    ("batch_size", "rule"), [(16, Adam(0.1, anneal=True)), (1, Backprop(0.05, loss=None))]
)
def test_resampling_prepares_for_failures_to_come(batch_size, rule):
    prepared, plain = network(), network()
    assert not train(prepared, (X, LABELS), Resampled(dead(0.4)), batch_size=batch_size, rule=rule)
    train(plain, (X, LABELS), batch_size=batch_size, rule=rule)

    def loss(model, seed):
        with outlast.damage(model, dead(0.4).sample(model, seed=seed)):
            return F.cross_entropy(model(X), LABELS).item()

    with_it, without = (np.mean([loss(model, seed) for seed in range(100)]) for model in (prepared, plain))
    assert with_it < 0.9 * without


def test_every_step_meets_its_own_uniform_sample():
    model, seen = network(hidden=4), []
    before = flat(model)
    failures = FreshFailures(model, Resampled(dead(0.25)), np.random.default_rng(0))
    for _ in range(640):
        model.zero_grad()
        with failures.strike():
            model(X[:4]).square().sum().backward()
            seen.append(torch.cat([(model[k].weight == 0).ravel() for k in (0, 2)]).numpy())
        assert not torch.cat([model[k].weight.grad.ravel() for k in (0, 2)])[seen[-1]].any()
    assert torch.equal(flat(model), before)
    assert (np.sum(seen, axis=1) == 7).all()
    assert len(np.unique(seen, axis=0)) > 500
    for places in (slice(16), slice(16, None)):
        assert chisquare(np.sum(seen, axis=0)[places]).pvalue > 0.01


@pytest.mark.parametrize(
    "wear",
    [
        outlast.Wear(outlast.BitFlip([22, 30]), when=outlast.Exactly(1)),
        outlast.Wear(outlast.Stuck(np.inf), when=outlast.Exactly(1)),
        outlast.Wear("stuck", when=outlast.Poisson(2)),
        dead(0.2, "nodes"),
    ],
)
def test_resampled_faults_of_any_kind_leave_sound_weights(wear):
    model = network()
    train(model, (X, LABELS), Resampled(wear, horizon=1), epochs=3, rule=Adam(0.01))
    assert 0 < (flat(model) - flat(network())).abs().max() < 0.2


def test_clipping_bounds_the_links():
    def crest(clip):
        model = network()
        train(model, (X, LABELS), epochs=10, rule=Adam(0.03, clip=clip))
        return model[0].weight.abs().max() / model[0].weight.square().mean().sqrt()

    assert crest(1.5) < 1.55 < 1.8 < crest(None)


def test_a_seed_fixes_everything_and_the_callers_state_is_untouched():
    def trained(seed):
        models = [nn.Sequential(nn.Dropout(0.2), nn.BatchNorm1d(4), network()).eval() for _ in range(2)]
        gradient = models[0][1].weight.grad = torch.ones(4)
        models[0][1].bias.requires_grad_(False)
        state, loader = torch.get_rng_state(), DataLoader(TensorDataset(X[:65], LABELS[:65]), 7, shuffle=True)
        with torch.no_grad():
            schedules = train(models, loader, dead(0.1), epochs=2, seed=seed)
        assert torch.equal(torch.get_rng_state(), state)
        assert not any(module.training for module in models[0].modules())
        assert models[0][1].weight.grad is gradient
        assert not models[0][1].bias.any()
        assert schedules[0] != schedules[1]
        return flat(models[1])

    assert torch.equal(trained(0), trained(0))
    assert not torch.equal(trained(0), trained(1))


def test_keyword_inputs_dict_outputs_and_a_label_for_each_position():
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(5, 5)

        def forward(self, *, ids):
            return {"logits": self.table(ids)}

    model, ids = Tagger(), torch.arange(60).reshape(10, 6) % 5
    labels = (ids + 1) % 5
    train(model, ({"ids": ids}, labels.index_fill(1, torch.tensor([0]), -100)), epochs=40, rule=Adam(0.2))
    assert torch.equal(model(ids=ids)["logits"].argmax(-1), labels)


@pytest.mark.parametrize("batch_size", [1, 64])
@pytest.mark.parametrize(
    ("data", "options", "cause"),
    [
        ((X, LABELS + 1), {}, "labels run from 0 to 2"),
        ((X, X[:, :2]), {}, "puts out"),
        ((X[:, :3], LABELS), {}, "cannot take these inputs"),
        ((X * torch.nan, LABELS), {}, "NaN"),
        ((X, X[:, :3]), {"rule": Backprop(loss="cross_entropy")}, "from 0 to 1"),
        ((X, X[:, :3]), {"rule": Backprop(1e6)}, "diverged"),
        ((X, LABELS), {"wear": outlast.Wear("dead", when=outlast.Exactly(999))}, "only 112"),
        (
            (X, LABELS),
            {"wear": outlast.Wear(outlast.Stuck(np.inf), when=outlast.Exactly(112)).sample(network())},
            "nothing",
        ),
        ((X, LABELS), {"wear": "dead"}, "must be a Wear"),
        ((X, LABELS), {"epochs": 0}, "epochs"),
        ([(X, LABELS)] * 2, {}, "2 data sets"),
    ],
)
def test_bad_input_names_its_cause_and_changes_nothing(data, options, cause, batch_size):
    model = network()
    with pytest.raises(outlast.InputError, match=cause):
        train(model, data, batch_size=batch_size, **{"rule": Backprop(0.01), "epochs": 4} | options)
    assert torch.equal(flat(model), flat(network()))


def test_an_interruption_leaves_the_model_as_it_was():
    model, steps = network(), iter(range(3))

    def loss(outputs, targets):
        if next(steps) == 2:
            raise KeyboardInterrupt
        return F.cross_entropy(outputs, targets)

    with pytest.raises(KeyboardInterrupt):
        train(model, (X, LABELS), Resampled(dead(0.5)), rule=Adam(loss=loss))
    assert torch.equal(flat(model), flat(network()))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_it_trains_on_the_models_own_device():
    model = network()
    twin = copy.deepcopy(model).cuda()
    for each in (model, twin):
        train(each, (X, LABELS), Resampled(dead(0.2)), epochs=2)
    torch.testing.assert_close(flat(twin).cpu(), flat(model), atol=1e-4, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("wear", [None, Resampled(dead(0.2))])
def test_16_bit_weights_learn_as_float32_ones_do(dtype, wear):
    narrow, wide = network().to(dtype), network().to(dtype).float()
    for model in (narrow, wide):
        train(model, (X, LABELS), wear, epochs=30, rule=Adam(2e-4))  # Steps under bfloat16's last place.
    moved = (flat(wide) - flat(network())).norm()
    assert (flat(narrow) - flat(wide)).norm() < 0.1 * moved


def test_a_weight_with_gaps_in_memory_learns_and_leaves_the_gaps_alone():
    model, twin, memory = nn.Linear(4, 3), nn.Linear(4, 3), torch.zeros(3, 8)
    model.weight = nn.Parameter(memory[:, ::2])
    model.load_state_dict(twin.state_dict())
    for each in (model, twin):
        train(each, (X, LABELS), epochs=2)
    torch.testing.assert_close(model.weight, twin.weight)
    assert not memory[:, 1::2].any()


@pytest.mark.parametrize("rule", [Adam(0.1), Backprop(0.1, 0.5, weight_decay=0.1, max_norm=0.1)])
def test_sparse_gradients_teach_what_dense_ones_do(rule):
    models = [nn.Embedding.from_pretrained(X[:3, :3].clone(), False, sparse=each) for each in (True, False)]
    for model in models:
        train(model, (LABELS, LABELS), Resampled(dead(0.2)), epochs=2, rule=rule)
    torch.testing.assert_close(*map(flat, models))


def test_overflows_do_not_poison_running_statistics():
    model = nn.Sequential(network()[0], nn.BatchNorm1d(16), nn.Tanh(), network()[2]).eval()
    flip = outlast.Wear(outlast.BitFlip([30]), when=outlast.Exactly(1), match="0").sample(model)
    flip = outlast.Schedule.from_frame(flip.to_frame().assign(time=60))
    train(model, (X, LABELS), flip, rule=Adam(0.02))
    assert (model(X).argmax(1) == LABELS).float().mean() > 0.85


def test_resampled_drift_needs_a_horizon():
    with pytest.raises(outlast.InputError, match="Drift does nothing"):
        train(network(), (X, LABELS), Resampled(outlast.Wear("drift", when=outlast.Exactly(5))))


def test_replicas_may_not_share_a_weight_that_learns():
    first, second = network(), network()
    second[0] = first[0]
    with pytest.raises(outlast.InputError, match="listed twice"):
        train([first, second], (X, LABELS))


def test_failing_channels_and_batch_norm_agree_with_a_plain_loop():
    with seeded(0):
        features = nn.Conv2d(2, 4, 3, bias=False), nn.BatchNorm2d(4), nn.Tanh()
        model, images = (
            nn.Sequential(*features, nn.Flatten(), nn.Linear(36, 3)).eval(),
            torch.randn(240, 2, 5, 5),
        )
    twin = copy.deepcopy(model).train()
    schedule = train(model, (images, LABELS), dead(0.3, "nodes"), epochs=5, batch_size=240, rule=Backprop())
    optimiser = torch.optim.SGD(twin.parameters(), 0.2)
    with outlast.damage(twin, schedule) as damaged:
        for step in range(5):
            damaged.advance(step)
            optimiser.zero_grad()
            (twin(images) - F.one_hot(LABELS)).square().sum(1).mean().div(2).backward()
            optimiser.step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_large_layers_may_recompute_their_activations():
    class Recomputing(nn.Sequential):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=False)

    with seeded(0):
        plain = nn.Sequential(nn.Linear(4, 256), nn.Tanh(), nn.Linear(256, 256), nn.Linear(256, 3))
    model = Recomputing(*copy.deepcopy(plain))
    for each in (model, plain):
        train(each, (X, LABELS), epochs=1, batch_size=240, rule=Backprop(0.01))
    torch.testing.assert_close(flat(model), flat(plain))


@pytest.mark.parametrize("oddity", ["bias first", "extra parameter"])
def test_the_order_of_parameters_makes_no_difference(oddity):
    torch.manual_seed(0)
    plain, x = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 1)), torch.randn(128, 1)
    odd = copy.deepcopy(plain)
    if oddity == "bias first":
        prune.remove(prune.identity(odd[0], "weight"), "weight")
    else:
        odd.unused = nn.Parameter(torch.ones(3))
    for model in (plain, odd):
        train(model, (x, 3 * x + 1), epochs=5)
    torch.testing.assert_close(odd(x), plain(x))


def test_running_statistics_may_have_any_shape():
    model = nn.Linear(4, 2)
    model.register_buffer("running_mean", torch.zeros(()))
    model.register_buffer("running_var", torch.ones(2, 2))
    x = torch.randn(64, 4)
    assert len(train(model, (x, x[:, 0] > 0), outlast.Wear("dead", when=outlast.Exactly(2)), epochs=1)) == 2


def test_a_lazy_layer_is_refused_with_the_cure():
    with pytest.raises(outlast.InputError, match="Call it once"):
        train(nn.LazyLinear(2), (torch.randn(8, 4), torch.zeros(8).long()))
