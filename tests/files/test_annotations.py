"""A detector's images and labels, from files to a report."""

import json

import pytest
from PIL import Image
from tasks.detectors import faster_rcnn
from torch import nn
from typer.testing import CliRunner

import outlast
from outlast.cli.app import app
from outlast.tasks.decoding import as_found

SIZES = {"a": (40, 20), "b": (30, 30)}


def write_images(folder):
    folder.mkdir(parents=True)
    for name, size in SIZES.items():
        Image.radial_gradient("L").resize(size).save(folder / f"{name}.png")
    return folder


def beside(root):
    (write_images(root / "set") / "a.txt").write_text("1 0.5 0.5 0.5 0.5\n\n")
    (root / "set" / "classes.txt").write_text("bus\ncat\n")
    return root / "set"


def apart(root):
    (root / "labels" / "val").mkdir(parents=True)
    (root / "labels" / "val" / "a.txt").write_text("1 0.5 0.5 0.5 0.5")
    (root / "data.yaml").write_text("names: {0: bus, 1: cat}")
    return write_images(root / "images" / "val")


def coco(root, folder="val2017", file="annotations/instances_val2017.json"):
    write_images(root / folder)
    content = {
        "images": [
            {"id": k, "file_name": f"{k}.png", "width": w, "height": h} for k, (w, h) in SIZES.items()
        ],
        "annotations": [{"image_id": "a", "category_id": 17, "bbox": [10, 5, 20, 10]}],
        "categories": [{"id": 17, "name": "Cat"}],
    }
    (root / file).parent.mkdir(exist_ok=True)
    (root / file).write_text(json.dumps(content))
    return root / file


def coco_in_a_folder(root):
    return coco(root, "set", "set/_annotations.coco.json").parent


@pytest.mark.parametrize("write", [beside, apart, coco, coco_in_a_folder])
@pytest.mark.parametrize(("size", "box"), [(None, [10, 5, 30, 15]), ((16, 8), [2, 4, 6, 12])])
def test_labels_follow_their_images_and_take_the_models_numbers(write, size, box, tmp_path):
    model = nn.Conv2d(3, 1, 1)
    model.names = {0: "dog", 3: "cat"}
    data = outlast.load_data(write(tmp_path), task="detection", model=model, image_size=size)
    first, second = as_found(outlast.Detection().targets(data.inputs, None, data.targets))
    assert (first["boxes"].tolist(), first["labels"].tolist(), len(second["boxes"])) == ([box], [3], 0)


def test_classes_that_cannot_be_matched_are_never_scored(tmp_path):
    data = outlast.load_data(folder := beside(tmp_path), model=(model := faster_rcnn()))
    assert data.targets is None
    assert "model.names" in data.notes[-1]
    model.names = ["dog"]
    with pytest.raises(outlast.InputError, match="no class cat"):
        outlast.load_data(folder, model=model)


@pytest.mark.parametrize("line", ["1 20 10 20 10", "1 0.5 0.5", "cat 0 0 1 1", "1 nan 0 1 1", "-1 0 0 1 1"])
def test_a_bad_line_is_named(line, tmp_path):
    ((folder := beside(tmp_path)) / "b.txt").write_text(f"0 0.5 0.5 1 1\n{line}")
    with pytest.raises(outlast.InputError, match=r"Line 2 of .*b\.txt"):
        outlast.load_data(folder, task="detection")


def test_a_mission_gives_a_detectors_coverage_and_silent_fit(tmp_path):
    (tmp_path / "net.py").write_text("from tasks.detectors import faster_rcnn")
    options = (
        "--upsets 1e-6 --hours 100 --every 10 --samples 2 --strategies reload,checksum+reload --workers 1"
    )
    model = ["--model", f"{tmp_path}/net.py:faster_rcnn", "--out", str(tmp_path / "out")]
    run = CliRunner().invoke(app, ["mission", str(beside(tmp_path)), *model, *options.split()])
    assert run.exit_code == 0, run.output
    plain, checked = json.loads((tmp_path / "out" / "result.json").read_text())["strategies"].values()
    all_upsets = 8 * plain["storage_bytes"] * 1e-6 / 24 * 1e9
    assert (plain["coverage"]["value"], checked["coverage"]["value"]) == (0, 1)
    assert checked["silent_fit"]["high"] == 0 < plain["silent_fit"]["value"] < all_upsets / 2
