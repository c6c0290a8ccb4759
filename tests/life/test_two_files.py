import numpy as np
import pandas as pd
import pytest
from torch import nn

from outlast import InputError, lifetime, load_data
from outlast.files.dataset import Dataset
from outlast.life.datasets import stream_and_test

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "t": RNG.integers(0, 99, 60) / 4,
        "site": RNG.choice(["a", "A", "north"], 60),
        "p": RNG.integers(0, 99, 60) / 8,
        "state": RNG.choice(["alarm", "ok", "worn"], 60),
    }
)
OTHERS = {
    "another order": FRAME[["p", "site", "t", "state"]],
    "a class missing": FRAME[FRAME.state != "alarm"],
    "a category missing": FRAME[FRAME.site != "A"],
}


def assert_means(data, schema, frame):
    """Decoded by `schema`, the tensors are the frame's cells."""
    features = Dataset(data.inputs, schema=schema).features
    expected = pd.get_dummies(frame.drop(columns="state"), prefix_sep="=")
    np.testing.assert_array_equal(data.inputs, expected.reindex(columns=features, fill_value=0).astype(float))
    assert [schema.classes[place] for place in data.targets] == frame.state.tolist()


@pytest.mark.parametrize("given", [pd.DataFrame, load_data])
@pytest.mark.parametrize("other", OTHERS)
def test_a_column_or_class_means_the_same_in_the_stream_and_the_test(other, given):
    for stream, test in (FRAME, OTHERS[other]), (OTHERS[other], FRAME):
        served, scored = stream_and_test(given(test), given(stream), None, None, 0)
        assert_means(served, served.schema, stream)
        assert_means(scored, served.schema, test)


@pytest.mark.parametrize("other", OTHERS)
def test_the_users_model_gets_the_stream_in_the_order_of_the_data(other):
    served, _ = stream_and_test(FRAME, OTHERS[other], nn.Linear(5, 3), None, 0)
    assert_means(served, load_data(FRAME).schema, OTHERS[other])


def test_the_data_says_which_column_is_the_target():
    served, scored = stream_and_test(FRAME, FRAME.iloc[:, ::-1].assign(remark="seen"), None, None, 0)
    assert_means(scored, served.schema, FRAME)
    served, scored = stream_and_test(FRAME, FRAME[["p", "t", "site"]], nn.Linear(5, 3), None, 0)
    assert served.targets is None
    assert served.inputs.equal(scored.inputs)


def test_a_stream_with_no_header_has_the_columns_of_the_data(tmp_path):
    FRAME.to_csv(tmp_path / "stream.csv", header=False, index=False)
    for stream in tmp_path / "stream.csv", load_data(tmp_path / "stream.csv"):
        served, scored = stream_and_test(FRAME, stream, None, None, 0)
        assert served.inputs.equal(scored.inputs)
        assert served.targets.equal(scored.targets)


@pytest.mark.parametrize("given", [pd.DataFrame, load_data])
def test_other_columns_are_refused(given):
    with pytest.raises(InputError, match=r"column '[pq]'"):
        stream_and_test(FRAME, given(FRAME.rename(columns={"p": "q"})), None, None, 0)


def test_arrays_keep_their_class_indices():
    stream = load_data(FRAME.assign(state=RNG.integers(1, 4, 60)))
    served, scored = stream_and_test(stream.pair, stream, None, None, 0)
    assert served.targets.equal(scored.targets)


@pytest.mark.parametrize(("task", "score"), [("multilabel", "accuracy"), ("regression", "R²")])
def test_the_task_of_the_data_says_what_zeros_and_ones_are(tmp_path, task, score):
    x = np.random.default_rng(0).normal(size=(60, 3))
    np.savez(tmp_path / "d.npz", x=x, y=(x > 0).astype(float))
    model = nn.Sequential(nn.Linear(3, 3, bias=False), nn.Sigmoid())
    nn.init.eye_(model[0].weight)
    data = load_data(tmp_path / "d.npz", task=task, model=model)
    assert lifetime(model, data, strategies=["single"], runs=2).settings.score == score
