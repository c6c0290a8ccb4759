"""`train(task=...)` takes the steps that a plain loop takes on the task's usual loss."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import outlast
from outlast import Backprop, InputError
from outlast.modules import seeded

with seeded(0):
    X, IMAGES, TEXT = torch.randn(48, 4), torch.randn(48, 2, 3, 3), torch.randint(7, (48, 5))
CLASSES, VALUES = X[:, :3].argmax(1), X[:, :2] * torch.tensor([3.0, 0.5])


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.kind, self.size = nn.Linear(4, 3), nn.Linear(4, 2)

    def forward(self, x):
        return {"kind": self.kind(x), "size": self.size(x)}


def unexplained(found, wanted):
    return ((found - wanted).square().mean(0) / wanted.var(0, correction=0)).mean()


def next_token_loss(logits, text):
    return F.cross_entropy(logits[:, :-1].transpose(1, 2), text[:, 1:])


def assert_as_in_a_loop(model, x, y, task, loss):
    twin = copy.deepcopy(model)
    outlast.train(model, (x, y), task=task, epochs=5, batch_size=len(x), rule=Backprop(0.1, loss=None))
    optimiser = torch.optim.SGD(twin.parameters(), 0.1)
    for _ in range(5):
        optimiser.zero_grad()
        loss(twin(x), y).backward()
        optimiser.step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


CASES = {
    "logits": (lambda: nn.Linear(4, 3), X, CLASSES, "classification", F.cross_entropy),
    "probabilities": (
        lambda: nn.Sequential(nn.Linear(4, 3), nn.Softmax(-1)),
        X,
        CLASSES,
        "classification",
        lambda found, wanted: F.nll_loss(found.log(), wanted),
    ),
    "labels": (lambda: nn.Linear(4, 4), X, X.gt(0).float(), "multilabel", F.binary_cross_entropy_with_logits),
    "values": (lambda: nn.Linear(4, 2), X, VALUES, "regression", unexplained),
    "maps": (lambda: nn.Conv2d(2, 2, 1), IMAGES, IMAGES.argmax(1), "segmentation", F.cross_entropy),
    "text": (lambda: nn.Embedding(7, 7), TEXT, TEXT, "next-token", next_token_loss),
    "heads": (
        TwoHeads,
        X,
        {"kind": CLASSES, "size": VALUES},
        {"kind": outlast.Classification(), "size": outlast.Regression()},
        lambda found, y: (
            (F.cross_entropy(found["kind"], y["kind"]) + unexplained(found["size"], y["size"])) / 2
        ),
    ),
}


@pytest.mark.parametrize("case", CASES)
@seeded(0)
def test_a_task_gives_its_usual_loss(case):
    build, *lesson = CASES[case]
    assert_as_in_a_loop(build(), *lesson)


@seeded(0)
def test_a_causal_model_declares_that_its_labels_are_shifted():
    transformers = pytest.importorskip("transformers")
    no_dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    config = transformers.GPT2Config(
        vocab_size=7, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0, **no_dropout
    )
    model = transformers.GPT2LMHeadModel(config)
    assert_as_in_a_loop(model, TEXT, TEXT, None, lambda output, text: next_token_loss(output.logits, text))


def test_a_second_head_is_not_ignored():
    with pytest.raises(InputError, match="several outputs: kind, size"):
        outlast.train(TwoHeads(), (X, CLASSES))


def test_a_task_and_a_rule_may_not_both_name_a_loss():
    with pytest.raises(InputError, match="Leave one out"):
        outlast.train(nn.Linear(4, 3), (X, CLASSES), task="classification", rule=outlast.Adam(loss="squared"))
