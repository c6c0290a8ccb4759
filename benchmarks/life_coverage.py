"""How often `lifetime`'s 95% intervals hold the truth: python benchmarks/life_coverage.py [REPEATS].

The truth is the life of 1,024 runs, scored on a population of 50,000 rows. Each repeat draws test rows from
that population, and its own failures. On iris the seed also changes the split and the training, and the truth
is the median of all seeds' runs.
"""

import sys
from functools import partial

import numpy as np
import torch
from sklearn import datasets
from torch import nn

import outlast
from outlast.stats.rates import bounded_mean

KNOWN, POPULATION = 4000, 50_000
WEAR = outlast.Wear("dead", when=outlast.Exactly(fraction=1))
lifetime = partial(outlast.lifetime, wear=WEAR, strategies=["single", "tmr"], jobs=outlast.Jobs(1))


def classes():
    x, y = datasets.make_classification(KNOWN + POPULATION, 20, n_informative=8, n_classes=4, random_state=0)
    return torch.tensor(x).float(), torch.tensor(y), 4


def values():
    x, y = datasets.make_friedman1(KNOWN + POPULATION, noise=1, random_state=0)
    return torch.tensor(2 * x - 1).float(), torch.tensor((y - y.mean()) / y.std()).float()[:, None], 1


def figures(life):
    return [life["single"].life, life["single"].time, life["tmr"].life, life["single"].ratio_to(life["tmr"])]


def report(name, truths, found):
    cells = []
    for truth, estimates in zip(truths, zip(*found, strict=True), strict=True):
        cells.append(f"{bounded_mean([each.low <= truth <= each.high for each in estimates]):.1%}")
    width = np.median([(own[0].high - own[0].low) / truths[0] for own in found])
    print(f"| {name} | {' | '.join(cells)} | {width:.2f} |", flush=True)


def table(make, repeats):
    torch.manual_seed(0)
    x, y, outputs = make()
    model = nn.Sequential(nn.Linear(x.shape[1], 32), nn.ReLU(), nn.Linear(32, outputs))
    outlast.train(model, (x[:KNOWN], y[:KNOWN]), epochs=20, rule=outlast.Adam(0.01, anneal=True))
    stream, x, y = x[:KNOWN], x[KNOWN:], y[KNOWN:]
    truths = [each.value for each in figures(lifetime(model, (x, y), stream=stream, runs=1024, seed=repeats))]
    for rows in 45, 500, 5000:
        picks = enumerate(torch.randint(POPULATION, (repeats, rows)))
        found = [figures(lifetime(model, (x[k], y[k]), stream=stream, seed=seed)) for seed, k in picks]
        report(f"{make.__name__}, {rows:,} rows", truths, found)


def iris(repeats):
    lives = [lifetime(1, "iris", seed=seed) for seed in range(repeats)]

    def pooled(name, field):
        return np.median([getattr(life[name], field) for life in lives])

    single, tmr = pooled("single", "shares"), pooled("tmr", "shares")
    report("iris, 45 rows", [single, pooled("single", "times"), tmr, single / tmr], list(map(figures, lives)))


if __name__ == "__main__":
    repeats = int(sys.argv[1]) if sys.argv[1:] else 200
    print("| Test set | `single`: life | time | `tmr`: life | ratio | Width over life |\n" + "|---" * 6 + "|")
    iris(repeats)
    for make in classes, values:
        table(make, repeats)
