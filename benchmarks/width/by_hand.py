"""Outlast's jobs in plain PyTorch, written for speed and with no checks. Nothing here imports Outlast.

As a script it stands beside a command: python by_hand.py {assess,harden,lifetime} TABLE.csv
"""

import copy
import math
import sys
from contextlib import contextmanager

import numpy as np
import pandas as pd
import subjects
import torch
from torch.nn import functional as F


def links(model):
    return [parameter for parameter in model.parameters() if parameter.ndim > 1]


def accuracy(outputs, labels):
    return float((outputs.argmax(-1) == labels).float().mean())


@contextmanager
def dead(model, share):
    """Each link is dead with this chance: by index where few are, and by mask where many are."""
    weights, rng = [each.data.view(-1) for each in links(model)], np.random.default_rng(torch.seed())
    if share < 0.05:
        places = [rng.choice(len(w), rng.binomial(len(w), share), replace=False) for w in weights]
        places = [torch.from_numpy(index) for index in places]
        saved = [weight[index] for weight, index in zip(weights, places, strict=True)]
        for weight, index in zip(weights, places, strict=True):
            weight[index] = 0
    else:
        places, saved = [slice(None)] * len(weights), [weight.clone() for weight in weights]
        for weight in weights:
            weight *= torch.rand_like(weight).ge_(share)
    yield
    for weight, index, values in zip(weights, places, saved, strict=True):
        weight[index] = values


def strike(weight, fault, share, rng):
    def some(count):
        return rng.choice(count, rng.binomial(count, share), replace=False, shuffle=False)

    if fault == "bitflip":
        bits = some(32 * len(weight))
        np.bitwise_xor.at(weight.numpy().view(np.uint32), bits >> 5, (1 << (bits & 31)).astype(np.uint32))
    elif share >= 0.05:
        weight *= torch.rand_like(weight).ge_(share)
    else:
        weight.numpy()[some(len(weight))] = 0


@torch.no_grad()
def sweep(model, x, y, fault, rates, runs):
    """The mean accuracy over all rates."""
    weights, rng, scores = [each.data.view(-1) for each in links(model)], np.random.default_rng(0), []
    clean = [weight.clone() for weight in weights]
    for rate in rates * runs:
        for weight in weights:
            strike(weight, fault, rate, rng)
        outputs = model(x)
        scores.append(float(((outputs.argmax(1) == y) & outputs.isfinite().all(1)).float().mean()))
        torch._foreach_copy_(weights, clean)
    return np.mean(scores)


class Dying:
    """A share of the links dies at uniform times up to the horizon."""

    def __init__(self, model, share, horizon, seed=0):
        rng, self.time = np.random.default_rng(seed), 0
        self.weights = links(model)
        self.alive = [torch.ones_like(weight) for weight in self.weights]
        self.flat = [alive.view(-1).numpy() for alive in self.alive]
        self.order = [rng.choice(len(each), round(share * len(each)), replace=False) for each in self.flat]
        self.times = [np.sort(rng.uniform(0, horizon, len(order))) for order in self.order]

    def advance(self, time):
        for alive, order, times in zip(self.flat, self.order, self.times, strict=True):
            alive[order[times.searchsorted(self.time) : times.searchsorted(time)]] = 0
        self.time = time
        with torch.no_grad():
            torch._foreach_mul_(self.weights, self.alive)


def train(
    model, x, y, epochs=1, rate=1e-3, batch_size=64, *, dying=0, resampled=0, anneal=False, each_step=None
):
    """Fused Adam, while a share of the links is `dying`, or with a share `resampled` at each step."""
    optimiser = torch.optim.Adam(model.train().parameters(), rate, fused=True)
    batches = [rows for _ in range(epochs) for rows in torch.randperm(len(x)).split(batch_size)]
    weights, wear = links(model), Dying(model, dying, len(batches)) if dying else None
    values = [weight.data for weight in weights]
    for step, rows in enumerate(batches):
        optimiser.zero_grad()
        if each_step:
            each_step(step)
        if wear:
            wear.advance(step)
        if resampled:
            alive = [torch.rand_like(each).ge_(resampled) for each in values]
            clean = [each.clone() for each in values]
            torch._foreach_mul_(values, alive)
        F.cross_entropy(model(x[rows]), y[rows]).backward()
        if wear or resampled:
            torch._foreach_mul_([weight.grad for weight in weights], wear.alive if wear else alive)
        if resampled:
            torch._foreach_copy_(values, clean)
        if anneal:
            optimiser.param_groups[0]["lr"] = rate * (1 - step / len(batches))
        optimiser.step()
    return model.eval()


def train_together(models, x, y):
    """Replicas under `torch.vmap`, each with its own shuffling."""
    stacked, _ = torch.func.stack_module_state(models)
    optimiser = torch.optim.Adam(stacked.values(), fused=True)
    forward = torch.vmap(lambda own, rows: torch.func.functional_call(models[0], own, rows))
    for rows in torch.stack([torch.randperm(len(x)) for _ in models]).split(64, 1):
        optimiser.zero_grad()
        F.cross_entropy(forward(stacked, x[rows]).flatten(0, 1), y[rows].flatten()).backward()
        optimiser.step()
    for place, model in enumerate(models):
        model.load_state_dict({name: values[place] for name, values in stacked.items()})


def vote(members, x):
    return torch.stack([member(x) for member in members]).mean(0)


class Healer:
    """Replays 64 anchors after a batch, and distils their answers if those moved. Else it rests a while."""

    def __init__(self, members, anchors):
        self.members, self.anchors, self.calls, self.due = members, anchors[:2048], 0, 0
        self.optimiser = torch.optim.Adam(torch.nn.ModuleList(members).parameters(), 1e-3, fused=True)
        with torch.no_grad():
            self.answers = F.log_softmax(vote(members, self.anchors) / 4, -1)

    def __call__(self, x):
        with torch.no_grad():
            answer = vote(self.members, x)
        self.calls += 1
        if self.calls >= self.due:
            rows = torch.randint(len(self.anchors), (64,))
            found = F.log_softmax(vote(self.members, self.anchors[rows]) / 4, -1)
            loss = F.kl_div(found, self.answers[rows], reduction="batchmean", log_target=True)
            if loss.item() < 1e-5:
                self.due = self.calls + 32
            else:
                self.optimiser.zero_grad()
                loss.backward()
                self.optimiser.step()
        return answer


def life(model, stream, x, y, strategy, times, seed, until_lost=0.15):
    """The share of links dead when accuracy is 5 points down."""
    members = [copy.deepcopy(model) for _ in range(3 if strategy == "tmr" else 1)]
    horizon = times[-1]
    healer = Healer(members, stream) if strategy == "heal-1" else None
    wear, served, ended = Dying(torch.nn.ModuleList(members), 1, horizon, seed), 0, 1
    healthy = None
    for time in times:
        while healer and served + 64 <= time:
            served += 64
            wear.advance(served)
            healer(stream[torch.randint(len(stream), (64,))])
        wear.advance(time)
        with torch.no_grad():
            outputs = [member(x) for member in members]
        score = accuracy(middle(*outputs) if strategy == "tmr" else outputs[0], y)
        healthy = healthy or score
        ended = min(ended, time / horizon if score < healthy - 0.05 else 1)
        if score < healthy - until_lost:
            break
    return ended


def middle(a, b, c):
    return torch.maximum(torch.minimum(a, b), torch.minimum(torch.maximum(a, b), c))


@torch.no_grad()
def flips(model, x, faults):
    """For each (tensor, index, bit, rows), which of those rows change class while that bit is flipped."""
    words = {name: each.numpy().reshape(-1).view(np.uint32) for name, each in model.state_dict().items()}
    healthy, changed = model(x).argmax(1), []
    for name, index, bit, rows in faults:
        words[name][index] ^= 1 << bit
        outputs = model(x[rows])
        words[name][index] ^= 1 << bit
        changed.append((outputs.argmax(1) != healthy[rows]) | ~outputs.isfinite().all(1))
    return torch.stack(changed).numpy()


def corruption_rate(model, x, pairs):
    """From `pairs` of a random flip and a random input."""
    rng = np.random.default_rng(0)
    sizes = {name: each.numel() for name, each in model.named_parameters() if each.ndim > 1}
    names = rng.choice(list(sizes), pairs, p=np.divide(list(sizes.values()), sum(sizes.values())))
    index, rows = rng.integers([sizes[name] for name in names]), rng.integers(len(x), size=pairs)
    faults = zip(
        names,
        index,
        rng.integers(32, size=pairs).tolist(),
        map(slice, rows, rows + 1, strict=True),
        strict=True,
    )
    return flips(model, x, faults).mean()


def harden(model, x, y, test, share, epochs):
    """Train a copy under fresh failures, and score both models clean and under 16 samples of them."""
    rate = min(1 / max(each[0].numel() for each in links(model)), 0.02)
    tough = train(copy.deepcopy(model), x, y, epochs, rate, resampled=share, anneal=True)
    for each in (model, tough):
        scores = []
        for chance in [0] + [share] * 16:
            with dead(each, chance), torch.no_grad():
                scores.append(accuracy(each(test[0]), test[1]))
    return np.mean(scores[1:])


def read(path):
    table = pd.read_csv(path)
    labels, _ = pd.factorize(table.pop("state"), sort=True)
    return torch.from_numpy(pd.get_dummies(table).to_numpy(np.float32)).contiguous(), torch.from_numpy(labels)


def command(name, path):
    x, y = read(path)
    x, known = (x - x.mean(0)) / x.std(0), len(x) * 7 // 10
    epochs = max(10, math.ceil(600 * 128 / known))
    model = train(subjects.dense(x.shape[1], 64), x[:known], y[:known], epochs, 0.01, 128, anneal=True)
    test = x[known:], y[known:]
    if name == "assess":
        return corruption_rate(model, x, 20_000)
    if name == "harden":
        return harden(model, x[:known], y[:known], test, 0.3, math.ceil(2000 * 64 / known))
    strategies, times = ("single", "tmr", "heal-1"), 32_000 * np.linspace(0, 1, 101) ** 2
    return [
        np.median([life(model, x[:known], *test, s, times, run) for run in range(16)]) for s in strategies
    ]


if __name__ == "__main__":
    print(command(*sys.argv[1:]))
