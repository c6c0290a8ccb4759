"""A small model for each task, with its score, its changes and its loss written out plainly."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from sklearn import metrics
from torch import nn
from torch.nn import functional as F

import outlast

ROWS, POSITIONS = 160, 5
JOBS = outlast.Jobs(workers=1)
# The gate is one weight, so every run of this wear ends in the same state: that of `broken`.
GATE = outlast.Wear("dead", when=outlast.Exactly(1), match="gate")


class Net(nn.Module):
    """Two linear paths, one of them through a gate, whose sum `finish` turns into the output."""

    def __init__(self, width, finish=None, first=None):
        super().__init__()
        self.first, self.finish = first or nn.Identity(), finish or nn.Identity()
        self.main, self.side, self.gate = nn.Linear(6, width), nn.Linear(6, width), nn.Linear(1, 1, False)
        with torch.no_grad():
            self.main.weight.mul_(4)
            self.gate.weight.fill_(3)

    def forward(self, features, attention_mask=None):
        features = self.first(features)
        return self.finish(self.main(features) + self.gate(self.side(features)[..., None])[..., 0])


def broken(model):
    model = copy.deepcopy(model)
    nn.init.zeros_(model.gate.weight)
    return model


def called(model, x):
    return model(**x) if isinstance(x, dict) else model(x)


@dataclass
class Case:
    """`score`, `changed` and `loss` take what the model returns. `strict` is the task for single faults."""

    model: nn.Module
    x: Any
    y: Any
    task: Any
    name: str
    score: Callable
    changed: Callable
    loss: Callable
    strict: Any = None

    @torch.no_grad()
    def outputs(self, model):
        return called(model, self.x)

    def plain(self, model):
        return float(self.score(self.outputs(model)))


def noisy(outputs, size=0.3):
    return outputs.detach() + size * torch.randn_like(outputs)


def top_differs(healthy, faulty):
    return healthy.argmax(-1) != faulty.argmax(-1)


def moved(healthy, faulty, tolerance=1.5):
    return ((healthy - faulty).abs() > tolerance).flatten(1).any(1)


def logits(finish=None, log=lambda out: out):
    model, x = Net(4, finish), torch.randn(ROWS, 6)
    y = noisy(log(model(x))).argmax(1)
    return Case(
        *(model, x, y, outlast.Classification(), "accuracy"),
        score=lambda out: metrics.accuracy_score(y, out.argmax(1)),
        changed=top_differs,
        loss=lambda out: F.cross_entropy(log(out), y),
    )


def probabilities():
    return logits(nn.Softmax(-1), torch.log)


def one_score():
    model, x = Net(1, nn.Sequential(nn.Sigmoid(), nn.Flatten(0))), torch.randn(ROWS, 6)
    y = (noisy(model(x).logit()) > 0).long()
    return Case(
        *(model, x, y, outlast.Classification(), "accuracy"),
        score=lambda out: metrics.accuracy_score(y, out > 0.5),
        changed=lambda healthy, faulty: (healthy > 0.5) != (faulty > 0.5),
        loss=lambda out: F.binary_cross_entropy(out, y.float()),
    )


def rare_class():
    model, x = Net(2), torch.randn(ROWS, 6)
    with torch.no_grad():
        model.main.bias[1] -= model(x).diff().quantile(0.96)
    y = model(x).argmax(1)
    return Case(
        *(model, x, y, outlast.Classification(), "balanced accuracy"),
        score=lambda out: metrics.balanced_accuracy_score(y, out.argmax(1)),
        changed=top_differs,
        loss=lambda out: F.cross_entropy(out, y),
    )


def padded_positions():
    real = torch.arange(POSITIONS) < torch.randint(1, POSITIONS + 1, (ROWS, 1))
    model, x = Net(4), {"features": torch.randn(ROWS, POSITIONS, 6), "attention_mask": real.long()}
    y = noisy(model(**x)).argmax(-1).where(real, 0)
    return Case(
        *(model, x, y, outlast.Classification(), "accuracy"),
        score=lambda out: metrics.accuracy_score(y[real], out[real].argmax(1)),
        changed=lambda healthy, faulty: (top_differs(healthy, faulty) & real).any(1),
        loss=lambda out: F.cross_entropy(out[real], y[real]),
    )


def multilabel():
    model, x = Net(3), torch.randn(ROWS, 6)
    y = (noisy(model(x)) > 0).float()
    return Case(
        *(model, x, y, outlast.MultiLabel(), "accuracy"),
        score=lambda out: 1 - metrics.hamming_loss(y, out > 0),
        changed=lambda healthy, faulty: ((healthy > 0) != (faulty > 0)).any(1),
        loss=lambda out: F.binary_cross_entropy_with_logits(out, y),
    )


def mixed_units(units="each", average="uniform_average"):
    scale = torch.tensor([0.01, 1.0, 1000.0])
    model, x = Net(3, lambda out: out * scale), torch.randn(ROWS, 6)
    y = noisy(model(x), 0.3 * scale)
    return Case(
        *(model, x, y, outlast.Regression(units=units), "R²"),
        score=lambda out: metrics.r2_score(y, out, multioutput=average),
        changed=lambda healthy, faulty: moved(healthy, faulty, 900),
        loss=lambda out: ((out - y).square() / (y.var(0) if units == "each" else 1)).mean(),
        strict=outlast.Regression(tolerance=900),
    )


def shared_units():
    return mixed_units("shared", "variance_weighted")


def tolerance():
    model, x = Net(2), torch.randn(ROWS, 6)
    y = noisy(model(x))
    return Case(
        *(model, x, y, outlast.Regression(tolerance=1.5), "accuracy"),
        score=lambda out: 1 - moved(y, out).float().mean(),
        changed=moved,
        loss=lambda out: ((out - y).square() / y.var(0)).mean(),
    )


def segmentation():
    # As many classes as pixels on a side: only the task says which axis is which.
    model, x = Net(3, lambda out: out.movedim(-1, 1)), torch.randn(ROWS, 3, 3, 6)
    y = noisy(model(x)).argmax(1)
    return Case(
        *(model, x, y, outlast.Segmentation(), "accuracy"),
        score=lambda out: metrics.accuracy_score(y.flatten(), out.argmax(1).flatten()),
        changed=lambda healthy, faulty: (healthy.argmax(1) != faulty.argmax(1)).flatten(1).any(1),
        loss=lambda out: F.cross_entropy(out, y),
    )


def next_token():
    model, tokens = Net(30, first=nn.Embedding(30, 6)), [torch.randint(30, (ROWS,))]
    for _ in range(POSITIONS - 1):
        tokens.append(noisy(model(tokens[-1]), 0.1).argmax(1))
    real = torch.arange(POSITIONS) < torch.randint(2, POSITIONS + 1, (ROWS, 1))
    real[::2] = real[::2].flip(1)  # Half are padded on the left.
    text, pairs = torch.stack(tokens, 1).where(real, 0), real[:, :-1] & real[:, 1:]
    return Case(
        *(model, {"features": text, "attention_mask": real.long()}, text, outlast.NextToken(), "accuracy"),
        score=lambda out: metrics.accuracy_score(text[:, 1:][pairs], out[:, :-1][pairs].argmax(1)),
        changed=lambda healthy, faulty: (top_differs(healthy, faulty) & real).any(1),
        loss=lambda out: F.cross_entropy(out[:, :-1][pairs], text[:, 1:][pairs]),
    )


def heads_in_a_dict(form=lambda kind, size: {"kind": kind, "size": size}, kind="kind", size="size"):
    model, x = Net(6, lambda out: form(out[:, :4], out[:, 4:])), torch.randn(ROWS, 6)
    kinds, sizes = noisy(model(x)[kind]).argmax(1), noisy(model(x)[size])
    return Case(
        *(model, x, form(kinds, sizes), form(outlast.Classification(), outlast.Regression())),
        name="mean of accuracy and R²",
        score=lambda out: (
            (metrics.accuracy_score(kinds, out[kind].argmax(1)) + metrics.r2_score(sizes, out[size])) / 2
        ),
        changed=lambda a, b: top_differs(a[kind], b[kind]) | moved(a[size], b[size]),
        loss=lambda out: (
            F.cross_entropy(out[kind], kinds) + ((out[size] - sizes).square() / sizes.var(0, False)).mean()
        ),
        strict=form(outlast.Classification(), outlast.Regression(tolerance=1.5)),
    )


def heads_in_a_tuple():
    return heads_in_a_dict(lambda *heads: heads, 0, 1)


class Peaks(outlast.Task):
    """The model returns a list, with the heights of however many peaks it finds in each row."""

    def read(self, output, inputs):
        return torch.stack([F.pad(row, (0, 4 - len(row))) for row in output])

    def changed(self, healthy, faulty):
        return (healthy - faulty).abs().amax(1) > 1.5

    def divergence(self, outputs, healthy):
        return (outputs - healthy).square().mean(1)

    loss = divergence


def own_task():
    model, x = (
        Net(4, lambda out: [row[row > 0].sort(descending=True).values for row in out]),
        torch.randn(ROWS, 6),
    )

    def table(rows):
        return nn.utils.rnn.pad_sequence([*rows, torch.zeros(4)], batch_first=True)[:-1]

    y = noisy(table(model(x)))
    return Case(
        *(model, x, y, Peaks(), "accuracy"),
        score=lambda out: 1 - moved(y, table(out)).float().mean(),
        changed=lambda healthy, faulty: moved(table(healthy), table(faulty)),
        loss=lambda out: F.mse_loss(table(out), y),
    )


CASES = [
    *(logits, probabilities, one_score, rare_class, padded_positions, multilabel),
    *(mixed_units, shared_units, tolerance, segmentation, next_token),
    *(heads_in_a_dict, heads_in_a_tuple, own_task),
]


@cache
def made(maker):
    """The same case each time. Tests copy its model before they change it."""
    with torch.random.fork_rng([]):
        torch.manual_seed(1)
        return maker()
