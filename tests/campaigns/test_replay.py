import copy
import gc
import weakref

import numpy as np
import pandas as pd
import pytest
import torch
from campaigns.loop import SERIAL, assert_as_in_the_loop, faulty_outputs, some_faults
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import outlast
from outlast.campaigns.graph import route
from outlast.campaigns.graph.golden_run import GoldenRun
from outlast.campaigns.graph.trace import OperatorError

HARMFUL = outlast.BitFlip([22, 24, 25, 30, 31])


def mlp(outputs=4):
    return nn.Sequential(nn.Linear(6, 12), nn.ReLU(), nn.Linear(12, outputs, bias=False))


def listed(tensor, index, fault="bitflip", **columns):
    return outlast.Schedule.from_frame(
        pd.DataFrame({"tensor": tensor, "index": index, "fault": fault, **columns})
    )


class Around(nn.Module):
    """Two layers with any function between them."""

    def __init__(self, function):
        super().__init__()
        self.first, self.function, self.last = nn.Linear(6, 8), function, nn.Linear(8, 4, bias=False)

    def forward(self, x):
        return self.last(self.function(self.first(x), x))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda h, x: h.relu() if h.sum() > 0 else -h, "a fault can change"),
        (lambda h, x: h if x.sum() > 100 else -h, "branches on its inputs"),
        (lambda h, x: torch.from_numpy(np.tanh(h.numpy())), "out of PyTorch"),
        (lambda h, x: h - h.mean(0), "affect one another"),
        (lambda h, x: h.cumsum(0), "affect one another"),
        (lambda h, x: h * (x / x.max())[:, :1], "affect one another"),
        (lambda h, x: h.relu() if len(h) == 2 else h, "batch size"),
        (lambda h, x: h + h[h > 0].numel() * 0, "calls index"),
        (lambda h, x: h.relu() if len(h) > 8 else h, "size or order of the batch"),
        (lambda h, x: torch.cat([part.tanh() for part in h.split(4)]), "parts of a fixed size"),
        (lambda h, x: torch.cat([part.tanh() for part in h.split(40)]), "parts of a fixed size"),
        (lambda h, x: torch.cat([h[k : k + 40] for k in range(0, len(h), 40)]), "parts of a fixed size"),
    ],
)
def test_a_model_that_cannot_be_captured_takes_the_plain_route_and_says_why(function, reason):
    model, x = Around(function), torch.randn(30, 6) + 1
    result = assert_as_in_the_loop(model, x, some_faults(model, x, HARMFUL), route="plain")
    assert reason in result.route
    assert result.changed.any()


def test_rows_that_mix_are_found_even_if_the_recorded_ones_are_alike():
    model, x = Around(lambda h, x: h.roll(1, 0)), torch.randn(30, 6)
    x[::10] = 0
    assert assert_as_in_the_loop(model, x, some_faults(model, x, HARMFUL), route="plain").changed.any()


@pytest.mark.parametrize(
    "function",
    [lambda h, x: (h > 0).cumsum(1).float(), lambda h, x: torch.fft.fft(h).abs()],
    ids=["bool", "fft"],
)
def test_values_that_are_not_real_numbers(function):
    model, x = Around(function), torch.randn(30, 6)
    assert assert_as_in_the_loop(model, x, some_faults(model, x, HARMFUL)).changed.any()


def test_a_fault_that_makes_the_model_raise_fails_just_those_inputs(monkeypatch):
    monkeypatch.undo()
    model = Around(lambda h, x: nn.functional.one_hot(h[:, 0].long(), 8).float())
    model.first.weight.data[0], model.first.bias.data[0] = 0.5, 0
    x = torch.eye(6).repeat(5, 1)  # Link k leads out of the table for input k alone.
    result = outlast.replay(model, x, listed("first.weight", [*range(6)] * 6, "stuck", value=9), jobs=SERIAL)
    assert result.route.startswith("graph, but plain")
    np.testing.assert_array_equal(result.changed, x.T.repeat(6, 1) == 1)
    np.testing.assert_array_equal(result.non_finite, result.changed)


def test_an_expert_that_only_late_rows_use_is_not_called_unused():
    class Routed(nn.Linear):
        def forward(self, x):
            return super().forward(x) if x[-1, 0] > 0 else x[:, :4]

    model, x = Routed(6, 4), -torch.rand(30, 6)
    x[-1] = 1
    table = outlast.replay(model, x, listed("weight", range(24), "stuck", value=50)).to_frame()
    assert table["sdc"].any()
    assert not table["unused"].any()


@pytest.mark.parametrize("activation", [nn.ReLU, nn.Sigmoid, nn.GELU, nn.Softplus])
def test_small_faults_are_screened_without_losing_a_close_call(activation):
    model = nn.Sequential(nn.Linear(2, 1), activation(), nn.Linear(1, 1), activation(), nn.Linear(1, 2))
    for layer in model[::2]:  # One unit wide, so that the bound is as tight as it can be.
        layer.weight.data.uniform_(1, 3)
        layer.bias.data.zero_()
    x, model[4].weight.data[1] = torch.rand(400, 2) / 4, -model[4].weight.data[0]
    model[4].bias.data -= model(x).median(0).values.data
    faults = some_faults(model, x, outlast.BitFlip(range(12, 24)), "links", 100)
    assert assert_as_in_the_loop(model, x, faults).changed.any(1).mean() > 0.3


def test_a_model_that_draws_random_numbers_is_not_blamed_for_them():
    model, x = Around(lambda h, x: nn.functional.dropout(h, 0.5, training=True)), torch.randn(30, 6)
    result = outlast.replay(model, x, listed("first.weight", range(40), bit=0))
    assert result.route.startswith("plain")
    assert not result.changed.any()


def test_a_model_that_learns_as_it_runs_carries_no_fault_over_to_the_next():
    class Ranging(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("top", torch.tensor(100.0))

        def forward(self, h, x):
            self.top.copy_(torch.maximum(self.top, h.max()))
            return (h / self.top * 1e4).round()

    model, x = Around(Ranging()), torch.randn(30, 6)
    result = outlast.replay(model, x, listed("first.weight", [0, 0], bit=[30, 0]))
    assert "own state" in result.route
    assert result.changed.any(1).tolist() == [True, False]


def test_a_tiny_job_is_not_recorded(monkeypatch):
    monkeypatch.undo()
    model, x = mlp(), torch.randn(1, 6)
    assert_as_in_the_loop(model, x, some_faults(model, x, HARMFUL, count=10), route="plain, because the job")


def test_infinities_and_nans_come_out_as_in_the_loop():
    model = nn.Sequential(nn.Conv2d(2, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 3, 3), nn.Flatten())
    with torch.no_grad():
        model[0].weight.view(-1)[::3] = torch.tensor([1.0, -1.0, 1.5, 0.99]).repeat(
            6
        )  # To ±inf, NaN and 3e38.
    x = torch.randn(12, 2, 3, 3).relu()
    faults = listed("0.weight", range(72), bit=30) + listed("2.weight", range(50), "stuck", value=-np.inf)
    result = assert_as_in_the_loop(model, x, faults)
    assert 0 < result.non_finite.sum() < result.changed.sum()


def test_a_nan_is_never_read_as_the_healthy_class():
    model = nn.Linear(1, 2, bias=False)
    model.weight.data = torch.tensor(
        [[1.5], [0.0]]
    )  # argmax would pick the NaN, in the healthy class's place.
    result = outlast.replay(model, torch.ones(20, 1), listed("weight", [0], bit=30))
    assert result.changed.all()
    assert result.non_finite.all()


def test_a_fault_of_one_part_in_a_million_still_decides_a_close_call():
    model = nn.Sequential(nn.Linear(64, 64, bias=False), nn.Linear(64, 2, bias=False))
    model[0].weight.data, model[1].weight.data = torch.eye(64), torch.eye(2, 64)
    x = torch.full((20, 64), 1e6)  # Large inputs that the struck channel gives no weight.
    x[:, :2] = torch.tensor([1.0, 1.000001])
    changed = outlast.replay(model, x, listed("0.weight", [0, 0], bit=[1, 4])).changed
    assert changed.all(1).tolist() == changed.any(1).tolist() == [False, True]


def test_a_fault_that_silences_the_only_active_unit_leaves_no_rounding_error_behind():
    model = nn.Sequential(nn.Linear(3, 3, bias=False), nn.ReLU(), nn.Linear(3, 5, bias=False))
    model[0].weight.data = torch.eye(3) / 3
    x = torch.eye(3).repeat(10, 1) * torch.rand(30, 1)
    # The first fault leaves all scores exactly 0. The others shrink them, but keep their order.
    faults = listed("0.weight", [4] * 3, bit=[31, 29, 28])
    healthy, faulty = faulty_outputs(model, x, faults)
    np.testing.assert_array_equal(
        outlast.replay(model, x, faults).changed, faulty.argmax(-1) != healthy.argmax(-1)
    )


def test_many_classes_are_screened_without_losing_a_change():
    model, x = mlp(outputs=100), 3 * torch.randn(9, 5, 6)
    faults = some_faults(model, x, outlast.BitFlip(range(16, 32)), count=300)
    assert 0.05 < assert_as_in_the_loop(model, x, faults, task="classification").changed.mean() < 0.5


def test_blocks_of_rows_stay_within_the_memory_budget_and_change_nothing(monkeypatch):
    model, x, held = mlp(), torch.randn(500, 6), []

    class Measured(route.GoldenRun):
        def __init__(self, *args):
            super().__init__(*args)
            held.append(sum(tensor.nbytes for tensor in self._known.values()))

    monkeypatch.setattr(route, "GoldenRun", Measured)
    assert_as_in_the_loop(model, x, some_faults(model, x, HARMFUL), memory=20_000)
    assert len(held) > 5
    assert max(held) < 10_000


def test_the_number_of_workers_changes_nothing():
    model, x = mlp(), torch.randn(500, 6)
    faults = some_faults(model, x, HARMFUL)
    one, two = (outlast.replay(model, x, faults, memory=50_000, jobs=outlast.Jobs(n)) for n in (1, 2))
    np.testing.assert_array_equal(one.changed, two.changed)


@pytest.mark.parametrize("rows", [2, 30], ids=["plain", "graph"])
def test_planned_faults_that_were_not_delivered_are_counted(rows):
    model = Around(lambda h, x: h)
    model.spare = nn.Linear(2, 2)
    model.first.weight.data[0, 0] = 1.0
    faults = listed(["first.weight"] * 2 + ["spare.weight"], 0, "stuckbit", bit=31, value=[0, 1, 1])
    model.spare.weight.data.abs_()
    table = outlast.replay(model, torch.randn(rows, 6), faults).to_frame()
    assert table["without_effect"].tolist() == [True, False, False]
    assert table["unused"].tolist() == [False, False, True]


def test_the_reference_is_the_model_in_evaluation_mode_and_nothing_is_left_behind():
    model = nn.Sequential(
        nn.ReLU(inplace=True), nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Dropout(), nn.Linear(6, 6)
    )
    model[4].weight = model[1].weight
    x = torch.randn(30, 6)
    faults = some_faults(model, x, HARMFUL)
    state, given, random = copy.deepcopy(model.state_dict()), x.clone(), torch.get_rng_state()

    def interrupted(healthy, faulty):
        raise KeyboardInterrupt

    assert_as_in_the_loop(model, x, faults)
    with pytest.raises(KeyboardInterrupt):
        outlast.replay(model, x, faults, prediction=interrupted, jobs=SERIAL)
    assert all(module.training for module in model.modules())
    assert all(value.equal(state[name]) for name, value in model.state_dict().items())
    assert x.equal(given)
    assert torch.get_rng_state().equal(random)


def test_weight_and_activation_faults_share_a_schedule():
    model, x = mlp(), torch.randn(20, 6)
    faults = some_faults(model, x, HARMFUL) + listed("1", range(12), "stuck", value=9, site="activation")
    assert assert_as_in_the_loop(model, x, faults).changed[-12:].any()


def test_tuples_of_inputs_and_data_loaders():
    model, x = nn.Bilinear(3, 2, 4), (torch.randn(25, 3), torch.randn(25, 2))
    faults = some_faults(model, x, HARMFUL)
    expected = assert_as_in_the_loop(model, x, faults).changed
    loader = DataLoader(TensorDataset(*x, model(*x).argmax(1)), batch_size=8)
    result = outlast.replay(model, loader, faults)
    np.testing.assert_array_equal(result.changed, expected)
    np.testing.assert_array_equal(result.to_frame()["accuracy_lost"], expected.mean(1))


@pytest.mark.parametrize(
    ("options", "differs"),
    [
        ({"tolerance": 0.1}, lambda healthy, faulty: (faulty - healthy).abs() > 0.1),
        ({"prediction": "logit"}, lambda healthy, faulty: (faulty > 0) != (healthy > 0)),
        ({"prediction": "probability"}, lambda healthy, faulty: (faulty > 0.5) != (healthy > 0.5)),
        ({"prediction": lambda a, b: (b > a + 0.1)[:, 0]}, lambda healthy, faulty: faulty > healthy + 0.1),
    ],
)
def test_other_meanings_of_a_changed_prediction(options, differs):
    model, x = mlp(outputs=1), 3 * torch.randn(20, 6)
    faults = some_faults(model, x, HARMFUL)
    healthy, faulty = faulty_outputs(model, x, faults)
    expected = (differs(healthy, faulty) | ~faulty.isfinite())[..., 0]
    assert expected.any()
    np.testing.assert_array_equal(outlast.replay(model, x, faults, **options).changed, expected)


def test_an_empty_schedule_has_no_outcomes():
    model, x = mlp(), torch.randn(5, 6)
    assert outlast.replay(model, x, some_faults(model, x, "dead", count=0)).changed.shape == (0, 5)


@pytest.mark.parametrize(
    ("outputs", "faults", "options", "message"),
    [
        (4, listed("1.weight", [0], bit=0), {}, "0.weight"),
        (4, listed("0.weight", [72], bit=0), {}, "outside"),
        (4, listed("0", [12], bit=0, site="activation"), {}, "outside"),
        (4, listed("0", [0], bit=32, site="activation"), {}, "no bit 32"),
        (4, listed("0.weight", [0], "drift", value=0.1, timescale=1), {}, "Drift"),
        (1, listed("0.weight", [0], bit=0), {}, "tolerance"),
        (4, listed("0.weight", [0], bit=0), {"prediction": "next-token"}, "positions"),
        (4, listed("0.weight", [0], bit=0), {"prediction": "logit", "tolerance": 1}, "not both"),
        (4, listed("0.weight", [0], bit=0), {"prediction": lambda a, b: a != b}, "one bool"),
        (4, listed("0.weight", [0], bit=0), {"labels": torch.full((20,), 4)}, "4 classes"),
        (4, listed("0.weight", [0], bit=0), {"labels": torch.rand(20)}, "For real values pass"),
    ],
)
def test_bad_input_is_named(outputs, faults, options, message):
    with pytest.raises(outlast.InputError, match=message):
        outlast.replay(mlp(outputs), torch.randn(20, 6), faults, **options)


@pytest.mark.parametrize(
    ("error", "message"),
    [(RuntimeError("a bug"), "a bug"), (OperatorError("a bug"), "graph route, and not in the model")],
)
def test_an_error_of_the_engine_is_raised_and_not_covered_by_the_plain_route(error, message, monkeypatch):
    def fail(_):
        raise error

    monkeypatch.setattr(route.Propagator, "flush", fail)
    model, x = mlp(), torch.randn(20, 6)
    with pytest.raises(RuntimeError, match=message):
        outlast.replay(model, x, some_faults(model, x, HARMFUL), jobs=SERIAL)


def test_running_out_of_memory_is_no_corruption_and_leaves_no_result_to_resume_from(tmp_path):
    class Hungry(nn.Linear):
        def forward(self, x):
            if self.weight[0, 0] == 0 and (tmp_path / "memory is short").exists():
                torch.empty(2**60, dtype=torch.uint8)
            return super().forward(x)

    model, x, jobs = Hungry(6, 4), torch.zeros(20, 6), outlast.Jobs(1, folder=tmp_path / "tasks")
    (tmp_path / "memory is short").touch()
    with pytest.raises(RuntimeError, match="allocate memory"):
        outlast.replay(model, x, listed("weight", [0], "dead"), jobs=jobs)
    (tmp_path / "memory is short").unlink()
    assert not outlast.replay(model, x, listed("weight", [0], "dead"), jobs=jobs).changed.any()


def test_a_model_that_is_already_broken_is_refused():
    model = mlp()
    model[2].weight.data[0, 0] = torch.nan
    with pytest.raises(outlast.InputError, match="healthy model"):
        outlast.replay(model, torch.randn(20, 6), listed("0.weight", [0], bit=0))


def test_healthy_values_are_freed_without_the_garbage_collector(monkeypatch):
    blocks, build = weakref.WeakSet(), GoldenRun.__init__
    held = []

    def counted(self, *args):
        held.append(len(blocks))
        blocks.add(self)
        build(self, *args)

    monkeypatch.setattr(GoldenRun, "__init__", counted)
    model = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 3))
    flips = outlast.Wear(outlast.BitFlip([30]), when=outlast.Exactly(50)).sample(model)
    gc.disable()
    try:
        outlast.replay(model, torch.randn(200, 8), flips, memory=1e5, jobs=outlast.Jobs(1))
    finally:
        gc.enable()
    assert len(held) > 3
    assert max(held) == 0


@pytest.mark.parametrize("code", ["secded", "spare-bits"])
def test_a_corrected_flip_is_followed_through_the_decoder_and_runs_no_layer(code, monkeypatch):
    model, x = mlp(), torch.randn(20, 6)
    flips = outlast.Wear(outlast.BitFlip([30]), "links", outlast.Exactly(40))
    coded = outlast.harden(model, x, flips, code, task="classification", runs=2, jobs=SERIAL).model
    monkeypatch.delattr("outlast.campaigns.graph.injection.WeightInjector._rerun")
    assert not outlast.replay(coded, x, flips.sample(coded), jobs=SERIAL).changed.any()
