"""The rows. Each function returns two calls without arguments: Outlast's way, and the alternative.

A call's result is its answer, which is printed so that the two can be compared. A result that is itself a
call gives the answer outside the timing.
"""

import copy
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path

import by_hand
import numpy as np
import subjects
import torch
from sklearn import datasets, neural_network
from sklearn.compose import TransformedTargetRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn

import outlast
from outlast import estimators
from outlast.life.simulation import checkpoints

SERIAL = outlast.Jobs(workers=1)
SCRATCH = tempfile.TemporaryDirectory()


def dead(share):
    return outlast.Wear("dead", when=outlast.Exactly(fraction=share))


def zeros(model):
    weights = by_hand.links(model)
    return 1 - sum(int(each.count_nonzero()) for each in weights) / sum(each.numel() for each in weights)


@cache
def trained(name, seed=0):
    return by_hand.train(subjects.model(name, seed), *subjects.examples(name, 4096), rate=0.003)


@cache
def table(rows):
    path = Path(SCRATCH.name, f"{rows}.csv")
    subjects.readings(rows).to_csv(path, index=False)
    return path


def damage(name, share):
    """Sample, strike, answer 16 inputs and restore."""
    model, (x, _) = subjects.model(name), subjects.examples(name, 16)

    @torch.no_grad()
    def ours():
        with outlast.damage(model, dead(share).sample(model)):
            model(x)

    @torch.no_grad()
    def theirs():
        with by_hand.dead(model, share):
            model(x)

    return ours, theirs


def serve(name, batches):
    """Answer batches while a tenth of the links die."""
    model, (x, _) = subjects.model(name), subjects.examples(name, 64)

    @torch.no_grad()
    def answer(own, wear):
        for batch in range(batches):
            wear.advance(batch + 1)
            own(x)
        return zeros(own)

    def ours():
        with outlast.damage(own := copy.deepcopy(model), dead(0.1).sample(own, batches)) as damaged:
            return answer(own, damaged)

    return ours, lambda: answer(own := copy.deepcopy(model), by_hand.Dying(own, 0.1, batches))


def own_loop(name, steps):
    """The user's training loop, while three links in ten die."""
    model, (x, y) = subjects.model(name), subjects.examples(name, 64 * steps)

    def ours():
        with outlast.damage(own := copy.deepcopy(model), dead(0.3).sample(own, steps)) as damaged:
            by_hand.train(own, x, y, each_step=damaged.advance)

    def theirs():
        by_hand.train(copy.deepcopy(model), x, y, dying=0.3)

    return ours, theirs


def train(name, steps, dying=0, resampled=0):
    model, (x, y) = subjects.model(name), subjects.examples(name, 64 * steps)
    wear = dead(dying) if dying else outlast.Resampled(dead(resampled)) if resampled else None

    def ours():
        schedule = outlast.train(own := copy.deepcopy(model), (x, y), wear, epochs=1)
        return own, schedule

    def score(own, schedule=None):
        with ExitStack() as stack, torch.no_grad():
            if schedule:
                stack.enter_context(outlast.damage(own, schedule)).advance()
            return by_hand.accuracy(own(x[:256]), y[:256])

    def theirs():
        own = by_hand.train(copy.deepcopy(model), x, y, dying=dying, resampled=resampled)
        return partial(score, own)

    return lambda: partial(score, *ours()), theirs


def replicas(name, count, steps):
    models, (x, y) = (
        [subjects.model(name, seed) for seed in range(count)],
        subjects.examples(name, 64 * steps),
    )

    def fit(way):
        way(own := copy.deepcopy(models))
        return by_hand.accuracy(by_hand.vote(own, x[:256]), y[:256])

    ours = partial(outlast.train, data=(x, y), epochs=1)
    return partial(fit, ours), partial(fit, partial(by_hand.train_together, x=x, y=y))


def heal(name, batches, share):
    """Commission a healer on 512 inputs, kill a share of the links, and serve."""
    members, (x, y) = [trained(name, seed) for seed in range(3)], subjects.examples(name, 1024)

    def answer(healer, after=lambda: None):
        for batch in range(batches):
            healer(x[512:].split(64)[batch % 8])
            after()
        return by_hand.accuracy(healer(x[512:]), y[512:])

    def ours():
        own = outlast.Cluster(copy.deepcopy(members))
        healer = outlast.Healer(own, x[:512], task="classification")
        with outlast.damage(own, dead(share).sample(own)):
            return answer(healer)

    def theirs():
        healer = by_hand.Healer(own := copy.deepcopy(members), x[:512])
        if not share:
            return answer(healer)
        wear = by_hand.Dying(nn.ModuleList(own), share, 1)
        wear.advance(1)
        with torch.no_grad():
            hold = partial(torch._foreach_mul_, [each.data for each in wear.weights], wear.alive)
        return answer(healer, hold)

    return ours, theirs


def lifetime(name, strategy, runs, scored, naive=False):
    """Beside a loop over Outlast's checkpoints, or a `naive` one that steps by 1% up to the end of life."""
    model, (x, y), horizon = trained(name), subjects.examples(name, 2048 + scored), 6400
    stream, test = x[:2048], (x[2048:], y[2048:])
    settings = {"strategies": [strategy], "horizon": horizon, "runs": runs, "stream": stream, "jobs": SERIAL}
    times = np.linspace(0, horizon, 101) if naive else checkpoints(horizon, dead(1).components(model))
    life = partial(by_hand.life, model, stream, *test, strategy, times, until_lost=0.05 if naive else 0.15)
    return (
        lambda: outlast.lifetime(model, test, dead(1), **settings)[strategy].life.value,
        lambda: np.median([life(run) for run in range(runs)]),
    )


def replay(name, faults, rows):
    model, (x, _) = subjects.model(name), subjects.examples(name, rows)
    schedule = outlast.Wear("bitflip", "links", outlast.Exactly(faults)).sample(model)
    listed = [(*row, slice(None)) for row in schedule.to_frame()[["tensor", "index", "bit"]].values.tolist()]
    return (
        lambda: outlast.replay(model, x, schedule, jobs=SERIAL).changed.mean(),
        lambda: by_hand.flips(model, x, listed).mean(),
    )


def assess(name, pairs):
    model, (x, _) = trained(name), subjects.examples(name, 256)
    return (
        lambda: outlast.assess(model, x, on="links", budget=pairs, jobs=SERIAL).sdc.value,
        lambda: by_hand.corruption_rate(model, x, pairs),
    )


def sweep(name, fault, runs, rows):
    model, (x, y) = trained(name), subjects.examples(name, rows)
    rates = np.geomspace(*((1e-6, 1e-2) if fault == "bitflip" else (0.01, 0.7)), 8).tolist()

    def ours():
        curve = outlast.sweep(model, x, fault, on="links", rates=rates, runs=runs, labels=y, jobs=SERIAL)
        return lambda: curve.summary()["mean"].mean()

    return ours, partial(by_hand.sweep, model, x, y, fault, rates, runs)


def harden(name, epochs, rows):
    model, (x, y) = trained(name), subjects.examples(name, rows + 256)
    data, test, method = (
        (x[:rows], y[:rows]),
        (x[rows:], y[rows:]),
        outlast.Resample(None, False, epochs=epochs),
    )
    return (
        lambda: outlast.harden(model, data, dead(0.3), method, test=test, jobs=SERIAL).after.damaged.value,
        lambda: by_hand.harden(model, *data, test, 0.3, epochs),
    )


def fitted(models, x, y, rows):
    return [partial(lambda m: m.fit(x[:rows], y[:rows]).score(x[rows:], y[rows:]), each) for each in models]


def classifier(rows):
    x, y = map(np.asarray, by_hand.read(table(rows + 1000)))
    theirs = make_pipeline(StandardScaler(), neural_network.MLPClassifier(random_state=0))
    return fitted([estimators.MLPClassifier(random_state=0), theirs], x, y, rows)


def regressor(rows):
    x, y = datasets.make_friedman1(rows + 1000, noise=3, random_state=0)
    inner = make_pipeline(StandardScaler(), neural_network.MLPRegressor(random_state=0))
    theirs = TransformedTargetRegressor(inner, transformer=StandardScaler())
    return fitted([estimators.MLPRegressor(random_state=0), theirs], x, y, rows)


def predict(rows):
    x, y = map(np.asarray, by_hand.read(table(rows)))
    theirs = make_pipeline(StandardScaler(), neural_network.MLPClassifier(128, random_state=0))
    models = [each.fit(x[:2000], y[:2000]) for each in (estimators.MLPClassifier(random_state=0), theirs)]
    return [partial(lambda model: (model.predict(x) == y).mean(), each) for each in models]


def read(rows):
    path = table(rows)
    return lambda: float(outlast.load_data(path).inputs.mean()), lambda: float(by_hand.read(path)[0].mean())


def run(*arguments, **environment):
    with tempfile.TemporaryDirectory() as folder:
        fresh = {name: value.format(folder=folder) for name, value in environment.items()}
        subprocess.run(arguments, cwd=folder, env=os.environ | fresh, check=True, capture_output=True)


def command(name, rows, *options):
    ours = Path(sys.executable).with_name("outlast"), name, table(rows), "--workers", "1", *options
    return partial(run, *ours), partial(run, sys.executable, by_hand.__file__, name, table(rows))


def first_fit(**environment):
    script = "from sklearn.datasets import load_wine; import {} as m; "
    script += "m.MLPClassifier().fit(*load_wine(return_X_y=True))"
    return [
        partial(run, sys.executable, "-c", script.format(module), **environment)
        for module in ("outlast.estimators", "sklearn.neural_network")
    ]


# The title of each feature's rows, the function that makes them, and its arguments for each row.
STEPS = [("usual", 2000), ("wide", 150), ("ViT", 50)]
LIVES = [("usual", "single", 16, 2000), ("usual", "single", 16, 10_000), ("usual", "tmr", 16, 2000)]
LIVES += [("small", "tmr", 16, 10_000), ("usual", "tmr", 16, 10_000), ("wide", "single", 4, 2000)]
FEATURES = [
    ("damage: {}, {:.0%} dead", damage, [("100M", 0.01)]),
    ("serve under wear: {}, {} batches", serve, [("wide", 300)]),
    ("own loop under wear: {}, {:,} steps", own_loop, [("usual", 2000), ("ViT", 50)]),
    ("train: {}, {:,} steps", train, STEPS),
    ("train under wear: {}, {:,} steps", partial(train, dying=0.3), STEPS),
    ("train resampled: {}, {:,} steps", partial(train, resampled=0.3), STEPS),
    ("train replicas: {1} × {0}, {2} steps", replicas, [("usual", 5, 500)]),
    ("Healer at rest: 3 × {}, {:,} batches", partial(heal, share=0), [("usual", 3000), ("ViT", 40)]),
    (
        "Healer healing: 3 × {}, {} batches",
        partial(heal, share=0.3),
        [("usual", 500), ("wide", 20), ("ViT", 10)],
    ),
    ("lifetime: {}, {} × {}, {:,} rows", lifetime, [*LIVES, ("usual", "heal-1", 16, 2000)]),
    ("lifetime against 1% steps: {}, {} × {}, {:,} rows", partial(lifetime, naive=True), LIVES[:4]),
    ("replay: {}, {:,} faults × {}", replay, [("deep", 3000, 64), ("ViT", 500, 16), ("depthwise", 1000, 16)]),
    ("replay: {}, {:,} faults × {}", replay, [("LSTM", 1000, 16), ("100M", 20, 4)]),
    ("assess: {}, {:,} pairs", assess, [("usual", 20_000), ("depthwise", 2000), ("LSTM", 4000)]),
    (
        "sweep: {}, {}, {} runs × {:,} rows",
        sweep,
        [("usual", "bitflip", 16, 10_000), ("wide", "dead", 8, 500)],
    ),
    ("harden: {}, {} × {:,} rows", harden, [("usual", 10, 10_000), ("ViT", 1, 1024)]),
    ("MLPClassifier.fit: {:,} rows", classifier, [(10_000,)]),
    ("MLPRegressor.fit: {:,} rows", regressor, [(10_000,)]),
    ("MLPClassifier.predict: {:,} rows", predict, [(1_000_000,)]),
    ("load_data: {:,} rows", read, [(1_000_000,)]),
    (
        "cold outlast: {}, {:,} rows",
        command,
        [
            ("assess", 2000, "--budget", "20000"),
            ("harden", 2000, "--fraction", "0.3", "--methods", "resample"),
            ("lifetime", 2000, "--fraction", "1", "--members", "1", "--strategies", "single,tmr,heal-1"),
        ],
    ),
    ("cold MLPClassifier.fit: compiled before", first_fit, [()]),
    ("cold MLPClassifier.fit: first compilation", partial(first_fit, NUMBA_CACHE_DIR="{folder}"), [()]),
]
ROWS = {title.format(*case): partial(make, *case) for title, make, cases in FEATURES for case in cases}
