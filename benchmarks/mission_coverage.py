"""How often `mission`'s intervals cover whole simulated missions: python benchmarks/mission_coverage.py."""

import argparse
import sys
from pathlib import Path

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from missions.flown import BURSTS, RATES, counted, flown

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--missions", type=int, default=400, help="To simulate, for the true figures.")
parser.add_argument("--trials", type=int, default=20)
parser.add_argument("--strategies", nargs="+", choices=RATES, default=RATES)
options = parser.parse_args()
torch.set_num_threads(1)
for strategy in options.strategies:
    for sizes in {1: 1}, BURSTS:
        trials = [counted(strategy, sizes, samples=256, seed=seed) for seed in range(options.trials)]
        upsets, first = trials[0]
        print(f"{strategy}, {upsets}", flush=True)
        for name, each in flown(first.model, strategy, upsets, options.missions).items():
            truth, error = each.mean(), 1.96 * each.std() / len(each) ** 0.5
            figures = [getattr(verdict, name) for _, verdict in trials]
            covered = sum(figure.low <= truth <= figure.high for figure in figures)
            mean = np.mean([figure.value for figure in figures])
            print(f"  {name}: flown {truth:.4g} ± {error:.2g}, counted {mean:.4g}, covered {covered} times")
