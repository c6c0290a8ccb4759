"""Every stored bit, in every number format."""

import numpy as np
import pandas as pd
import pytest
import torch
from faults.formats import BUILDERS, built, flip_every_bit, raw_bytes

import outlast
from outlast import Exactly, InputError, Schedule, Wear, damage
from outlast.copying import copied

SERIAL = outlast.Jobs(1)
QUANTISED = [name for name in BUILDERS if not name.endswith(("float32", "float16"))]


def every_flip(row):
    index, bit = np.divmod(np.arange(row.bits), row.bits // row.numbers)
    return Schedule.from_frame(
        pd.DataFrame({"tensor": row.tensor, "index": index, "fault": "bitflip", "bit": bit})
    )


@pytest.mark.parametrize("name", BUILDERS)
def test_an_exhaustive_campaign_equals_a_loop_over_the_raw_bytes(name):
    model, x = built(name)
    healthy, inventory, changed, undecided = model(x).detach(), outlast.inventory(model), [], []
    assert name.split(" by ")[0] in set(inventory.format[inventory.kind == "weight"])
    for row in inventory.itertuples():
        outputs = flip_every_bit(model, x, row.tensor, row.bits // row.numbers, row.format == "int4")
        outputs, tie = outputs.flatten(0, 1).double(), max(1e-5, 4 * torch.finfo(healthy.dtype).eps)
        first, second = outputs.topk(2).values.unbind(-1)
        changed.append(((outputs.argmax(-1) != healthy.argmax(-1)) | ~outputs.isfinite().all(-1)).numpy())
        undecided.append(((first - second <= tie * outputs.abs().amax(-1)) & first.isfinite()).numpy())
    changed, undecided = np.concatenate(changed), np.concatenate(undecided)

    found = outlast.replay(
        model, x, Schedule.join(list(map(every_flip, inventory.itertuples()))), jobs=SERIAL
    )
    assert found.route.startswith("graph")
    np.testing.assert_array_equal(found.changed & ~undecided, changed & ~undecided)
    assert undecided.mean() < 0.1
    counted = outlast.assess(model, x, exhaustive=True, jobs=SERIAL)
    assert counted.pairs == changed.size
    assert 0 < counted.sdc.value == pytest.approx(changed.mean(), abs=undecided.mean() + 1e-12)


@pytest.mark.parametrize("name", BUILDERS)
def test_damage_flips_the_bytes_that_it_names_and_puts_them_back(name):
    model, _ = built(name)
    rows = list(outlast.inventory(model).itertuples())
    before = {row.tensor: raw_bytes(model, row.tensor).copy() for row in rows}
    with damage(model, Wear("bitflip", when=Exactly(fraction=1)).sample(model)):
        assert all((raw_bytes(model, name) == ~bytes_).all() for name, bytes_ in before.items())
    assert all((raw_bytes(model, name) == bytes_).all() for name, bytes_ in before.items())


@pytest.mark.parametrize("name", [name for name in QUANTISED if "packed" not in name])
def test_a_dead_link_is_a_weight_of_zero_whatever_the_zero_point(name):
    model, x = built(name)
    first = outlast.inventory(model).query("kind == 'weight'").tensor.iloc[0]
    with damage(model, Wear("dead", when=Exactly(fraction=1), match=first).sample(model)):
        torch.testing.assert_close(model(x), model(0 * x))
    assert not torch.allclose(model(x), model(0 * x))


def test_value_faults_count_from_the_zero_point_and_stay_in_range():
    model, _ = built("int4")
    codes, zeros = model[0].weight.qdata, model[0].weight.zero_point.repeat_interleave(16, 1)
    centred = (codes - zeros).float()
    for fault, expected in [
        (outlast.Weakened(0.75), centred / 4 + zeros),
        (outlast.Saturated(1), zeros + centred.abs().max()),
        (outlast.Stuck(-3), torch.full_like(centred, -3)),
    ]:
        with damage(model, Wear(fault, when=Exactly(fraction=1), match="0").sample(model)):
            assert torch.equal(codes.float(), expected.round().clamp(-8, 7))
    with pytest.raises(InputError, match="Drift needs plain numbers"):
        outlast.damage(model, Wear("drift", when=Exactly(fraction=1)).sample(model)).__enter__()


def test_one_packed_number_fails_without_its_neighbour():
    model, _ = built("uint4 packed")
    memory = raw_bytes(model, "0.weight")
    before, rows = memory.copy(), {"tensor": "0.weight", "index": [2, 5, 6, 7], "fault": "stuck", "value": 9}
    with damage(model, Schedule.from_frame(pd.DataFrame(rows))):
        assert memory[:4].tolist() == [before[0], before[1] & 0xF0 | 9, before[2] & 0x0F | 0x90, 0x99]


@pytest.mark.parametrize("fault", ["bitflip", "stuck", outlast.Noise(1.0)], ids=str)
@pytest.mark.parametrize("name", QUANTISED)
def test_sweeps_and_lives_equal_a_loop_under_damage(name, fault):
    model, x = built(name)
    x = torch.cat([x * scale for scale in (1, -1, 0.5, -2)])
    y, wear = model(x).argmax(1), Wear(fault, when=Exactly(fraction=0.9))
    life = outlast.lifetime(
        model, (x, y), wear, stream=x, strategies=["single"], runs=1, horizon=99, jobs=SERIAL
    )
    with damage(own := copied(model), wear.sample(own, 99, (0, 0, 0))) as damaged:
        for time, score in zip(life.times, life["single"].scores[0], strict=True):
            damaged.advance(time)
            right = ((own(x).argmax(1) == y) & own(x).isfinite().all(1)).float()
            if life.settings.score != "accuracy":
                right = torch.stack([right[y == each].mean() for each in y.unique()])
            assert np.isnan(score) or score == pytest.approx(right.mean().item(), abs=1e-6)
    curve = outlast.sweep(model, x, fault, rates=[0, 1], runs=4, jobs=SERIAL).summary()["mean"].tolist()
    assert curve[0] == 1 > curve[1]


@pytest.mark.parametrize("name", QUANTISED)
def test_interleaving_keeps_a_burst_correctable_in_any_format(name):
    model, x = built(name)
    wear = Wear(outlast.Burst(3, interleave=4), when=Exactly(40))
    coded = outlast.harden(
        model, torch.cat([x] * 4), wear, "secded", task="classification", runs=2, jobs=SERIAL
    ).model
    bursts = wear.sample(coded)
    for number in range(40):
        with damage(coded, bursts[bursts.failures["injection"] == number]):
            assert torch.equal(coded(x), model(x))


def test_the_default_lifetime_of_codes_has_no_strategy_that_trains():
    model, x = built(next(iter(QUANTISED)))
    life = outlast.lifetime(model, (x, model(x).argmax(1)), stream=x, runs=1, horizon=9, jobs=SERIAL)
    assert list(life.summary().index) == ["single", "tmr", "vote", "spare-cells", "cold-spares"]
