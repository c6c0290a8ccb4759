"""Choosing a rate or a horizon on which the strategies can be told apart."""

from bisect import bisect_left
from dataclasses import replace
from functools import partial

import numpy as np
from torch import nn

from outlast.copying import copied
from outlast.evaluation.loop import Damaged, follow
from outlast.evaluation.scorer import Scorer
from outlast.faults.damage import damage
from outlast.faults.timing import FIT, Exactly
from outlast.faults.wear import Wear
from outlast.modules import evaluating

DEFAULT_HORIZON = 32_000
_LONGEST_HORIZON = 1_024_000
_LIVES = 100  # The best strategies last some tens of times as long as a single network.
_TRIALS = 3


def completed(
    wear: Wear, horizon: int | None, network: nn.Module, scorer: Scorer, drop: float
) -> tuple[Wear, int]:
    """The wear and the horizon, with whichever is missing chosen to span many lives of the single network."""
    if wear.when is not None and (horizon is not None or isinstance(wear.when, Exactly | FIT)):
        return wear, horizon or DEFAULT_HORIZON
    span = horizon or DEFAULT_HORIZON
    fatal = fatal_share(wear, span, network, scorer, drop, up_to=1 / _LIVES)
    share = min(float(f"{_LIVES * fatal:.1g}"), 1)
    if wear.when is None:
        return replace(wear, when=Exactly(fraction=share)), span
    wanted, horizon = 0.95 * share * wear.components(network), 1000
    while horizon < _LONGEST_HORIZON and wear.expected(network, horizon) < wanted:
        horizon *= 2
    return wear, horizon


def fatal_share(
    wear: Wear, span: int, network: nn.Module, scorer: Scorer, drop: float, up_to: float
) -> float:
    """Roughly the share of failures that takes `drop` off the score, or else `up_to`."""
    network, components = copied(network), wear.components(network)

    def score(count: int, seed: int) -> float:
        schedule = replace(wear, when=Exactly(count)).sample(network, span, seed)
        with evaluating(), damage(network, schedule) as damaged:
            hardware = Damaged(damaged.advance, partial(scorer.task.predict, network))
            return float(follow(scorer, hardware, [span], drop, deviations=False).scores.item())

    def is_fatal(count: int) -> bool:
        return bool(np.median([score(count, seed) for seed in range(_TRIALS)]) < scorer.healthy.score - drop)

    counts = np.unique(np.geomspace(1, max(up_to * components, 1), 64).round().astype(int)).tolist()
    first = bisect_left(counts, True, key=is_fatal)
    return counts[first] / components if first < len(counts) else up_to
