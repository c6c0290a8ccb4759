"""`replay` on detectors against a plain loop: python benchmarks/detection.py IMAGES [MODEL...].

IMAGES is a folder of photographs, such as COCO's. DETR is pretrained. torchvision's detectors have random
weights, with batch norm fitted to the images, and a threshold that ten boxes of the first image pass.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import nn
from torchvision import ops
from torchvision.models import get_model
from transformers import AutoModelForObjectDetection

import outlast

DETR = "facebook/detr-resnet-50"
MODELS = [DETR, "fasterrcnn_mobilenet_v3_large_320_fpn", "fasterrcnn_resnet50_fpn", "retinanet_resnet50_fpn"]


def prepared(name, folder, count, size):
    """The model, its images, and the threshold."""
    torch.manual_seed(0)
    if name == DETR:
        model = AutoModelForObjectDetection.from_pretrained(name).eval()
    else:
        sizes = {} if name.startswith("ssd") else {"min_size": min(size), "max_size": max(size)}
        model = get_model(name, weights=None, weights_backbone=None, **sizes).eval()
    x = outlast.load_data(folder, "none", model=model, image_size=size).inputs
    if name == DETR:
        return model, x[:count].clone(), 0.5
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.train().momentum = 1
    model(x[:4])
    last_step = getattr(model, "roi_heads", model)
    last_step.score_thresh = 0
    scores = model.eval()(x[:1])[0]["scores"]
    last_step.score_thresh = float(scores[-1])  # Random scores are all low. This lets a few hundred through.
    return model, x[:count].clone(), float(scores[9:11].mean())


def boxes_of(output):
    if isinstance(output, list):
        return [(each["boxes"], each["scores"], each["labels"]) for each in output]
    scores, labels = output.logits.softmax(-1)[..., :-1].max(-1)
    return list(zip(ops.box_convert(output.pred_boxes, "cxcywh", "xyxy"), scores, labels, strict=True))


def differ(healthy, faulty, threshold):
    if not all(part.isfinite().all() for part in faulty):
        return True
    ours, theirs = ([part[each[1] >= threshold] for part in each] for each in (healthy, faulty))
    is_near = (ops.box_iou(ours[0], theirs[0]) >= 0.5) | (ours[0][:, None] == theirs[0]).all(-1)
    fits = (is_near & (ours[2][:, None] == theirs[2])).numpy()
    return fits[linear_sum_assignment(fits, maximize=True)].sum() < max(fits.shape)


def loop(model, x, faults, threshold):
    """Flip a bit, run the whole model, flip it back."""
    healthy, state, changed = boxes_of(model(x)), model.state_dict(), []
    for name, index, bit in faults.to_frame()[["tensor", "index", "bit"]].itertuples(index=False):
        words, mask = state[name].view(-1).numpy().view(np.uint32), np.uint32(1 << bit)
        words[index] ^= mask
        changed.append([differ(*pair, threshold) for pair in zip(healthy, boxes_of(model(x)), strict=True)])
        words[index] ^= mask
    return np.array(changed)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--looped", type=int, help="Loop over only so many faults, and scale up its time.")
    parser.add_argument("--images", type=int, default=2)
    parser.add_argument("--size", type=int, nargs=2, default=(320, 416))
    options = parser.parse_args()
    torch.set_num_threads(1)
    for name in options.models:
        model, x, threshold = prepared(name, options.folder, options.images, tuple(options.size))
        bits = outlast.inventory(model).bits.sum()
        faults = outlast.Wear("bitflip", when=outlast.Exactly(fraction=options.faults / bits)).sample(model)
        started = time.process_time()
        task, jobs = outlast.Detection(threshold=threshold), outlast.Jobs(workers=1)
        result = outlast.replay(model, x, faults, task=task, jobs=jobs)
        replayed = time.process_time() - started
        # All that changed are looped over too, to compare them.
        is_checked = result.changed.any(1) | (np.arange(len(faults)) < (options.looped or len(faults)))
        started = time.process_time()
        changed = loop(model, x, faults[np.flatnonzero(is_checked)], threshold)
        looped = (time.process_time() - started) * (len(faults) + 1) / (len(changed) + 1)
        print(
            f"{name}, {len(faults)} faults on {len(x)} images: {replayed:.1f} s against {looped:.1f} s, "
            f"{looped / replayed:.1f}× the loop. Of {changed.size} pairs, {changed.sum()} changed and "
            f"{(changed != result.changed[is_checked]).sum()} differ. Route: {result.route}."
        )


if __name__ == "__main__":
    main()
