import copy
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from language_models import MAKERS, PAD, PROMPT, TOKENS, built, flipped, generated, listed, prompts

import outlast
from outlast.campaigns import campaign
from outlast.campaigns.workload import transient_outputs
from outlast.tasks.generation import Generation

JOBS, TASK = outlast.Jobs(workers=1), Generation(tokens=TOKENS)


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


@pytest.mark.parametrize("kind", MAKERS)
def test_outcomes_equal_those_of_a_generate_loop(kind, count=8):
    model, x = built(kind), prompts()
    rows = [row for on in ("memory", "activations", "cache") for row in flips(model, on, count)]
    rows = [row for row in rows if "inv_freq" not in row[1] and "zero_point" not in row[1]]
    first, broken = by_loop(model, x, rows)
    found = outlast.replay(model, x, schedule_of(rows), task=TASK, jobs=JOBS)
    assert found.route == "forced"
    assert np.array_equal(found.first_change, first)
    assert np.array_equal(found.changed, first >= 0)
    assert np.array_equal(found.non_finite, broken)
    assert np.array_equal(found.differences["diverged"], first + 1)
    assert len(np.unique(first)) > 3
