"""Codes and guards over all that a model stores: any format, statistics and scales."""

import copy
import pickle

import pandas as pd
import pytest
import torch
from faults.formats import BUILDERS, INPUTS, built, flip_every_bit, network, raw_bytes
from hardening.shortcuts import hardened, predict
from torch import nn

import outlast
from outlast import Exactly, InputError, Schedule, Wear, damage, scrub
from outlast.copying import copied
from outlast.hardening.description import describe, storage_bytes
from outlast.hardening.methods import name_of
from outlast.hardening.stores import Store
from outlast.jobs.shipping import pack, unpack
from outlast.life.strategies import as_strategies
from outlast.modules import seeded

FLIPS = Wear("bitflip", when=Exactly(fraction=0.002))
ALONE = outlast.Jobs(workers=1)
every_format = pytest.mark.parametrize("name", BUILDERS)
both_codes = pytest.mark.parametrize("code", ["spare-bits", "secded"])


def tough(name, methods="secded"):
    model, x = built(name)
    return hardened(model, methods, FLIPS, x, horizon=100), x


def flips(*rows):
    return Schedule.from_frame(pd.DataFrame(rows, columns=["tensor", "index", "bit"]).assign(fault="bitflip"))


def rows(count=200):
    return torch.randn(count, 32, generator=torch.Generator().manual_seed(1))


@every_format
@pytest.mark.slow
def test_no_single_flip_in_the_raw_bytes_changes_an_output(name):
    model, x = tough(name)
    healthy = predict(built(name)[0], x)
    plain = outlast.inventory(built(name)[0])
    for tensor, bits in zip(plain["tensor"], plain["bits"], strict=True):
        if bits < 1000:  # The next test samples the others.
            is_unpacked = name == "int4" and tensor == "0.weight"
            assert (flip_every_bit(model, x, tensor, 1, is_unpacked) == healthy).all(), tensor


@every_format
@pytest.mark.parametrize("methods", ["dec", "secded+guard-weights"])
@torch.no_grad()
def test_a_flip_in_any_tensor_is_corrected_counted_and_scrubbed_away(name, methods):
    model, x = tough(name, methods)
    healthy = predict(built(name)[0], x)
    for site in outlast.inventory(model).itertuples():
        with damage(model, flips((site.tensor, site.numbers - 1, site.bits // site.numbers - 2))):
            assert torch.equal(model(x), healthy), site.tensor
            found = scrub(model)
            assert (found.lost, scrub(model)) == (0, 0)
            assert found == 1 or site.kind == "check"  # A check byte may have bits to spare.
        assert scrub(model) == 0


@every_format
def test_decoding_every_block_gives_what_picking_out_the_errors_gives(name, monkeypatch):
    model, x = tough(name, "secded+guard-weights")
    with damage(model, Wear("bitflip", when=Exactly(fraction=0.02)).sample(model)):
        picking, counts = predict(model, x), repr(scrub(copied(model)))
        monkeypatch.setattr(Store, "can_inspect", lambda _: False)
        torch.testing.assert_close(predict(model, x), picking, atol=0, rtol=0, equal_nan=True)
        assert repr(found := scrub(model)) == counts
        assert found.lost


@every_format
def test_every_kind_of_copy_keeps_its_code(name, tmp_path):
    model, x = tough(name, "dec" if name in ("float32", "int4") else "secded+guard-weights")
    sites = outlast.inventory(built(name)[0]).itertuples()
    struck = flips(*((site.tensor, 0, site.bits // site.numbers - 2) for site in sites))
    assert describe(copy.copy(model)) == describe(model)
    twin = copy.deepcopy(model)
    with damage(model, struck):
        twin.load_state_dict(model.state_dict())
    outlast.save(twin, tmp_path / "model.safetensors")
    twins = [
        twin,
        outlast.load(tmp_path / "model.safetensors", like=built(name)[0] if name == "uint8" else None),
    ]
    twins.append(unpack(pack(twin)))
    for twin in twins:
        assert describe(twin) == describe(model)
        assert torch.equal(predict(twin, x), predict(built(name)[0], x))
        assert (scrub(model), scrub(twin)) == (0, len(struck))


def test_narrow_numbers_pay_an_eighth():
    model, _ = tough("uint8")
    assert storage_bytes(model) - storage_bytes(built("uint8")[0]) == 96 // 8 + 3 + 1  # Codes, steps, zeros.


def test_scrub_tells_corrected_words_from_lost_ones():
    model, _ = tough("int8")
    struck = flips(("0.weight", 0, 1), ("0.weight", 7, 6), ("0.weight", 8, 0), ("1.running_var", 2, 30))
    with damage(model, struck):
        found = pickle.loads(pickle.dumps(scrub(model)))
    assert (found, found.corrected, found.lost, f"{found}") == (3, 2, 1, "3")
    assert torch.equal(model[0].weight.qdata, built("int8")[0][0].weight.qdata)
    assert scrub(model) == 0


def test_a_wrong_repair_that_a_guard_catches_is_lost():
    model, _ = tough("float32", "secded+guard-weights")
    for low in range(29):
        with damage(model, flips(*(("0.weight", 0, bit) for bit in (30, 29, low)))):
            assert scrub(model).lost == 1


@pytest.mark.parametrize("methods", ["secded", "guard-weights"])
@pytest.mark.parametrize(("name", "tensor"), [("float32", "1.running_var"), ("uint8", "step")])
def test_a_lost_statistic_or_scale_reads_as_the_mean_of_the_others(methods, name, tensor):
    (model, x), expected = tough(name, methods), copy.deepcopy(built(name)[0])
    expected.get_buffer(tensor)[0] = expected.get_buffer(tensor)[1:].mean()
    raw_bytes(model, tensor)[3] ^= 0x81  # Negative, and within the range of magnitudes.
    torch.testing.assert_close(predict(model, x), predict(expected, x))


def test_a_lost_block_of_integer_weights_stays_as_it_is():
    (model, x), plain = tough("uint8"), built("uint8")[0]
    struck = flips(("codes", 0, 1), ("codes", 5, 2))
    with damage(model, struck), damage(plain, struck):
        assert torch.equal(model(x), plain(x))


def test_spare_bits_rounds_no_scale():
    model, _ = tough("int8", "spare-bits")
    assert torch.equal(model[0].weight.scale, built("int8")[0][0].weight.scale)
    codes = {name: each["code"] for name, each in describe(model)["weights"].items()}
    assert [codes[name] for name in ("0.weight", "0.weight.scale")] == ["secded"] * 2
    assert [codes[name] for name in ("0.bias", "1.running_var")] == ["spare-bits"] * 2


@pytest.mark.parametrize("methods", ["secded", "spare-bits", "guard-weights", "secded+guard-weights"])
def test_batch_norm_keeps_its_statistics_while_it_trains(methods):
    plain = network().train()
    model = hardened(plain, methods, FLIPS, INPUTS)
    if methods != "guard-weights":
        model[1].running_var.data.view(torch.int32)[0] ^= 1 << 30
    for each in (plain, model):
        (each(INPUTS * 9) + each(INPUTS * 20)).sum().backward()
    for _ in range(2):
        torch.testing.assert_close(model(INPUTS), plain(INPUTS), atol=0.02, rtol=0)
        torch.testing.assert_close(predict(model, INPUTS), predict(plain, INPUTS), atol=0.02, rtol=0)
        torch.testing.assert_close(model[1].running_var, plain[1].running_var, atol=0, rtol=0.003)
        assert model[1].num_batches_tracked == plain[1].num_batches_tracked
        for each in (plain, model):
            torch.optim.swa_utils.update_bn([INPUTS, INPUTS * 3], each)
    assert methods == "guard-weights" or scrub(model) == 0


class Stateful(nn.Module):
    def __init__(self, update):
        super().__init__()
        self.update = update
        self.register_buffer("state", torch.ones(32))

    def forward(self, x):
        self.state = self.update(self.state, x[0])
        return x * self.state[-32:]


@pytest.mark.parametrize("update", [torch.add, torch.Tensor.add_, lambda *both: torch.cat(both)])
def test_a_buffer_that_changes_in_service_keeps_its_code(update):
    plain = Stateful(update).eval()
    model = hardened(plain, "secded", FLIPS, INPUTS)
    for _ in range(3):
        assert torch.equal(model(INPUTS), plain(INPUTS))
        model.state.data.view(torch.int32)[-1] ^= 1 << 30
    assert (scrub(model).corrected, model.state.tolist()) == (1, plain.state.tolist())


@pytest.mark.parametrize("name", ["float32", "int8", "int8 by PT2E"])
def test_a_plain_state_dict_gets_its_check_bits(name):
    model, x = tough(name)
    other = copied(built(name)[0])
    with damage(other, Wear(outlast.BitFlip([2]), when=Exactly(fraction=1)).sample(other)):
        model.load_state_dict(other.state_dict())
        assert torch.equal(predict(model, x), predict(other, x))
    assert scrub(model) == 0


def test_a_state_dict_with_check_bits_is_taken_at_its_word():
    (model, _), (struck, _) = tough("float32"), tough("float32")
    with damage(struck, Wear("bitflip", when=Exactly(fraction=0.3)).sample(struck)):
        model.load_state_dict(struck.state_dict())
        assert scrub(model).lost == scrub(struck).lost > 50


@both_codes
def test_averaging_is_refused_unless_it_is_unsealed(code):
    plain = network(16)
    model = hardened(plain, code, FLIPS, INPUTS)
    expected, right, wrong = map(torch.optim.swa_utils.AveragedModel, (plain, model, model))
    for _ in range(2):
        expected.update_parameters(plain), wrong.update_parameters(model)
        with outlast.unsealed(right), outlast.unsealed(model), torch.no_grad():
            right.update_parameters(model)
            plain[0].weight.mul_(1.1), model[0].weight.mul_(1.1)
    torch.testing.assert_close(right(INPUTS), expected(INPUTS), atol=0.02, rtol=0)
    for use in (lambda: wrong(INPUTS), lambda: scrub(wrong), lambda: describe(wrong)):
        with pytest.raises(InputError, match=r"AveragedModel.*unsealed"):
            use()


def test_a_replica_is_refused_and_no_private_call_is_replaced():
    model = hardened(nn.utils.spectral_norm(nn.Linear(32, 3)), "secded", FLIPS, INPUTS)
    assert [name for name in vars(model) if callable(getattr(nn.Module, name, None))] == ["forward"]
    with pytest.raises(InputError, match="DataParallel"):
        model._replicate_for_data_parallel()(INPUTS)


def test_by_default_statistics_are_protected_too():
    wear = Wear("bitflip", when=Exactly(fraction=0.01))
    result = outlast.harden(network(16), rows(), wear, task="classification", jobs=ALONE)
    assert result.methods[0] == outlast.SpareBits()
    assert result.after.runs.min() > 0.95
    assert "Left" not in result.conclusion()


def test_by_default_a_quantised_model_gets_the_code_that_suits_it():
    result = outlast.harden(built("uint8")[0], rows(), FLIPS, task="classification", jobs=ALONE)
    assert name_of(result.methods).startswith("secded")
    assert result.after.damaged.value > result.before.damaged.value


def test_what_is_left_unprotected_is_named():
    result = outlast.harden(built("uint8")[0], rows(), FLIPS, "guard-weights", task="regression", jobs=ALONE)
    assert "Left with no code or guard: codes." in result.conclusion()


def test_training_changes_only_floating_point_parameters():
    plain, dead = built("int8")[0], Wear("dead", when=Exactly(fraction=0.1))
    model = hardened(plain, ["secded", outlast.Resample(epochs=1)], dead, rows())
    assert torch.equal(model[0].weight.qdata, plain[0].weight.qdata)
    assert not torch.equal(model[3].weight, plain[3].weight)
    for methods in ("resample", None):
        with pytest.raises(InputError, match="floating-point parameters"):
            outlast.harden(built("uint8")[0], rows(), dead, methods, task="classification")


@pytest.mark.parametrize("name", ["int8", "uint8", "int8 by PT2E"])
def test_a_coded_quantised_model_is_assessed_swept_and_lives_long(name):
    (model, x), options = tough(name), {"task": "classification", "jobs": ALONE}
    with seeded(0):
        x = torch.randn(40, *x.shape[1:])
    assert outlast.assess(model, x[:4], "bitflip", exhaustive=True, **options).sdc.value == 0
    plain, coded = (outlast.sweep(each, x, rates=[0.002], **options) for each in (built(name)[0], model))
    assert coded.summary()["mean"].item() > plain.summary()["mean"].item()
    wear, data = Wear("bitflip", when=Exactly(fraction=0.02)), (x, predict(model, x).argmax(1))
    lives = outlast.lifetime(
        built(name)[0], data, wear, strategies=["single", "secded+scrub"], runs=4, **options
    )
    assert lives["secded+scrub"].life.value > 3 * lives["single"].life.value


@pytest.mark.parametrize("name", ["float32", "int8"])
@pytest.mark.slow
def test_a_compiled_model_corrects_every_site(name):
    model, x = tough(name)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=name == "float32")
    with torch.no_grad():
        compiled(x)
        for tensor in ("0.weight", "1.running_var"):
            raw_bytes(model, tensor)[3] ^= 0x40
        torch.testing.assert_close(compiled(x), built(name)[0](x))


def test_a_graph_is_not_pickled_without_its_code():
    with pytest.raises(InputError, match=r"outlast\.save"):
        pickle.dumps(tough("int8 by PT2E")[0])


@pytest.mark.parametrize("methods", ["secded+scrub", "secded+guard-weights+guard-activations"])
def test_a_model_from_an_exported_file_is_coded_and_saved(methods, tmp_path):
    plain, x = built("int8 by PT2E")
    torch.export.save(torch.export.export(plain, (x,)), tmp_path / "model.pt2")
    loaded = outlast.load(tmp_path / "model.pt2")
    outlast.save(hardened(loaded, methods, FLIPS, x, horizon=100), tmp_path / "model.safetensors")
    model, sites = outlast.load(tmp_path / "model.safetensors"), outlast.inventory(loaded).itertuples()
    with damage(model, struck := flips(*((each.tensor, 0, each.bits // each.numbers - 2) for each in sites))):
        torch.testing.assert_close(model(x), plain(x))
        assert scrub(model).corrected == len(struck)


def test_all_offers_quantised_weights_codes_and_no_training():
    names = [each.name for each in as_strategies("all", FLIPS, 1, {torch.int8})]
    assert names == [
        "single",
        "tmr",
        "vote",
        "harden",
        "harden+tmr",
        "guard-weights",
        "secded",
        "secded+scrub",
    ]
