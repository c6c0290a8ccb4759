"""Replay equals the loop on architectures that nobody designed."""

import torch
from campaigns.loop import SERIAL, assert_as_in_the_loop, faulty_outputs, some_faults
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import outlast

WIDTH = 4


class Block(nn.Module):
    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x):
        return self.function(x, *self.parts)


def add_in_place(x, inner):
    y = inner(x.clone())
    y += x
    return y


def write_through_a_view(x, inner):
    y = inner(x.clone()).clone()
    earlier = y[:, 1:]  # Must show the write below.
    y[:, :2].mul_(-0.5)
    return y + earlier.sum(1, keepdim=True) / 4


def gate(x, inner):
    return x * inner(x.clone()).flatten(2).mean(2).sigmoid()[..., None, None]


def rows_second(x, layer):
    tokens = x.flatten(2).permute(2, 0, 1)
    mixed = layer(tokens.reshape(-1, WIDTH)).relu().view(tokens.shape)
    return mixed.permute(1, 2, 0).reshape(x.shape)


def norm():
    layer = nn.BatchNorm2d(WIDTH)
    layer.running_mean.normal_(0, 0.2)
    layer.running_var.uniform_(0.5, 2)
    return layer


LEAVES = [
    lambda: nn.Conv2d(WIDTH, WIDTH, 3, padding=1),
    lambda: nn.Conv2d(WIDTH, WIDTH, 1, bias=False),
    lambda: nn.Conv2d(WIDTH, WIDTH, (3, 1), padding="same", dilation=2),
    lambda: nn.Conv2d(WIDTH, WIDTH, 3, padding=1, groups=2, padding_mode="reflect"),
    lambda: nn.Conv2d(WIDTH, WIDTH, 3, padding=1, groups=WIDTH),
    lambda: nn.Sequential(nn.Conv2d(WIDTH, 6, 3, 2, 1), nn.ReLU(), nn.ConvTranspose2d(6, WIDTH, 2, 2)),
    lambda: nn.Sequential(nn.Conv2d(WIDTH, WIDTH, 3, padding=1), norm(), nn.ReLU(inplace=True)),
    lambda: nn.Linear(6, 6),
    lambda: Block(rows_second, nn.Linear(WIDTH, WIDTH)),
    lambda: nn.MaxPool2d(3, 1, 1),
    lambda: nn.AvgPool2d(3, 1, 1),
    lambda: nn.GroupNorm(2, WIDTH),
    lambda: nn.LeakyReLU(inplace=True),
    nn.Tanh,
    nn.GELU,
    nn.Dropout,
    norm,
]
JOINS = [
    lambda a, b: nn.Sequential(a, b),
    lambda a, b: Block(lambda x, a, b: a(x.clone()) + b(x), a, b),
    lambda a, b: Block(lambda x, a, b: torch.cat([a(x.clone())[:, :2], b(x)[:, 2:]], 1), a, b),
    lambda a, b: Block(lambda x, a, b: a(b(a(x))), a, b),
    lambda a, b: nn.Sequential(Block(add_in_place, a), b),
    lambda a, b: nn.Sequential(a, Block(write_through_a_view, b)),
    lambda a, b: nn.Sequential(a, Block(gate, b)),
    lambda a, b: Block(lambda x, used, unused: F.relu(used(x), inplace=True), a, b),
]
HEADS = [
    lambda: nn.Sequential(nn.MaxPool2d(2), nn.Flatten(), nn.Linear(WIDTH * 6, 8), nn.ReLU(), nn.Linear(8, 3)),
    lambda: nn.Sequential(nn.Flatten(), nn.Linear(WIDTH * 24, 5)),
    lambda: nn.Sequential(nn.Conv2d(WIDTH, 5, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten()),
]

plans = st.recursive(
    st.integers(0, len(LEAVES) - 1),
    lambda inner: st.tuples(st.integers(0, len(JOINS) - 1), inner, inner),
    max_leaves=6,
)


def build(plan):
    return LEAVES[plan]() if isinstance(plan, int) else JOINS[plan[0]](build(plan[1]), build(plan[2]))


@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(
    plan=plans,
    head=st.integers(0, len(HEADS) - 1),
    rows=st.sampled_from([1, 2, 7]),
    on=st.sampled_from(["parameters", "parameters", "nodes", "activations"]),
    seed=st.integers(0, 1000),
)
@example(plan=11, head=0, rows=1, on="activations", seed=137)  # A norm overflows by memory format.
def test_replay_equals_the_loop(plan, head, rows, on, seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Conv2d(2, WIDTH, 3, padding=1), build(plan), HEADS[head]()).eval()
    x = torch.randn(rows, 2, 4, 6)
    faults = some_faults(model, x, outlast.BitFlip([3, 22, 23, 26, 30, 31]), on, 20, seed)
    faults += some_faults(
        model, x, outlast.Mixture({outlast.Saturated(): 2, outlast.Noise(3): 1}), on, 10, seed
    )
    assert_as_in_the_loop(model, x, faults)

    # A changed class is a blunt witness, so outputs are also compared at a tolerance that splits them.
    healthy, faulty = faulty_outputs(model, x, faults)
    moved = (faulty - healthy).abs().amax(-1).nan_to_num(torch.inf)
    tolerance = float(moved.median().clamp(1e-3, 1))
    changed = outlast.replay(model, x, faults, tolerance=tolerance, jobs=SERIAL).changed
    decided = ((moved - tolerance).abs() > 1e-4).numpy()
    assert (changed == (moved > tolerance).numpy())[decided].all()
