"""Campaigns on detectors agree with a plain loop, and skip the work that they say they do."""

import numpy as np
import pytest
import torch
from campaigns.loop import SERIAL, some_faults
from tasks.detectors import Yolo, after_nms, detr, differ, faster_rcnn, found_in, images
from torch import nn

import outlast

ALIKE, UNLIKE = images((32, 32), (32, 32)), images((32, 40), (36, 28))
HARMFUL = outlast.BitFlip([3, 22, 23, 24, 25, 30, 31])


def assert_as_in_the_loop(model, x, faults, route, task=None, **options):
    healthy, changed = [found_in(model, image) for image in x], []
    for row in range(len(faults)):
        with outlast.damage(model, faults[[row]]):
            changed.append([differ(own, found_in(model, k)) for own, k in zip(healthy, x, strict=True)])
    result = outlast.replay(model, x, faults, task=task, jobs=SERIAL, **options)
    assert result.route.startswith(route), result.route
    np.testing.assert_array_equal(result.changed, changed)
    assert 0 < result.changed.sum() < result.changed.size
    np.testing.assert_array_equal(result.changed, sum(result.differences.values()) + result.non_finite > 0)
    return result


@pytest.mark.parametrize(
    ("make", "x", "route"),
    [(faster_rcnn, UNLIKE, "resumed"), (detr, ALIKE, "graph")],
)
def test_faults_in_any_stored_tensor(make, x, route):
    assert_as_in_the_loop(model := make(), x, some_faults(model, x, HARMFUL, "memory", 24), route)


@pytest.mark.parametrize(("memory", "route"), [(2e9, "graph"), (4e3, "resumed")])
def test_a_head_with_its_own_decoding_however_little_is_kept(memory, route):
    model, task = Yolo().eval(), outlast.Detection(decode=after_nms)
    assert_as_in_the_loop(
        model, ALIKE, some_faults(model, ALIKE, HARMFUL, count=16), route, task, memory=memory
    )


@pytest.mark.parametrize("on", ["nodes", "activations"])
@pytest.mark.parametrize(("x", "route"), [(ALIKE, "graph"), (UNLIKE, "resumed")])
def test_faults_in_outputs(on, x, route):
    model, task = Yolo().eval(), outlast.Detection(decode=after_nms)
    faults = some_faults(model, torch.rand(2, 3, 28, 28), "saturated", on, 16)
    assert_as_in_the_loop(model, x, faults, route, task)


class Tangled(Yolo):
    """Its modules do more than return their outputs."""

    def __init__(self):
        super().__init__()
        self.again, self.clip = nn.Conv2d(8, 8, 1), nn.Hardtanh(inplace=True)

    def forward(self, x):
        collected = []
        with self.body[2].register_forward_hook(lambda _, args, output: collected.append(output)):
            features = self.body(x)
        self.clip(features)
        features = self.again(self.again(features).relu())
        features += nn.functional.max_pool2d(collected[0], 1, 2) * self.body[1].weight[:, None, None]
        raw = self.head(features).flatten(2).mT.sigmoid()
        return torch.cat([32 * raw[..., :4], raw[..., 4:]], -1)


def test_side_effects_shared_layers_and_weights_that_a_parent_reads():
    model, task = Tangled().eval(), outlast.Detection(decode=after_nms)
    result = assert_as_in_the_loop(
        model, UNLIKE, some_faults(model, UNLIKE, HARMFUL, count=40), "resumed", task
    )
    assert result.route == "resumed"


@pytest.mark.parametrize(("bit", "rerun"), [(24, [8]), (0, [])])
def test_only_what_follows_a_fault_is_run_again(bit, rerun, monkeypatch):
    """Nothing follows a change that rounding hides. The struck layer itself runs for one channel."""
    model, inputs_seen, plain = Yolo().eval(), [], nn.Conv2d.forward

    def passes(count):
        inputs_seen.clear()
        faults = some_faults(model, UNLIKE, outlast.BitFlip([bit]), count=count, match="body.3.weight")
        outlast.replay(model, UNLIKE, faults, task=outlast.Detection(decode=after_nms), jobs=SERIAL)
        return list(inputs_seen)

    monkeypatch.setattr(nn.Conv2d, "forward", lambda own, x: inputs_seen.append(x.shape[1]) or plain(own, x))
    few, many = passes(4), passes(5)
    assert sorted(many) == sorted(few + rerun * len(UNLIKE))


def test_a_report_draws_the_worst_faults_and_counts_each_kind(tmp_path):
    model = faster_rcnn()
    result = outlast.assess(
        model, UNLIKE, outlast.BitFlip([30]), match="*cls_score.bias", exhaustive=True, jobs=SERIAL
    )
    replayed = outlast.replay(model, UNLIKE, result.worst, jobs=SERIAL)
    assert result.settings["task"] == "Detection"
    for kind, counts in replayed.differences.items():
        assert result.by_kind[kind].value == pytest.approx((counts > 0).sum() / result.pairs)
    assert len(result.examples()) == 4
    for example in result.examples():
        (_, before), (heading, after) = example.cells.items()
        assert before != after
        assert before.startswith(b"\x89PNG")
        assert not heading.startswith("With the fault: 0 missed, 0 phantom, 0 of")
