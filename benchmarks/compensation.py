"""Pretrained models on chips with stuck cells and bits: python benchmarks/compensation.py DATA [--rows ...].

DATA holds imagenet/ (an image of each class, in order, cropped to 224), sst2-train.tsv, sst2-dev.tsv,
wikitext2-valid.txt and wikitext2-test.txt; and for resnet20, what published.py takes. It needs timm,
transformers and torchao. Times are CPU seconds on one thread. `retrain` and `healer` get the time that
`compensate` took, and may write any value into a cell.
"""

import argparse
import time
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import published
import torch
from PIL import Image
from safetensors.torch import load_file
from torch import nn

import outlast
from outlast import batches
from outlast.copying import copied
from outlast.crossbars.layers import showing
from outlast.crossbars.tiles import Tiles
from outlast.hardening.method import Context

DIGITAL = {"distilbert": ["*embeddings*"], "distilgpt2": ["*.wte", "*.wpe"]}
ROWS = [
    *("resnet18:cells:0.1", "resnet18:cells:0.2", "resnet18:int8:0.05", "resnet18:int8:0.1"),
    *("resnet18:float:0.01", "distilbert:cells:0.1", "distilbert:cells:0.2", "distilbert:int8:0.05"),
    *("distilgpt2:cells:0.05", "distilgpt2:int8:0.05"),
]
STEP = 16  # Rows in a step of training.


class Workload(NamedTuple):
    model: nn.Module
    task: outlast.Task
    calibration: object
    score: object


def top_1(x, y, batch, model):
    return 100 * float((torch.cat([model(part).argmax(1) for part in x.split(batch)]) == y).float().mean())


def resnet18(data, every):
    import timm

    model = timm.create_model("hf_hub:timm/resnet18.a1_in1k", pretrained=True)
    paths, settings = sorted((data / "imagenet").glob("*.jpg")), model.pretrained_cfg

    def images(paths):
        pixels = torch.from_numpy(np.stack([Image.open(path).convert("RGB") for path in paths])) / 255
        return ((pixels - torch.tensor(settings["mean"])) / torch.tensor(settings["std"])).permute(0, 3, 1, 2)

    x, y = images(paths[1 :: 2 * every]), torch.arange(len(paths))[1 :: 2 * every]
    return Workload(model.eval(), outlast.Classification(), images(paths[::4]), partial(top_1, x, y, 8))


def resnet20(data, every):
    model, cifar = published.ResNet20(), np.load(data / "cifar10.npz")
    model.load_state_dict(load_file(data / "resnet20" / "weights.safetensors"))
    x, y = (
        (torch.from_numpy(cifar["x"]) / 255 - published.MEAN) / published.DEVIATION,
        torch.from_numpy(cifar["y"]),
    )
    return Workload(
        model.eval(),
        outlast.Classification(),
        x[::8],
        partial(top_1, x[1 :: 2 * every], y[1 :: 2 * every], 50),
    )


def distilbert(data, every):
    import transformers

    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    encoded = partial(transformers.AutoTokenizer.from_pretrained(name), padding=True, return_tensors="pt")
    train, dev = (
        pd.read_table(data / f"sst2-{part}.tsv", header=None, quoting=3) for part in ("train", "dev")
    )
    dev = dev[::every].sort_values(0, key=lambda texts: texts.str.len())
    parts = [dev[start : start + 32] for start in range(0, len(dev), 32)]

    def accuracy(model):
        answers = [model(**encoded(list(part[0]))).logits.argmax(1) for part in parts]
        return 100 * np.mean(torch.cat(answers).numpy() == dev[1])

    return Workload(model.eval(), outlast.Classification(), dict(encoded(list(train[0][:512]))), accuracy)


def distilgpt2(data, every):
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", use_cache=False)
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")

    def pieces(part, count):
        tokens = tokenizer((data / f"wikitext2-{part}.txt").read_text(), verbose=False)["input_ids"]
        return torch.tensor(tokens[: 128 * count]).view(count, 128)

    test, task = pieces("test", 32)[::every], outlast.NextToken(metric="perplexity")

    def perplexity(model):
        return -outlast.evaluate(model, ({"input_ids": test}, test), task).value

    return Workload(model.eval(), outlast.NextToken(), {"input_ids": pieces("valid", 96)}, perplexity)


@lru_cache(1)
def workload(name, data, every):
    return {each.__name__: each for each in (resnet18, resnet20, distilbert, distilgpt2)}[name](data, every)


def in_int8(model):
    from torchao import quantization as ao

    model = copied(model)
    for name, layer in list(model.named_modules()):
        if type(layer).__name__ == "Conv1D":  # torchao takes only PyTorch's own layers.
            linear = nn.Linear(*layer.weight.shape)
            linear.weight.data, linear.bias = layer.weight.data.T.contiguous(), layer.bias
            model.set_submodule(name, linear.eval())
    config = ao.IntxWeightOnlyConfig(granularity=ao.PerAxis(0))
    ao.quantize_(
        model, config, lambda layer, name: isinstance(layer, nn.Conv2d | nn.Linear) and name != "lm_head"
    )
    return model


def on_chip(model, name, kind, fraction):
    """The model as the chip holds it, and the chip's wear."""
    when = outlast.Exactly(fraction=fraction)
    if kind == "cells":
        return outlast.Crossbar(levels=16).map(model), outlast.Wear("stuck", "cells", when)
    fault, model = ("stuckbit", in_int8(model)) if kind == "int8" else ("stuck", model)
    return model, outlast.Wear(fault, "links", when, exclude=DIGITAL.get(name, ()))


def unmended(model, context, seconds):
    pass


def nearest(model, context, seconds):
    """All that needs no inputs: the nearest value and, on a crossbar, the best routes, signs and gains."""
    with torch.no_grad():
        for holder in outlast.Compensate().holders(model, context).values():
            holder.write_nearest()


def compensate(model, context, seconds):
    outlast.Compensate().apply(model, context)


def retrain(model, context, seconds):
    """As many epochs as fit, and at least one, judging by the time of one step."""
    rows, start = batches.take(context.inputs, slice(STEP)), time.process_time()
    context.task.predict(model, rows).sum().backward()
    model.zero_grad()
    epoch = (time.process_time() - start) * batches.count(context.inputs) / STEP
    outlast.Retrain(epochs=max(round(seconds / epoch), 1), batch_size=STEP).apply(model, context)


def healer(model, context, seconds):
    """Its set-up is not counted."""
    healing = outlast.Healer(model, context.inputs, task=context.task)
    generator, end = torch.Generator().manual_seed(0), time.process_time() + seconds
    with outlast.damage(model, context.wear):
        while time.process_time() < end:
            rows = torch.randint(batches.count(context.inputs), (STEP,), generator=generator)
            healing(batches.take(context.inputs, rows))


METHODS = {each.__name__: each for each in (unmended, nearest, compensate, retrain, healer)}


def measure(row, options):
    name, kind, fraction = row.split(":")
    work = workload(name, options.data, options.every)
    if "healthy" in options.methods:
        with torch.no_grad():
            print(f"{name}, healthy: {work.score(work.model):.2f}", flush=True)
    held, wear = on_chip(work.model, name, kind, float(fraction))
    inputs = batches.take(work.calibration, slice(None, None, options.thin))
    # Codes do not learn.
    methods = [
        each
        for each in METHODS
        if each in options.methods and not (kind == "int8" and each in ("retrain", "healer"))
    ]
    for seed in options.chips:
        chip, budget = wear.sample(held, seed=seed), options.seconds
        for method in methods:
            model, start = copied(held), time.process_time()
            METHODS[method](model, Context(chip, 0, inputs, None, work.task), budget)
            seconds = time.process_time() - start
            budget = seconds if method == "compensate" else budget
            with torch.no_grad(), outlast.damage(model.eval(), chip), showing(model, Tiles.forward):
                score = work.score(model)
            print(f"{row}, chip {seed}, {method}: {score:.2f} after {seconds:.0f} s", flush=True)
            yield row, method, score, seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--rows", nargs="+", default=ROWS, help="Each is MODEL:MEMORY:SHARE STUCK.")
    parser.add_argument("--methods", nargs="+", choices=["healthy", *METHODS], default=["healthy", *METHODS])
    parser.add_argument("--chips", nargs="+", type=int, default=range(5), help="Their seeds.")
    parser.add_argument("--every", type=int, default=1, help="Score on one test row in so many.")
    parser.add_argument("--thin", type=int, default=1, help="Calibrate on one row in so many.")
    parser.add_argument("--seconds", type=float, default=60, help="For training, if compensate is not run.")
    options = parser.parse_args()
    torch.set_num_threads(1)
    results = [each for row in options.rows for each in measure(row, options)]
    table = pd.DataFrame(results, columns=["row", "method", "score", "seconds"])
    print(table.groupby(["row", "method"], sort=False).agg(["median", "min", "max"]).round(1).to_string())


if __name__ == "__main__":
    main()
