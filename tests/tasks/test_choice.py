"""The default task, the short ways to name one, and the refusals, which say what to pass."""

import pytest
import torch
import transformers
from sklearn import metrics
from tasks import task_cases as cases
from tasks.task_cases import JOBS, broken, made
from torch import nn
from torchmetrics.text import Perplexity

import outlast

CHIP = outlast.Schedule.from_map({"gate.weight": [[True]]})


def reals(*row):
    return 3 * torch.randn(40, *row, generator=torch.Generator().manual_seed(0))


def classes(*row, count=3):
    return torch.randint(count, (40, *row), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("outputs", "labels", "task", "expected"),
    [
        (reals(3), classes(), None, "Classification"),
        (reals(1), classes(count=2), None, "Classification"),
        (reals(5, 3), classes(5), None, "Classification"),
        (reals(3, 5), classes(5), None, "Segmentation"),
        (reals(3, 4, 4), classes(4, 4), None, "Segmentation"),
        (reals(1), reals(), None, "Regression"),
        (reals(3, 5), reals(3, 5), None, "Regression"),
        (reals(3, 5), classes(5), "classification", "Segmentation"),
        (reals(3, 4, 4), classes(4, 4), "classification", "Segmentation"),
        (reals(3), torch.eye(3)[classes()], "classification", "Classification"),
        (reals(3), classes(3, count=2), "multilabel", "MultiLabel"),
        (reals(), classes(count=9), "regression", "Regression"),
    ],
)
def test_plain_cases_and_names(outputs, labels, task, expected):
    assert outlast.evaluate(nn.Identity(), (outputs, labels), task).task == expected


@pytest.mark.parametrize(
    ("outputs", "labels", "task", "advice"),
    [
        (reals(3), classes(3, count=2), None, r"MultiLabel\(\)"),
        (reals(3), classes(3, count=2).float(), None, r"MultiLabel\(\)"),
        (reals(3), classes(3, count=2), "classification", r"MultiLabel\(\)"),
        (reals(3, 3), classes(3), None, r"Classification\(\).*Segmentation\(\)"),
        (reals(1), classes(count=9), None, r"Regression\(\)"),
        (reals(3, 4, 4), classes(4, 4), outlast.Classification(), r"Segmentation\(\)"),
        (reals(3, 5), classes(5), outlast.Classification(), r"Segmentation\(\)"),
        (reals(3, 5), classes(5) * 255, outlast.Segmentation(), r"Segmentation\(ignore_index="),
        (reals(3).sigmoid(), classes(3, count=2), "multilabel", r"MultiLabel\(probabilities=True\)"),
        (reals(3), reals(2), "regression", "a metric of your own"),
        (classes(), classes(), "classification", "a task of your own"),
        (reals(3), classes(), outlast.Classification, r"task=Classification\(\)"),
        (reals(3), classes(), "ranking", "segmentation"),
    ],
)
def test_refusals_say_what_to_pass(outputs, labels, task, advice):
    with pytest.raises(outlast.InputError, match=advice):
        outlast.evaluate(nn.Identity(), (outputs, labels), task)


@pytest.mark.parametrize(
    ("maker", "task", "advice"),
    [
        (cases.one_score, None, r"Classification\(\)"),
        (cases.segmentation, None, r"Segmentation\(\)"),
        (cases.next_token, None, r"NextToken\(\)"),
        (cases.mixed_units, "regression", r"Regression\(tolerance="),
        (cases.heads_in_a_dict, None, r"task=\{'kind': \.\.\., 'size': \.\.\.\}"),
        (cases.heads_in_a_dict, {"kind": outlast.Classification()}, "None to leave it out"),
        (cases.own_task, None, r"subclass of outlast\.Task"),
    ],
)
def test_without_labels_less_can_be_told(maker, task, advice):
    case = made(maker)
    with pytest.raises(outlast.InputError, match=advice):
        outlast.replay(case.model, case.x, CHIP, task=task, jobs=JOBS)


def test_nothing_learns_under_a_task_that_only_a_shape_suggests():
    case = made(cases.logits)
    with pytest.raises(outlast.InputError, match=r"Classification\(\)"):
        outlast.harden(case.model, case.x, CHIP, jobs=JOBS)
    with pytest.raises(outlast.InputError, match=r"Classification\(\)"):
        outlast.Healer(case.model, case.x)


@pytest.mark.parametrize(
    ("maker", "short"),
    [
        (cases.logits, {}),
        (cases.logits, {"prediction": "class"}),
        (cases.segmentation, {"prediction": "class"}),
        (cases.padded_positions, {"prediction": "class"}),
        (cases.multilabel, {"prediction": "logit"}),
        (cases.one_score, {"prediction": "probability"}),
        (cases.tolerance, {"tolerance": 1.5}),
        (cases.tolerance, {"prediction": lambda a, b: (a - b).abs().amax(1) > 1.5}),
        (cases.heads_in_a_dict, {"prediction": made(cases.heads_in_a_dict).changed}),
    ],
)
def test_short_ways_to_say_what_counts_as_a_change(maker, short):
    case = made(maker)
    expected = case.changed(case.outputs(case.model), case.outputs(broken(case.model)))
    assert (
        outlast.replay(case.model, case.x, CHIP, jobs=JOBS, **short).changed[0].tolist() == expected.tolist()
    )


def test_next_token_as_a_prediction_is_the_one_after_the_prompt():
    case = made(cases.next_token)
    differs = cases.top_differs(case.outputs(case.model), case.outputs(broken(case.model)))
    expected = [bool(row[real == 1][-1]) for row, real in zip(differs, case.x["attention_mask"], strict=True)]
    found = outlast.replay(case.model, case.x, CHIP, prediction="next-token", jobs=JOBS)
    assert found.changed[0].tolist() == expected


def test_a_head_that_is_left_out_needs_no_labels_and_may_have_them():
    case = made(cases.heads_in_a_tuple)
    expected = metrics.r2_score(case.y[1], case.outputs(case.model)[1])
    for labels in (case.y, case.y[1]):
        score = outlast.evaluate(case.model, (case.x, labels), (None, outlast.Regression()))
        assert (score.value, score.task) == (pytest.approx(expected), "1: Regression, 0: left out")


def test_a_lone_head_may_be_named():
    model, x = cases.Net(3, lambda out: {"kind": out}), reals(6)
    healer = outlast.Healer(model, x, task={"kind": outlast.Classification()})
    assert torch.allclose(healer(x), model(x)["kind"])


def test_unsigned_outputs_do_not_wrap_round():
    task = outlast.Regression(tolerance=2)
    pixels = torch.tensor([[10], [10], [10]], dtype=torch.uint8)
    assert task.changed(pixels, torch.tensor([[9], [11], [3]], dtype=torch.uint8)).tolist() == [0, 0, 1]


BERT = {"vocab_size": 20, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
REAL = torch.arange(6) < classes(1, count=4) + 3
TEXT = {"input_ids": classes(6, count=20), "attention_mask": REAL.long()}


def bert(kind, **settings):
    torch.manual_seed(0)
    return kind(
        transformers.BertConfig(**BERT, intermediate_size=8, initializer_range=1.0, **settings)
    ).eval()


def test_a_pretrained_classifiers_configuration_gives_its_task():
    class Tagger(transformers.BertForSequenceClassification):
        pass

    for kind, settings, labels, expected in [
        (transformers.BertForSequenceClassification, {"num_labels": 3}, classes(), "Classification"),
        (transformers.BertForSequenceClassification, {"num_labels": 1}, classes(), "Regression"),
        (Tagger, {"problem_type": "multi_label_classification"}, classes(2, count=2), "MultiLabel"),
        (transformers.BertForTokenClassification, {"num_labels": 6}, classes(6), "Classification"),
        (transformers.BertForMaskedLM, {}, TEXT["input_ids"], "Classification"),
    ]:
        assert outlast.evaluate(bert(kind, **settings), (TEXT, labels)).task == expected


def test_a_language_model_of_any_name_has_the_perplexity_of_its_own_loss():
    class Captioner(transformers.BertPreTrainedModel, transformers.GenerationMixin):
        def __init__(self, config):
            super().__init__(config)
            self.text = transformers.BertLMHeadModel(config)

        def forward(self, **inputs):
            return self.text(**inputs)

    model, labels = bert(Captioner, is_decoder=True), TEXT["input_ids"].where(REAL, -100)
    assert outlast.evaluate(model, (TEXT, labels)).task == "NextToken"
    wanted = pytest.approx(-model(**TEXT, labels=labels).loss.exp().item(), rel=1e-4)
    for metric in Perplexity(), "perplexity":
        assert outlast.evaluate(model, (TEXT, labels), outlast.NextToken(metric=metric)).value == wanted


def test_perplexity_needs_no_labels_and_is_bounded():
    model, task = bert(transformers.BertLMHeadModel, is_decoder=True), outlast.NextToken(metric="perplexity")
    healthy = model(**TEXT, labels=TEXT["input_ids"].where(REAL, -100)).loss.exp().item()
    fault = outlast.BitFlip([30])
    scores = outlast.sweep(model, TEXT, fault, rates=[0, 0.5], runs=2, task=task, jobs=JOBS).summary()["mean"]
    assert scores.tolist() == pytest.approx([-healthy, -1e6], rel=1e-4)


def test_an_encoder_decoders_labels_are_not_shifted():
    torch.manual_seed(0)
    shape = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 1}
    config = transformers.T5Config(vocab_size=20, decoder_start_token_id=0, **shape)
    model, labels = (
        transformers.T5ForConditionalGeneration(config).eval(),
        classes(4).where(REAL[:, :4], -100),
    )
    right = (model(**TEXT, labels=labels).logits.argmax(-1) == labels)[labels >= 0]
    assert outlast.evaluate(model, (TEXT, labels)).value == pytest.approx(right.float().mean().item())


@pytest.mark.parametrize(
    ("kind", "advice"),
    [(transformers.BertModel, "pooler_output"), (transformers.BertForQuestionAnswering, "end_logits")],
)
def test_a_pretrained_model_with_several_outputs_needs_a_task_for_each(kind, advice):
    with pytest.raises(outlast.InputError, match=rf"task=\{{.*'{advice}'"):
        outlast.assess(bert(kind), TEXT, jobs=JOBS)
