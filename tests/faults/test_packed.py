"""Models that `torch.ao` has quantised, against their own kernels."""

import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.ao import quantization as ao
from torch.ao.quantization import quantize_fx
from torch.nn import functional as F

import outlast
from outlast import Exactly, InputError, Schedule, Wear, damage
from outlast.copying import copied
from outlast.evaluation.tensors import is_same, tensors_in

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")

SERIAL = outlast.Jobs(1)
X = torch.randn(12, 2, 5, 5, generator=torch.Generator().manual_seed(0))


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.enter, self.leave, self.join = ao.QuantStub(), ao.DeQuantStub(), nn.quantized.FloatFunctional()
        self.first = nn.Sequential(nn.Conv2d(2, 3, 3, padding=1), nn.ReLU())
        self.second, self.swish, self.head = nn.Conv2d(3, 3, 1), nn.Hardswish(), nn.Linear(3, 4, bias=False)

    def forward(self, x):
        x = self.first(self.enter(x))
        x = self.swish(self.join.add_relu(x, self.second(x)))
        return self.leave(self.head(F.adaptive_avg_pool2d(F.max_pool2d(x, 4), 1).flatten(1)))


@pytest.fixture(scope="module", params=["static", "dynamic"])
def model(request):
    torch.manual_seed(1)
    with warnings.catch_warnings(action="ignore"):
        if request.param == "dynamic":
            return ao.quantize_dynamic(nn.Sequential(nn.Flatten(), nn.Linear(50, 3)).eval())
        network = ao.fuse_modules(Residual().eval(), ["first.0", "first.1"])
        network.qconfig = ao.get_default_qconfig(torch.backends.quantized.engine)
        (network := ao.prepare(network))(X)
        return ao.convert(network)


def with_codes(layer, codes):
    weight = layer.weight()
    if weight.qscheme() == torch.per_tensor_affine:
        return torch.quantize_per_tensor(codes * weight.q_scale(), weight.q_scale(), 0, torch.qint8)
    scales = weight.q_per_channel_scales()
    values = codes * scales.float().view(-1, *[1] * (codes.ndim - 1))
    return torch.quantize_per_channel(values, scales, weight.q_per_channel_zero_points(), 0, torch.qint8)


def test_an_exhaustive_campaign_equals_a_loop_over_the_packed_codes(model):
    own, healthy, changed, rows = copied(model), model(X).argmax(1), [], []
    for name, layer in own.named_modules():
        if hasattr(layer, "weight") and hasattr(layer, "set_weight_bias"):
            clean, bias = layer.weight(), layer.bias()
            for index, bit in np.ndindex(clean.numel(), 8):
                codes = clean.int_repr().contiguous()
                codes.view(-1).numpy().view(np.uint8)[index] ^= 1 << bit
                layer.set_weight_bias(with_codes(layer, codes), bias)
                changed.append((own(X).argmax(1) != healthy).numpy())
                rows.append({"tensor": f"{name}.weight", "index": index, "fault": "bitflip", "bit": bit})
            layer.set_weight_bias(clean, bias)
    found = outlast.replay(model, X, Schedule.from_frame(pd.DataFrame(rows)), jobs=SERIAL)
    assert found.route.startswith("graph" if isinstance(model, Residual) else "plain"), found.route
    np.testing.assert_array_equal(found.changed, changed)
    assert np.any(changed)


def stored(model):
    """All the numbers of its state dict."""
    tensors = tensors_in(list(model.state_dict().values()))
    return [each.dequantize() if each.is_quantized else each.clone() for each in tensors]


def test_all_of_its_memory_is_listed_and_can_fail(model):
    inventory, healthy, before = outlast.inventory(model), model(X), stored(model)
    assert set(inventory.kind) == {"weight", "bias", "scale", "zero_point"}
    assert set(inventory.format[inventory.kind == "weight"]) == {"int8"}
    for name in inventory.tensor[inventory.tensor.str.contains("weight|bias") | isinstance(model, Residual)]:
        wear = Wear(
            outlast.BitFlip([23] if name.endswith(("scale", "bias")) else [7]), when=Exactly(fraction=1)
        )
        everywhere = wear.sample(model).to_frame()
        with damage(model, Schedule.from_frame(everywhere[everywhere.tensor == name])):
            # Another zero point gives the same values, unless some then lie outside the range.
            assert not torch.equal(model(X), healthy) or name.endswith("zero_point"), name
            assert not all(map(is_same, stored(model), before, strict=True)), name
        assert torch.equal(model(X), healthy)


@pytest.mark.parametrize("on", ["scales", "biases", "activations"])
def test_other_faults_have_the_outcomes_of_its_own_kernels(model, on):
    bits = [3, 6] if on == "activations" and isinstance(model, Residual) else [3, 6, 22, 24]
    worst = outlast.assess(model, X, outlast.BitFlip(bits), on=on, exhaustive=True, jobs=SERIAL).worst
    healthy, changed = model(X).argmax(1), []
    for place in range(len(worst)):
        with damage(model, worst[[place]]):
            changed.append((model(X).argmax(1) != healthy).numpy())
    assert np.any(changed)
    assert (outlast.replay(model, X, worst, jobs=SERIAL).changed == changed).mean() > 0.98


@pytest.mark.parametrize("fault", ["burst", "word"])
def test_its_activations_fail_at_a_rate(model, fault):
    found = outlast.sweep(model, X, fault, on="activations", rates=[0, 0.5], runs=4, jobs=SERIAL)
    assert found.scores[:, 0].min() == 1 > found.scores[:, 1].max()


@pytest.mark.parametrize("model", ["static"], indirect=True)
def test_its_activations_have_no_value_that_stands_for_zero(model):
    with pytest.raises(InputError, match="only bit faults"):
        outlast.assess(model, X, "dead", on="activations", budget=500, jobs=SERIAL)
    with pytest.raises(InputError, match="only bit faults"):
        outlast.sweep(model, X, "dead", on="activations", rates=[0.5], runs=2, jobs=SERIAL)


@pytest.mark.parametrize("fault", ["bitflip", "stuck", "burst"])
def test_it_is_swept_and_lives(model, fault):
    data = X, model(X).argmax(1)
    curve = outlast.sweep(model, X, fault, rates=[0, 0.5], runs=8, jobs=SERIAL).summary()["mean"].tolist()
    assert curve[0] == 1 > curve[1]
    wear, settings = Wear(fault, when=Exactly(fraction=0.5)), {"stream": X, "runs": 3, "jobs": SERIAL}
    life = outlast.lifetime(model, data, wear, strategies=["single", "tmr"], horizon=50, **settings)
    assert life["tmr"].storage_bytes == 3 * outlast.inventory(model).bits.sum() / 8
    assert np.nanmin(life["single"].scores) < 1 == life["single"].healthy_score


def test_loading_cannot_take_the_faults_away_unseen(model):
    own, wear = copied(model), Wear("dead", when=Exactly(3))
    with damage(own, wear.sample(own)), pytest.raises(InputError, match="cannot be loaded while damaged"):
        own.load_state_dict(model.state_dict())


@pytest.mark.parametrize("model", ["dynamic"], indirect=True)
def test_a_number_that_cannot_be_quantised_gives_the_worst_score(model):
    network = nn.Sequential(nn.BatchNorm2d(2), model).eval()
    curve = outlast.sweep(
        network, X, outlast.BitFlip([31]), match="0.running_var", rates=[0, 1], runs=2, jobs=SERIAL
    )
    assert curve.scores.tolist() == [[1, 0]] * 2


class Gated(nn.Sequential):
    def forward(self, x):
        return super().forward(x * x)


@pytest.mark.parametrize(("kind", "route"), [(nn.Sequential, "graph"), (Gated, "it calls quantized.mul")])
def test_a_graph_from_convert_fx_keeps_scales_and_bytes_for_its_functions(kind, route):
    torch.manual_seed(1)
    network = kind(nn.Conv2d(2, 3, 3), nn.ReLU(), nn.Flatten(), nn.Linear(27, 4)).eval()
    mapping = ao.get_default_qconfig_mapping(torch.backends.quantized.engine)
    (prepared := quantize_fx.prepare_fx(network, mapping, (X,)))(X)
    inventory = outlast.inventory(model := quantize_fx.convert_fx(prepared))
    assert set(inventory.kind) == {"weight", "bias", "scale", "zero_point"}
    assert set(inventory.format[inventory.kind == "zero_point"]) == {"int8", "uint8"}

    flips, healthy, changed = Wear("bitflip", "scales", Exactly(100)).sample(model), model(X).argmax(1), []
    for place in range(len(flips)):
        with damage(model, flips[[place]]):
            changed.append(
                (((outputs := model(X)).argmax(1) != healthy) | ~outputs.isfinite().all(1)).numpy()
            )
    found = outlast.replay(model, X, flips, jobs=SERIAL)
    assert found.route.endswith(route)
    assert (found.changed == changed).mean() > 0.98
