"""Damage a pretrained sentiment model, and heal it with no labels. It needs the `transformers` extra.

python examples/heal_pretrained.py [MODEL]
"""

import itertools
import random
import sys

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import outlast

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

# Stand-ins for a user's traffic. Agreement is measured on subjects and adjectives that healing never meets.
FRAMES = ["the {} was {}", "a {1} {0}", "I found the {} {}", "the {} is not {}", "such a {1} {0}!"]
SERVED = (
    "film plot cast hotel meal book album game phone trip lecture service",
    "great dull superb awful charming clumsy moving tedious clever bland warm cheap fresh slow fun messy",
)
UNSEEN = (
    "script concert flight camera garden ending",
    "brilliant boring lovely dreadful elegant noisy gripping pointless generous weak",
)


def sentences(subjects, adjectives):
    every = itertools.product(FRAMES, subjects.split(), adjectives.split())
    found = [frame.format(subject, adjective) for frame, subject, adjective in every]
    random.Random(0).shuffle(found)
    return found


def main(name=NAME, batches=90, fraction=0.005):
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForSequenceClassification.from_pretrained(name)
    served, unseen = (
        dict(tokenizer(sentences(*words), padding=True, return_tensors="pt")) for words in (SERVED, UNSEEN)
    )
    healer = outlast.Healer(model, served, task="classification", anchors=512)
    healthy = healer.answer(unseen).argmax(-1)

    def report(moment):
        agreement = (healer.answer(unseen).argmax(-1) == healthy).double().mean().item()
        health = healer.health()
        print(
            f"{moment:>18}: agrees on {agreement:6.1%} of {len(healthy)}; warning: {health.warning}",
            flush=True,
        )
        return agreement

    wear = outlast.Wear("stuck", when=outlast.Exactly(fraction=fraction), exclude="*embeddings*")
    with outlast.damage(model, wear.sample(model, seed=0)):
        agreements = [report("damaged")]
        for batch in range(1, batches + 1):
            rows = torch.arange(64 * batch, 64 * batch + 64) % len(served["input_ids"])
            healer({key: values[rows] for key, values in served.items()})
            if batch % 10 == 0:
                agreements.append(report(f"after {batch} batches"))
    return agreements


if __name__ == "__main__":
    main(*sys.argv[1:])
