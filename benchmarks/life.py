"""How long each strategy lasts: python benchmarks/life.py WORKLOAD [options]."""

import argparse
import time

import numpy as np
import torch
import workloads
from torch import nn

import outlast
from outlast import Backprop, Consensus, Exactly, Frugal, Poisson, Strategy, Wear
from outlast.files.embedded import spheres

# Links fail at an even rate that reaches these shares after 3,000 batches of 64, and then go on.
SHARES, INPUTS = {"dead": 0.95, "stuck": 0.6}, 3000 * 64
PASS = 8
CONSENSUS = 0.4  # Of the weight that a teacher has.


def fashion(networks, pooled, fault, test_rows=None):
    x, y = workloads.fashion("test", pooled)
    return {
        "members": networks,
        "data": (x[:test_rows], y[:test_rows]),
        "stream": workloads.fashion("stream", pooled),
        "wear": Wear(fault, when=Exactly(fraction=1)),
        "horizon": round(INPUTS / SHARES[fault]),
    }


class WithConsensus(Frugal):
    """On each step, every member is also drawn towards the judge's answer to the live inputs."""

    def step(self, inputs, labels):
        super().step(inputs, inputs)

    def _taught(self, inputs, labels):
        outputs = self.member_outputs(inputs)
        voted = self.cluster.verdict(outputs).detach()
        return CONSENSUS * torch.stack([self.fitted.divergence(own, voted) for own in outputs]).mean(0)


def dense(fault, seed):
    strategies = ["single", "tmr", "vote-3", "harden+tmr", "cold-spares-2", "cold-spares-17", "spare-cells-2"]
    strategies += ["paper-3", "heal-3", "frugal-3"]
    strategies += [
        Strategy("31 levels", 3, repair=Frugal(levels=31)),
        Strategy("31 levels, 803 kB", 3, repair=Frugal(levels=31, memory=803_000)),
        Strategy("31 levels, hardened", 3, hardening=["harden"], repair=Frugal(levels=31)),
    ]
    return fashion([workloads.member(place) for place in range(3)], True, fault), strategies


def digits(count, fault, seed):
    """64-64-10 networks, all of whose links fail over 500 batches."""
    trained = outlast.lifetime(count, "digits", strategies=["vote"], runs=1, seed=seed).model("vote")
    wear = Wear(fault, when=Exactly(fraction=1))
    return {"members": trained.members if count > 1 else trained, "data": "digits", "wear": wear}


def consensus(fault, seed):
    """Three members with the safe memory of one, or with none."""
    strategies = [
        "vote",
        *(Strategy(f"consensus at {rate}", repair=Consensus(Backprop(rate, 0))) for rate in (0.01, 0.1, 1)),
        "frugal",
        Strategy("frugal with consensus", repair=WithConsensus()),
    ]
    return digits(3, fault, seed), strategies


def crossbar(fault, seed):
    """One network on pairs of 16 levels. A tenth of its cells have failed before service."""
    setting = digits(1, fault, seed)
    analog = outlast.Crossbar(levels=16).map(setting["members"])
    chip = Wear(fault, "cells", Exactly(fraction=0.1)).sample(analog, seed=seed)
    strategies = [
        "single",
        Strategy("compensate once", 1, hardening=["compensate"]),
        Strategy.named("compensate", repair=outlast.Recompensate(640)),
        *(Strategy.named(name, repair=Frugal(memory=20_000)) for name in ("frugal-1", "compensate+frugal-1")),
    ]
    return setting | {"members": analog, "chip": chip}, strategies


def cnn(fault, seed):
    """Only as far as the stated share, and with a smaller test set, as a run takes minutes."""
    setting = fashion(workloads.cnn(), False, fault, test_rows=2000)
    setting |= {"wear": Wear(fault, when=Exactly(fraction=SHARES[fault])), "horizon": INPUTS}
    return setting, ["single", "tmr", "heal-1"]


def eight_spheres(fault, seed):
    """Five 3-15-8 networks after 1,024 passes lose a link in 350 inputs, until accuracy is under 95%."""
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    members = [
        nn.Sequential(nn.Linear(3, 15), nn.Sigmoid(), nn.Linear(15, 8), nn.Sigmoid()) for _ in range(5)
    ]
    for parameter in nn.ModuleList(members).parameters():
        nn.init.uniform_(parameter, -0.5, 0.5)
    rule = Backprop(0.5, 0.5)
    outlast.train(members, spheres(1024, rng), epochs=1, batch_size=1, rule=rule, seed=seed)
    x, y = map(torch.as_tensor, spheres(250, rng))
    healthy = (members[0](x).argmax(1) == y).double().mean().item()
    setting = {
        "members": members,
        "data": (x, y),
        "stream": spheres(8192, rng),
        "wear": Wear(fault, when=Poisson(1 / (5 * 350))),
        "horizon": 36_000 * PASS,
        "drop": healthy - 0.95,
    }
    paper = Strategy.named("paper", rule=rule, batch_size=1)
    return setting, ["single", "tmr", "vote", "cold-spares", "spare-cells", paper, "heal"]


WORKLOADS = {
    "dense": (dense, ["stuck"]),
    "consensus": (consensus, ["stuck"]),
    "crossbar": (crossbar, ["stuck"]),
    "cnn": (cnn, ["stuck"]),
    "spheres": (eight_spheres, ["dead"]),
}


def _writes_a_batch(life, name):
    numbers = outlast.inventory(life.model(name)).numbers.sum() * (1 + life[name].spares)
    return 64 * numbers * life[name].writes / max(life[name].times.mean(), 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--faults", nargs="+", choices=SHARES)
    parser.add_argument("--strategies", nargs="+")
    parser.add_argument("--runs", type=int, default=16)
    parser.add_argument("--seed", type=int, default=1000, help="The healer was tuned on seeds under 100.")
    parser.add_argument("--workers", type=int)
    parser.add_argument("--resume", metavar="FOLDER", help="Keep finished runs here, and carry on from them.")
    options = parser.parse_args()
    build, faults = WORKLOADS[options.workload]
    for fault in options.faults or faults:
        setting, strategies = build(fault, options.seed)
        own = {each.name: each for each in strategies if isinstance(each, Strategy)}
        start = time.perf_counter()
        life = outlast.lifetime(
            **setting,
            strategies=[own.get(each, each) for each in options.strategies or ()] or strategies,
            runs=options.runs,
            seed=options.seed,
            jobs=outlast.Jobs(options.workers, folder=options.resume),
        )
        table = life.overview()
        if "tmr" in life.strategies:
            table["× tmr"] = [f"{lives.ratio_to(life['tmr']):.1f}" for lives in life.strategies.values()]
        table["writes a batch"] = [f"{_writes_a_batch(life, name):,.0f}" for name in life.strategies]
        if options.workload == "spheres":
            times = life.summary()[["time", "time_low", "time_high"]] / PASS
            table["passes"] = ["{:,.0f} ({:,.0f} to {:,.0f})".format(*row) for row in times.to_numpy()]
        seconds = time.perf_counter() - start
        print(f"\n{options.workload}, {fault}: healthy {life.settings.reference:.1%}, {seconds:.0f} s")
        print(table.to_string(), flush=True)


if __name__ == "__main__":
    main()
