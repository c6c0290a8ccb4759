import copy

import pytest
import torch
import transformers
from tasks.detectors import detr, differ, faster_rcnn, found_in, images
from torch import nn
from torchmetrics.detection import MeanAveragePrecision
from torchvision import ops
from torchvision.models.detection import MaskRCNN

import outlast
from outlast.tasks.decoding import as_found

JOBS = outlast.Jobs(workers=1)
X = images((32, 40), (36, 28), (32, 32), (30, 44))
CAR, BUS, FAR = [0, 0, 10, 10, 0.9, 1], [20, 20, 30, 30, 0.8, 2], [50, 50, 60, 60, 0.7, 1]


def found(*lines):
    table = torch.tensor(lines, dtype=torch.float32).reshape(-1, 6)
    return {"boxes": table[:, :4], "scores": table[:, 4], "labels": table[:, 5].long()}


def answers(task, *lines):
    return task.answers(task.read([found(*lines)], torch.zeros(1)))


def labels_near(model):
    """The model's own boxes, moved a little."""
    return [
        {"boxes": each["boxes"][:3] + 1, "labels": each["labels"][:3]}
        for each in (found_in(model, k) for k in X)
    ]


@pytest.mark.parametrize(
    ("faulty", "counts"),
    [
        ([BUS, [1, 0, 11, 10, 0.6, 1], [*FAR[:4], 0.4, 1]], [0, 0, 0]),
        ([CAR], [1, 0, 0]),
        ([CAR, BUS, FAR], [0, 1, 0]),
        ([CAR, CAR, BUS], [0, 1, 0]),
        ([[*CAR[:5], 3], BUS], [0, 0, 1]),
        ([[*CAR[:4], 0.99, 3], CAR, BUS], [0, 1, 0]),
        ([[4, 0, 14, 10, 0.9, 1], BUS], [1, 1, 0]),
        ([], [2, 0, 0]),
        ([CAR, BUS, [torch.nan, 0, 1, 1, 0.1, 1]], [2, 0, 0]),
    ],
)
def test_missed_objects_phantoms_and_changed_classes_are_told_apart(faulty, counts):
    task = outlast.Detection()
    pair = answers(task, CAR, BUS), answers(task, *faulty)
    assert task.differences(*pair).tolist() == [counts]
    assert task.changed(*pair).item() == any(counts)


def test_crowded_boxes_are_paired_whenever_they_can_be():
    task, generator, verdicts = outlast.Detection(), torch.Generator().manual_seed(0), []
    for _ in range(100):
        corners = torch.randint(4, (2, 3, 4), generator=generator) + torch.tensor([0, 0, 7, 7])
        ours, theirs = ([[*box, 0.9, 0] for box in side] for side in corners.tolist())
        verdicts.append(task.changed(answers(task, *ours), answers(task, *theirs)).item())
        assert verdicts[-1] == differ(found(*ours), found(*theirs))
    assert 10 < sum(verdicts) < 90


@pytest.mark.parametrize("family", ["Detr", "ConditionalDetr"])
def test_queries_are_read_as_their_processor_reads_them(family):
    module = getattr(transformers, f"{family}ForObjectDetection").__module__
    kind = getattr(__import__(module, fromlist=["_"]), f"{family}ObjectDetectionOutput")
    output = kind(logits=3 * torch.randn(1, 6, 4), pred_boxes=torch.rand(1, 6, 4))
    mask = nn.functional.pad(torch.ones(1, 20, 30), (0, 10, 0, 5)).long()
    task, processor = outlast.Detection(), getattr(transformers, f"{family}ImageProcessorPil")()
    (ours,) = as_found(task.answers(task.read(output, {"pixel_values": mask[:, None], "pixel_mask": mask})))
    (theirs,) = processor.post_process_object_detection(output, 0.5, [(20, 30)])
    order = theirs["scores"].argsort(descending=True)
    torch.testing.assert_close(ours, {name: values[order] for name, values in theirs.items()})


@pytest.mark.parametrize("make", [faster_rcnn, detr])
def test_labels_give_the_map_of_a_plain_loop(make):
    labels, metric = labels_near(model := make()), MeanAveragePrecision()
    metric.update([found_in(model, image) for image in X], labels)
    score = outlast.evaluate(model, (X, labels))
    assert (score.task, score.metric) == ("Detection", "mAP")
    assert 0.05 < score.value == pytest.approx(metric.compute()["map"].item())
    assert score.value < 0.95


def test_labels_come_in_either_librarys_form_or_from_a_loader():
    labels = labels_near(model := faster_rcnn())
    task = outlast.Detection(metric=lambda _, wanted: sum(each["boxes"].sum() for each in wanted))
    shares = [
        {
            "boxes": ops.box_convert(each["boxes"], "xyxy", "cxcywh") / torch.tensor(image.shape[:0:-1] * 2),
            "class_labels": each["labels"],
        }
        for each, image in zip(labels, X, strict=True)
    ]
    pairs = list(zip(X, labels, strict=True))
    loader = torch.utils.data.DataLoader(pairs, 3, collate_fn=lambda rows: tuple(zip(*rows, strict=True)))
    for data in (X, shares), loader:
        wanted = sum(each["boxes"].sum() for each in labels).item()
        assert outlast.evaluate(model, data, task).value == pytest.approx(wanted)


def test_finding_nothing_is_no_good_score_where_most_images_are_empty():
    task = outlast.Detection()
    targets = torch.cat([answers(task, CAR), *[answers(task)] * 39])
    assert task.fitted(targets).score(torch.cat([answers(task)] * 40), targets) == pytest.approx(0.5)


class Saying(nn.Module):
    def __init__(self, *lines):
        super().__init__()
        self.lines = lines

    def forward(self, x):
        return [found(*self.lines) for _ in x]


@pytest.mark.parametrize("first", range(3))
def test_three_members_that_each_err_still_give_the_right_boxes(first):
    members = [Saying([2, 0, 12, 10, 0.9, 1], BUS, FAR), Saying(CAR), Saying(CAR, BUS, [torch.nan] * 5 + [1])]
    cluster = outlast.Cluster(members[first:] + members[:first], "median", tolerance=0)
    with outlast.alarms(cluster) as alarms:
        torch.testing.assert_close(cluster(torch.zeros(2)), [found(CAR, BUS)] * 2)
    assert alarms.rows.tolist() == [True, True]


def test_members_vote_on_objects_whichever_query_found_them():
    model, x = detr(), torch.stack(images((32, 32), (32, 32)))
    members = [copy.deepcopy(model) for _ in range(3)]
    for shift, member in enumerate(members):
        queries = member.model.query_position_embeddings.weight
        queries.data = queries.data.roll(shift, 0)
    for image in x:
        assert not differ(found_in(model, image), found_in(outlast.Cluster(members, "median"), image))


@pytest.mark.parametrize(
    ("make", "match"), [(faster_rcnn, "*cls_score.weight"), (detr, "*projection.weight")]
)
def test_a_vote_hides_any_fault_in_one_copy(make, match):
    cluster = outlast.Cluster([make() for _ in range(3)], "median").eval()
    result = outlast.assess(cluster, X[:2], outlast.BitFlip([30]), match=match, budget=4, jobs=JOBS)
    assert result.sdc.value == 0 < result.corrected.value


@pytest.mark.parametrize(
    ("model", "labels", "words"),
    [
        (nn.Conv2d(3, 5, 1), [found(CAR)] * 4, "decode=f"),
        (Saying(CAR), [1, 2, 3, 4], "a dict for each image"),
        (Saying(CAR), [found([5, 5, 2, 9, 1, 1])] * 4, "ends before it begins"),
        (Saying(CAR), [{"boxes": [CAR[:4]], "labels": [1, 2]}] * 4, "numbers of boxes and of classes"),
    ],
)
def test_what_cannot_be_read_is_refused(model, labels, words):
    with pytest.raises(outlast.InputError, match=words):
        outlast.evaluate(model, (X, labels), outlast.Detection())


def test_masks_are_not_ignored_unless_the_user_says_so():
    pool, head = ops.MultiScaleRoIAlign(["0"], 2, 1), nn.Conv2d(8, 4, 1)
    model = faster_rcnn(kind=MaskRCNN, mask_roi_pool=pool, mask_head=nn.Identity(), mask_predictor=head)
    with pytest.raises(outlast.InputError, match="more than boxes"):
        outlast.sweep(model, X)
    swept = outlast.sweep(
        model, X, "dead", task=outlast.Detection(threshold=0.3), rates=[0, 1], runs=1, jobs=JOBS
    )
    assert swept.summary()["mean"].tolist() == [1, 0]
