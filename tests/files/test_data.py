import gzip
import struct

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import kstest
from sklearn.datasets import load_digits, load_iris
from torch import nn

from outlast import InputError
from outlast.files.data import load_data
from outlast.files.dataset import Dataset
from outlast.files.embedded import CENTRES, spheres
from outlast.files.scaling import scaled

RNG = np.random.default_rng(0)
PIXELS = RNG.integers(256, size=(6, 4, 5), dtype=np.uint8)
LABELS = np.array([2, 0, 1, 1, 0, 2], np.uint8)


@pytest.mark.parametrize(("name", "reference"), [("iris", load_iris), ("digits", load_digits)])
def test_embedded_sets_are_scikit_learns(name, reference):
    data, expected = load_data(name), reference()
    np.testing.assert_allclose(data.inputs, expected.data, rtol=1e-6)
    np.testing.assert_array_equal(data.targets, expected.target)
    assert data.classes == tuple(map(str, expected.target_names))


def test_points_are_uniform_inside_their_spheres():
    points, labels = spheres(1000, np.random.default_rng(0))
    offsets = points - CENTRES[labels]
    radii = np.linalg.norm(offsets, axis=1)
    assert (np.sort(labels.reshape(-1, 8)) == np.arange(8)).all()
    assert kstest(radii**3, "uniform").pvalue > 0.01 > kstest(radii, "uniform").pvalue
    assert kstest(offsets[:, 0] / radii, "uniform", (-1, 2)).pvalue > 0.01


def test_a_split_parts_the_rows_and_keeps_a_rare_class_on_both_sides():
    data = Dataset(torch.arange(100.0)[:, None], (torch.arange(100) < 4).long())
    for seed in range(20):
        train, held = data.split(0.25, seed)
        assert sorted(torch.cat([train.inputs, held.inputs]).flatten().tolist()) == list(range(100))
        assert (len(held), held.targets.sum()) == (25, 1)
        assert torch.equal(held.targets, (held.inputs[:, 0] < 4).long())
    assert not torch.equal(data.split(seed=0)[1].inputs, data.split(seed=1)[1].inputs)
    with pytest.raises(InputError, match="both sides"):
        data.take(slice(1)).split()


def test_scaling_is_fitted_on_training_rows_and_has_nothing_to_train():
    x = torch.tensor(RNG.normal([0, 500, 7], [0.01, 100, 0], (50, 3)), dtype=torch.float32)
    train, held = Dataset(x, 3 * x[:, 1:2]).split()
    model = scaled(nn.Identity(), train)
    mean, deviation = train.inputs.numpy().mean(0), train.inputs.numpy().std(0)
    expected = (held.inputs.numpy() - mean) / np.where(deviation > 0, deviation, 1)
    np.testing.assert_allclose(model.scale(held.inputs), expected, atol=1e-4)
    torch.testing.assert_close(model.unscale(model.scale(held.inputs)[:, 1:2]), held.targets)
    torch.testing.assert_close(model.unscale(model.unscale.invert(held.targets)), held.targets)
    assert not list(model.parameters())


def test_an_almost_constant_pixel_is_not_magnified():
    data = load_data("digits")
    assert scaled(nn.Identity(), data)(data.inputs).abs().max() < 5


def test_an_archive(tmp_path):
    path = tmp_path / "data.npz"
    np.savez(path, X=PIXELS, y=LABELS)
    data = load_data(path)
    assert torch.equal(data.inputs, torch.tensor(PIXELS).float())
    assert data.targets.tolist() == LABELS.tolist()

    np.savez(path, x=PIXELS, kind=np.array(list("bbaacc")), size=np.ones((6, 2)) / 2)
    assert load_data(path, "kind", ignore=["size"]).targets.tolist() == [1, 1, 0, 0, 2, 2]
    assert load_data(path, "size", ignore=["kind"]).outputs == 2


@pytest.mark.parametrize(
    ("targets", "classes"),
    [
        (np.arange(90) % 30, 30),
        (np.arange(90)[:, None] % 30, 30),
        (np.eye(30)[np.arange(90) % 30], 30),
        (1000 + 7 * np.arange(90), 0),
    ],
    ids=["indices", "a column of them", "one-hot", "prices"],
)
def test_what_an_archive_holds_as_classes(tmp_path, targets, classes):
    np.savez(tmp_path / "data.npz", x=np.ones((90, 2)), y=targets)
    data = load_data(tmp_path / "data.npz")
    assert len(data.classes) == classes
    assert data.targets.ravel().tolist() == (list(range(30)) * 3 if classes else targets.tolist())


def test_whole_numbers_suit_the_model(tmp_path):
    np.savez(tmp_path / "data.npz", x=np.ones((3, 2), np.int32))
    assert load_data(tmp_path / "data.npz", model=nn.Embedding(2, 2)).inputs.dtype == torch.int64
    assert load_data(tmp_path / "data.npz", model=nn.Linear(2, 2).double()).inputs.dtype == torch.float64


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"x": np.array([{}], object)}, "plain arrays"),
        ({"x": np.array([[1.0], [np.nan]])}, "NaN.*row 1"),
        ({"x": PIXELS, "y": LABELS[:5]}, "6 rows of inputs"),
        ({"x": PIXELS, "y": LABELS * np.nan}, "finite"),
        ({"x": PIXELS, "z": LABELS}, "It has: x, z"),
        ({"x": np.array(["a"])}, "real numbers"),
    ],
)
def test_bad_archives_are_refused(tmp_path, arrays, cause):
    np.savez(tmp_path / "data.npz", **arrays)
    with pytest.raises(InputError, match=cause):
        load_data(tmp_path / "data.npz")


def idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


def test_idx_images_find_their_labels(tmp_path):
    (tmp_path / "t-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(PIXELS)))
    (tmp_path / "t-labels-idx1-ubyte.gz").write_bytes(gzip.compress(idx(LABELS)))
    data = load_data(tmp_path / "t-images-idx3-ubyte.gz")
    torch.testing.assert_close(data.inputs, torch.tensor(PIXELS)[:, None] / 255)
    assert data.targets.tolist() == LABELS.tolist()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (idx(PIXELS)[:-1], "as an IDX file"),
        (idx(PIXELS) + b"\0", "as an IDX file"),
        (b"text", "as an IDX file"),
        (struct.pack(">HBB2I", 0, 8, 2, 2**31, 2**20), "the limit is"),
    ],
    ids=["short", "long", "text", "huge"],
)
def test_bad_idx_files_are_refused(tmp_path, content, cause):
    (tmp_path / "a.idx").write_bytes(content)
    with pytest.raises(InputError, match=cause):
        load_data(tmp_path / "a.idx")


@pytest.fixture
def folder(tmp_path):
    for place, pixels in enumerate(PIXELS):
        path = tmp_path / ("cat", "dog")[place // 3] / f"{place}.PNG"
        path.parent.mkdir(exist_ok=True)
        Image.fromarray(pixels if place else pixels.astype(np.uint16) * 257).save(path)
    return tmp_path


def test_subfolders_are_classes(folder):
    (folder / "notes.txt").touch()
    (folder / "cat" / "._0.PNG").touch()
    data = load_data(folder)
    torch.testing.assert_close(data.inputs, torch.tensor(PIXELS)[:, None] / 255)
    assert (data.classes, data.targets.tolist()) == (("cat", "dog"), [0, 0, 0, 1, 1, 1])
    assert "notes.txt" in data.notes[0]
    assert load_data(folder / "dog").targets is None


def test_a_linked_subfolder_is_a_class_too(folder):
    (folder / "wolf").symlink_to(folder / "dog")
    assert load_data(folder).targets.tolist() == [0, 0, 0, 1, 1, 1, 2, 2, 2]


def test_training_and_test_folders_are_no_classes(folder):
    (folder / "cat").rename(folder / "Train")
    (folder / "dog").rename(folder / "test")
    with pytest.raises(InputError, match="split into Train, test"):
        load_data(folder)


def test_one_colour_image_makes_all_of_them_colour(folder):
    Image.new("RGB", (5, 4), (255, 0, 0)).save(folder / "dog" / "red.png")
    data = load_data(folder)
    torch.testing.assert_close(data.inputs[:6], torch.tensor(PIXELS)[:, None].expand(6, 3, 4, 5) / 255)
    assert data.inputs[6, :, 0, 0].tolist() == [1, 0, 0]


@pytest.mark.parametrize(
    ("name", "size", "cause"),
    [
        ("dog/big.png", (9, 9), "big.png is 1×9×9"),
        ("loose.png", (5, 4), "no class"),
        ("dog/bad.png", None, "bad.png"),
    ],
)
def test_a_stray_image_is_refused(folder, name, size, cause):
    if size:
        Image.new("L", size).save(folder / name)
    else:
        (folder / name).write_text("no image")
    with pytest.raises(InputError, match=cause):
        load_data(folder)


def test_unknown_sources_are_refused(tmp_path):
    (tmp_path / "book.pdf").touch()
    for arguments, cause in [
        (["digit"], "digits, iris, spheres"),
        ([tmp_path / "book.pdf"], "Save it as .csv"),
        (["iris", "petal"], "fixed columns"),
        (["iris", None, "ranking"], "Unknown task"),
    ]:
        with pytest.raises(InputError, match=cause):
            load_data(*arguments)


@pytest.mark.parametrize("shape", [(40, 1), (40, 3), (40, 2, 2)])
def test_labels_with_several_axes_are_split_by_row(shape):
    train, held = Dataset(torch.arange(40.0)[:, None], torch.from_numpy(RNG.integers(3, size=shape))).split()
    assert sorted(torch.cat([train.inputs, held.inputs]).ravel().tolist()) == list(range(40))
    assert held.targets.shape == (12, *shape[1:])


@pytest.mark.parametrize(
    ("last", "shape", "task", "expected"),
    [
        (nn.Identity(), (2, 4, 4), None, (2, 4, 4)),
        (nn.Flatten(), (2, 4, 4), None, (32,)),
        (nn.Identity(), (4, 4), "classification", (4, 4)),
        (nn.Flatten(), (32,), "multilabel", (32,)),
    ],
)
def test_targets_may_be_images_maps_or_several_labels(tmp_path, last, shape, task, expected):
    y = np.random.default_rng(0).integers(2, size=(6, *shape))
    np.savez(tmp_path / "d.npz", x=np.ones((6, 1, 4, 4)), y=y)
    data = load_data(tmp_path / "d.npz", task=task, model=nn.Sequential(nn.Conv2d(1, 2, 1), last))
    assert data.targets.tolist() == y.reshape(6, *expected).tolist()
    assert data.targets.is_floating_point() == (task is None) == ("regression" in data.notes[-1])
