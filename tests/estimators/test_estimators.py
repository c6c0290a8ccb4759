import copy
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import load_diabetes, load_iris, load_wine, make_friedman1
from sklearn.decomposition import PCA
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_dataframe_column_names_consistency, parametrize_with_checks

import outlast
from outlast.estimators import ClusterClassifier, ClusterRegressor, MLPClassifier, MLPRegressor
from outlast.estimators.dense import build_in, network

X, Y = load_wine(return_X_y=True)
REAL_X, REAL_Y = make_friedman1(600, 5, noise=0.5, random_state=0)
ESTIMATORS = [MLPClassifier(), MLPRegressor(), ClusterClassifier(members=2), ClusterRegressor(members=2)]


def dead(fraction, on="links"):
    return outlast.Wear("dead", on, outlast.Exactly(fraction=fraction))


def dead_links(model):
    return torch.cat([(each == 0).ravel() for each in model.network_.parameters() if each.ndim == 2])


@parametrize_with_checks(ESTIMATORS)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_column_names_are_checked(estimator):
    check_dataframe_column_names_consistency(type(estimator).__name__, estimator)


def test_the_papers_settings_learn_iris_from_every_seed():
    x, y = load_iris(return_X_y=True)
    settings = {"hidden": (3,), "learning_rate": 0.2, "momentum": 0.2, "epochs": 1000, "batch_size": 1}
    assert (
        min(MLPClassifier(**settings, random_state=seed).fit(x, y).score(x, y) for seed in range(10)) > 0.96
    )


@pytest.mark.parametrize("batch_size", [1, 64])
def test_units_of_inputs_and_targets_do_not_matter(batch_size):
    def predictions(scale, shift):
        x, y = REAL_X * scale + shift, REAL_Y * np.max(scale) + shift
        model = MLPRegressor(epochs=30, batch_size=batch_size, random_state=0).fit(x[:400], y[:400])
        assert model.score(x[400:], y[400:]) > 0.8
        return (model.predict(x) - shift) / np.max(scale)

    np.testing.assert_allclose(predictions([1e-3, 1, 1e3, 1, 1], 1e6), predictions(1, 0), atol=0.1)


def test_an_outlier_a_constant_column_and_four_rows_are_learnt_by_default():
    x = np.column_stack([X, np.full(len(X), 0.1)])
    x[0, 3] = 1e12
    assert MLPClassifier(random_state=0).fit(x[::2], Y[::2]).score(x[1::2], Y[1::2]) > 0.93
    corners = [[0, 0], [0, 1], [1, 0], [1, 1]]
    assert MLPClassifier(random_state=0).fit(corners, [0, 1, 1, 0]).score(corners, [0, 1, 1, 0]) == 1


def test_rare_classes_and_rare_large_targets_count_in_full():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(4000, 10))
    claims = rng.random(len(x)) < 1 / (1 + np.exp(4 - x[:, 0]))
    costs = claims * rng.gamma(4, 500, len(x))
    chances = MLPClassifier(random_state=0).fit(x, claims).predict_proba(x)[:, 1]
    assert chances.mean() == pytest.approx(claims.mean(), rel=0.05)
    assert MLPRegressor(random_state=0).fit(x, costs).predict(x).mean() == pytest.approx(
        costs.mean(), rel=0.05
    )


def test_neither_momentum_nor_a_high_rate_diverges_on_many_columns():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1000, 5)) @ rng.normal(size=(5, 500)) + 0.3 * rng.normal(size=(1000, 500))
    y, streamed = x[:, 0] - x[:, 1], MLPRegressor(momentum=0.9, random_state=0)
    for _ in range(5):
        streamed.partial_fit(x, y)
    assert streamed.score(x, y) > 0.8
    assert MLPRegressor(learning_rate=1, epochs=20, random_state=0).fit(x, y).score(x, y) > 0.8


def test_a_grid_search_over_a_pipeline_with_a_data_frame_and_text_labels():
    table, labels = pd.DataFrame(X).add_prefix("x"), pd.Series(np.array(["é", "b", "a"])[Y])
    grid = {"mlpclassifier__wear": [None, dead(1.0)]}
    search = GridSearchCV(make_pipeline(PCA(whiten=True), MLPClassifier(random_state=0)), grid, cv=2)
    assert search.fit(table, labels).best_params_ == {"mlpclassifier__wear": None}
    assert search.best_score_ > 0.75
    assert (search.predict(table) == labels).mean() > 0.98


def test_graded_memberships_come_back_as_certainties():
    memberships = pd.DataFrame(REAL_X[:, :3], columns=["a", "b", "c"])
    model = MLPClassifier(random_state=0).fit(REAL_X[:400], memberships[:400])
    assert abs(model.predict_proba(REAL_X[400:]) - memberships[400:].to_numpy()).mean() < 0.05
    assert model.score(REAL_X[400:], memberships[400:]) > 0.9
    assert (model.predict(REAL_X) == memberships.idxmax(axis=1)).mean() > 0.9


@pytest.mark.parametrize("kind", [MLPClassifier, ClusterClassifier])
def test_failures_met_in_training_stay_through_more_training_and_healing(kind):
    model = kind(wear=dead(0.5), random_state=0).fit(X, Y)
    failed = dead_links(model)
    assert failed.sum() == sum(map(len, model.schedules_)) == len(failed) / 2
    assert model.score(X, Y) > 0.97
    model.partial_fit(X, Y)
    assert torch.equal(dead_links(model), failed)
    if kind is ClusterClassifier:
        model.network_.members[0][2].weight.data *= -3
        before = copy.deepcopy(model.network_.members[1][0].weight)
        model.partial_fit(np.tile(X, (4, 1)))
        assert not torch.equal(model.network_.members[1][0].weight, before)
        assert torch.equal(dead_links(model), failed)


@pytest.mark.parametrize("seed", range(4))
def test_built_in_failures_answer_as_damage_does(seed):
    member, x = (
        network([4, 5, 5, 3], "tanh", np.random.default_rng(seed)),
        torch.tensor(REAL_X[:, :4]).float(),
    )
    fault = outlast.Mixture({outlast.Stuck(0.7): 1, outlast.Weakened(0.3): 1})
    wear = outlast.Wear(fault, ["nodes", "links"], outlast.Exactly(fraction=0.4))
    schedule = wear.sample(member, 9, seed) + wear.sample(member, 9, seed + 9)
    with outlast.damage(member, schedule) as damaged:
        damaged.advance()
        expected = member(x)
    build_in(member, schedule)
    torch.testing.assert_close(member(x), expected)


def test_partial_fit_learns_a_stream_that_starts_with_one_class():
    model, rng = MLPClassifier(random_state=0), np.random.default_rng(0)
    model.partial_fit(X[:20], Y[:20], classes=[0, 1, 2])
    for _ in range(30):
        rows = rng.choice(len(X), 20)
        model.partial_fit(X[rows], Y[rows])
    assert model.score(X, Y) > 0.95
    with pytest.raises(outlast.InputError, match="labels 7"):
        model.partial_fit(X[:1], [7])


@pytest.mark.parametrize(("kind", "x", "y"), [(ClusterClassifier, X, Y), (ClusterRegressor, REAL_X, REAL_Y)])
def test_a_cluster_heals_without_labels(kind, x, y):
    model = kind(hidden=32, members=3, random_state=0).fit(x, y)
    healthy, wear = model.score(x, y), outlast.Wear("saturated", when=outlast.Exactly(fraction=0.3))
    with outlast.damage(model.network_, wear.sample(model.network_, seed=1)):
        hurt = model.score(x, y)
        model.partial_fit(np.resize(x, (10_000, x.shape[1])))
        assert hurt < healthy - 0.1
        assert model.score(x, y) > healthy - 0.05


def test_a_pickled_cluster_heals_as_the_original_does():
    model = ClusterClassifier(hidden=16, members=2, random_state=0).fit(X, Y)
    model.network_.members[0][2].weight.data *= -1
    model.partial_fit(X)
    twin, before = pickle.loads(pickle.dumps(model)), model.predict_proba(X)
    np.testing.assert_array_equal(twin.partial_fit(X).predict_proba(X), model.partial_fit(X).predict_proba(X))
    assert abs(model.predict_proba(X) - before).max() > 1e-3


@pytest.mark.parametrize("kind", [MLPClassifier, ClusterClassifier, MLPRegressor, ClusterRegressor])
def test_the_torch_module_takes_raw_inputs_and_is_a_copy(kind):
    model = kind(epochs=5, wear=dead(0.1, ["links", "nodes"]), random_state=0).fit(X, Y)
    module, classifies = model.to_torch(), hasattr(model, "classes_")
    expected = model.predict_proba(X) if classifies else model.predict(X)[:, None]
    outputs = module(torch.tensor(X).float()).detach()
    np.testing.assert_allclose(outputs.softmax(1) if classifies else outputs, expected, atol=1e-5)
    assert not {*map(id, module.parameters())} & {*map(id, model.network_.parameters())}


@pytest.mark.parametrize(
    ("settings", "y", "cause"),
    [
        ({"hidden": (0,)}, Y, "hidden layer"),
        ({"activation": "gelu"}, Y, "Choose from"),
        ({"learning_rate": -1}, Y, "learning_rate"),
        ({"members": 0}, Y, "members"),
        ({"wear": outlast.Wear("bitflip", "nodes", outlast.Exactly(1)), "batch_size": 999}, Y, "nodes"),
        ({}, X[:, :2], "from 0 to 1"),
    ],
)
def test_a_failed_fit_names_its_cause_and_changes_nothing(settings, y, cause):
    state, numpy_state = torch.get_rng_state(), np.random.get_state()[1].copy()  # noqa: NPY002
    model = ClusterClassifier(epochs=2, members=2, random_state=0).fit(X, Y)
    before = model.predict_proba(X)
    with pytest.raises(outlast.InputError, match=cause):
        model.set_params(**settings).fit(X[:, :5], y)
    np.testing.assert_array_equal(model.predict_proba(X), before)
    assert torch.equal(torch.get_rng_state(), state)
    np.testing.assert_array_equal(np.random.get_state()[1], numpy_state)  # noqa: NPY002


@pytest.mark.parametrize("kind", [MLPRegressor, ClusterRegressor])
def test_float32_inputs_get_the_same_answers_however_far_they_are_from_zero(kind):
    x = np.tile(REAL_X + 1e4, (8, 1)).astype(np.float32)  # More rows than are answered at once.
    model = kind(epochs=5, random_state=0).fit(REAL_X + 1e4, REAL_Y + 1e9)
    np.testing.assert_allclose(model.predict(x) - 1e9, model.predict(x.astype(float)) - 1e9, atol=1e-4)
    np.testing.assert_allclose(model.predict(x)[-600:] - 1e9, model.predict(x[:600]) - 1e9, atol=1e-4)


def test_a_small_noisy_table_gets_more_weight_decay():
    x, y = load_diabetes(return_X_y=True)
    default, light = (
        MLPRegressor(weight_decay=decay, random_state=0).fit(x[::4], y[::4]).score(x[1::2], y[1::2])
        for decay in (None, 1 / 300)
    )
    assert default > max(0.35, light + 0.1)
