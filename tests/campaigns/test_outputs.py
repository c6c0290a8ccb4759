"""Outputs that are not one row of class scores."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch
from campaigns.loop import SERIAL
from torch import nn
from torch.utils.data import DataLoader

import outlast

SIGN = outlast.BitFlip([31])


def with_each_sign_flipped(model, name, measure):
    """What `measure` makes of the model as each element of a weight, in turn, changes its sign."""
    model, found = copy.deepcopy(model).requires_grad_(False), []
    for element in model.get_parameter(name).view(-1):
        element.neg_()
        found.append(measure(model))
        element.neg_()
    return torch.stack(found)


def sign_flips(model, name):
    indices = range(model.get_parameter(name).numel())
    table = pd.DataFrame({"tensor": name, "index": indices, "fault": "bitflip", "bit": 31})
    return outlast.Schedule.from_frame(table)


def test_a_segmenter_loses_the_share_of_pixels_that_it_gets_wrong():
    model, x = nn.Conv2d(2, 3, 1), torch.randn(5, 2, 6, 6)
    labels = model(x).argmax(1)
    labels[:, 3, 3] = (labels[:, 3, 3] + 1) % 3  # No image is wholly right.
    accuracies = with_each_sign_flipped(model, "weight", lambda m: (m(x).argmax(1) == labels).float().mean())
    result = outlast.assess(model, x, SIGN, on="links", labels=labels, exhaustive=True, jobs=SERIAL)
    assert result.accuracy_lost.value == pytest.approx(35 / 36 - accuracies.mean().item(), abs=1e-6)
    assert result.accuracy_lost.value > 0.05


def test_an_autoencoders_time_axis_is_not_taken_for_classes():
    model, x = nn.Sequential(nn.Conv1d(2, 3, 1), nn.Tanh(), nn.Conv1d(3, 2, 1)), torch.randn(12, 2, 9)
    with pytest.raises(outlast.InputError, match=r"Pass task.*Regression\(\)"):
        outlast.assess(model, x)
    moved = with_each_sign_flipped(model, "0.weight", lambda m: (m(x) - model(x)).abs().amax((1, 2)) > 0.3)
    task = outlast.Regression(tolerance=0.3)
    result = outlast.assess(model, x, SIGN, on="links", match="0.*", task=task, exhaustive=True, jobs=SERIAL)
    assert 0 < result.sdc.value == pytest.approx(moved.float().mean().item())


def test_data_brings_the_task_that_it_was_read_for(tmp_path):
    model, x = nn.Linear(3, 4), torch.randn(30, 3)
    np.savez(tmp_path / "data.npz", x=x, y=model(x) > 0)
    data = outlast.load_data(tmp_path / "data.npz", task="multilabel", model=model)
    crossed = with_each_sign_flipped(model, "weight", lambda m: ((m(x) > 0) != (model(x) > 0)).any(1))
    np.testing.assert_array_equal(outlast.replay(model, data, sign_flips(model, "weight")).changed, crossed)


class Detector(nn.Linear):
    """The boxes whose first corner is positive, in the one image."""

    def forward(self, x):
        boxes = super().forward(x).view(-1, 4)
        return boxes[boxes[:, 0] > 0][None]


def test_a_pair_has_changed_if_the_number_of_boxes_has():
    model, x = Detector(1, 12, bias=False), torch.ones(1, 1)
    model.weight.data.fill_(0.1)[8] = -0.1
    changed = outlast.replay(model, x, sign_flips(model, "weight"), tolerance=1, jobs=SERIAL).changed
    assert np.flatnonzero(changed).tolist() == [0, 4, 8]


class Writer(nn.Embedding):
    """From a first token, the likeliest next ones, up to token 0."""

    def forward(self, text):
        while text[0, -1] and text.shape[1] < 6:
            text = torch.cat([text, super().forward(text[:, -1:]).argmax(-1)], 1)
        return text


def test_a_pair_has_changed_if_the_length_of_its_text_has():
    model, x = Writer.from_pretrained(torch.eye(3).roll(1, 1) + 0.1), torch.tensor([[1]])  # 1, 2, 0.
    options = {"prediction": lambda healthy, faulty: (healthy != faulty).any(1), "jobs": SERIAL}
    changed = outlast.replay(model, x, sign_flips(model, "weight"), **options).changed
    assert np.flatnonzero(changed).tolist() == [5, 6]  # The first makes it shorter, and the second longer.
    with pytest.raises(outlast.InputError, match="`read` that pads"):
        outlast.sweep(model, x, "dead", rates=[1], runs=1, **options)
    for call in (outlast.assess, outlast.sweep):
        with pytest.raises(outlast.InputError, match="Pass task"):
            call(model, x)


class GraphNetwork(nn.Linear):
    def forward(self, features, adjacency):
        return adjacency @ super().forward(features)


def test_a_graph_is_assessed_as_one_row():
    model, features, adjacency = GraphNetwork(4, 3), torch.randn(20, 4), torch.eye(20).roll(1, 0)
    for on in ("links", "activations"):
        with pytest.raises(outlast.InputError, match="rows"):
            outlast.assess(model, (features, adjacency), on=on, budget=50, jobs=SERIAL)
    with pytest.raises(outlast.InputError, match="to_dense"):
        outlast.assess(model, (features, adjacency.to_sparse()))

    x = features[None], adjacency[None]
    changed = with_each_sign_flipped(model, "weight", lambda m: m(*x).argmax(-1) != model(*x).argmax(-1))
    result = outlast.assess(model, x, SIGN, on="links", task="classification", exhaustive=True, jobs=SERIAL)
    assert result.sdc.value == pytest.approx(changed.any(-1).float().mean().item())


@pytest.fixture
def hf():
    return pytest.importorskip("transformers")


SMALL = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}


def test_a_detectors_boxes_are_judged_too(hf):
    config = hf.YolosConfig(image_size=[8, 8], patch_size=4, num_detection_tokens=3, **SMALL)
    model, x = hf.YolosForObjectDetection(config).eval(), torch.randn(3, 3, 8, 8)
    name = "bbox_predictor.layers.2.weight"
    for layer in model.bbox_predictor.layers:
        nn.init.normal_(layer.weight, std=0.4)
    boxes = model(x).pred_boxes
    moved = with_each_sign_flipped(model, name, lambda m: (m(x).pred_boxes - boxes).abs().amax((1, 2)) > 0.01)
    result = outlast.assess(model, x, SIGN, match=name, tolerance=0.01, exhaustive=True, jobs=SERIAL)
    assert 0 < result.sdc.value == pytest.approx(moved.float().mean().item())
    assert outlast.assess(model, x, budget=2, jobs=SERIAL).settings["task"] == "Detection"


def test_a_configuration_says_that_each_label_stands_alone(hf):
    problem = {"problem_type": "multi_label_classification", "num_labels": 4, "initializer_range": 0.5}
    model = hf.BertForSequenceClassification(hf.BertConfig(vocab_size=20, **SMALL, **problem)).eval()
    x, name = torch.randint(20, (10, 5)), "classifier.weight"
    said = model(x).logits > 0
    crossed = with_each_sign_flipped(model, name, lambda m: ((m(x).logits > 0) != said).any(1))
    assert crossed.any()
    np.testing.assert_array_equal(outlast.replay(model, x, sign_flips(model, name)).changed, crossed)
    labels = torch.tensor([[1.0, 1.0, 0.0, 0.0]] * 7 + [[0.0, 1.0, 1.0, 0.0]] * 3)
    accuracy = (said == labels).float().mean().item()
    assert outlast.sweep(model, x, rates=[0], runs=1, labels=labels).healthy == pytest.approx(accuracy)


@pytest.fixture
def t5(hf):
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    return hf.T5ForConditionalGeneration(hf.T5Config(vocab_size=20, decoder_start_token_id=0, **sizes)).eval()


def short_prompts():
    return {"input_ids": torch.randint(2, 20, (6, 4)), "attention_mask": torch.tensor([[1, 0, 0, 0]] * 6)}


def test_an_encoders_mask_hides_none_of_the_decoders_positions(t5):
    x = short_prompts() | {"decoder_input_ids": torch.randint(2, 20, (6, 4))}
    name, tokens = "decoder.block.0.layer.2.DenseReluDense.wo.weight", t5(**x).logits.argmax(-1)
    differs = with_each_sign_flipped(t5, name, lambda m: m(**x).logits.argmax(-1) != tokens)
    assert differs.any(-1).sum() > differs[..., 0].sum()
    np.testing.assert_array_equal(outlast.replay(t5, x, sign_flips(t5, name)).changed, differs.any(-1))
    labels = (tokens + torch.tensor([0, 1, 1, 1])) % 20
    assert outlast.sweep(t5, x, rates=[0], runs=1, labels=labels).healthy == pytest.approx(0.25)


def test_an_encoder_decoder_takes_its_usual_loader(t5):
    x, labels = short_prompts(), torch.randint(2, 20, (6, 3))
    labels[:3, 0] = t5(**x, labels=labels).logits[:3, 0].argmax(-1)
    labels[4:, 2] = -100
    rows = [{key: values[k] for key, values in (x | {"labels": labels}).items()} for k in range(6)]
    loader, name = DataLoader(rows, batch_size=4), "decoder.block.0.layer.2.DenseReluDense.wo.weight"

    def accuracy(model):
        return (model(**x, labels=labels).logits.argmax(-1) == labels)[labels != -100].float().mean()

    assert 0 < outlast.sweep(t5, loader, rates=[0], runs=1).healthy == pytest.approx(accuracy(t5).item())
    lost = outlast.replay(t5, loader, sign_flips(t5, name)).to_frame()["accuracy_lost"]
    np.testing.assert_allclose(lost, accuracy(t5) - with_each_sign_flipped(t5, name, accuracy), atol=1e-6)
