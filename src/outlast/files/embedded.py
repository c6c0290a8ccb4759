"""The data sets that need no file."""

import itertools
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from outlast.files.dataset import Column, Dataset, Schema

type Examples = tuple[NDArray[np.float32], NDArray[np.int64]]

CENTRES = np.array(list(itertools.product((-1, 1), repeat=3)), np.float32)


def spheres(passes: int, rng: np.random.Generator) -> Examples:
    """Lincoln and Skrzypek's task. A pass is one uniform point inside each unit sphere, in random order.

    >>> points, labels = spheres(2, np.random.default_rng(0))
    >>> points.shape, sorted(labels[:8].tolist())
    ((16, 3), [0, 1, 2, 3, 4, 5, 6, 7])
    """
    labels = rng.permuted(np.tile(np.arange(len(CENTRES)), (passes, 1)), axis=1).ravel()
    directions = rng.standard_normal((len(labels), 3))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    radii = np.cbrt(rng.random((len(labels), 1)))
    return (CENTRES[labels] + radii * directions).astype(np.float32), labels


def iris() -> Examples:
    """Fisher's 150 irises, in centimetres."""
    return _from_scikit_learn("iris.csv", heading_lines=1)


def digits() -> Examples:
    """Alpaydin and Kaynak's 1,797 handwritten digits, as 64 pixels from 0 to 16."""
    return _from_scikit_learn("digits.csv.gz", heading_lines=0)


def _from_scikit_learn(name: str, heading_lines: int) -> Examples:
    """Read scikit-learn's copy as a file: importing scikit-learn takes a hundred times as long."""
    package = find_spec("sklearn")
    assert package is not None
    path = Path(str(package.origin)).parent / "datasets" / "data" / name
    rows = np.loadtxt(path, np.float32, delimiter=",", skiprows=heading_lines)
    return np.ascontiguousarray(rows[:, :-1]), rows[:, -1].astype(np.int64)


def _named(examples: Examples, columns: tuple[str, ...], target: str, classes: tuple[str, ...]) -> Dataset:
    inputs, labels = map(torch.from_numpy, examples)
    return Dataset(inputs, labels, Schema(tuple(map(Column, columns)), target, classes))


_PARTS = ("sepal length", "sepal width", "petal length", "petal width")

EMBEDDED: dict[str, Callable[[], Dataset]] = {
    "digits": lambda: _named(digits(), (), "digit", tuple("0123456789")),
    "iris": lambda: _named(iris(), _PARTS, "species", ("setosa", "versicolor", "virginica")),
    "spheres": lambda: _named(
        spheres(512, np.random.default_rng(0)), tuple("xyz"), "sphere", tuple("01234567")
    ),
}
