"""The user's metric gives the figure that it gives when called by hand, and decides every call."""

import math

import numpy as np
import pytest
import torch
import torchmetrics
from sklearn import metrics
from tasks import task_cases as cases
from tasks.task_cases import GATE, JOBS, broken, made
from torch import nn
from torch.nn import functional as F
from torchmetrics.segmentation import MeanIoU
from torchmetrics.text import Perplexity

import outlast


def scored(outputs, targets, task):
    return outlast.evaluate(nn.Identity(), (outputs, targets), task).value


def about(value):
    return pytest.approx(np.asarray(value), abs=1e-5)


def answers(maker):
    """The outputs of a model that is often wrong, and the labels."""
    case = made(maker)
    return case.outputs(broken(case.model)), case.y


def test_a_function_gets_the_outputs_and_targets_as_they_are():
    def top_two(outputs, targets):
        return metrics.top_k_accuracy_score(targets, outputs, k=2)

    out, y = answers(cases.logits)
    score = outlast.evaluate(nn.Identity(), (out, y), outlast.Classification(metric=top_two))
    assert (score.value, score.metric) == (about(top_two(out, y)), "top_two")


@pytest.mark.parametrize("named", [True, False])
def test_auroc_and_f1_of_several_classes(named):
    out, y = answers(cases.logits)
    auroc = "auroc" if named else torchmetrics.AUROC("multiclass", num_classes=4)
    f1 = "f1" if named else torchmetrics.F1Score("multiclass", num_classes=4, average="macro")
    expected = metrics.roc_auc_score(y, out.softmax(1), multi_class="ovr")
    assert scored(out, y, outlast.Classification(metric=auroc)) == about(expected)
    expected = metrics.f1_score(y, out.argmax(1), average="macro")
    assert scored(out, y, outlast.Classification(metric=f1)) == about(expected)


@pytest.mark.parametrize("named", [True, False])
@pytest.mark.parametrize("form", ["logit", "column", "probability", "two logits"])
def test_auroc_and_f1_of_yes_or_no(named, form):
    chances, y = answers(cases.one_score)
    logits = chances.logit()
    out = {
        "logit": logits,
        "column": logits[:, None],
        "probability": chances,
        "two logits": torch.stack([-logits, logits], 1),
    }[form]

    def by(metric):
        return scored(out, y, outlast.Classification(metric=metric, probabilities=form == "probability"))

    assert by("auroc" if named else torchmetrics.AUROC("binary")) == about(metrics.roc_auc_score(y, logits))
    assert by("f1" if named else torchmetrics.F1Score("binary")) == about(metrics.f1_score(y, logits > 0))
    assert by(torchmetrics.Accuracy("multiclass", num_classes=2)) == about(
        metrics.accuracy_score(y, logits > 0)
    )


def test_named_auroc_ranks_confident_answers():
    out = torch.tensor([[0.0, 20.0], [0.0, 25.0], [0.0, 30.0], [0.0, 35.0]])
    assert scored(out, [0, 0, 1, 1], outlast.Classification(metric="auroc")) == 1


def test_f1_of_several_labels():
    out, y = answers(cases.multilabel)
    f1 = torchmetrics.F1Score("multilabel", num_labels=3, average="macro")
    assert scored(out, y, outlast.MultiLabel(metric=f1)) == about(
        metrics.f1_score(y, out > 0, average="macro")
    )
    assert scored(out, y, outlast.MultiLabel(metric="f1")) == about(
        metrics.f1_score(y, out > 0, average="micro")
    )


@pytest.mark.parametrize("layout", ["index", "one-hot", "mixed"])
def test_mean_iou_in_each_format(layout):
    out, y = answers(cases.segmentation)
    expected = MeanIoU(3, input_format="index")(out.argmax(1), y)
    assert scored(out, y, outlast.Segmentation(metric=MeanIoU(3, input_format=layout))) == about(expected)


def test_mean_iou_leaves_out_ignored_pixels():
    out, y = answers(cases.segmentation)
    expected = MeanIoU(3, input_format="index")(out.argmax(1)[:, 1:], y[:, 1:])
    task = outlast.Segmentation(metric=MeanIoU(3, input_format="index"), ignore_index=255)
    assert scored(out, y.index_fill(1, torch.tensor(0), 255), task) == about(expected)


@pytest.mark.parametrize(
    "metric",
    [
        "miou",
        torchmetrics.JaccardIndex("multiclass", num_classes=3),
        torchmetrics.JaccardIndex("multiclass", num_classes=3, ignore_index=255),
        lambda out, y: metrics.jaccard_score(y[y != 255], out.argmax(1)[y != 255], average="macro"),
    ],
)
def test_pooled_iou_leaves_out_ignored_pixels(metric):
    out, y = answers(cases.segmentation)
    expected = metrics.jaccard_score(y[:, 1:].flatten(), out.argmax(1)[:, 1:].flatten(), average="macro")
    task = outlast.Segmentation(metric=metric, ignore_index=255)
    assert scored(out, y.index_fill(1, torch.tensor(0), 255), task) == about(expected)


@pytest.mark.parametrize("ignore_index", [None, -100, -1])
def test_perplexity_is_negated_and_leaves_out_padding(ignore_index):
    case = made(cases.next_token)
    task = outlast.NextToken(metric=Perplexity(ignore_index))
    score = outlast.evaluate(case.model, (case.x, case.y), task)
    assert score.value == pytest.approx(-math.exp(case.loss(case.outputs(case.model))), rel=1e-5)
    assert score.metric == "negative Perplexity"


def test_a_loss_is_negated_and_keeps_its_own_state():
    out, y = answers(cases.tolerance)
    loss = torchmetrics.MeanSquaredError()
    loss.update(torch.zeros(1), torch.full((1,), 3.0))
    assert scored(out[:, :1], y[:, 0], outlast.Regression(metric=loss)) == about(
        -F.mse_loss(out[:, 0], y[:, 0])
    )
    assert loss.compute() == 9


def test_each_head_may_have_a_metric_or_all_may_share_one():
    case = made(cases.heads_in_a_dict)
    out, data = case.outputs(case.model), (case.x, case.y)
    f1 = metrics.f1_score(case.y["kind"], out["kind"].argmax(1), average="macro")
    task = {"kind": outlast.Classification(metric="f1"), "size": outlast.Regression()}
    expected = (f1 + metrics.r2_score(case.y["size"], out["size"])) / 2
    assert outlast.evaluate(case.model, data, task).value == about(expected)

    def found(outputs, targets):
        is_near = (outputs["size"] - targets["size"]).abs().amax(1) < 0.5
        return (is_near & (outputs["kind"].argmax(1) == targets["kind"])).float().mean()

    task = outlast.Heads(case.task, metric=found)
    assert outlast.evaluate(case.model, data, task).value == about(found(out, case.y))


class Spoilt(nn.Module):
    """NaN for the first few rows of a batch."""

    def __init__(self, rows):
        super().__init__()
        self.rows = rows

    def forward(self, x):
        return x.index_fill(0, torch.arange(len(x))[: self.rows], torch.nan)


def test_nan_is_never_a_class():
    out, y = answers(cases.logits)
    right = (out.argmax(1) == y)[40:].sum()
    assert outlast.evaluate(Spoilt(40), (out, y)).value == about(right / len(y))
    task = outlast.Classification(metric="auroc")
    rest = metrics.roc_auc_score(y[40:], out[40:].softmax(1), multi_class="ovr")
    assert outlast.evaluate(Spoilt(40), (out, y), task).value == about(0.75 * rest)
    assert outlast.evaluate(Spoilt(len(y)), (out, y), task).value == -math.inf


def test_nan_ruins_r2():
    assert outlast.evaluate(Spoilt(1), answers(cases.tolerance)).value == -1


@pytest.mark.parametrize("metric", [torchmetrics.MeanSquaredError(), lambda out, _: -out.abs().mean()])
def test_a_model_that_gives_nan_has_failed_however_small_the_metrics_units(metric):
    class Quotient(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate = nn.Linear(1, 1, bias=False)

        def forward(self, x):
            return x * self.gate(x) / self.gate(x)

    x = torch.linspace(0.001, 0.01, 50)[:, None]
    task = outlast.Regression(metric=metric)
    found = outlast.sweep(Quotient(), x, "dead", rates=[1], runs=2, labels=x, task=task, jobs=JOBS)
    assert found.highest_rate(found.healthy - 0.05).value == 0


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        (lambda out, y: out.mean(0), "one number"),
        (lambda out, y: out.missing, "fails on these outputs"),
        (lambda out, y: math.nan, "not a finite number"),
        (torchmetrics.MeanSquaredError, "A metric is a function"),
        ("accuracy", "auroc"),
    ],
)
def test_a_metric_that_cannot_serve_is_refused(metric, message):
    case = made(cases.logits)
    with pytest.raises(outlast.InputError, match=message):
        outlast.sweep(
            case.model, case.x, labels=case.y, task=outlast.Classification(metric=metric), jobs=JOBS
        )


def alarm(outputs, targets):
    signals, is_anomaly = targets
    return metrics.roc_auc_score(is_anomaly, (outputs - signals).square().sum(1))


def autoencoder():
    """Without its gate it copies anomalies too. Its R² gets better, and its alarm goes silent."""
    model, is_anomaly = cases.Net(6), torch.arange(cases.ROWS) % 4 == 0
    x = torch.randn(cases.ROWS, 6)
    x[:, 5] = is_anomaly * 1.0
    state = {
        "main.weight": torch.eye(6),
        "side.weight": -torch.eye(6) * torch.eye(6)[5],
        "gate.weight": torch.ones(1, 1),
    }
    model.load_state_dict(state | {"main.bias": torch.zeros(6), "side.bias": torch.zeros(6)})
    targets = x, is_anomaly
    return model, x, targets, outlast.Regression(metric=alarm), lambda out: alarm(out, targets), x


def segmenter():
    """Without its gate it misses a small class, which costs few pixels and much IoU."""
    x = torch.zeros(cases.ROWS, 6, 6, 6)
    x[..., 0] = torch.randn(cases.ROWS, 6, 6).sign()
    x[:, 0, 0, 1] = 1
    model, y = cases.Net(3, lambda out: out.movedim(-1, 1)), (x[..., 0] < 0).long().where(x[..., 1] == 0, 2)
    for each in model.parameters():
        nn.init.zeros_(each)
    model.main.weight.data[:2, 0] = torch.tensor([1.0, -1.0])
    model.side.weight.data[2, 1], model.gate.weight.data[0, 0] = 2, 2
    iou = torchmetrics.JaccardIndex("multiclass", num_classes=3)

    def plain(out):
        return metrics.jaccard_score(y.flatten(), out.argmax(1).flatten(), average="macro")

    return model, x, y, outlast.Segmentation(metric=iou), plain, y


@pytest.mark.parametrize("maker", [autoencoder, segmenter])
def test_the_users_metric_decides(maker):
    model, x, y, task, plain, own_targets = made(maker)
    with torch.no_grad():
        healthy, damaged = plain(model(x)), plain(broken(model)(x))
    assert damaged < healthy - 0.3

    def swept(labels, task):
        return outlast.sweep(
            model, x, "dead", rates=[1], runs=2, match="gate", labels=labels, task=task, jobs=JOBS
        )

    def lives(labels, task):
        return outlast.lifetime(
            model,
            (x, labels),
            GATE,
            task=task,
            strategies=["single"],
            stream=x,
            horizon=99,
            runs=2,
            jobs=JOBS,
        )["single"]

    assert swept(y, task).scores == about([[damaged]] * 2)
    assert swept(y, task).highest_rate(healthy - 0.05).value == 0
    assert not lives(y, task).censored.any()
    # By the task's own score, the same fault does no harm.
    own = type(task)() if maker is segmenter else outlast.Regression(units="shared")
    harmless = swept(own_targets, own)
    assert harmless.highest_rate(harmless.healthy - 0.05).value == 1
    assert lives(own_targets, own).censored.all()

    chip = outlast.Schedule.from_map({"gate.weight": [[True]]})
    method = outlast.Retrain(epochs=30, learning_rate=0.1)
    found = outlast.harden(model, (x, y), chip, method, task=task, test=(x, y), jobs=JOBS)
    assert (found.before.clean.value, found.before.damaged.value) == about((healthy, damaged))
    with torch.no_grad():
        assert found.after.damaged.value == about(plain(broken(found.model)(x)))
    assert found.after.damaged.value > healthy - 0.05


def test_harden_chooses_by_the_users_metric():
    case = made(cases.logits)
    chip = outlast.Schedule.from_map({"gate.weight": [[True]]})

    def chosen(metric):
        task = outlast.Classification(metric=metric)
        return outlast.harden(case.model, (case.x, case.y), chip, task=task, runs=2, jobs=JOBS).methods

    assert chosen(lambda out, y: -F.cross_entropy(out, y))
    assert not chosen(F.cross_entropy)
