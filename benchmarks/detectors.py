"""What each detector catches, and costs: python benchmarks/detectors.py [--images FOLDER].

The model is the CNN or, given a folder of photographs, a pretrained ResNet-18, which needs timm.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import torch
import workloads
from PIL import Image
from scipy.stats import binomtest, quantile_test

import outlast
from outlast.campaigns.campaign import MEMORY, start
from outlast.campaigns.outcomes import CHANGED
from outlast.campaigns.population import Population
from outlast.campaigns.workload import Workload, campaign_arguments, transient_outputs
from outlast.faults.injections import Injections
from outlast.hardening.method import Context
from outlast.hardening.methods import applied
from outlast.tasks.choice import Request

DETECTORS = [
    outlast.Checksum(),
    outlast.CheckActivations(),
    outlast.CheckActivations(last=None),
    outlast.CheckProducts(),
]


def subject(images):
    """A model, the rows to calibrate on, and those held out."""
    if images is None:
        return workloads.cnn(), workloads.fashion("stream")[0][:2000], workloads.fashion("test")[0]
    import timm

    model = timm.create_model("hf_hub:timm/resnet18.a1_in1k", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    x = torch.stack([transform(Image.open(path).convert("RGB")) for path in sorted(images.glob("*.jpg"))])
    return model, x[::4], x[torch.arange(len(x)) % 4 > 0]


def harmful(model, x, on, pairs, rng):
    """Of so many uniform (bit flip, row) pairs, those that change the plain model's prediction."""
    inputs, _, task = campaign_arguments(model, x, None, Request.of("classification"))
    wear = outlast.Wear("bitflip", on)
    groups = transient_outputs(model, x, task, wear).layers if wear.is_transient else wear.groups(model)
    population, sites = Population(wear, groups), [(group.site, group.name) for group in groups]
    strata = rng.choice(len(population.sizes), pairs, p=population.sizes / population.count)
    faults, rows = Injections(population.draw(strata, rng)), rng.integers(len(x), size=pairs)
    workload, jobs = Workload.checked(model, inputs, None, task), outlast.Jobs(workers=1)
    with start(workload, sites, faults=pairs, pairs=pairs, memory=MEMORY, jobs=jobs) as campaign:
        changed = np.flatnonzero(campaign.paired(faults, rows, on)["flags"] & CHANGED)
    return [(faults.take(pair[None]), x[rows[pair], None]) for pair in changed]


@torch.no_grad()
def alarmed(model, x):
    with outlast.alarms(model) as alarms:
        model(x)
    return int(alarms.rows.sum())


def caught(model, fault, row):
    with outlast.damage(model, fault):
        return alarmed(model, row)


def share(count, among):
    low, high = binomtest(count, among).proportion_ci()
    return f"{count}/{among} = {count / among:.2%} ({low:.2%} to {high:.2%})"


@torch.no_grad()
def slowdown(plain, tough, x, rounds):
    """The median ratio of processor times, the `with` block included, and its 95% interval."""
    ratios = []
    for turn in range(rounds):
        seconds = {}
        for run in (plain, None) if turn % 2 else (None, plain):
            begun = time.process_time()
            run(x) if run else alarmed(tough, x)
            seconds[run] = time.process_time() - begun
        ratios.append(seconds[None] / seconds[plain])
    low, high = quantile_test(ratios).confidence_interval()
    return f"{np.median(ratios):.3f} ({low:.3f} to {high:.3f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=Path)
    parser.add_argument(
        "--pairs", type=int, nargs=2, default=[100_000] * 2, help="In memory; in activations."
    )
    parser.add_argument("--struck", type=int, default=1000, help="The held-out rows that meet faults.")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 64], help="The sizes to time.")
    parser.add_argument("--rounds", type=int, default=200, help="Of timing.")
    options = parser.parse_args()
    torch.set_num_threads(1)
    (model, seen, x), rng = subject(options.images), np.random.default_rng(1)
    struck = x[rng.choice(len(x), options.struck, replace=False)]
    places = zip(("memory", "activations"), options.pairs, strict=True)
    pairs = {on: harmful(model, struck, on, count, rng) for on, count in places}
    for method in DETECTORS:
        tough = applied(model, (method,), Context(None, 0, seen, None, outlast.Classification()))
        print(method.label())
        for on, own in pairs.items():
            print(f"  caught in {on}: {share(sum(caught(tough, *pair) for pair in own), len(own))}")
        print(f"  false alarms: {share(sum(alarmed(tough, rows) for rows in x.split(8)), len(x))}")
        for size in options.batches:
            print(f"  time, {size} at once: {slowdown(model, tough, x[:size], options.rounds)}", flush=True)


if __name__ == "__main__":
    main()
