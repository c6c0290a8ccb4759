"""Deciding 99.9% survival, by counting and by simulating missions: python benchmarks/mission_speed.py."""

import math

import torch
import workloads
from campaigns import ONE_WORKER, timed

import outlast

SURVIVAL, RUNS = 0.999, 2

torch.set_num_threads(1)
model, (x, y) = workloads.cnn(), workloads.fashion("test")
data, upsets = (x[:1000], y[:1000]), outlast.Upsets(4e-7, {1: 0.9, 2: 0.09, 3: 0.01}, interleave=4)
shared = {"hours": 43_800, "every": 24, "strategies": ["secded+scrub"], "jobs": ONE_WORKER}
counting, result = timed(
    outlast.mission, model, data, upsets, require=outlast.Requirement(survival=SURVIVAL), **shared
)
print(f"{result}\nmission: {counting:.0f} s")
simulating, _ = timed(outlast.lifetime, model, data, upsets, stream=data[0], runs=RUNS, **shared)
needed = math.ceil(math.log(0.025) / math.log(SURVIVAL))  # With no failure among them.
total = simulating / RUNS * needed
print(f"lifetime: {needed:,} missions would take {total:,.0f} s, {total / counting:,.0f}× as long")
