"""Each protection under bit errors, and its cost: python benchmarks/bit_errors.py {accuracy,cost}."""

import argparse
import copy
import time
import timeit

import numpy as np
import torch
import workloads
from torch import nn

import outlast
from outlast.hardening.description import storage_bytes
from outlast.hardening.method import Context
from outlast.hardening.methods import applied, as_methods
from outlast.hardening.scrubbing import advance
from outlast.stats.estimate import mean_of

RECIPES = ["plain", "secded", "secded+guard-weights", "secded+scrub", "guard-weights", "spare-bits"]
HORIZON = 10_000


def flips(rate):
    """This share of all stored bits flips: links, biases and check bits alike."""
    return outlast.Wear(outlast.BitFlip(), when=outlast.Exactly(fraction=rate))


def protected(model, recipe, x):
    context = Context(flips(0.01), HORIZON, x, None, outlast.Classification())
    return model if recipe == "plain" else applied(model, as_methods(recipe), context)


def accuracy(options):
    dtype = getattr(torch, options.dtype)
    plain, (x, y) = workloads.cnn().to(dtype), workloads.fashion("test")
    x, y = x[: options.rows].to(dtype), y[: options.rows]
    x = x.to(memory_format=torch.channels_last)

    def score(model):
        return 100 * outlast.evaluate(model, (x, y), outlast.Classification()).value

    def damaged_score(model, rate, run):
        model = copy.deepcopy(model)
        with outlast.damage(model, flips(rate).sample(model, HORIZON, [options.seed, run])) as damaged:
            advance(damaged, HORIZON)
            return score(model)

    print(
        f"The CNN in {options.dtype}: accuracy in % on {len(y):,} images; mean of {options.runs} runs (95%)"
    )
    for recipe in options.recipes:
        model = protected(plain, recipe, x)
        print(f"{recipe}: {storage_bytes(model):,} bytes, clean {score(model):.2f}")
        for rate in options.rates:
            scores = [damaged_score(model, rate, run) for run in range(options.runs)]
            print(f"    {rate:g}: {mean_of(scores):.2f}, worst {min(scores):.2f}", flush=True)


def fastest_pass(model, x, calls):
    with torch.no_grad():
        return min(timeit.repeat(lambda: model(x), timer=time.process_time, number=1, repeat=calls))


def cost(options):
    torch.manual_seed(options.seed)
    images = workloads.fashion("test")[0]
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(768, 12, 3072, batch_first=True), 6).eval()
    cases = [
        ("The CNN, 1 image", workloads.cnn(), images[:1], 300),
        ("The CNN, 64 images", workloads.cnn(), images[:64], 20),
        ("A transformer of 43M weights, 128 tokens", encoder, torch.randn(1, 128, 768), 3),
    ]
    print("CPU time of a forward pass over the plain model's: median (range) of 5 interleaved rounds")
    for title, plain, x, calls in cases:
        recipes = ["plain", "spare-bits", "secded", "guard-weights", "guard-activations"]
        models = {recipe: protected(plain, recipe, x) for recipe in recipes}
        for rate in (1e-6, 1e-3):
            coded = copy.deepcopy(models["spare-bits"])
            with outlast.damage(coded, flips(rate).sample(coded)):
                models[f"spare-bits with {rate:g} of its bits flipped"] = copy.deepcopy(coded)
        rounds = [[fastest_pass(model, x, calls) for model in models.values()] for _ in range(5)]
        times = np.array(rounds)
        print(f"{title}: {1000 * np.median(times[:, 0]):.2f} ms")
        for name, ratios in list(zip(models, (times / times[:, :1]).T, strict=True))[1:]:
            print(f"    {name}: {np.median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["accuracy", "cost"])
    parser.add_argument("--recipes", nargs="+", default=RECIPES)
    parser.add_argument("--rates", nargs="+", type=float, default=[1e-3, 1e-2, 3e-2])
    parser.add_argument("--dtype", choices=["float32", "float16", "bfloat16"], default="float32")
    parser.add_argument("--rows", type=int, default=10_000)
    parser.add_argument("--runs", type=int, default=16)
    parser.add_argument("--seed", type=int, default=77)
    options = parser.parse_args()
    torch.set_num_threads(1)
    {"accuracy": accuracy, "cost": cost}[options.what](options)
