import copy
import json
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.stats import fisher_exact
from torch import nn

import outlast
from outlast import Exactly, InputError, Jobs, Wear
from outlast.life import verdict
from outlast.life.strategies import as_strategies
from outlast.stats.survival import end_of_life

ALONE = Jobs(workers=1)
ALL_DIE = Wear("dead", when=Exactly(fraction=1))


def lifetime(members, data, wear=ALL_DIE, **settings):
    return outlast.lifetime(members, data, wear, **{"horizon": 6400, "runs": 8, "jobs": ALONE} | settings)


@pytest.fixture(scope="module")
def life(_trained_on_blobs, blobs):
    return lifetime(_trained_on_blobs, blobs, Wear("stuck", when=Exactly(fraction=1)), horizon=19_200)


def test_healing_outlasts_redundancy_which_outlasts_one_network(life):
    lives = life.summary().life
    assert lives["heal"] > 2 * lives["tmr"] > 2 * lives["single"] > 0
    assert life.recommended == "heal"
    assert life.conclusion().startswith("Use heal.")


def test_costs_count_every_member_anchor_and_moment(life):
    summary, weights = life.summary(), 4 * (9 * 24 + 25 * 4)
    assert summary.storage_bytes[["single", "tmr", "vote"]].tolist() == [weights, 3 * weights, 3 * weights]
    assert summary.storage_bytes["paper"] == pytest.approx(9 * weights, abs=100)
    anchors, scales = 600 * (8 + 4 * 4), 3 * 4 * ((24 + 8) + (24 + 1) + (4 + 24) + (4 + 1))
    assert summary.storage_bytes["heal"] == pytest.approx(9 * weights + anchors + scales, abs=100)
    assert summary.compute[["single", "tmr", "paper"]].tolist() == [1, 3, 9]
    assert 3 < summary.compute["heal"] < 15


def test_the_result_saves_as_strict_json_tables_and_plots(life, tmp_path):
    life.save(tmp_path)
    heal = json.loads((tmp_path / "result.json").read_text(), parse_constant=pytest.fail)["strategies"][
        "heal"
    ]
    assert (
        heal["life"]["low"] <= heal["life"]["value"] == np.median(life["heal"].shares) <= heal["life"]["high"]
    )
    assert {"runs.csv", "scores.csv", "summary.csv", "lifetime.png"} <= {
        path.name for path in tmp_path.iterdir()
    }


@pytest.mark.parametrize("metric", [None, lambda outputs, y: (outputs.argmax(1) == y).double().mean()])
def test_lives_match_a_plain_loop_that_scores_every_row(metric, members, blobs):
    (x, y), wear = blobs, Wear("stuck", when=Exactly(fraction=0.8))
    task = outlast.Classification(metric=metric)
    found = lifetime(members, blobs, wear, task=task, stream=x, strategies=["tmr"], runs=6, seed=5)
    floor = (members[0](x).argmax(1) == y).double().mean().item() - 0.05
    for run, scores in enumerate(found["tmr"].scores):
        copies, exact = [copy.deepcopy(members[0]) for _ in range(3)], []
        schedules = [wear.sample(each, 6400, (5, run, place)) for place, each in enumerate(copies)]
        with ExitStack() as stack:
            damaged = list(map(stack.enter_context, map(outlast.damage, copies, schedules, strict=True)))
            for time in found.times[~np.isnan(scores)]:
                for each in damaged:
                    each.advance(time)
                votes = torch.stack([each(x) for each in copies]).median(0).values
                exact.append((votes.argmax(1) == y).double().mean().item())
        end = np.argmax(np.array(exact) < floor - 1e-9)
        assert found.times[end - 1] <= found["tmr"].times[run] <= found.times[end]
        np.testing.assert_allclose(scores[: end + 1], exact[: end + 1], atol=1e-6 if metric else 0.04)
        failed = sum((each.to_frame().time <= found["tmr"].times[run]).sum() for each in schedules)
        assert found["tmr"].shares[run] == failed / (3 * 288)


def test_far_from_the_end_of_life_few_rows_are_scored(members, blobs):
    rows = []
    model = nn.Sequential(members[0], nn.Identity())
    model[1].register_forward_hook(lambda _, inputs, output: rows.append(len(output)))
    data = blobs[0].repeat(8, 1), blobs[1].repeat(8)
    found = lifetime(model, data, stream=blobs[0], strategies=["single"], runs=4)
    assert 0 < sum(rows) < np.isfinite(found["single"].scores).sum() * len(data[0]) / 4


def test_life_ends_at_the_first_fall_and_never_before_its_cause():
    times, scores = np.array([0, 10, 20, 30]), np.array([1, 0.9, 0.7, 1])
    assert end_of_life(times, scores, np.array([11.0]), 0.8) == pytest.approx(15)
    assert end_of_life(times, scores, np.array([2.0, 18]), 0.8) == 18
    assert end_of_life(times, scores, np.array([]), 0.6) == np.inf


def test_several_answers_to_a_row_are_healed_and_taught_one_by_one(members, blobs):
    model = nn.Sequential(members[0], nn.Unflatten(-1, (2, 2)))
    data = blobs[0], model(blobs[0]).argmax(-1)
    found = lifetime(model, data, task=outlast.Classification(), strategies=["single", "teacher"], runs=2)
    assert found["teacher"].life.value > found["single"].life.value


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("on", ["links", "nodes"])
def test_a_gpu_gives_like_lives(on, members, blobs):
    settings = {"wear": Wear("dead", on, Exactly(fraction=1)), "strategies": ["tmr", "heal"], "runs": 4}
    expected = lifetime(members, blobs, **settings).summary().life
    found = lifetime([member.cuda() for member in members], blobs, **settings).summary().life
    np.testing.assert_allclose(found, expected, atol=0.1)


def test_a_healer_never_sees_the_labels(members, blobs):
    x, y = blobs
    lives = [
        lifetime(members, blobs, stream=(x, labels), strategies=["harden+heal-1"], runs=2)
        for labels in (y, y.roll(1))
    ]
    np.testing.assert_array_equal(lives[0]["harden+heal-1"].scores, lives[1]["harden+heal-1"].scores)


def test_one_seed_fixes_the_result_whatever_the_workers_and_the_model_is_untouched(members, blobs):
    members[0].train()
    before, random_state = copy.deepcopy(members[0].state_dict()), torch.get_rng_state()
    settings = {"strategies": ["single", "heal"], "runs": 10, "horizon": 1280}
    one, two = (lifetime(members, blobs, jobs=Jobs(workers), **settings) for workers in (1, 2))
    assert one.to_dict() == two.to_dict() != lifetime(members, blobs, seed=1, **settings).to_dict()
    torch.testing.assert_close(members[0].state_dict(), before, rtol=0, atol=0)
    assert members[0].training
    assert torch.equal(torch.get_rng_state(), random_state)


def test_a_mission_that_everything_survives_is_censored_and_the_cheapest_wins(members, blobs):
    found = lifetime(
        members,
        blobs,
        Wear("dead", when=outlast.FIT(100, hours=43_800)),
        strategies=["heal", "heal-1", "tmr", "single"],
    )
    assert found.summary().censored.all()
    assert found.summary().hours.tolist() == [43_800] * 4
    assert found.overview()["hours"]["tmr"] == "≥ 43,800"
    assert found.summary().life.nunique() == 1
    assert found.summary().survival_low.tolist() == pytest.approx([0.025 ** (1 / 8)] * 4)
    assert found.recommended == "single"
    assert "One network" not in found.conclusion()


def test_it_says_when_one_network_with_anchors_is_enough(members, blobs):
    found = lifetime(
        members, blobs, Wear("dead", when=Exactly(fraction=0.25)), strategies=["single", "heal", "heal-1"]
    )
    assert found.recommended == "heal-1"
    assert "One network with anchors does as well" in found.conclusion()


def test_a_design_that_sometimes_fails_the_mission_is_not_chosen_over_one_that_never_does(members, blobs):
    found = lifetime(
        members, blobs, Wear("stuck", when=Exactly(fraction=0.06)), strategies=["single", "heal"]
    )
    assert 4 < found["single"].survivors < found["heal"].survivors
    assert found.recommended == "heal"
    assert "outlast.Healer" in found.conclusion()


def test_a_wreck_that_names_the_commonest_class_does_not_count_as_working(blobs):
    x, y = blobs
    rows = torch.cat([(y == 0).nonzero()[:30, 0], (y != 0).nonzero()[:, 0]])
    found = lifetime(1, (x[rows], (y[rows] == 0).float()), strategies=["single"])
    assert found.settings.score == "balanced accuracy"
    assert not found["single"].survivors


def test_a_model_no_better_than_a_constant_is_called_out(blobs):
    assert (
        lifetime(nn.Linear(8, 4), blobs, strategies=["single"], drop=0.5)
        .conclusion()
        .startswith("These lives say")
    )


def test_a_frozen_model_that_squeezes_takes_every_strategy(members, blobs):
    class Squeezing(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = members[0], nn.Linear(4, 1)

        def forward(self, x):
            return self.head(self.body(x)).squeeze()

    torch.manual_seed(0)
    model, x = Squeezing().requires_grad_(False), blobs[0][:1026]
    found = lifetime(model, (x, model(x)), runs=2, horizon=1280)
    assert found.settings.reference == pytest.approx(1)
    assert found["heal"].life.value > found["single"].life.value


def test_a_model_in_training_mode_with_keyword_tokens_is_judged_as_it_would_serve():
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.drop, self.out = nn.Embedding(9, 12), nn.Dropout(0.9), nn.Linear(12, 3)

        def forward(self, ids, scale):
            return {"logits": self.out(self.drop(self.embed(ids))) * scale.mul_(2)[..., None]}

    torch.manual_seed(0)
    model, inputs = Tagger().eval(), {"ids": torch.randint(9, (200, 5)), "scale": torch.ones(200, 5)}
    tags = model(inputs["ids"], torch.ones(200, 5))["logits"].argmax(-1)
    found = lifetime(model.train(), (inputs, tags), strategies=["single", "heal-1"], runs=11)
    assert found.settings.reference == 1
    assert found["heal-1"].life.value > found["single"].life.value
    assert any("undamaged and in evaluation mode" in each for each in found.assumptions())
    assert (inputs["scale"] == 1).all()


def test_its_own_hardening_never_spoils_the_healthy_network():
    found = lifetime(1, "iris", "weakened", strategies=["single", "harden"], runs=2)
    assert found["harden"].scores[0, 0] >= found.settings.reference - 0.05


def test_all_leaves_out_what_does_not_suit():
    names = {each.name for each in as_strategies("all", Wear("bitflip"), 2, {torch.float64})}
    assert {"tmr", "secded", "harden+heal-1"} <= names
    assert not {"heal-3", "spare-bits+scrub"} & names


@pytest.mark.slow
def test_with_no_rate_it_picks_one_that_tells_strategies_apart(members, blobs):
    found = lifetime(members[0], blobs, "bitflip", strategies=["single", "tmr", "spare-bits"], runs=32)
    assert 0 < found.settings.wear.when.fraction < 1
    assert found["spare-bits"].life.value > found["tmr"].life.value > found["single"].life.value > 0
    assert "With no rate given" in found.conclusion()


def test_with_no_horizon_it_picks_one_that_fits_the_rate(members, blobs):
    found = lifetime(
        members, blobs, Wear("dead", when=outlast.Poisson(0.002)), strategies=["single"], horizon=None
    )
    assert found.settings.horizon == 256_000
    assert not found["single"].censored.any()


def test_scrubbing_lengthens_the_life_of_a_code(members, blobs):
    wear = Wear("bitflip", when=Exactly(fraction=0.1))
    found = lifetime(members[0], blobs, wear, strategies=["secded", "secded+scrub"], runs=3)
    assert found["secded+scrub"].life.value > 2 * found["secded"].life.value


def test_it_trains_members_for_a_regression_on_unscaled_data():
    x = np.random.default_rng(0).normal(50, 20, (400, 3))
    found = lifetime(2, (x, 1000 * x[:, 0] - 3000 * x[:, 1]), strategies=["single", "heal"], runs=4)
    assert (found.settings.score, found.settings.reference) == ("R²", pytest.approx(1, abs=0.01))
    assert found["heal"].life.value > 2 * found["single"].life.value


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"strategies": ["mirror"]}, "Unknown strategy 'mirror'"),
        ({"strategies": ["heal-9"]}, "needs 9 members"),
        ({"strategies": ["tmr", "TMR"]}, "its own name"),
        ({"runs": 0}, "runs must be"),
        ({"runs": 10**11}, "the limit is"),
        ({"members": 10**9}, "members must be"),
        ({"horizon": 10**30, "strategies": ["single"]}, "horizon must be"),
        ({"horizon": 10**15, "strategies": ["heal"]}, "With a repair, horizon must be"),
        ({"wear": Wear("dead", when=Exactly(999))}, "only 288"),
        ({"wear": Wear("dead", match="fc")}, "could match"),
        ({"members": [nn.Linear(8, 4), nn.Linear(8, 5)]}, "outputs do not match"),
        ({"members": nn.Linear(5, 4)}, "cannot take these inputs"),
        ({"data": (torch.full((9, 8), torch.nan), torch.zeros(9))}, "NaN"),
        ({"stream": torch.ones(9, 8)}, "stream with labels"),
    ],
)
def test_bad_input_names_its_cause(change, message, members, blobs):
    with pytest.raises(InputError, match=message):
        lifetime(**{"members": members, "data": blobs} | change)


def test_the_conclusion_says_what_service_must_provide(members, blobs):
    wear = Wear("bitflip", when=outlast.FIT(1000, hours=40_000))
    coded = lifetime(members[0], blobs, wear, strategies=["secded+scrub"], runs=2, horizon=1000)
    assert (
        "Its hardening is secded+scrub. The serving loop must call outlast.scrub(model) every 400 hours."
        in coded.conclusion()
    )
    assert coded.to_dict()["strategies"]["secded+scrub"]["scrub_every"] == 10
    paper = lifetime(members, blobs, strategies=["paper"], runs=2, horizon=640)
    assert "Healer(model, inputs, task='classification', repair=Consensus(rule=None))" in paper.conclusion()


def test_of_two_designs_that_last_alike_the_more_accurate_is_recommended(members, blobs):
    plain = lifetime(members[0], blobs, strategies=["single"], runs=2, horizon=640)["single"]
    cheaper = replace(plain, compute=0.5, scores=plain.scores - 0.02)
    assert verdict.recommended([cheaper, plain]) is plain
    assert verdict.recommended([plain, equal := replace(plain, compute=0.5)]) is equal


@pytest.mark.parametrize(("survivors", "chosen"), [((4, 2), "long"), ((7, 0), "lucky")])
def test_survivors_outrank_a_longer_life_only_beyond_chance(survivors, chosen, members, blobs):
    plain = lifetime(members[0], blobs, strategies=["single"], runs=16, horizon=640)["single"]

    def lives(name, survivors, median):
        censored = np.arange(16) < survivors
        strategy = replace(plain.strategy, name=name)
        return replace(plain, strategy=strategy, censored=censored, times=np.where(censored, 640.0, median))

    both = list(map(lives, ["lucky", "long"], survivors, [200, 400], strict=True))
    differ = fisher_exact([[each, 16 - each] for each in survivors]).pvalue < 0.05
    assert verdict.recommended(both).name == chosen == ("lucky" if differ else "long")
    assert [each.name for each in both if verdict.is_efficient(each, both)] == [chosen]


@pytest.mark.parametrize("unit", [1e-4, 1, 1e3])
@pytest.mark.slow
def test_its_hardening_backs_off_in_the_units_of_the_users_metric(unit, members, blobs):
    x, model = blobs[0], members[0]
    model[2].weight.data *= unit
    model[2].bias.data *= unit
    task = outlast.Regression(metric=lambda outputs, targets: -(outputs - targets).abs().mean())
    settings = {"task": task, "drop": 0.05 * unit, "strategies": ["single", "harden"], "runs": 2}
    found = lifetime(model, (x, model(x).detach()), **settings, horizon=640)
    assert found["single"].healthy_score - found["harden"].healthy_score < 0.03 * unit
