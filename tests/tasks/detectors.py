"""Tiny detectors of the real classes, and a plain reading of their boxes that uses none of Outlast's."""

import numpy as np
import torch
import transformers
from scipy.sparse import csr_array
from scipy.sparse.csgraph import maximum_bipartite_matching
from torch import nn
from torchvision import ops
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.rpn import RPNHead

from outlast.modules import seeded


def images(*sizes, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.rand(3, *size, generator=generator) for size in sizes]


def _backbone():
    layers = [nn.Conv2d(3, 8, 4, 4), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.Conv2d(8, 8, 3, 2, 1)]
    backbone = nn.Sequential(*layers)
    backbone.out_channels = 8
    return backbone


def _lively(model, gain):
    """As they are initialised, detectors give every box nearly the same score."""
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.normal_(layer.weight, std=gain / layer.weight[0].numel() ** 0.5)
    return model.eval()


def faster_rcnn(seed=0, kind=detection.FasterRCNN, **more):
    with seeded(seed):
        model = kind(
            _backbone(),
            min_size=32,
            max_size=48,
            rpn_anchor_generator=AnchorGenerator(((12,),), ((1.0,),)),
            rpn_head=RPNHead(8, 1),
            rpn_post_nms_top_n_test=6,
            box_roi_pool=ops.MultiScaleRoIAlign(["0"], 2, 1),
            box_head=TwoMLPHead(32, 16),
            box_predictor=FastRCNNPredictor(16, 4),
            **more,
        )
        nn.init.normal_(_lively(model, 1.2).roi_heads.box_predictor.cls_score.weight)
    return model


def detr(seed=0):
    backbone = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], layer_type="basic")
    sizes = {"encoder_ffn_dim": 16, "decoder_ffn_dim": 16, "encoder_layers": 1, "decoder_layers": 1}
    config = transformers.DetrConfig(
        backbone_config=backbone, d_model=16, num_queries=5, num_labels=3, **sizes
    )
    with seeded(seed):
        model = _lively(transformers.DetrForObjectDetection(config), 2)
        nn.init.normal_(model.model.query_position_embeddings.weight, std=3)
    return model


class Yolo(nn.Module):
    """It gives `[images, cells, 7]`: a centre, a size and three classes' scores."""

    def __init__(self):
        super().__init__()
        with seeded(0):
            self.body, self.head = _lively(_backbone(), 2), _lively(nn.Conv2d(8, 7, 3, 2), 2)

    def forward(self, x):
        raw = self.head(self.body(x)).flatten(2).mT.sigmoid()
        return torch.cat([32 * raw[..., :4], raw[..., 4:]], -1)


def after_nms(output):
    boxes, (scores, labels) = ops.box_convert(output[..., :4], "cxcywh", "xyxy"), output[..., 4:].max(-1)
    kept = [ops.batched_nms(*image, 0.5) for image in zip(boxes, scores, labels, strict=True)]
    return [
        {"boxes": boxes[row, own], "scores": scores[row, own], "labels": labels[row, own]}
        for row, own in enumerate(kept)
    ]


@torch.no_grad()
def found_in(model, image):
    output = model(image[None])
    if isinstance(model, Yolo):
        return after_nms(output)[0]
    if isinstance(output, list):
        return output[0]
    if not (output.logits.softmax(-1).isfinite().all() and output.pred_boxes.isfinite().all()):
        return {"boxes": torch.full((1, 4), torch.nan), "scores": torch.ones(1), "labels": torch.zeros(1)}
    processor = transformers.DetrImageProcessorPil()
    return processor.post_process_object_detection(output, 0, [image.shape[1:]])[0]


def differ(healthy, faulty):
    """Whether the confident boxes cannot all be paired."""
    if not (faulty["boxes"].isfinite().all() and faulty["scores"].isfinite().all()):
        return True
    ours, theirs = ({k: v[each["scores"] >= 0.5] for k, v in each.items()} for each in (healthy, faulty))
    is_equal = (ours["boxes"][:, None] == theirs["boxes"]).all(-1)
    fits = (ops.box_iou(ours["boxes"], theirs["boxes"]) >= 0.5) | is_equal
    fits &= ours["labels"][:, None] == theirs["labels"]
    if len(set(fits.shape)) > 1 or not fits.numel():
        return any(fits.shape)
    return bool(np.any(maximum_bipartite_matching(csr_array(fits.numpy())) < 0))
