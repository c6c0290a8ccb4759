"""What the runs say of Lincoln and Skrzypek's claims. Errors are 1,000 times the mean squared error."""

from collections.abc import Mapping
from dataclasses import asdict

import numpy as np
import pandas as pd

from outlast.papers.lincoln_skrzypek.drift import ALONE, TEACHER_PASSES, drift_model
from outlast.papers.lincoln_skrzypek.synergy import MONOPOLY, PASSES, SIZES, USUAL_NAME
from outlast.papers.lincoln_skrzypek.tolerance import COLD_SPARES, HOT_SPARES, SINGLE
from outlast.papers.lincoln_skrzypek.trial import MEMBERS, PASS, TAUGHT, USUAL
from outlast.papers.reproduction import Finding, by_run, exceeds, with_margin
from outlast.stats.estimate import Estimate
from outlast.stats.survival import median_life, ratio_of_medians

FEEDBACK, NO_FEEDBACK = "average, feedback", "average, no feedback"
_CONVENTIONAL = ("3 copies, voted", "5 copies, voted", HOT_SPARES, COLD_SPARES)
_EARLY = 2000

# The paper's words as numbers.
_ADVANTAGE = 1.1  # "A cluster advantage".
_MARGINAL = pd.Interval(10, 100)  # "Learned even marginally". The best constant answer has an error of 109.
_AGREED = 0.1  # "Convergence": the members differ by this share of what they did at first.
_GOOD_FIT = 0.5  # R².


def life_table(lives: pd.DataFrame) -> pd.DataFrame:
    """Each scheme's median life in passes, and its ratio to the single network's."""
    rows = {}
    for scheme, own in lives.groupby("scheme", sort=False):
        life = median_life(own["life"].to_numpy(), own["censored"].to_numpy(), most=np.inf)
        rows[scheme] = {
            f"{name}_{part}".removesuffix("_value"): number
            for name, estimate in {"life": life, "ratio": _ratio(lives, str(scheme), SINGLE)}.items()
            for part, number in asdict(estimate).items()
        } | {"mean_life": own["life"].mean(), "survivors": own["censored"].sum()}
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("scheme")


def findings(runs: Mapping[str, pd.DataFrame]) -> dict[str, Finding]:
    """Every answer comes from the runs."""
    lives, outside = runs["lives"], runs["generalisation"]
    sized = runs["advantage"][runs["advantage"]["recipe"].isin(SIZES)]
    return {
        "advantage": _advantage(runs["advantage"]),
        "hidden_size": _hidden_size(sized),
        "equal_size": _equal_size(sized),
        "generalisation": Finding(
            "Does a cluster generalise better outside the spheres?",
            [exceeds(outside["cluster"], outside["single"])],
            f"It is right on {with_margin(outside['cluster'])}% of points, and a single network on "
            f"{with_margin(outside['single'])}%.",
        ),
        "tolerance": Finding(
            "Does a cluster outlast a single network?",
            [_ratio(lives, scheme, SINGLE).low > 1 for scheme in (NO_FEEDBACK, FEEDBACK)],
            f"It lasts {_ratio(lives, NO_FEEDBACK, SINGLE):.2f} times as long without feedback, and "
            f"{_ratio(lives, FEEDBACK, SINGLE):.2f} with it.",
        ),
        "feedback": _feedback(runs["tolerance"], lives),
        "weight_rule": _weight_rule(runs["weight_rule"], lives),
        "spares": Finding(
            "Does a cluster with feedback outlast conventional redundancy?",
            [_ratio(lives, FEEDBACK, other).low > 1 for other in _CONVENTIONAL],
            "Its life over that of "
            + "; ".join(f"{other}: {_ratio(lives, FEEDBACK, other):.2f}" for other in _CONVENTIONAL)
            + ".",
        ),
        "drift": _drift(runs["drift"]),
        "self_organisation": _self_organisation(runs["self_organisation"]),
        "drift_model": _drift_model(drift_model(runs["drift"])),
    }


def _ratio(lives: pd.DataFrame, scheme: str, other: str) -> Estimate:
    first, second = (lives[lives["scheme"] == name] for name in (scheme, other))
    return ratio_of_medians(
        *(each[column].to_numpy()[None] for each in (first, second) for column in ("life", "censored"))
    )


def _advantage(table: pd.DataFrame) -> Finding:
    gains, errors = (by_run(table, ["passes", "recipe"], name) for name in ("advantage", "member_error"))
    marginal = [exceeds(gains[case], _ADVANTAGE) for case in gains if errors[case].mean() in _MARGINAL]
    taught = by_run(table[table["passes"] == TAUGHT], ["recipe"], "advantage")
    recipe = str(taught.mean().idxmax())
    return Finding(
        "Is there a cluster advantage whenever the task is partly learnt?",
        marginal or [False],
        f"It is clearly above {_ADVANTAGE} in {sum(marginal)} of {len(marginal)} such cases. After "
        f"{TAUGHT:,} passes it is {with_margin(taught[USUAL_NAME], 3)} for the usual cluster, and greatest "
        f"with {recipe}: {with_margin(taught[recipe])}.",
    )


def _hidden_size(table: pd.DataFrame) -> Finding:
    errors, first = by_run(table, ["passes", "hidden"], "member_error"), PASSES[0]
    sizes = table["hidden"].min(), USUAL.hidden, table["hidden"].max()
    return Finding(
        "Can more hidden nodes make a network worse?",
        [exceeds(errors[passes, sizes[-1]], errors[passes, USUAL.hidden]) for passes in PASSES],
        f"After {first} passes its error is "
        + "; ".join(f"{with_margin(errors[first, size])} with {size}" for size in sizes)
        + ".",
    )


def _equal_size(table: pd.DataFrame) -> Finding:
    single, cluster = (by_run(table, ["passes", "hidden"], name) for name in ("member_error", "error"))
    wide, first = MEMBERS * USUAL.hidden, PASSES[0]
    return Finding(
        "Does a cluster beat one network with as many hidden nodes?",
        [exceeds(single[passes, wide], cluster[passes, USUAL.hidden]) for passes in PASSES],
        f"After {first} passes its error is {with_margin(cluster[first, USUAL.hidden])}, against "
        f"{with_margin(single[first, wide])} for one network of {wide}.",
    )


def _feedback(history: pd.DataFrame, lives: pd.DataFrame) -> Finding:
    early = by_run(history[history["passes"] == _EARLY], ["scheme"], "error")
    longer = _ratio(lives, FEEDBACK, NO_FEEDBACK)
    return Finding(
        "Does feedback add fault tolerance?",
        [exceeds(early[NO_FEEDBACK], early[FEEDBACK]), longer.low > 1],
        f"After {_EARLY:,} passes the error is {with_margin(early[FEEDBACK])} with it and "
        f"{with_margin(early[NO_FEEDBACK])} without. It multiplies life by {longer:.2f}.",
    )


def _weight_rule(rule: pd.DataFrame, lives: pd.DataFrame) -> Finding:
    ratios = [
        _ratio(lives, scheme.replace("average", "printed weights"), scheme)
        for scheme in (NO_FEEDBACK, FEEDBACK)
    ]
    inputs = median_life(rule["inputs"].to_numpy(), np.isinf(rule["inputs"].to_numpy()), most=np.inf)
    return Finding(
        "Does the printed weight rule add fault tolerance?",
        [ratio.low > 1 for ratio in ratios],
        f"It multiplies life by {ratios[0]:.2f} without feedback and {ratios[1]:.2f} with. One member "
        f"holds {MONOPOLY:.0%} of the weight after {inputs:g} inputs; in {rule['chose_best'].sum()} of "
        f"{len(rule)} runs it ends with the best of the {MEMBERS}.",
    )


def _drift(drift: pd.DataFrame) -> Finding:
    errors = by_run(drift[~drift["links_fail"]], ["teacher_passes", "passes"], "error")
    fewest = TEACHER_PASSES[0]
    listed = "; ".join(
        f"{taught:,}, from " + " to ".join(with_margin(errors[taught, passes], 2) for passes in (0, ALONE))
        for taught in TEACHER_PASSES
    )
    return Finding(
        "With no teacher, does a well-taught cluster go on learning, and a badly taught one drift?",
        [
            exceeds(errors[TAUGHT, 0], errors[TAUGHT, ALONE]),
            exceeds(errors[fewest, ALONE], errors[fewest, 0]),
        ],
        f"The error over {ALONE:,} passes, by passes taught: {listed}.",
    )


def _self_organisation(table: pd.DataFrame) -> Finding:
    spread = by_run(table, ["passes"], "between_members")
    last = table[table["passes"] == table["passes"].max()]
    agreed = [passes for passes in spread if exceeds(_AGREED * spread[0], spread[passes])]
    return Finding(
        "Do untaught members converge on one mapping?",
        [bool(agreed)],
        (f"They differ a tenth as much within {agreed[0]} passes. " if agreed else "")
        + f"At the end the outputs vary with the input by {with_margin(last['between_inputs'], 4)}, and "
        f"accuracy is {with_margin(last['accuracy'])}%, where chance gives {100 / PASS:g}%.",
    )


def _drift_model(fits: pd.DataFrame) -> Finding:
    listed = "; ".join(
        f"{'with' if fit['links_fail'] else 'without'} failures over {fit['passes']:,} passes, "
        f"A = {fit['A']:.3f} and R² = {fit['r_squared']:.2f}"
        for fit in fits.reset_index().to_dict("records")
    )
    return Finding(
        "Does the error change by A (mistake − B), with A and B positive?",
        ((fits["A"] > 0) & (fits["B"] > 0) & (fits["r_squared"] >= _GOOD_FIT)).tolist(),
        f"Fitted {listed}.",
    )
