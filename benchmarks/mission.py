"""What `mission` saves in time, and what its budget buys: python benchmarks/mission.py --help.

The budget's pretrained models need timm and transformers.
"""

import argparse
import math
from pathlib import Path

import pandas as pd
import torch
import workloads
from campaigns import ONE_WORKER, timed
from torch import nn

import outlast

SIZES, SURVIVAL = {1: 0.9, 2: 0.09, 3: 0.01}, 0.999
FIVE_YEARS = {"hours": 43_800, "every": 24, "jobs": ONE_WORKER}


def speed(options):
    """Deciding 99.9% survival by counting, and by simulating missions until none has failed in enough."""
    model, (x, y) = workloads.member(), workloads.fashion("test", pooled=True)
    data, upsets = (x[:1000], y[:1000]), outlast.Upsets(4e-7, SIZES, interleave=4)
    settings, require = FIVE_YEARS | {"strategies": ["secded+scrub"]}, outlast.Requirement(survival=SURVIVAL)
    counting, result = timed(outlast.mission, model, data, upsets, require=require, **settings)
    print(f"{result}\nmission: {counting:.0f} s", flush=True)
    few, more = (
        timed(outlast.lifetime, model, data, upsets, stream=data[0], runs=runs, **settings)[0]
        for runs in (2, 2 + options.runs)
    )
    each, needed = (more - few) / options.runs, math.ceil(math.log(0.025) / math.log(SURVIVAL))
    print(f"lifetime: {each:.1f} s a mission, and {each * needed / counting:,.0f}× as long for {needed:,}")


def distilbert(sentences, count):
    import transformers

    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    texts = pd.read_csv(sentences, sep="\t", quoting=3, header=None)[0][:count]
    tokens = transformers.AutoTokenizer.from_pretrained(name)(list(texts), padding=True, return_tensors="pt")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name).eval()
    return model, {key: tokens[key] for key in ("input_ids", "attention_mask")}


def budget(options):
    """A tenth more storage, against none, under a daily reload."""
    import int8

    model, x = (int8.pretrained if options.data.is_dir() else distilbert)(options.data, options.rows)
    if options.int8:
        config = int8.ao.IntxWeightOnlyConfig(granularity=int8.ao.PerAxis(0))
        int8.ao.quantize_(
            model, config, lambda layer, _: isinstance(layer, nn.Conv2d | nn.Linear | nn.Embedding)
        )
    settings = FIVE_YEARS | {"strategies": "reload", "samples": options.samples}
    result = outlast.mission(
        model, x, outlast.Upsets(4e-7, SIZES), budget=outlast.Budget(storage=0.1), **settings
    )
    plain, chosen = (result[name].wrong_per_million for name in ("reload", "budget+reload"))
    print(f"{result}\nAt least {plain.low / chosen.high:,.0f} times fewer wrong answers.")


parser = argparse.ArgumentParser(description=__doc__)
commands = parser.add_subparsers(required=True)
(own := commands.add_parser("speed", help=speed.__doc__)).set_defaults(run=speed)
own.add_argument("--runs", type=int, default=2, help="Missions to time.")
(own := commands.add_parser("budget", help=budget.__doc__)).set_defaults(run=budget)
own.add_argument(
    "data", type=Path, help="A folder of photographs for ResNet-18, or SST-2's table for DistilBERT."
)
own.add_argument("--int8", action="store_true")
own.add_argument("--rows", type=int, default=128)
own.add_argument("--samples", type=int)
torch.set_num_threads(1)
(options := parser.parse_args()).run(options)
