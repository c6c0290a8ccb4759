"""A published campaign of bit flips in a CIFAR-10 ResNet-20, beside Outlast's figures for it.

python benchmarks/published.py --data FOLDER

docs/from-pytorchfi.md says what the folder holds, and where to get it.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from safetensors.torch import load_file
from scipy import stats
from torch import nn
from torch.nn import functional as F

import outlast
from outlast.stats.estimate import Estimate, mean_of

MEAN, DEVIATION = torch.tensor([[0.4914, 0.4822, 0.4465], [0.2023, 0.1994, 0.2010]])[..., None, None]
WORST_BIT = 30


class Residual(nn.Module):
    """He et al.'s block. Where it widens, its shortcut subsamples and pads the channels with zeros."""

    def __init__(self, before, after):
        super().__init__()
        self.stride, self.padding = after // before, (after - before) // 2
        self.conv1, self.bn1 = nn.Conv2d(before, after, 3, self.stride, 1, bias=False), nn.BatchNorm2d(after)
        self.conv2, self.bn2 = nn.Conv2d(after, after, 3, 1, 1, bias=False), nn.BatchNorm2d(after)

    def forward(self, x):
        change = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
        if self.padding:
            x = F.pad(x[:, :, :: self.stride, :: self.stride], (0, 0, 0, 0, self.padding, self.padding))
        return (x + change).relu()


class ResNet20(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 16, 3, 1, 1, bias=False), nn.BatchNorm2d(16)
        self.layer1, self.layer2, self.layer3 = (
            nn.Sequential(Residual(before, width), Residual(width, width), Residual(width, width))
            for before, width in ((16, 16), (16, 32), (32, 64))
        )
        self.linear = nn.Linear(64, 10)

    def forward(self, x):
        x = self.layer3(self.layer2(self.layer1(self.bn1(self.conv1(x)).relu())))
        return self.linear(x.mean((2, 3)))


def percent(rate):
    return f"{Estimate(100 * rate.value, 100 * rate.low, 100 * rate.high):#.3g}"


def main(options):
    model, jobs = ResNet20().eval(), outlast.Jobs(options.workers)
    model.load_state_dict(load_file(options.data / "resnet20" / "weights.safetensors"))
    images = torch.from_numpy(np.load(options.data / "cifar10.npz")["x"][: options.images])
    x = (images / 255 - MEAN) / DEVIATION
    listed = pd.read_csv(options.data / "resnet20" / "faults.csv")
    schedule, theirs = outlast.Schedule.from_frame(listed), listed["critical"] / listed["n_injections"]

    # Each fault meets a few images, and other faults other images, so that the choice of them evens out.
    hands = len(x) // options.each
    ours = pd.Series(0.0, listed.index)
    for hand in range(hands):
        faults = np.arange(hand, len(listed), hands)
        ours[faults] = outlast.replay(model, x[hand::hands], schedule[faults], jobs=jobs).changed.mean(1)
    is_worst = (listed["Bit"] == WORST_BIT).to_numpy()
    closely = outlast.replay(model, x[: options.closely], schedule[is_worst], jobs=jobs).changed.mean(1)
    sampled = outlast.assess(model, x, on="links", jobs=jobs)

    rows = {
        f"the {len(listed):,} listed flips": (mean_of(theirs), mean_of(ours)),
        f"the {is_worst.sum():,} in bit {WORST_BIT}": (mean_of(theirs[is_worst]), mean_of(closely)),
        "those in other bits": (mean_of(theirs[~is_worst]), mean_of(ours[~is_worst])),
        f"any flip, by assess on {sampled.pairs:,} pairs": (mean_of(theirs), sampled.sdc),
    }
    print(f"Changed predictions in % of (fault, image) pairs, with 95% intervals; {len(x):,} images")
    print(pd.DataFrame.from_dict(rows, "index", columns=["published", "Outlast"]).map(percent).to_string())
    found = stats.pearsonr(theirs[is_worst], closely)
    correlation = Estimate(found.statistic, *found.confidence_interval())
    print(f"Correlation in bit {WORST_BIT}, fault by fault: {correlation:.4f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds resnet20/ and cifar10.npz")
    parser.add_argument("--images", type=int, default=2000, help="how many to use")
    parser.add_argument("--each", type=int, default=8, help="images for each listed flip")
    parser.add_argument("--closely", type=int, default=128, help=f"images for each flip in bit {WORST_BIT}")
    parser.add_argument("--workers", type=int, help="by default one for each core")
    main(parser.parse_args())
