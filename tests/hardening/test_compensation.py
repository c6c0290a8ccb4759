"""Compensation against exhaustive searches and SciPy's bounded least squares."""

import tempfile
import threading
from functools import partial

import numpy as np
import pytest
import torch
from faults.formats import BUILDERS, built
from hardening.shortcuts import hardened, predict
from scipy.optimize import lsq_linear
from torch import nn

import outlast
from outlast import Exactly, InputError, NumberFormat, Wear, damage
from outlast.copying import copied
from outlast.faults.sites import sites_of
from outlast.hardening.compensation.products import Products
from outlast.hardening.compensation.runs import Runs, StuckBits
from outlast.hardening.method import Context
from outlast.hardening.methods import candidates
from outlast.modules import is_traced, seeded


def correlated(rows, width):
    return torch.randn(rows, 4) @ torch.randn(4, width) + 0.3 * torch.randn(rows, width)


def error(model, chip, x, healthy):
    with damage(model, chip):
        return float((predict(model, x) - healthy).float().square().mean())


FORMATS = [
    *map(NumberFormat.of, (torch.int8, torch.uint8, torch.float8_e4m3fn, torch.float16)),
    NumberFormat.integers(4, torch.int8, signed=True),
]


@pytest.mark.parametrize("number", FORMATS, ids=lambda each: each.name)
def test_the_nearest_run_holds_the_nearest_allowed_number(number):
    patterns = torch.arange(2**number.bits)
    values = number.decode(patterns)
    with seeded(0):
        hold, held, other = torch.randint(len(patterns), (3, 100))
        wanted = values[values.isfinite()][torch.randint(int(values.isfinite().sum()), (100,))]
    hold = hold & other | 1 << other % number.bits
    for k, ends in enumerate(zip(*Runs(number, StuckBits(hold, held & hold)).nearest(wanted), strict=True)):
        allowed = (patterns ^ held[k]) & hold[k] == 0
        if (allowed & values.isfinite()).any():
            best = (values[allowed & values.isfinite()] - wanted[k]).abs().min()
            assert (wanted[k].clamp(*ends) - wanted[k]).abs() == best
            assert allowed[(ends[0] <= values) & (values <= ends[1]) & (values != 0)].all()


def test_stuck_float_weights_get_the_least_squares_answer():
    with seeded(0):
        model, x = nn.Linear(24, 6, bias=False).double(), correlated(4000, 24).double()
    chip = Wear("stuck", when=Exactly(fraction=0.2)).sample(model)
    healthy, peak, least = predict(model, x), float(model.weight.detach().abs().max()), 0
    with damage(model, chip):
        read = model.weight.detach().clone()
    for row, free, target in zip(read, read == model.weight, healthy.T, strict=True):
        least += 2 * lsq_linear(x[:, free], target - x[:, ~free] @ row[~free], (-peak, peak)).cost
    found = error(hardened(model, outlast.Compensate(rows=4000), chip, x), chip, x, healthy) * healthy.numel()
    assert least * 0.999 < found < least * 1.1


@pytest.mark.parametrize("name", BUILDERS)
def test_every_format_is_written_with_values_that_its_memory_holds(name):
    model, few = built(name)
    with seeded(0):
        x = correlated(200, 32).view(-1, *few.shape[1:]).to(few) / 2
    first = Wear("dead").groups(model)[0].name
    chip = Wear("stuckbit", "links", Exactly(fraction=0.04), match=first).sample(model)
    healthy, mended = predict(model, x), hardened(model, "compensate", chip, x)
    outputs = predict(mended, x)
    with damage(mended, chip):
        assert torch.equal(predict(mended, x), outputs)
    gain = 2 if "packed" in name else 4  # An opaque layout gets only the nearest codes.
    assert not error(model, chip, x, healthy) < gain * error(mended, chip, x, healthy)


@pytest.mark.parametrize(
    "layer",
    [
        nn.Conv1d(4, 6, 3, padding="same", dilation=2),
        nn.Conv2d(4, 6, (3, 2), stride=(2, 1), padding=(1, 0), groups=2),
        nn.Conv3d(4, 4, 2, padding=1, padding_mode="reflect", groups=4),
    ],
)
def test_samples_times_weights_are_a_convolutions_outputs(layer):
    x, met = torch.randn(2, 4, *[5] * len(layer.kernel_size)), []
    with torch.no_grad():
        with Products({"weight": layer.weight}, met.append):
            outputs = layer(x).movedim(1, -1) - layer.bias
        found = met[0].samples(10**6, 0) @ met[0].weights(layer.weight)
    torch.testing.assert_close(found.transpose(0, 1).flatten(1), outputs.flatten(0, -2))


class Twice(nn.Module):
    """Its first call sees only the first half of the features."""

    def __init__(self):
        super().__init__()
        self.shared, self.head = nn.Linear(24, 24), nn.Linear(24, 3)

    def forward(self, x):
        return self.head(self.shared(x * (torch.arange(24) < 12)) + self.shared(x))


def by_torch_ao(model, x):
    quantisation = torch.ao.quantization
    model = nn.Sequential(quantisation.QuantStub(), *model, quantisation.DeQuantStub()).eval()
    model.qconfig = quantisation.get_default_qconfig()
    (model := quantisation.prepare(model))(x)
    return quantisation.convert(model)


def by_onnxruntime(form):
    def quantised(model, x):
        ort = pytest.importorskip("onnxruntime.quantization")

        class Rows(ort.CalibrationDataReader):
            get_next = staticmethod(partial(next, iter([{"x": x.numpy()}]), None))

        with tempfile.TemporaryDirectory() as folder:
            plain, path = f"{folder}/float.onnx", f"{folder}/int8.onnx"
            torch.onnx.export(model, (x,), plain, input_names=["x"], dynamic_axes={"x": [0]}, dynamo=False)
            ort.quantize_static(plain, path, Rows(), ort.QuantFormat[form], per_channel=True)
            return outlast.load(path)

    return quantised


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("quantised", [by_torch_ao, by_onnxruntime("QDQ"), by_onnxruntime("QOperator")])
def test_deployed_forms_do_better_than_their_nearest_codes(quantised):
    with seeded(0):
        x = correlated(200, 64).view(-1, 4, 4, 4)
        model = quantised(nn.Sequential(nn.Conv2d(4, 12, 3), nn.Flatten(), nn.Linear(48, 5)).eval(), x)
    chip, healthy = Wear("stuckbit", "links", Exactly(fraction=0.1)).sample(model), predict(model, x)
    nearest = copied(model)
    for holder in outlast.Compensate().holders(nearest, Context(chip, 0, x, None, None)).values():
        holder.write_nearest()
    errors = [
        error(each, chip, x, healthy) for each in (model, nearest, hardened(model, "compensate", chip, x))
    ]
    assert errors[0] > 2 * errors[1] > 20 * errors[2]
    assert (outlast.Compensate(),) in candidates(model, Context(chip, 0, x, None, None))


def test_a_layer_that_runs_twice_is_solved_for_both():
    with seeded(0):
        model, x = Twice(), correlated(300, 24)
    chip = Wear("dead", when=Exactly(fraction=0.15)).sample(model)
    healthy = predict(model, x)
    assert (
        error(hardened(model, "compensate", chip, x), chip, x, healthy) < error(model, chip, x, healthy) / 10
    )


def test_a_later_layer_makes_up_for_an_earlier_one():
    with seeded(0):
        model, x = nn.Sequential(nn.Linear(4, 16, bias=False), nn.Linear(16, 2)), torch.randn(300, 4)
    lost = {"0.weight": torch.arange(16)[:, None].expand(16, 4) < 4, "1.weight": torch.arange(32) == 0}
    chip, healthy = outlast.Schedule.from_map(lost), predict(model, x)
    assert (
        error(hardened(model, "compensate", chip, x), chip, x, healthy) < error(model, chip, x, healthy) / 100
    )


def test_a_value_beyond_the_range_does_not_move_the_saturated_weights():
    with seeded(0):
        model, x = nn.Linear(24, 6), correlated(300, 24)
    faults = outlast.Mixture({outlast.Stuck(2): 1, outlast.Saturated(): 3})
    chip = Wear(faults, when=Exactly(12)).sample(model)
    mended, failed = hardened(model, "compensate", chip, x), torch.tensor(chip.failures["index"])
    with damage(model, chip), damage(mended, chip):
        assert torch.equal(mended.weight.take(failed), model.weight.take(failed))


def test_an_error_in_a_pass_is_raised_and_leaves_no_thread():
    class Brittle(nn.Linear):
        def forward(self, x):
            if (x == 7).any():
                raise KeyError("brittle")
            return super().forward(x)

    x, threads = torch.zeros(40, 2**15), threading.active_count()
    x[-1] = 7
    model = nn.Sequential(nn.AdaptiveMaxPool1d(4), Brittle(4, 2))
    with pytest.raises(KeyError, match="brittle"):
        hardened(model, "compensate", Wear("dead", when=Exactly(2)), x)
    assert threading.active_count() == threads


def test_it_is_the_default_for_a_crossbar_and_refuses_flips():
    with seeded(0):
        model, x = nn.Linear(24, 6), correlated(300, 24)
    analog = outlast.Crossbar().map(model)
    chip = Wear("stuck", "cells", Exactly(fraction=0.2)).sample(analog)
    result = outlast.harden(analog, x, chip, task="classification", jobs=outlast.Jobs(1))
    assert result.methods == (outlast.Compensate(),)
    assert result.before.damaged.value < 0.8 < result.after.damaged.value
    levels = sites_of(result.model)["crossbar.cells"].tensor.detach() * 15
    np.testing.assert_allclose(levels, levels.round(), atol=1e-5)
    with pytest.raises(InputError, match="a code against flips"):
        hardened(model, "compensate", Wear("bitflip", when=Exactly(2)), x)


@pytest.fixture(autouse=True)
def _no_dispatch_mode_seems_to_linger():
    yield
    assert not is_traced()
