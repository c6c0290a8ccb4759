"""Choosing among recipes, by trying each on rows of their own."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from torch import nn

from outlast.evaluation.scorer import Scorer
from outlast.hardening.method import Context
from outlast.hardening.methods import Recipe, applied, name_of
from outlast.hardening.scoring import compare
from outlast.jobs.jobs import Jobs

# A code's rounding can tip a tied row either way, which is no reason to go without it.
_ROUNDING = 0.002


class Choice(NamedTuple):
    """The best `recipe`, which may be empty, the `model` that it made, and the scores of all `tried`."""

    recipe: Recipe
    model: nn.Module
    tried: pd.DataFrame


def choose(
    model: nn.Module,
    recipes: Sequence[Recipe],
    context: Context,
    scorer: Scorer,
    runs: int,
    jobs: Jobs,
) -> Choice:
    """The recipe with the best damaged score, among those that gain more damaged than they lose clean.

    List the simplest first: a later one must win by more than rounding.
    """
    recipes = [(), *recipes]
    models = [applied(model, recipe, context) for recipe in recipes]
    outcomes = compare(models, scorer, context, runs, jobs, "Choosing")
    clean, damaged = np.array([[scores.runs.mean() for scores in outcome] for outcome in outcomes]).T

    rounding = _ROUNDING * scorer.span
    # Giving every input one answer is perfectly sturdy, so only a gain over that counts.
    gain = damaged - max(damaged[0], scorer.constant) + rounding * np.array(list(map(_only_rounds, recipes)))
    loss = (clean[0] - clean).clip(min=0)
    merit = np.where(gain > loss, gain, -np.inf)
    best = int(np.argmax(merit >= merit.max() - rounding))  # The empty recipe, if none qualifies.

    scores = {"clean": clean, "damaged": damaged, "chosen": np.arange(len(recipes)) == best}
    tried = pd.DataFrame(scores, pd.Index([name_of(recipe) for recipe in recipes], name="methods"))
    return Choice(recipes[best], models[best], tried)


def _only_rounds(recipe: Recipe) -> bool:
    return bool(recipe) and not any(method.learns for method in recipe)
