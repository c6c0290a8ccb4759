import copy

import numpy as np
import pandas as pd
import pytest
from language_models import TOKENS, built, flipped, generated, listed, prompts

import outlast
from outlast.campaigns import campaign
from outlast.campaigns.workload import transient_outputs

JOBS, TASK = outlast.Jobs(workers=1), outlast.Generation(tokens=TOKENS)


@pytest.fixture(autouse=True)
def no_job_is_tiny(monkeypatch):
    monkeypatch.setattr(campaign, "_FEW_FAULTS", 0)


def flips(model, on, count, seed=0):
    """Spread over the tensors, and mostly in the bits that matter."""
    wear, rng = outlast.Wear("bitflip", on), np.random.default_rng(seed)
    groups = (
        transient_outputs(model, prompts(), TASK, wear).layers if wear.is_transient else wear.groups(model)
    )
    rows = []
    for group in (groups[place] for place in np.resize(rng.permutation(len(groups)), count)):
        bit = rng.choice([3, 20, 24, 25, 26, 30, 30, 31]) if group.width == 32 else rng.integers(group.width)
        rows.append((group.site, group.name, group.first + int(rng.integers(group.size)), int(bit)))
    return rows


def schedule_of(rows):
    frame = pd.DataFrame(rows, columns=["site", "tensor", "index", "bit"])
    return outlast.Schedule.from_frame(frame.assign(fault="bitflip"))


def by_loop(model, x, rows):
    """The first token that differs, and whether a NaN comes, for each fault and prompt."""
    healthy, first, broken = generated(model, x), [], []
    for row in rows:
        with flipped(model, *row):
            faulty = generated(model, x)
        same = ([a == b for a, b in zip(*both, strict=False)] for both in zip(healthy, faulty, strict=True))
        first.append([own.index(False) if False in own else -1 for own in same])
        broken.append([None in own for own in faulty])
    return np.array(first), np.array(broken)


@pytest.mark.parametrize("kind", ["gpt2", "t5", "int4", "penalised"])
def test_outcomes_equal_those_of_a_generate_loop(kind):
    model, x = built(kind), prompts()
    rows = [row for on in ("memory", "activations", "cache") for row in flips(model, on, 5)]
    rows = [row for row in rows if "inv_freq" not in row[1] and "zero_point" not in row[1]]
    first, broken = by_loop(model, x, rows)
    found = outlast.replay(model, x, schedule_of(rows), task=TASK, jobs=JOBS)
    assert found.route == "forced"
    assert np.array_equal(found.first_change, first)
    assert np.array_equal(found.changed, first >= 0)
    assert np.array_equal(found.non_finite, broken)
    assert np.array_equal(found.differences["diverged"], first + 1)
    assert len(np.unique(first)) > 2


def test_faults_that_share_a_batch_stay_in_their_own_rows():
    """The tied head, a layer that is run again, and faults in logits or within rounding, all at once."""
    model, x = built("gpt2"), {name: each[1:2] for name, each in prompts().items()}
    rows = [("weight", "transformer.wte.weight", 16 * token + 3, 30) for token in (0, 5, 9, 20)]
    rows += [("weight", "transformer.h.0.mlp.c_fc.weight", index, 25) for index in (7, 100, 201)]
    rows += [("activation", "lm_head", 24 * 6 + token, 30) for token in (2, 8, 11)]
    rows += [("cache", "cache.0.values", 70, bit) for bit in (0, 25, 30)]
    first, broken = by_loop(model, x, rows)
    found = outlast.replay(model, x, schedule_of(rows), task=TASK, jobs=JOBS)
    assert np.array_equal(found.differences["diverged"], first + 1)
    assert np.array_equal(found.non_finite, broken)
    assert 3 < found.changed.sum() < len(rows)


def test_a_protected_model_takes_the_plain_route_and_a_cluster_votes_on_each_token():
    model, x = built("t5"), prompts(2)
    row = ("weight", "decoder.final_layer_norm.weight", 1, 30)
    assert (by_loop(model, x, [row])[0] >= 0).any()
    cluster = outlast.Cluster([copy.deepcopy(model) for _ in range(3)], "median", tolerance=0).eval()
    found = outlast.replay(cluster, x, schedule_of([(row[0], f"members.0.{row[1]}", *row[2:])]), task=TASK)
    assert found.route.startswith("plain")
    assert found.alarmed.all()
    assert not found.changed.any()
    assert listed(TASK.predict(cluster, x)) == generated(model, x)


def test_texts_are_not_finished_by_another_model():
    model = copy.deepcopy(built("gpt2"))
    found = outlast.replay(
        model, prompts(1), schedule_of([("weight", "transformer.ln_f.bias", 0, 30)]), task=TASK
    )
    model.transformer.ln_f.weight.mul_(2)
    assert found.changed.all()
    with pytest.raises(outlast.InputError, match="has changed since"):
        found.to_frame()


def test_the_users_check_decides_what_has_changed():
    model, x, rows = (
        built("gpt2"),
        prompts(),
        [("cache", "cache.0.values", 16 * k + 5, 25) for k in (4, 6, 8)],
    )
    task = outlast.Generation(
        tokens=TOKENS, check=lambda answer, wanted: answer.split()[:4] == wanted.split()[:4]
    )
    first, _ = by_loop(model, x, rows)
    assert (first >= 4).any()
    found = outlast.replay(model, x, schedule_of(rows), task=task, jobs=JOBS)
    assert np.array_equal(found.changed, (first >= 0) & (first < 4))


def test_weights_scales_and_the_cache_are_assessed_together():
    model, task = built("int4"), outlast.Generation(tokens=2)
    found = outlast.assess(
        model, prompts(2), on=["weights", "scales", "cache"], task=task, budget=20, jobs=JOBS
    )
    bits = outlast.inventory(model).groupby("kind").bits.sum()
    cache = 2 * 2 * 6 * 8 * 32  # Layers, keys and values, positions, width and bits.
    assert found.by_part.faults.to_dict() == {**bits[["weight", "scale", "zero_point"]], "cache": cache}
    assert found.by_part.tried["cache"] > 20 * cache / found.by_part.faults.sum() + 1
    assert "SDC in cache" in found.overview().to_string()


def test_a_cache_needs_generation():
    with pytest.raises(outlast.InputError, match="task=Generation"):
        outlast.assess(built("gpt2"), prompts(), on="cache")
    with pytest.raises(outlast.InputError, match="task=Generation"):
        outlast.replay(built("gpt2"), prompts(), schedule_of([("cache", "cache.0.keys", 0, 30)]))


def test_a_rate_of_transient_faults_covers_every_step():
    model, x = built("gpt2"), prompts(2)
    found = outlast.sweep(
        model, x, "dead", on="cache", match="cache.0.values", rates=[0, 1], runs=1, task=TASK
    )
    assert found.settings["components"] == 11 * 16
    silenced = copy.deepcopy(model)
    for tensor in silenced.transformer.h[0].attn.c_attn.parameters():
        tensor[..., 32:] = 0
    agreement = np.mean([a == b for a, b in zip(generated(model, x), generated(silenced, x), strict=True)])
    assert found.summary()["mean"].tolist() == [1, agreement]
    assert agreement < 1
