"""How often `assess`'s 95% intervals cover a rate that the plain loop has counted over every pair.

python benchmarks/campaigns_coverage.py [SEEDS]
"""

import sys
from itertools import product

import numpy as np
import torch
from campaigns import ONE_WORKER, changed_by
from campaigns_peers import loop
from sklearn.datasets import load_digits
from torch import nn

import outlast


def trained(model, x, y):
    optimiser = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(150):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimiser.step()
    return model.eval()


def cases():
    """Each is a model, its inputs and the bits that can flip."""
    torch.manual_seed(0)
    x, y = (torch.tensor(part) for part in load_digits(return_X_y=True))
    x = x.float() / 16
    images = x.view(-1, 1, 8, 8)
    dense = nn.Sequential(nn.Linear(64, 12), nn.ReLU(), nn.Linear(12, 10))
    convolutional = nn.Sequential(
        nn.Conv2d(1, 6, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(54, 10)
    )
    smooth = nn.Sequential(nn.Linear(64, 16), nn.Tanh(), nn.Linear(16, 10))
    return {
        "MLP, all bits": (trained(dense, x, y), x[:500], range(32)),
        "CNN, all bits": (trained(convolutional, images, y), images[:500], range(32)),
        # Untrained, so that a few inputs are close calls, which any small fault in any layer may decide.
        "Rare and scattered: mantissa bits": (smooth.eval(), x, range(23)),
    }


if __name__ == "__main__":
    seeds = int(sys.argv[1]) if sys.argv[1:] else 200
    torch.set_num_threads(1)
    for name, (model, x, bits) in cases().items():
        sizes = {tensor: weight.numel() for tensor, weight in model.named_parameters() if weight.ndim > 1}
        faults = [(tensor, *place) for tensor, size in sizes.items() for place in product(range(size), bits)]
        truth = changed_by(loop, model, x, faults, len(x))[0].mean()
        print(f"{name}: {truth:.4%} of {len(faults) * len(x):,} pairs")
        for goal in ({"relative_margin": 0.1 if truth > 0.005 else 0.25}, {"budget": 2000}):
            fault = outlast.BitFlip(bits)
            results = [
                outlast.assess(model, x, fault, on="links", seed=k, jobs=ONE_WORKER, **goal)
                for k in range(seeds)
            ]
            values = np.array([result.sdc.value for result in results]) / truth - 1
            print(
                f"  {goal}: covered {np.mean([r.sdc.low <= truth <= r.sdc.high for r in results]):.1%}, "
                f"mean error {values.mean():+.1%} ± {1.96 * values.std() / seeds**0.5:.1%} of the rate, "
                f"{np.median([r.pairs for r in results]):,.0f} pairs, {sum(r.exact for r in results)} exact"
            )
