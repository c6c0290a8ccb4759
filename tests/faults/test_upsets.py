import pickle

import numpy as np
import pytest
from torch import nn

from outlast import Block, Exactly, InputError, Poisson, Upsets, Wear, Weibull
from outlast.faults.kinds import PRESETS as FAULTS
from outlast.faults.upsets import PRESETS
from outlast.faults.wording import wear_in_words


def test_a_mission_has_as_many_events_and_bits_as_the_rate_says():
    model, upsets = nn.Linear(100, 100), Upsets(1e-4, sizes={1: 3, 2: 1})
    table = upsets.wear(hours=24 * 500).sample(model, horizon=7).to_frame()
    sizes, expected = table.groupby("injection").size(), 10_100 * 32 * 1e-4 * 500
    assert len(sizes) == pytest.approx(expected, abs=4 * expected**0.5)
    assert np.mean(sizes == 2) == pytest.approx(0.25, abs=0.015)


def test_other_units():
    assert Upsets.from_fit(1000).per_bit_day * 1_048_576 * 365.25 == pytest.approx(1000 * 8766 / 1e9)
    assert Upsets.from_cross_section(1e-14, 100, interleave=4) == Upsets(1e-14 * 100 * 86_400, interleave=4)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Upsets(-1),
        lambda: Upsets(np.nan),
        lambda: Upsets(1, sizes={0: 1}),
        lambda: Upsets(1, interleave=0),
        lambda: Upsets(1, per_inference=-1),
        lambda: Upsets(1).wear(0),
        lambda: Upsets.from_cross_section(-1, -1),
        lambda: Upsets.named("leo"),
    ],
)
def test_bad_figures_are_refused(make):
    with pytest.raises(InputError):
        make()


@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_has_a_source(name):
    upsets = Upsets.named(name)
    assert upsets.source
    assert name in Upsets.named.__doc__
    assert len({upsets, pickle.loads(pickle.dumps(upsets))}) == 1


def test_reports_get_words_and_not_python():
    assert str(Upsets(4e-7, {2: 1}, 4, 0.5)) == (
        "4e-07 upsets per bit-day, each of 2 adjacent bits; words are interleaved 4 ways; "
        "0.5 bit flips in the activations of each inference"
    )
    assert wear_in_words(Wear("dead", when=Exactly(fraction=0.3), exclude="head")) == (
        "Faults strike the links except head, and each is a number stuck at 0. "
        "Exactly 30% of the components fail, at random times."
    )
    for fault in (*FAULTS.values(), Block("dead")):
        for when in (Exactly(3), Poisson(1), Weibull(9), Upsets(1).wear(1).when):
            text = wear_in_words(Wear(fault, when=when))
            assert not any(word in text for word in ("=", "None", "the kind", "timed by"))
