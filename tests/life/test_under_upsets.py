"""Lives under reloads, scrubs and votes."""

import copy

import numpy as np
import pytest
import torch

import outlast
from outlast import InputError, Jobs, Reload, Strategy, Upsets, Vote

HOURS, HORIZON, RUNS, DROP = 1000, 500, 3, 0.05


def study(model, blobs, rate, **settings):
    x, y = blobs
    settings = {"hours": HOURS, "every": 7, "horizon": HORIZON, "runs": RUNS, "jobs": Jobs(1)} | settings
    return outlast.lifetime(model, (x[:100], y[:100]), Upsets(rate), stream=x[100:], **settings)


def rate_for(model, upsets):
    return upsets / outlast.inventory(model).bits.sum() / (HOURS / 24)


def first_dip(model, blobs, rate, copies, every, run):
    """Upset by upset, in raw memory: when the interval begins and ends whose last upset leaves it down."""
    x, y = (each[:100] for each in blobs)
    members = [copy.deepcopy(model) for _ in range(copies)]
    memories = [
        {name: each.numpy().view(np.uint32).reshape(-1) for name, each in member.state_dict().items()}
        for member in members
    ]
    clean, floor = copy.deepcopy(memories[0]), (model(x).argmax(1) == y).float().mean() - DROP
    tables = [Upsets(rate).wear(HOURS).sample(model, HORIZON, (0, run, k)).to_frame() for k in range(copies)]
    for end in np.arange(every, HORIZON + every, every):
        due = [table[(table.time > end - every) & (table.time <= end)] for table in tables]
        for memory, table in zip(memories, due, strict=True):
            for name, index, bit in table[["tensor", "index", "bit"]].itertuples(index=False):
                memory[name][index] ^= np.uint32(1 << bit)
        outputs = outlast.Cluster(members, "median")(x)
        if ((outputs.argmax(1) == y) & outputs.isfinite().all(1)).float().mean() < floor - 1e-6:
            return end - every, end
        for name in clean:
            a, b, c = (memory[name] for memory in memories) if copies == 3 else [clean[name]] * 3
            voted = a & b | a & c | b & c
            for memory in memories:
                memory[name][:] = voted
    return HORIZON, HORIZON


@torch.no_grad()
@pytest.mark.parametrize(
    ("name", "copies", "every", "upsets"), [("reload", 1, 7, 150), ("scrub+tmr", 3, 31, 300)]
)
def test_no_dip_between_repairs_goes_unseen(name, copies, every, upsets, members, blobs):
    rate = rate_for(members[0], upsets)
    task = outlast.Classification(
        metric=lambda out, y: ((out.argmax(1) == y) & out.isfinite().all(1)).float().mean()
    )
    lives = study(members[0], blobs, rate, strategies=[name], every=every, task=task)[name]
    assert not lives.censored.all()
    for run, time in enumerate(lives.times):
        start, end = first_dip(members[0], blobs, rate, copies, every * HORIZON / HOURS, run)
        assert start <= time <= end


def test_the_usual_strategies_are_compared_at_the_given_interval(members, blobs):
    life = study(members[0], blobs, rate_for(members[0], 40), runs=2)
    assert list(life.strategies) == ["single", "reload", "secded+scrub", "checksum+reload", "scrub+tmr"]
    assert life["reload"].survivors < life["checksum+reload"].survivors == 2
    assert life["reload"].safe_bytes == life["single"].storage_bytes
    assert life["secded+scrub"].scrub_every == life["scrub+tmr"].rewrite_every == 3.5
    text = " ".join(life.assumptions())
    assert text.count("every 7 hours") == 4
    assert "=" not in text + life.conclusion()


def test_an_interval_that_was_not_given_is_explained(members, blobs):
    wear = outlast.Wear("bitflip", when=outlast.Exactly(2))
    life = outlast.lifetime(
        members[0], blobs, wear, strategies=["reload"], runs=1, horizon=1000, jobs=Jobs(1)
    )
    assert "every 10 inputs. No interval was given" in life.conclusion()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"hours": None}, "pass `hours`"),
        ({"every": None}, "for reload, secded.scrub, checksum.reload, scrub.tmr: every=24"),
        ({"every": HOURS}, "too seldom"),
        ({"strategies": ["reload+heal"]}, "would undo"),
    ],
)
def test_refusals(settings, message, members, blobs):
    with pytest.raises(InputError, match=message):
        study(members[0], blobs, 1e-6, **settings)


@pytest.mark.parametrize(
    ("name", "count", "hardening", "repair"),
    [
        ("reload", 1, (), Reload),
        ("secded+reload", 1, ("secded",), Reload),
        ("reload+tmr", 3, (), Reload),
        ("scrub+tmr", 3, (), Vote),
        ("secded+scrub+tmr", 3, ("secded", "scrub"), type(None)),
    ],
)
def test_names(name, count, hardening, repair):
    strategy = Strategy.named(name)
    assert (strategy.members, strategy.hardening, type(strategy.repair)) == (count, hardening, repair)
