"""Detectors of faults in computation."""

import copy
import pickle

import pytest
import torch
from faults.formats import built
from hardening.shortcuts import hardened
from torch import nn

import outlast
from outlast.modules import seeded

WEAR = outlast.Wear("bitflip", when=outlast.Exactly(count=1))


def convolutional(dtype=torch.float32):
    with seeded(0):
        layers = nn.Conv2d(4, 6, 3, 2, 1, groups=2), nn.ReLU(), nn.Conv2d(6, 2, 2, dilation=2, bias=False)
        model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(8, 3))
        return model.to(dtype).eval(), torch.randn(100, 4, 7, 7, dtype=dtype)


def fired(model, x):
    with outlast.alarms(model) as alarms:
        model(x)
    return alarms.rows.nonzero()[:, 0].tolist()


def spoil(layer, place, change):
    """Make a layer compute one number wrongly."""
    own = layer.forward

    def forward(x):
        (y := own(x))[place] += change
        return y

    layer.forward = forward


@pytest.mark.parametrize(
    ("method", "dtype", "change"),
    [
        ("check-activations", torch.float32, 1e3),
        ("check-activations", torch.bfloat16, torch.nan),
        ("check-products", torch.float32, 1e-3),
        ("check-products", torch.bfloat16, 1),
    ],
)
def test_a_wrong_number_raises_the_alarm_for_its_row_alone(method, dtype, change, tmp_path):
    model, x = convolutional(dtype)
    outlast.save(tough := hardened(model, method, WEAR, x[:50]), tmp_path / "model.safetensors")
    for layer, twin in zip((0, 2, 4), (pickle.loads(pickle.dumps(tough)), outlast.load(tmp_path), tough)):  # noqa: B905
        assert fired(twin, x[50:]) == []
        spoil(twin[layer], (7, *[0] * (3 if layer < 4 else 1)), change)
        assert fired(twin, x[50:]) == [7]


def test_rows_that_lie_along_another_axis_share_the_alarm():
    class TimeFirst(nn.Linear):
        def __call__(self, x):
            return super().__call__(x.transpose(0, 1)).transpose(0, 1)

    x = torch.randn(3, 3, 2)
    tough = hardened(nn.Sequential(TimeFirst(2, 2)), "check-products", WEAR, x)
    spoil(tough[0], (0, 1, 0), 1)
    assert fired(tough, x) == [0, 1, 2]


def test_products_follow_quantised_weights_and_writes_by_hand():
    model, x = built("int8")
    tough = hardened(model, "check-products", WEAR, x)
    assert fired(tough, x) == []
    with outlast.unsealed(tough):
        tough[3].bias.data += 1
    assert fired(tough, x) == []
    tough[0].weight.qdata[0, 0] ^= 64
    assert fired(tough, x) == list(range(len(x)))


@pytest.mark.parametrize("method", ["check-activations", "check-products"])
def test_a_flat_graph_is_refused(method):
    model, x = built("int8 by PT2E")
    with pytest.raises(outlast.InputError, match="None of the chosen layers"):
        hardened(model, method, WEAR, x)


def test_simulated_faults_reach_a_layers_own_detector():
    model, x = convolutional()
    tough = hardened(model, "check-products", WEAR, x)
    result = outlast.assess(
        tough, x, outlast.BitFlip(30), on="activations", budget=60, jobs=outlast.Jobs(workers=1)
    )
    assert result.detected.value == result.sdc.value > 0


def test_compiled_code_raises_the_alarm_and_is_whole_when_nobody_listens():
    tough = hardened(
        nn.Sequential(nn.Linear(8, 3)), "checksum+check-activations", WEAR, x := torch.randn(4, 8)
    )
    tough[0].bias.data += 100
    torch.compile(copy.deepcopy(tough), backend="eager", fullgraph=True)(x)
    (compiled := torch.compile(tough, backend="eager"))(x)
    with outlast.alarms(compiled) as alarms:
        compiled(x)
    assert set(alarms.by) == {"checksum", "check-activations"}
