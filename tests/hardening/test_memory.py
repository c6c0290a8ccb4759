"""Protected weights in service: under faults, optimisers, scrubs and interruptions."""

import copy
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pandas as pd
import pytest
import torch
from hardening.shortcuts import hardened
from torch import nn
from torch.nn.utils import prune

from outlast import BitFlip, Exactly, InputError, Saturated, Schedule, StuckBit, Wear, damage
from outlast.copying import copied
from outlast.hardening.description import attach, describe, storage_bytes
from outlast.hardening.guards import GuardWeights
from outlast.hardening.memory import unsealed
from outlast.hardening.scrubbing import Scrub, advance, scrub
from outlast.hardening.stores import Store
from outlast.modules import seeded

FLIPS = Wear("bitflip", "parameters", Exactly(fraction=0.01))
X = torch.randn(64, 6, generator=torch.Generator().manual_seed(0))
both_codes = pytest.mark.parametrize("code", ["spare-bits", "secded"])


def network():
    with seeded(0):
        return nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 3))


def tough(methods, model=None):
    return hardened(model or network(), methods, FLIPS, X, horizon=100)


def flips(*rows):
    return Schedule.from_frame(
        pd.DataFrame(rows, columns=["time", "tensor", "index", "bit"]).assign(fault="bitflip")
    )


def test_storage_and_components_count_the_check_bits():
    plain, spare, secded = network(), tough("spare-bits"), tough("secded")
    assert [storage_bytes(model) for model in (plain, spare, secded)] == [163 * 4, 163 * 4, 163 * 5]
    assert [FLIPS.components(model) for model in (plain, spare, secded)] == [163 * 32, 163 * 32, 163 * 40]
    assert Wear("bitflip", "biases", match="2.bias").components(secded) == 3 * 40


def test_named_bits_strike_the_check_bytes_only_where_those_have_them():
    model = tough("secded")
    assert [Wear(BitFlip([bit]), "parameters").components(model) for bit in (30, 3)] == [163, 326]
    with damage(model, Wear(BitFlip([30]), "parameters", Exactly(fraction=1)).sample(model)):
        assert torch.equal(model(X), network()(X))
    with pytest.raises(InputError, match="no bit 32"):
        Wear(BitFlip([32])).components(model)


def test_check_bits_fail_too():
    model, erased = tough("secded"), network()
    erased[0].weight.data[0, 1] = 0
    with damage(model, flips((0, "0.weight", 1, 30), (1, "0.weight_ecc", 1, 2))) as damaged:
        assert torch.equal(model(X), network()(X))
        damaged.advance()
        assert torch.equal(model(X), erased(X))


@both_codes
def test_nothing_decoded_outlives_a_call(code):
    model = tough(code)
    healthy = model(X)

    def interrupt(*_):
        raise KeyboardInterrupt

    with model[1].register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        model(X)
    model[0].weight.data.zero_()
    assert not torch.allclose(model(X), healthy)
    assert model[0].weight is model.get_parameter("0.weight")
    assert "weight" not in vars(model[0])


@both_codes
def test_a_pass_stays_corrected_when_one_in_another_thread_ends(code):
    model, first_is_in, second_is_in = tough(code), Event(), Event()
    healthy = model(X)
    model[2].weight.data.view(torch.int32)[0, 0] ^= 1 << 30

    def wait_for_the_other(*_):
        if not first_is_in.is_set():
            first_is_in.set()
            assert second_is_in.wait(60)
        else:  # The second waits within the last layer, which has yet to use its weights.
            second_is_in.set()
            first.result(60)

    def forward(x):
        wait_for_the_other()
        return nn.Linear.forward(model[2], x)

    model[2].forward._replaced = forward
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(model, X)
        assert first_is_in.wait(60)
        assert torch.equal(model(X), healthy)
    assert torch.equal(first.result(), healthy)
    assert "weight" not in vars(model[2])


@both_codes
def test_a_copy_made_during_a_pass_reads_its_own_words(code):
    model, copies = tough(code), []
    with model[1].register_forward_hook(lambda *_: copies.append(copy.deepcopy(model[0]))), torch.no_grad():
        model[0].weight.data.view(torch.int32)[0, 0] ^= 1 << 30
        model(X)
    copies[0].load_state_dict({name: each * 0 for name, each in model[0].state_dict().items()})
    assert not copies[0](X).any()


@both_codes
def test_a_layer_called_alone_is_protected(code):
    model = tough(code)
    healthy = model[0](X)
    with damage(model, flips((0, "0.weight", 1, 30))):
        assert torch.equal(model[0].forward(X), healthy)


@pytest.mark.parametrize("method", ["spare-bits", "secded", "guard-weights"])
@pytest.mark.parametrize(
    "hooked", [lambda layer: prune.l1_unstructured(layer, "weight", 0.5), nn.utils.spectral_norm]
)
def test_a_weight_that_a_hook_makes_is_protected_in_the_outermost_layer(method, hooked):
    with seeded(0):
        plain = hooked(nn.Linear(6, 3)).eval()
    place = divmod(int(plain.weight_orig.abs().argmax()), 6)
    model = copied(tough(method, plain))
    model.weight_orig.data.view(torch.int32)[place] ^= 1 << 30
    if method == "guard-weights":
        plain.weight_orig.data[place] = 0
    torch.testing.assert_close(model(X), plain(X), atol=0.01, rtol=0)


class Constrained(nn.Linear):
    def __init__(self, constrain):
        super().__init__(6, 3)
        self.constrain = constrain

    def forward(self, x):
        self.constrain(self.weight)
        return super().forward(x)


@both_codes
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("layer", "batches"),
    [
        (lambda: nn.Embedding(9, 4, max_norm=1.0, _weight=X[:9, :4] * torch.arange(9)[:, None]), range(9)),
        (lambda: Constrained(lambda weight: weight.data.clamp_(-0.1, 0.1)), X),
        (lambda: Constrained(lambda weight: setattr(weight, "data", weight.data.renorm(2, 0, 0.1))), X),
    ],
)
def test_a_layer_that_writes_to_its_own_weight_keeps_its_code(code, mode, layer, batches):
    plain = layer()
    model = tough(code, plain)
    with mode():
        for batch in [*map(torch.as_tensor, batches)] * 2:
            torch.testing.assert_close(model(batch), plain(batch), atol=0.003, rtol=0)
    assert scrub(model) == 0


@both_codes
def test_sound_words_are_not_copied_for_a_layer_that_only_reads(code):
    model, used = tough(code), []
    model[1].register_forward_hook(lambda *_: used.append(model[0].weight))
    with torch.inference_mode():
        model(X), model(X)
    assert used[1] is model[0].weight


@both_codes
@pytest.mark.parametrize("optimiser", [torch.optim.Adam, torch.optim.LBFGS])
@pytest.mark.parametrize("stuck", [0, 12])
def test_any_optimiser_trains_a_coded_model_as_it_trains_a_plain_one(code, optimiser, stuck):
    def fitted(model):
        steps = optimiser([each for each in model.parameters() if each.requires_grad], lr=0.02)

        def loss():
            steps.zero_grad()
            value = (model(X) - X[:, :3]).square().mean()
            value.backward()
            return value

        for _ in range(40 if optimiser is torch.optim.Adam else 3):
            steps.step(loss)
        return loss().item()

    model, start = pickle.loads(pickle.dumps(tough(code))), (network()(X) - X[:, :3]).square().mean().item()
    schedule = Wear(StuckBit(1, bits=[30]), when=Exactly(stuck)).sample(network())
    with damage(model, schedule):
        assert fitted(model) == pytest.approx(fitted(network()), abs=0.02 * start)
        assert fitted(network()) < start / 2
        assert scrub(model) == stuck


@both_codes
def test_a_step_does_not_lock_an_error_in(code):
    model = tough(code)
    healthy = model(X)
    model[0].weight.data.view(torch.int32)[0, 0] ^= 1 << 30
    model(X).sum().backward()
    torch.optim.SGD(model.parameters(), lr=0).step()
    assert torch.equal(model(X), healthy)


@both_codes
def test_unsealed_takes_writes_by_hand(code):
    model, plain = tough(code), network()
    with unsealed(model):
        model[0].weight.data *= 1.3
    plain[0].weight.data *= 1.3
    torch.testing.assert_close(model(X), plain(X), atol=0.003, rtol=0)
    assert scrub(model) == 0


@both_codes
def test_loading_tells_plain_weights_from_damaged_words(code):
    model = tough(code)
    healthy = model(X)
    model.load_state_dict({name: -each for name, each in network().state_dict().items()}, strict=False)
    assert scrub(model) == 0
    torch.testing.assert_close(model[0].weight, -network()[0].weight, atol=0, rtol=0.001)
    damaged = tough(code)
    damaged[0].weight.data.view(torch.int32).bitwise_xor_(1 << 30)
    model.load_state_dict(damaged.state_dict())
    assert torch.equal(model(X), healthy)


@both_codes
def test_plain_weights_can_be_loaded_into_one_layer(code):
    model, plain = tough(code), network()
    plain[2].weight.data *= 1.3
    model.load_state_dict(plain[2].state_dict(prefix="2."), strict=False)
    torch.testing.assert_close(model(X), plain(X), atol=0.003, rtol=0)


@both_codes
def test_members_batch_under_vmap(code):
    members = [tough(code), tough(code)]
    healthy = members[0](X)
    members[1][0].weight.data.view(torch.int32)[0, 0] ^= 1 << 30
    stacked, _ = torch.func.stack_module_state(members)
    outputs = torch.vmap(lambda state: torch.func.functional_call(members[0], state, X))(stacked)
    torch.testing.assert_close(outputs, healthy.expand_as(outputs))


@pytest.mark.parametrize("methods", ["spare-bits", "secded", "guard-weights", "secded+guard-weights"])
@pytest.mark.parametrize("flipped", [0, 1, 300])
def test_skipping_sound_words_gives_what_decoding_them_all_gives(methods, flipped, monkeypatch):
    model = tough(methods)
    with damage(model, Wear("bitflip", "parameters", Exactly(flipped)).sample(model)):
        skipping = [model(X), model(X)]
        monkeypatch.setattr(Store, "can_inspect", lambda _: False)
        assert all(torch.equal(each, model(X)) for each in skipping)


def test_errors_are_corrected_under_deterministic_algorithms():
    model = tough("secded")
    torch.use_deterministic_algorithms(True)
    try:
        with damage(model, flips((0, "0.weight", 1, 30))):
            assert torch.equal(model(X), network()(X))
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("methods", ["spare-bits", "secded", "guard-weights+guard-activations"])
def test_a_pass_on_a_gpu_never_waits_for_it(methods):
    model, x = tough(methods).cuda(), X.cuda()
    model(x)
    torch.cuda.set_sync_debug_mode("error")
    try:
        outputs = model(x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(outputs.cpu(), tough(methods)(X))


def test_the_optimiser_hook_goes_with_the_last_protected_model():
    script = """
import copy, gc, torch, outlast
from torch.optim import optimizer

def hooks():
    gc.collect()
    return len(optimizer._global_optimizer_pre_hooks) + len(optimizer._global_optimizer_post_hooks)

wear, x = outlast.Wear("bitflip", when=outlast.Exactly(1)), torch.randn(200, 8)
options = {"task": "regression", "runs": 2, "jobs": outlast.Jobs(workers=1)}
model = outlast.harden(torch.nn.Linear(8, 3), x, wear, "secded", **options).model
twin = copy.deepcopy(model)
del model
assert hooks() == 1
del twin
assert hooks() == 0
"""
    subprocess.run([sys.executable, "-c", script], check=True)  # Other tests' models may still be alive here.


def test_it_compiles_as_one_graph():
    model = tough("spare-bits+guard-weights+guard-activations")
    healthy = model(X)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    compiled(X)
    model[0].weight.data.view(torch.int32)[0, 0] ^= 1 << 30
    assert torch.equal(compiled(X), healthy)


def test_scrubs_stop_errors_from_piling_up():
    pair = flips((5, "0.weight", 1, 30), (15, "0.weight", 1, 29))
    for every, survives in [(10, True), (20, False)]:
        model = tough(["secded", Scrub(every)])
        with damage(model, pair) as damaged:
            for time in (7, 10, 30):
                advance(damaged, time)
            assert torch.equal(model(X), network()(X)) == survives


def test_scrub_counts_and_repairs_words():
    model = tough("spare-bits")
    sound = copy.deepcopy(model[0].weight)
    model[0].weight.data.view(torch.int32)[0, :3] ^= 1 << 30 | 1
    assert (scrub(model), scrub(model)) == (3, 0)
    assert torch.equal(model[0].weight, sound)


@pytest.mark.parametrize("value", [float("nan"), float("inf"), -float("inf"), 1e30, -0.5])
def test_a_weight_out_of_range_reads_as_zero(value):
    model, erased = tough("guard-weights"), network()
    model[0].weight.data[2, 3], erased[0].weight.data[2, 3] = value, 0
    assert torch.equal(model(X), erased(X))


def test_a_margin_under_one_turns_saturated_links_into_dead_ones():
    model = tough(GuardWeights(0.99))
    outputs = []
    for fault in (Saturated(), "dead"):
        with damage(model, Wear(fault, when=Exactly(fraction=0.3)).sample(model)):
            outputs.append(model(X))
    assert torch.equal(*outputs)


@pytest.mark.parametrize("value", [float("nan"), float("inf"), -1e30])
def test_activation_guards_keep_outputs_in_range(value):
    plain = nn.Sequential(network()[0], nn.ReLU(), network()[2])
    model = tough("guard-activations", plain)
    assert torch.equal(model(X), plain(X))
    model[0].weight.data[2, 3] = model[2].weight.data[0, 0] = value
    assert model(X).abs().max() <= 1.5001 * plain(X).abs().max()


def test_it_runs_without_the_simulator(tmp_path):
    torch.save(tough("spare-bits+guard-weights+guard-activations"), tmp_path / "model.pt")
    script = (
        "import sys, torch; torch.load(sys.argv[1], weights_only=False)(torch.ones(1, 6));"
        "assert not {'outlast.faults.damage', 'outlast.faults.wear', 'pandas'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "model.pt"], check=True)


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda: tough("spare-bits").half()(X.half()), "Convert the model first"),
        (lambda: tough("spare-bits", network().double()), "no code for torch.float64"),
        (lambda: tough("spare-bits+secded"), "takes one code"),
        (lambda: tough("scrub"), "needs a code"),
        (lambda: tough(["secded", Scrub(100)]), "within the horizon"),
        (lambda: scrub(network()), "no code"),
        (lambda: attach(network(), describe(tough("secded")) | {"version": 2}), "format 2"),
        (lambda: attach(nn.Linear(2, 2), describe(tough("secded"))), "do not fit"),
    ],
)
def test_mistakes_are_named(mistake, cause):
    with pytest.raises(InputError, match=cause):
        mistake()
