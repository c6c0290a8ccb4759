"""Campaigns against the plain loop and its peers, on the same faults and inputs.

    python benchmarks/campaigns.py replay cnn resnet-50 distilbert distilgpt2 vit
    python benchmarks/campaigns.py interval
    python benchmarks/campaigns.py tiny

Everything runs on one thread of one process, and times are its processor time, set-up included. The loop and
its peers cost the same for every fault, so they are timed on the first --sample faults and scaled up. Their
outcomes are compared on those, on every flip of the top exponent bit, and on every fault found harmful.
Peers run if they are installed: `pip install --no-deps pytorchfi mrfi`, and on Python 3.14 faultforge.
"""

import argparse
import subprocess
import sys
import time
from pydoc_data.topics import topics

import numpy as np
import torch
import workloads
from campaigns_peers import loop, peers

import outlast
from outlast import batches
from outlast.heads import heads_of
from outlast.modules import forward

ONE_WORKER = outlast.Jobs(workers=1)
# The hub's name, the kind of model, the number of inputs and the number of faults.
PRETRAINED = {
    "resnet-50": ("microsoft/resnet-50", "ImageClassification", 4, 400),
    "vit": ("google/vit-base-patch16-224", "ImageClassification", 2, 200),
    "distilbert": (
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "SequenceClassification",
        8,
        400,
    ),
    "distilgpt2": ("distilbert/distilgpt2", "CausalLM", 4, 400),
}


def workload(name):
    """A model, its inputs and a number of faults. Texts are 32 tokens of Python's manual."""
    images = workloads.fashion("test")[0]
    if name == "cnn":
        return workloads.cnn(), images[:256], 1000
    import transformers

    source, kind, rows, faults = PRETRAINED[name]
    model = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(source).eval()
    if kind == "ImageClassification":
        enlarged = torch.nn.functional.interpolate(images[:rows], 224, mode="bilinear")
        return model, (enlarged.repeat(1, 3, 1, 1) - 0.45) / 0.225, faults
    words = " ".join(topics["execmodel"].split()[: 32 * rows])
    ids = torch.tensor(transformers.AutoTokenizer.from_pretrained(source)(words)["input_ids"][: 32 * rows])
    return model, {"input_ids": ids.view(rows, 32), "attention_mask": torch.ones(rows, 32).long()}, faults


def clock():
    if not torch.cuda.is_initialized():
        return time.process_time()
    torch.cuda.synchronize()
    return time.perf_counter()


def timed(function, *args, **kwargs):
    started = clock()
    result = function(*args, **kwargs)
    return clock() - started, result


def flips(model, count, seed, on="links"):
    return outlast.Wear("bitflip", on, outlast.Exactly(count)).sample(model, seed=seed)


def listed(schedule):
    return list(schedule.to_frame()[["tensor", "index", "bit"]].itertuples(index=False, name=None))


@torch.no_grad()
def outputs(model, x, batch):
    parts = [batches.take(x, slice(start, start + batch)) for start in range(0, batches.count(x), batch)]
    parts = [heads_of(forward(model, part)).popitem()[1] for part in parts]
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def best_batch(model, x):
    """The batch size at which the loop is fastest."""
    rows = batches.count(x)
    sizes = [rows, *(size for size in (32, 64, 128, 1024) if size < rows)]
    return (
        min(sizes, key=lambda size: min(timed(outputs, model, x, size)[0] for _ in range(2)))
        if sizes[1:]
        else rows
    )


def changed_by(inject, model, x, faults, batch):
    """The outcomes, and the seconds that each fault took."""
    healthy, rows, starts = outputs(model, x, batch).argmax(-1), [], []
    for faulty in inject(model, faults):
        starts.append(clock())
        scores = outputs(faulty, x, batch)
        wrong = (scores.argmax(-1) != healthy) | ~(scores.amax(-1).isfinite() & scores.amin(-1).isfinite())
        rows.append(wrong.reshape(len(wrong), -1).any(1))
    return torch.stack(rows).cpu().numpy(), np.diff([*starts, clock()])


def compare(name, model, x, count, sample, seed, others=(), on="links"):
    """Print a row for the loop and for each of the `others`, each a name and an injector."""
    schedule, batch = flips(model, count, seed, on), best_batch(model, x)
    seconds, result = timed(outlast.replay, model, x, schedule, jobs=ONE_WORKER)
    print(f"{name}: {count:,} faults, {batches.count(x):,} inputs. Outlast {seconds:.2f} s ({result.route})")
    suspect = result.changed.any(1) | (schedule.failures["bit"] == 30)
    for tool, inject in [("loop", loop), *others]:
        chosen = np.union1d(
            np.arange(min(sample, count)), np.flatnonzero(suspect)[: None if tool == "loop" else 3]
        )
        changed, each = changed_by(inject, model, x, listed(schedule[chosen]), batch)
        theirs, differing = each[:sample].mean() * count, (changed != result.changed[chosen]).sum()
        print(
            f"  {tool:<11}{theirs:8.1f} s  {theirs / seconds:5.1f}×   outcomes differ in "
            f"{differing} of {changed.size:,} pairs ({changed.sum():,} changed)"
        )


def replay(names, sample, seed, device, scale):
    for name in names:
        model, x, count = workload(name)
        model, x, count = model.to(device), batches.each(lambda each: each.to(device), x), count * scale
        present, left_out = peers(x)
        compare(name, model, x, count, sample or (100 if name == "cnn" else 8), seed, present.items())
        for tool, reason in left_out.items():
            print(f"  {tool:<11}not run: {reason}")


def interval(seed):
    """Time to a 95% interval of ±10%. The baselines are timed on a sample, and scaled by their variance."""
    model, images = workloads.cnn(), workloads.fashion("test")[0]
    # Replay gives the loop's outcomes, so it can supply the variances that the loop would meet.
    shares = outlast.replay(model, images[:256], flips(model, 10_000, seed), jobs=ONE_WORKER).changed.mean(1)
    rate, faults = shares.mean(), listed(flips(model, 2000, seed))
    per_variance = (1.96 / (0.1 * rate)) ** 2
    each = changed_by(loop, model, images[:256], faults[:50], best_batch(model, images[:256]))[1].mean()
    baselines = {
        "256 images for each fault": (per_variance * shares.var(), each),
        "one image for each fault": (
            per_variance * rate * (1 - rate),
            changed_by(loop, model, images[:1], faults, 1)[1].mean(),
        ),
    }
    for name, (count, seconds) in baselines.items():
        print(f"The loop with {name}: {count:,.0f} faults, {count * seconds:,.1f} s")
    for rows in (256, 1000, 10_000):
        runs = [
            timed(outlast.assess, model, images[:rows], on="links", seed=seed + k, jobs=ONE_WORKER)
            for k in range(5)
        ]
        times = np.array([seconds for seconds, _ in runs])
        pairs = np.median([result.pairs for _, result in runs])
        ratios = ", ".join(f"{count * each / np.median(times):,.0f}×" for count, each in baselines.values())
        print(
            f"assess on {rows:,} images: {np.median(times):.2f} s ({times.min():.2f} to {times.max():.2f}), "
            f"{pairs:,.0f} pairs, {ratios}; SDC {runs[0][1].sdc:.3%}"
        )


TINY = """
import time, torch, workloads, outlast
model, x = workloads.cnn(), workloads.fashion("test")[0][:1]
clocks = time.perf_counter(), time.process_time()
outlast.replay(model, x, outlast.Wear("bitflip", when=outlast.Exactly(10)).sample(model))
print(f"{time.perf_counter() - clocks[0]:.2f} s by the clock, {time.process_time() - clocks[1]:.2f} s of CPU")
"""


def tiny():
    """One input and ten faults in a fresh process, with every import but PyTorch's."""
    for _ in range(3):
        subprocess.run([sys.executable, "-c", TINY], cwd=sys.path[0], check=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("what", choices=["replay", "interval", "tiny"])
    parser.add_argument("models", nargs="*", default=["cnn"])
    parser.add_argument("--sample", type=int)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu", help="On a GPU, times are by the clock.")
    parser.add_argument("--scale", type=int, default=1, help="So many times the usual number of faults.")
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.backends.cudnn.conv.fp32_precision = "ieee"  # As in a campaign.
    if options.what == "replay":
        replay(options.models, options.sample, options.seed, options.device, options.scale)
    elif options.what == "interval":
        interval(options.seed)
    else:
        tiny()
