import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from outlast import Cluster, InputError, alarms
from outlast.cluster.judges import JUDGES, Weighted

NAN, INF = float("nan"), float("inf")


@pytest.mark.parametrize("poison", [NAN, INF, -INF])
@pytest.mark.parametrize("judge", JUDGES)
def test_one_poisoned_member_leaves_the_other_two_to_decide(judge, poison, members, blobs):
    x = blobs[0][:50]
    members[1][2].weight.data[0, 0] = poison
    cluster = Cluster(members, judge).eval()
    torch.testing.assert_close(cluster(x), (members[0](x) + members[2](x)) / 2)


@pytest.mark.parametrize("judge", ["mean", "weighted"])
def test_an_average_leaves_out_a_flipped_exponent_but_not_a_huge_consensus(judge):
    outputs = torch.tensor([[[1.0], [2e30]], [[3e37], [2e30]], [[3.0], [2e30]]])
    torch.testing.assert_close(JUDGES[judge](3)(outputs), torch.tensor([[2.0], [2e30]]))


@pytest.mark.parametrize("judge", JUDGES)
def test_every_judge_keeps_agreement_and_gives_nan_when_nobody_answers(judge):
    outputs = torch.randn(5, 3).expand(4, 5, 3).clone()
    outputs[:, 0, 1] = INF
    judge = JUDGES[judge](4)
    judge.observe(outputs)
    assert judge(outputs)[0].isnan().all()
    torch.testing.assert_close(judge(outputs)[1:], outputs[0, 1:])


@settings(max_examples=50, deadline=None, derandomize=True)
@given(members=st.integers(1, 7), seed=st.integers(0, 1000))
def test_mean_and_median_agree_with_numpy_on_the_finite_members(members, seed):
    rng = np.random.default_rng(seed)
    outputs = rng.normal(size=(members, 6, 3))
    outputs[1:][rng.random((members - 1, 6, 3)) < 0.15] = NAN
    rows = np.where(np.isnan(outputs).any(-1, keepdims=True), NAN, outputs)
    for judge, reference in (("mean", np.nanmean), ("median", np.nanmedian)):
        np.testing.assert_allclose(JUDGES[judge](members)(torch.tensor(outputs)), reference(rows, axis=0))


def test_the_weighted_judge_follows_its_formula_and_stays_stable():
    rng, judge, deviation = np.random.default_rng(0), Weighted(5), np.zeros(5)
    for _ in range(500):
        outputs = rng.normal(size=(5, 3)) * np.array([1, 1, 1, 1, 10])[:, None]
        judge.observe(torch.tensor(outputs)[:, None])
        deviation += 0.01 * (((outputs - np.median(outputs, axis=0)) ** 2).sum(1) - deviation)
    trust = 1 / (deviation + 0.1 * deviation.mean())
    np.testing.assert_allclose(judge.weights[:, 0], trust / trust.sum(), rtol=1e-4)
    assert judge.weights[4] < 0.02
    assert judge.weights.max() < 0.3


def test_the_weighted_judge_adapts_only_in_training_mode(members, blobs):
    cluster = Cluster(members, "weighted").eval()
    cluster(blobs[0])
    assert not cluster.judge.deviation.any()
    cluster.train()(blobs[0])
    assert cluster.judge.deviation.all()


def test_members_may_differ_in_architecture_and_calling_convention():
    class Tokens(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.embed, self.out = nn.Embedding(9, width), nn.Linear(width, 1)

        def forward(self, ids, mask):
            return {"logits": self.out((self.embed(ids) * mask[..., None]).sum(1))[:, 0]}

    members, inputs = [Tokens(3), Tokens(5)], {"ids": torch.randint(9, (4, 6)), "mask": torch.ones(4, 6)}
    cluster = Cluster(members)
    assert list(cluster.members) == members
    torch.testing.assert_close(cluster(**inputs), sum(member(**inputs)["logits"] for member in members) / 2)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda: Cluster([nn.Linear(2, 3), nn.Linear(2, 4)]),
            r"member 0 gives \[1, 3\], member 1 gives \[1, 4\]",
        ),
        (lambda: Cluster([nn.Linear(2, 3)] * 3), "listed twice"),
        (lambda: Cluster([]), "one or more"),
        (lambda: Cluster([nn.Linear(2, 3)], "loudest"), "mean, median, weighted"),
    ],
)
def test_bad_clusters_are_refused(make, message):
    with pytest.raises(InputError, match=message):
        make()(torch.ones(1, 2))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("judge", JUDGES)
def test_a_cluster_can_be_converted_to_16_bits(judge, dtype):
    cluster, x = Cluster([nn.Linear(8, 3) for _ in range(3)], judge), torch.randn(20, 8)
    expected = cluster.eval()(x)
    cluster.to(dtype).train()
    torch.testing.assert_close(cluster(x.to(dtype)).float(), expected, atol=0.03, rtol=0)
    assert cluster(x.to(dtype)).isfinite().all()


def test_disagreement_raises_the_alarm_for_its_row():
    x = torch.tensor([[0.5, INF], [-0.1, 1], [-3, 1], [NAN, 1]])
    for tolerance, rows in [(None, [0, 0, 0, 0]), (0, [0, 1, 1, 1]), (0.2, [0, 0, 1, 1])]:
        cluster = Cluster([nn.Identity(), nn.ReLU(), nn.Identity()], "median", tolerance)
        with alarms(cluster) as heard:
            cluster(x)
        assert heard.rows.tolist() == rows
        assert list(heard.by) == ["disagreement"] * any(rows)
