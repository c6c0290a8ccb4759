"""Choosing a rate or a horizon on which the strategies can be told apart."""

from bisect import bisect_left
from dataclasses import replace

import numpy as np
from torch import nn

from outlast import calling
from outlast.calling import Inputs
from outlast.copying import copied
from outlast.faults.damage import damage
from outlast.faults.timing import FIT, Exactly
from outlast.faults.wear import Wear
from outlast.scores import Scorer

DEFAULT_HORIZON = 32_000
_LONGEST_HORIZON = 1_024_000
_LIVES = 100  # The best strategies last some tens of times as long as a single network.
_TRIALS = 3


def completed(
    wear: Wear, horizon: int | None, network: nn.Module, test: Inputs, scorer: Scorer, floor: float
) -> tuple[Wear, int]:
    """The wear and the horizon, with whichever is missing chosen to span many lives of the single network."""
    if wear.when is not None and (horizon is not None or isinstance(wear.when, Exactly | FIT)):
        return wear, horizon or DEFAULT_HORIZON
    span = horizon or DEFAULT_HORIZON
    fatal = fatal_share(wear, span, network, test, scorer, floor, up_to=1 / _LIVES)
    share = min(float(f"{_LIVES * fatal:.1g}"), 1)
    if wear.when is None:
        return replace(wear, when=Exactly(fraction=share)), span
    wanted, horizon = 0.95 * share * wear.components(network), 1000
    while horizon < _LONGEST_HORIZON and wear.expected(network, horizon) < wanted:
        horizon *= 2
    return wear, horizon


def fatal_share(
    wear: Wear, span: int, network: nn.Module, inputs: Inputs, scorer: Scorer, floor: float, up_to: float
) -> float:
    """Roughly the share of failures that takes the score under `floor`, or else `up_to`."""
    network, components = copied(network), wear.components(network)

    def score(count: int, seed: int) -> float:
        with damage(network, replace(wear, when=Exactly(count)).sample(network, span, seed)) as damaged:
            damaged.advance(span)
            return float(scorer(calling.predict(network, inputs)))

    def is_fatal(count: int) -> bool:
        return bool(np.median([score(count, seed) for seed in range(_TRIALS)]) < floor)

    counts = np.unique(np.geomspace(1, max(up_to * components, 1), 64).round().astype(int)).tolist()
    first = bisect_left(counts, True, key=is_fatal)
    return counts[first] / components if first < len(counts) else up_to
