"""An output in a small unit counts in full, and one that is merely flat does not swamp the others."""

import copy

import pytest
import torch
from sklearn.metrics import r2_score
from torch import nn

import outlast
from outlast import Cluster, Exactly, Healer, InputError, Wear, damage

ALONE = outlast.Jobs(workers=1)
DEAD = Wear("dead", when=Exactly(fraction=0.1))


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def fitted(kind):
    """A network with some outputs that hardly vary, and its inputs and targets."""
    x = torch.randn(1000, 3)
    if kind == "peak":
        y = (1 + 0.3 * x[:, 1:2]) * (-(torch.linspace(-6, 6, 50) - 0.3 * x[:, :1]).square() / 0.8).exp()
    else:
        y = torch.stack([x[:, 0] + x[:, 1], x[:, 2].abs(), 1e-6 * torch.randn(1000)], 1)
    model = nn.Sequential(nn.Linear(3, 48), nn.ReLU(), nn.Linear(48, y.shape[1])).eval()
    outlast.train(model, (x, y), epochs=40, rule=outlast.Adam(0.01, anneal=True))
    return model.eval(), x, y


def pooled(model, x, y):
    return r2_score(y, model(x).detach(), multioutput="variance_weighted")


@pytest.mark.parametrize("kind", ["peak", "constant"])
def test_flat_outputs_do_not_stop_healing(kind):
    model, x, y = fitted(kind)
    healthy, healer = pooled(model, x, y), Healer(model, x, task="regression")
    with damage(model, DEAD.sample(model)):
        lost = healthy - pooled(model, x, y)
        for _ in range(100):
            healer(x[:64])
        assert healthy - pooled(model, x, y) < min(lost / 4, 0.02)
        assert not healer.health().warning


@pytest.mark.parametrize("kind", ["peak", "constant"])
@pytest.mark.parametrize("labelled", [True, False])
def test_flat_outputs_do_not_stop_hardening(kind, labelled):
    model, x, y = fitted(kind)
    data, method = (x, y if labelled else None), outlast.Resample(epochs=20)
    result = outlast.harden(model, data, DEAD, method, task="regression", runs=4, jobs=ALONE)
    assert result.before.clean.value > 0.95
    assert result.after.damaged.value > max(result.before.damaged.value, 0.85)
    assert pooled(result.model, x, y) > 0.9


@pytest.mark.parametrize("kind", ["peak", "constant"])
def test_flat_outputs_do_not_spoil_a_score(kind):
    model, x, y = fitted(kind)
    life = outlast.lifetime(model, (x, y), DEAD, strategies=["single"], runs=2, stream=x, jobs=ALONE)
    curve = outlast.sweep(model, x, "dead", labels=y, rates=[0.1], runs=2, jobs=ALONE)
    expected = pooled(model, x, y) if kind == "peak" else r2_score(y[:, :2], model(x)[:, :2].detach())
    assert [life.settings.reference, curve.healthy] == pytest.approx([expected] * 2, abs=0.005)


class Scaled(nn.Module):
    def __init__(self, model, units):
        super().__init__()
        self.model, self.units = copy.deepcopy(model), units

    def forward(self, x):
        return self.model(x) * self.units


def test_the_channels_of_a_signal_may_have_any_units():
    model, x = nn.Conv1d(3, 2, 1), torch.randn(40, 3, 32)
    y = model(x).detach() + torch.randn(40, 2, 32) * torch.tensor([[0.0], [0.3]])
    plain, scaled = (
        outlast.sweep(Scaled(model, units), x, "dead", labels=y * units, rates=[0.5], runs=4, jobs=ALONE)
        for units in torch.tensor([[[1.0], [1]], [[1000], [1]]])
    )
    expected = (1 + r2_score(y[:, 1], model(x)[:, 1].detach(), multioutput="variance_weighted")) / 2
    assert [plain.healthy, scaled.healthy] == pytest.approx([expected] * 2)


def test_a_model_without_gradients_is_scored():
    model, x = nn.Linear(3, 2).requires_grad_(False), torch.randn(50, 3)
    units = torch.tensor([1, 1e-3])  # Only outputs so far apart call for gradients.
    model.register_forward_hook(lambda _, __, output: units * torch.from_numpy(output.numpy()))
    y = model(x) + 0.2 * units * torch.randn(50, 2)
    curve = outlast.sweep(model, x, "dead", labels=y, rates=[0.5], runs=2, jobs=ALONE)
    assert curve.healthy == pytest.approx(r2_score(y, model(x)), abs=1e-5)


def test_a_healer_serves_sequences_of_other_lengths_than_its_anchors():
    cluster = Cluster(nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 1), nn.Flatten()) for _ in range(3))
    healer = Healer(cluster, torch.randn(500, 12, 3), task="regression")
    cluster.members[0][0].weight.data.zero_()
    lost = healer.health().lost.value
    for batch in range(60):
        assert healer(torch.randn(64, length := 5 + batch % 9, 3)).shape == (64, length)
    assert healer.health().lost.value < lost / 4


def test_a_model_that_misses_its_targets_altogether_has_no_life():
    model, x = nn.Linear(3, 1), torch.randn(100, 3)
    with pytest.raises(InputError, match="no life to lose"):
        outlast.lifetime(model, (x, model(x).detach() + 100), strategies=["single"], jobs=ALONE)


@pytest.mark.parametrize("outputs", [1, 3])
def test_a_least_squares_fit_to_zeros_and_ones_is_a_regression(outputs):
    y = torch.randint(2, (200, outputs)).float()
    model, x = nn.Linear(outputs, outputs, bias=False), y + 0.1 * torch.randn_like(y)
    nn.init.eye_(model.weight)
    curve = outlast.sweep(model, x, "dead", labels=y, rates=[1], runs=2, jobs=ALONE)
    life = outlast.lifetime(model, (x, y), strategies=["single"], runs=2, stream=x, jobs=ALONE)
    assert [curve.healthy, life.settings.reference] == pytest.approx([r2_score(y, x)] * 2)


class PerToken(nn.Embedding):
    def forward(self, input_ids, attention_mask):
        return super().forward(input_ids)[..., 0]


def test_outputs_that_may_belong_to_padding_are_refused():
    model, ids = PerToken(9, 1), torch.randint(9, (50, 6))
    x, y = {"input_ids": ids, "attention_mask": (ids != 0).long()}, torch.randn(50, 6)
    for call in (
        lambda: Healer(model, x, task="regression"),
        lambda: outlast.harden(model, x, DEAD, task="multilabel"),
        lambda: outlast.lifetime(model, (x, y), strategies=["single"]),
        lambda: outlast.sweep(model, x, "dead", labels=y),
    ):
        with pytest.raises(InputError, match=r"return \[rows, positions, 1\]"):
            call()


@pytest.mark.parametrize("last", [lambda y: 1e-3 * y, lambda y: (50 * y - 40).sigmoid()])
def test_an_output_that_the_weights_hardly_move_does_not_silence_the_others(last):
    model, x = nn.Linear(4, 3), torch.randn(400, 4)
    model.register_forward_hook(lambda _, __, y: torch.cat([y[:, :2], last(y[:, 2:])], 1))
    y = model(x).detach() + torch.randn(400, 3) * torch.tensor([0.2, 0.2, 0])
    curve = outlast.sweep(model, x, "dead", labels=y, rates=[0.5], runs=2, jobs=ALONE)
    assert curve.healthy == pytest.approx(r2_score(y, model(x).detach()), abs=0.03)


def test_an_output_that_cannot_be_predicted_counts_as_one_of_all():
    model, x = nn.Linear(3, 4), torch.randn(400, 3)
    model.weight.data, model.bias.data = torch.eye(4, 3) + 1e-3, torch.zeros(4)
    y = torch.cat([x, torch.randn(400, 1)], 1)
    curve = outlast.sweep(model, x, "dead", labels=y, rates=[0.5], runs=2, jobs=ALONE)
    assert curve.healthy == pytest.approx(r2_score(y, model(x).detach()))


def test_the_scored_sequences_may_have_another_length_than_those_learnt():
    model, x, test = nn.Conv1d(3, 2, 1), torch.randn(40, 3, 16), torch.randn(40, 3, 20)
    method = outlast.Resample(epochs=1)
    result = outlast.harden(model, x, DEAD, method, task="regression", test=test, runs=2, jobs=ALONE)
    assert result.before.clean.value == 1 > result.before.damaged.value


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(3, 2)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return super().forward(x) + self.calls


def test_weighing_the_outputs_leaves_a_sweep_the_state_that_the_model_was_given_in():
    model, x = Counting().eval(), torch.randn(50, 3)
    x[:, 0], y = 0, copy.deepcopy(model)(x * torch.tensor([0, 1, 1])).detach()
    curve = outlast.sweep(model, x, "dead", labels=y, rates=[1 / 6], runs=20, jobs=ALONE)
    assert curve.scores.max() == pytest.approx(1)  # Where the one dead link carried nothing.
