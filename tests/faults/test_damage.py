import copy
import pickle
import struct
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.optim import optimizer

import outlast
from outlast import Exactly, InputError, Schedule, Wear, damage
from outlast.faults.kinds import PRESETS
from outlast.faults.weights import WeightFaults


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(20, 30), nn.Tanh(), nn.Linear(30, 4))


def table(*rows):
    return Schedule.from_frame(pd.DataFrame(list(rows)))


def bits(model):
    return {name: value.flatten().view(torch.uint8).tolist() for name, value in model.state_dict().items()}


def hooks(model):
    on_modules = sum(len(m._forward_hooks) + len(m._forward_pre_hooks) for m in model.modules())
    on_weights = sum(len(p._backward_hooks or ()) for p in model.parameters())
    return on_modules + on_weights + len(optimizer._global_optimizer_post_hooks)


def by_hand(model, _):
    velocity = [torch.zeros_like(p) for p in model.parameters()]

    def step(closure):
        closure()
        for parameter, speed in zip(model.parameters(), velocity, strict=True):
            parameter.data -= speed.mul_(0.9).add_(parameter.grad + 0.1 * parameter.data) * 0.01

    return step


def without_gradients(model, _):
    return lambda closure: [p.data.add_(torch.randn_like(p) * 0.01) for p in model.parameters()]


OPTIMISERS = {
    "momentum": lambda _, p: torch.optim.SGD(p, 0.05, momentum=0.9, weight_decay=0.1).step,
    "adamw": lambda _, p: torch.optim.AdamW(p, 0.01).step,
    "fused": lambda _, p: torch.optim.Adam(p, 0.01, fused=True).step,
    "lbfgs": lambda _, p: torch.optim.LBFGS(p, 0.1, max_iter=2).step,
    "by hand": by_hand,
    "without gradients": without_gradients,
}


def closure_for(model):
    x = torch.randn(16, 20)

    def closure():
        model.zero_grad()
        loss = (model(x) - 1).square().mean()
        loss.backward()
        return loss

    return closure


@pytest.mark.parametrize("fraction", [0.01, 0.5])
@pytest.mark.parametrize("optimiser", OPTIMISERS)
def test_permanent_faults_hold_under_any_optimiser(optimiser, fraction):
    model = network()
    step, closure = OPTIMISERS[optimiser](model, model.parameters()), closure_for(model)
    fault = outlast.Mixture({outlast.Dead(): 1, outlast.Stuck(0.25): 1})
    schedule = Wear(fault, when=Exactly(fraction=fraction)).sample(model, horizon=5)
    frame = schedule.to_frame().fillna({"value": 0})
    with damage(model, schedule) as damaged:
        for time in range(8):
            damaged.advance(time)
            step(closure)
            with torch.no_grad():
                model(torch.ones(1, 20))
            for name, rows in frame[frame.time <= time].groupby("tensor"):
                assert (
                    model.get_parameter(name).flatten()[rows["index"].tolist()].tolist()
                    == rows.value.tolist()
                )


@pytest.mark.parametrize("fraction", [0.02, 0.5])
@pytest.mark.parametrize("fault", [outlast.Dead(), outlast.Weakened((0.2, 0.9))])
def test_training_equals_training_through_an_explicit_mask(fault, fraction):
    model, x = network(), torch.randn(16, 20)
    schedule = Wear(fault, when=Exactly(fraction=fraction)).sample(model, horizon=6)
    frame = schedule.to_frame().fillna({"value": 1})
    clean = {name: p.detach().clone().requires_grad_() for name, p in model.named_parameters()}
    reference = torch.optim.SGD(clean.values(), 0.1)
    for time in range(10):
        gains = {name: torch.ones_like(p) for name, p in clean.items()}
        for row in frame[frame.time <= time].to_dict("records"):
            gains[row["tensor"]].view(-1)[row["index"]] = 1 - row["value"]
        reference.zero_grad()
        torch.func.functional_call(
            model, {n: p * gains[n] for n, p in clean.items()}, x
        ).square().mean().backward()
        reference.step()

    optimiser, identities = torch.optim.SGD(model.parameters(), 0.1), list(model.parameters())
    with damage(model, schedule) as damaged:
        for time in range(10):
            damaged.advance(time)
            optimiser.zero_grad()
            model(x).square().mean().backward()
            optimiser.step()
        torch.testing.assert_close(
            dict(model.named_parameters()), {n: p * gains[n] for n, p in clean.items()}
        )
    torch.testing.assert_close(dict(model.named_parameters()), clean)
    assert all(a is b for a, b in zip(identities, model.parameters(), strict=True))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("on", ["links", ("parameters", "nodes")])
@pytest.mark.parametrize("fault", PRESETS)
def test_every_fault_acts_and_leaves_nothing_behind(fault, on, dtype):
    model, x = network().to(dtype), torch.ones(3, 20, dtype=dtype)
    before, healthy, random_state = bits(model), model(x), torch.get_rng_state()
    schedule = Wear(fault, on, Exactly(fraction=0.2)).sample(model, horizon=10)

    def interrupted():
        with damage(model, schedule) as damaged:
            damaged.advance(5)
            damaged.advance(20)
            assert not torch.equal(model(x), healthy)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupted()
    assert bits(model) == before
    assert hooks(model) == 0
    assert torch.equal(x, torch.ones_like(x))
    assert torch.equal(torch.get_rng_state(), random_state)


def plain_result(value, rows, now, peak):
    """One float32 after its failures, worked out a failure at a time."""

    def word(number):
        return struct.unpack("I", struct.pack("f", number))[0]

    held, share = {}, 1.0
    for row in rows:
        if row["fault"] in ("dead", "saturated"):
            fixed = word(0.0 if row["fault"] == "dead" else peak)
            held = {bit: fixed >> bit & 1 for bit in range(32)}
        elif row["fault"] == "stuckbit":
            held[row["bit"]] = 1
        elif row["fault"] == "drift":
            share *= (1 + (now - row["time"]) / 2) ** -1
        value = {"weakened": value * 0.5, "noise": value + 0.5 * peak}.get(row["fault"], value)
        current = word(value) ^ (1 << row["bit"] if row["fault"] == "bitflip" else 0)
        for bit, state in held.items():
            current = current & ~(1 << bit) | state << bit
        value = struct.unpack("f", struct.pack("I", current))[0]
    return value if len(held) == 32 else value * share


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    size=st.sampled_from([2, 40]),
    last=st.sampled_from(["stuckbit", "drift"]),
    events=st.lists(
        st.tuples(st.integers(0, 2), st.integers(0, 5), st.sampled_from([21, 22, 31])), min_size=1, max_size=8
    ),
    pauses=st.sets(st.integers(0, 8)),
)
def test_faults_compose_as_a_plain_loop_does(size, last, events, pauses):
    torch.manual_seed(0)
    model, kinds = nn.Linear(size, size), ["dead", "saturated", "weakened", "noise", "bitflip", last]
    clean, peak = model.weight.detach().flatten().tolist(), model.weight.abs().max().item()
    rows = [
        {"time": time, "tensor": "weight", "index": index, "fault": kinds[kind], "bit": bit, "timescale": 2}
        | {"value": 0.5 if kinds[kind] in ("weakened", "noise") else 1}
        for time, (index, kind, bit) in enumerate(events)
    ]
    with damage(model, table(*rows)) as damaged:
        for time in [*sorted(pauses), 9]:
            damaged.advance(time)
        found = model.weight.flatten().tolist()
    expected = [plain_result(v, [r for r in rows if r["index"] == i], 9, peak) for i, v in enumerate(clean)]
    assert found == pytest.approx(expected, rel=1e-5)
    assert model.weight.flatten().tolist() == clean


@pytest.mark.parametrize("horizon", [0, 4])
def test_flips_that_share_words_add_up_and_come_out_again_after_training(horizon):
    model = nn.Linear(5, 4, bias=False)
    clean = model.weight.detach().clone()
    schedule = Wear(outlast.BitFlip(range(20)), when=Exactly(fraction=0.9)).sample(model, horizon)
    expected, frame = clean.clone().view(torch.int32).view(-1), schedule.to_frame()
    for index, bit in zip(frame["index"], frame["bit"], strict=True):
        expected[index] ^= 1 << int(bit)
    with damage(model, schedule) as damaged:
        for time in range(5):
            damaged.advance(time)
        assert torch.equal(model.weight.view(torch.int32).view(-1), expected)
        model.weight.data += 1
    assert torch.equal(model.weight, clean)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("transposed", [False, True])
def test_noise_on_every_weight_is_what_the_schedule_says_and_keeps_the_learning(transposed, dtype):
    model = nn.Linear(60, 50, bias=False, dtype=dtype)
    if transposed:
        model.weight.data = model.weight.data.T.contiguous().T
    clean = model.weight.detach().clone()
    schedule = Wear("noise", when=Exactly(fraction=1)).sample(model)
    steps = torch.tensor(schedule.to_frame().sort_values("index")["value"].to_numpy()).view(50, 60)
    with damage(model, schedule), torch.no_grad():
        assert torch.equal(model.weight, clean + (steps * clean.abs().max()).to(dtype))
        model.weight[0] += 1
    assert torch.equal(model.weight[1:], clean[1:])
    assert torch.allclose(model.weight[0], clean[0] + 1)


@pytest.mark.parametrize(
    ("dtype", "value", "bit", "expected"),
    [
        (torch.float32, 1, 30, float("inf")),
        (torch.float32, 1, 31, -1),
        (torch.float16, 1, 9, 1.5),
        (torch.float16, 1, 15, -1),
        (torch.bfloat16, 1, 7, 0.5),
        (torch.int8, 5, 7, -123),
    ],
)
def test_a_flip_follows_the_storage_format(dtype, value, bit, expected):
    model = nn.Module()
    model.register_buffer("weight", torch.full((2, 2), value, dtype=dtype))
    with damage(model, table({"tensor": "weight", "index": 1, "fault": "bitflip", "bit": bit})):
        assert model.weight.flatten().tolist() == [value, expected, value, value]


@pytest.mark.parametrize("count", [2, 60])
def test_indices_are_row_major_whatever_the_memory_layout(count):
    model = nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)
    schedule = Wear("dead", when=Exactly(count)).sample(model)
    with damage(model, schedule):
        assert (model.weight.flatten() == 0).nonzero()[:, 0].tolist() == sorted(schedule.to_frame()["index"])


def test_tied_weights_are_one_tensor_under_either_name():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    model[1].weight = model[0].weight
    before = bits(model)
    assert Wear("dead").components(model) == Wear("dead", match="1").components(model) == 9
    flips = [{"tensor": name, "index": 0, "fault": "bitflip", "bit": 31} for name in ("0.weight", "1.weight")]
    with damage(model, table(*flips)):
        assert bits(model) == before
    assert bits(model) == before


def test_a_dead_node_is_silent_after_its_activation_even_a_shared_one():
    squash = nn.Sigmoid()
    model, x = nn.Sequential(nn.Linear(2, 3), squash, nn.Linear(3, 2), squash), torch.randn(5, 2)
    expected = squash(model[2](squash(model[0](x)) * torch.tensor([1, 0, 1])))
    with damage(model, table({"tensor": "0.weight", "index": 1, "fault": "dead", "site": "node"})):
        output = model(x)
        output.sum().backward()
    assert torch.equal(output, expected)
    assert not model[0].weight.grad[1].any()


def test_a_node_of_a_convolution_is_a_whole_channel():
    model = nn.Sequential(nn.Conv2d(1, 3, 2), nn.BatchNorm2d(3), nn.Softplus()).eval()
    with damage(model, table({"tensor": "0.weight", "index": 2, "fault": "dead", "site": "node"})):
        assert model(torch.randn(2, 1, 4, 4)).any(dim=(0, 2, 3)).tolist() == [True, True, False]


def test_weight_and_activation_faults_both_take_effect():
    model = nn.Sequential(nn.Linear(1, 2, bias=False))
    nn.init.ones_(model[0].weight)
    weight = {"tensor": "0.weight", "index": 0, "fault": "stuck", "value": 3, "site": "weight"}
    activation = {"tensor": "0", "index": 0, "fault": "bitflip", "bit": 31, "site": "activation"}
    with damage(model, table(weight, activation)):
        assert model(torch.tensor([[1.0], [2.0]])).tolist() == [[-3, 1], [-6, 2]]


def test_the_audit_counts_faults_that_were_not_delivered():
    class Idle(nn.Module):
        def __init__(self):
            super().__init__()
            self.used, self.spare = nn.Linear(2, 2), nn.Linear(2, 2)
            nn.init.ones_(self.used.weight)

        def forward(self, x):
            return self.used(x.to(self.spare.weight.dtype))

    model = Idle()
    schedule = table(
        {"tensor": "used.weight", "index": 0, "fault": "stuckbit", "bit": 31, "value": 0, "time": 0},
        {"tensor": "used.weight", "index": 1, "fault": "stuckbit", "bit": 31, "value": 1, "time": 0},
        {"tensor": "used.weight", "index": 2, "fault": "dead", "time": 9},
        {"tensor": "spare.weight", "index": 0, "fault": "dead", "time": 0},
    )
    with damage(model, schedule) as damaged:
        audit = damaged.audit(torch.ones(1, 2))
    assert audit.loc["used.weight"].tolist() == [3, 2, 1, 0]
    assert audit.loc["spare.weight"].tolist() == [1, 1, 0, 1]


def test_a_copy_made_inside_is_a_snapshot_of_the_damaged_weights():
    model, x = network(), torch.randn(2, 20)
    with damage(model, Wear("dead", when=Exactly(100)).sample(model)):
        expected, copies = model(x), [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    assert all(torch.equal(twin(x), expected) for twin in copies)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("fault", PRESETS)
def test_a_gpu_suffers_the_same_faults(fault):
    model, on_gpu = network(), network().cuda()
    schedule = Wear(fault, "parameters", Exactly(fraction=0.03)).sample(model, horizon=5)
    with damage(model, schedule) as damaged, damage(on_gpu, schedule) as damaged_too:
        damaged.advance(9)
        damaged_too.advance(9)
        torch.testing.assert_close(
            on_gpu.state_dict(), model.state_dict(), check_device=False, equal_nan=True
        )
    assert bits(on_gpu) == bits(model)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("fault", PRESETS)
def test_training_on_a_gpu_never_waits_for_it(fault):
    model, x = network().cuda(), torch.ones(2, 20).cuda()
    step = torch.optim.SGD(model.parameters(), 0.01).step
    with damage(model, Wear(fault, when=Exactly(fraction=0.3)).sample(model, horizon=5)) as damaged:
        torch.cuda.set_sync_debug_mode("error")
        try:
            for time in range(6):
                damaged.advance(time)
                model(x).sum().backward()
                step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert damaged.failed > 0


@pytest.mark.parametrize("optimiser", ["adamw", "by hand", "without gradients"])
@pytest.mark.parametrize("fault", ["stuck", "weakened", "noise", "drift", "stuckbit"])
def test_settling_only_after_writes_equals_settling_before_every_pass(fault, optimiser, monkeypatch):
    def states():
        model = network()
        step, closure = OPTIMISERS[optimiser](model, model.parameters()), closure_for(model)
        kind = outlast.StuckBit(bits=range(23)) if fault == "stuckbit" else fault
        with damage(model, Wear(kind, when=Exactly(fraction=0.3)).sample(model, horizon=5)) as damaged:
            for time in range(7):
                damaged.advance(time)
                step(closure)
                for _ in range(2):
                    model(torch.ones(1, 20))
                    yield bits(model)
        yield bits(model)

    watched = list(states())
    monkeypatch.setattr(WeightFaults, "_fingerprint", lambda _: None)  # As on every device but the CPU.
    assert list(states()) == watched


def test_blocks_come_and_go_while_another_thread_trains():
    model, other, is_done = network(), network(), Event()
    schedule, before = Wear("dead", when=Exactly(5)).sample(model), bits(model)
    optimiser = torch.optim.SGD(other.parameters(), 0.01)

    def train():
        while not is_done.is_set():
            optimiser.step()

    with ThreadPoolExecutor(1) as pool:
        training = pool.submit(train)
        try:
            for _ in range(50):
                with damage(model, schedule):
                    pass
        finally:
            is_done.set()
    training.result()
    assert (bits(model), hooks(model)) == (before, 0)


def test_a_block_may_end_while_another_thread_is_in_a_global_hook_of_the_users():
    model, is_inside, has_ended = network(), Event(), Event()
    schedule = Wear("dead", when=Exactly(5)).sample(model)

    def wait(*_):
        is_inside.set()
        assert has_ended.wait(60)

    with optimizer.register_optimizer_step_post_hook(wait), ThreadPoolExecutor(1) as pool:
        with damage(model, schedule):
            stepping = pool.submit(torch.optim.SGD(network().parameters(), 0.01).step)
            assert is_inside.wait(60)
        has_ended.set()
        stepping.result()
    with damage(model, schedule):
        pass
    assert hooks(model) == 0


@pytest.mark.parametrize("fault", ["dead", "weakened"])
def test_a_model_converted_inside_gets_its_clean_weights_back(fault):
    model = network()
    with damage(model, Wear(fault, when=Exactly(100)).sample(model)):
        model.double()
        with pytest.raises(InputError, match="Convert the model first"):
            model(torch.ones(1, 20).double())
    assert bits(model) == bits(network().double())


def test_loading_clean_weights_does_not_mend_a_dead_link():
    model = network()
    clean = copy.deepcopy(model.state_dict())
    with damage(model, Wear("dead", when=Exactly(100), match="0").sample(model)):
        model.load_state_dict(clean)
        model(torch.ones(1, 20))
        assert (model[0].weight == 0).sum() == 100


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"tensor": "fc.weight", "index": 0, "fault": "dead"}, "no tensor 'fc.weight'.*0.weight"),
        ({"tensor": "2.bias", "index": 4, "fault": "dead"}, "Index 4 is outside 2.bias"),
        ({"tensor": "2.bias", "index": 0, "fault": "bitflip", "bit": 32}, "no bit 32"),
    ],
)
def test_a_schedule_that_does_not_fit_is_refused_before_anything_changes(row, message):
    model = network()
    before, schedule = bits(model), table({"tensor": "0.weight", "index": 0, "fault": "dead"}, row)
    with pytest.raises(InputError, match=message), damage(model, schedule):
        pass
    assert bits(model) == before


def test_time_runs_forwards_and_only_inside_the_block():
    model = network()
    with damage(model, Wear("dead", when=Exactly(5)).sample(model, horizon=10)) as damaged:
        damaged.advance()
        assert damaged.failed == 5
        with pytest.raises(InputError, match="not undone"):
            damaged.advance(0)
    with pytest.raises(InputError, match="has ended"):
        damaged.advance(20)


def test_node_faults_reach_a_model_that_was_compiled_before():
    model, x = network(), torch.randn(2, 20)
    compiled = torch.compile(model, backend="eager")
    healthy = compiled(x)
    with damage(model, Wear("dead", "nodes", Exactly(fraction=1)).sample(model)):
        assert not compiled(x).any()
    assert torch.equal(compiled(x), healthy)


def test_faults_come_and_go_inside_one_autocast_block():
    model, x = nn.Linear(4, 3, bias=False), torch.ones(2, 4)
    with torch.autocast("cpu"):
        healthy = model(x)
        with damage(model, Wear("dead", when=Exactly(fraction=1)).sample(model, horizon=1)) as damaged:
            assert torch.equal(model(x), healthy)
            damaged.advance(1)
            assert not model(x).any()
        assert torch.equal(model(x), healthy)


@pytest.mark.parametrize("inner", ["dead", "bitflip", "noise"])
@pytest.mark.parametrize("outer", ["stuck", "bitflip", "weakened", "drift"])
def test_one_block_inside_another_leaves_nothing_behind(outer, inner):
    model = network()
    before = bits(model)
    first, second = (Wear(each, when=Exactly(300)).sample(model, 10, len(each)) for each in (outer, inner))
    with damage(model, first) as one:
        one.advance(5)
        half_way = bits(model)
        with damage(model, second) as two:
            for time in range(11):
                two.advance(time)
                model(torch.ones(1, 20)).sum().backward()
            with pytest.raises(InputError, match=r"first \+ second"):
                one.advance(6)
        model(torch.ones(1, 20))
        assert bits(model) == half_way
        one.advance(10)
    assert bits(model) == before


def test_blocks_on_other_tensors_advance_freely_and_any_may_end_first():
    model = network()
    before = bits(model)
    wears = [Wear("dead", on, Exactly(fraction=0.5)) for on in ("biases", "links", "links")]
    blocks = [damage(model, wear.sample(model, 10, seed)) for seed, wear in enumerate(wears)]
    biases = blocks[0].__enter__()
    blocks[1].__enter__().advance()
    links = blocks[2].__enter__()
    biases.advance()
    links.advance()
    assert (biases.failed, links.failed) == (17, 360)
    for block in blocks:
        block.__exit__(None, None, None)
    assert bits(model) == before
