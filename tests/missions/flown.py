"""Whole missions, upset by upset, in a plain loop that edits the stored bits and scores after each."""

import copy
from functools import cache

import numpy as np
import torch
from sklearn.datasets import load_iris
from torch import nn

import outlast

HOURS, EVERY, DROP = 240, 24, 0.05
X, Y = (torch.tensor(part) for part in load_iris(return_X_y=True))
X = ((X - X.mean(0)) / X.std(0)).float()
BURSTS = {1: 0.8, 2: 0.15, 3: 0.05}
# Upsets per bit-day, raised until each strategy loses some of its missions, and not all.
RATES = {"single": 6e-4, "reload": 6e-4, "secded+scrub": 4e-3, "checksum+reload": 6e-4, "scrub+tmr": 2.5e-3}
RATES["dec+scrub"] = 2e-3


@cache
@torch.enable_grad()
def network():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 3))
    optimiser = torch.optim.Adam(model.parameters(), 0.05)
    for _ in range(100):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(X), Y).backward()
        optimiser.step()
    return model.eval()


def words_of(model):
    words = (tensor.numpy().reshape(-1) for tensor in model.state_dict().values())
    return [each.view(f"u{each.itemsize}") for each in words]


@torch.no_grad()
def flown(model, strategy, upsets, missions, seed=0):
    """For each mission: its wrong answers per million, whether it survived, and its availability."""
    healthy, rng, found = model(X).argmax(1), np.random.default_rng(seed), []
    floor = (healthy == Y).double().mean() - DROP
    for _ in range(missions):
        members = getattr(own := copy.deepcopy(model), "members", [own])
        memories = [words_of(member) for member in members]
        clean, tensors = copy.deepcopy(memories[0]), [each for memory in memories for each in memory]
        sizes = np.array([8 * each.nbytes for each in tensors])
        strikes = HOURS * rng.random(rng.poisson(upsets.per_bit_day * HOURS / 24 * sizes.sum()))
        repairs = np.arange(EVERY, HOURS, EVERY) if strategy != "single" else []
        times = np.sort([*strikes, *repairs, HOURS])
        wrong = down = 0.0
        for time, lasts in zip(times, np.diff(times), strict=False):
            if time in strikes:
                strike(tensors[rng.choice(len(sizes), p=sizes / sizes.sum())], upsets, rng)
            else:
                repair(strategy, own, memories, clean)
            if "checksum" in strategy:
                with outlast.alarms(own) as alarms:
                    own(X[:1])
                if alarms.any:
                    repair(strategy, own, memories, clean)
            scores = own(X)
            answers = torch.where(scores.isfinite().all(1), scores.argmax(1), -1)
            wrong += lasts * float((answers != healthy).double().mean())
            down += lasts * bool((answers == Y).double().mean() < floor)
        found.append((1e6 * wrong / HOURS, down == 0, 1 - down / HOURS))
    return dict(zip(("wrong_per_million", "survival", "availability"), np.array(found).T, strict=True))


def strike(words, upsets, rng):
    width = 8 * words.itemsize
    first, size = (
        rng.integers(width * len(words)),
        rng.choice(list(upsets.sizes), p=list(upsets.sizes.values())),
    )
    for bit in (first + np.arange(size)) % (width * len(words)):
        words[bit // width] ^= words.dtype.type(1 << int(bit % width))


def repair(strategy, model, memories, clean):
    if "reload" in strategy:
        for words, kept in zip(memories[0], clean, strict=True):
            words[:] = kept
    elif "tmr" in strategy:
        for a, b, c in zip(*memories, strict=True):
            a[:] = b[:] = c[:] = a & b | b & c | a & c
    else:
        outlast.scrub(model)


def counted(strategy, sizes, **settings):
    """The upsets for a strategy, and what `mission` makes of them."""
    upsets = outlast.Upsets(RATES[strategy] / (4 if len(sizes) > 1 and "secded" in strategy else 1), sizes)
    settings |= {"hours": HOURS, "every": EVERY, "strategies": strategy, "jobs": outlast.Jobs(1)}
    return upsets, outlast.mission(network(), (X, Y), upsets, **settings)[strategy]
