"""How often a single fault changes a prediction, and where."""

import math
from collections.abc import Sequence
from typing import Any

from torch import nn

from outlast.campaigns.activations import activations
from outlast.campaigns.assessment import Assessment
from outlast.campaigns.campaign import MEMORY, start
from outlast.campaigns.inquiry import Inquiry
from outlast.campaigns.outcomes import Prediction
from outlast.campaigns.population import Population
from outlast.campaigns.subject import Subject
from outlast.errors import InputError, require_count
from outlast.faults.kinds import Fault
from outlast.faults.wear import Wear
from outlast.jobs.jobs import Jobs
from outlast.stats.strata import Goal


def assess(
    model: nn.Module,
    x: Any,
    fault: Fault | str = "bitflip",
    *,
    on: str | Sequence[str] = "links",
    match: str | Sequence[str] = (),
    exclude: str | Sequence[str] = (),
    relative_margin: float | None = None,
    margin: float | None = None,
    budget: int | None = None,
    exhaustive: bool = False,
    any_input: bool = False,
    labels: Any = None,
    prediction: Prediction = "class",
    tolerance: float | None = None,
    memory: float = MEMORY,
    seed: int = 0,
    jobs: Jobs | None = None,
) -> Assessment:
    """Estimate the share of (fault, input) pairs whose prediction changes: overall, by layer and by bit.

    Faults strike `on` what a Wear can strike, or on "activations", narrowed by `match` and `exclude`.
    Sampling stops at the first of `relative_margin` (by default 0.1), `margin` and a `budget` of pairs,
    unless it is `exhaustive`. With `any_input`, each fault meets every input, which also gives the share of
    faults that corrupt at least one. The other arguments are those of `replay`.

    >>> import outlast, torch
    >>> model = torch.nn.Linear(2, 2, bias=False)
    >>> _ = torch.nn.init.eye_(model.weight)
    >>> result = outlast.assess(model, torch.tensor([[2.0, 1.0], [1.0, 2.0]]), "dead", exhaustive=True)
    >>> result.sdc.value, result.any_input.value
    (0.25, 0.5)
    """
    require_count("seed", seed, low=0)
    has_goal = (margin, relative_margin, budget) != (None, None, None)
    if exhaustive and has_goal:
        raise InputError("An exhaustive count takes no margin and no budget.")
    goal = Goal(margin, relative_margin if has_goal else 0.1, budget)
    subject = Subject.checked(model, x, labels, prediction, tolerance)
    if any_input and budget is not None and budget < len(subject):
        raise InputError(f"With any_input each fault takes {len(subject):,} pairs: more than the budget.")

    parts = (on,) if isinstance(on, str) else tuple(on)
    is_transient = parts == ("activations",)
    wear = Wear(fault, "nodes" if is_transient else parts, match=match, exclude=exclude)
    if is_transient:
        groups, spared = activations(subject, wear.match, wear.exclude)
    else:
        groups, spared = wear.groups(model), []
    population = Population(wear, groups)
    if exhaustive and population.is_random:
        raise InputError(f"{wear.fault} draws values at random, so it cannot be counted. Give a margin.")

    sites, most = [(group.site, group.name) for group in groups], budget or math.inf
    with start(subject, sites, faults=most, pairs=most, memory=memory, jobs=jobs) as campaign:
        inquiry = Inquiry(campaign, population, len(subject), seed)
        findings = inquiry.count() if exhaustive else inquiry.sample(goal, any_input)
    settings = {
        "fault": repr(wear.fault),
        "on": parts,
        "match": wear.match,
        "exclude": wear.exclude,
        **({"exhaustive": True} if exhaustive else vars(goal)),
        "any_input": findings.every_input,
        "inputs": len(subject),
        "labels": subject.labels is not None,
        "changed_if": str(subject.criterion),
        "seed": seed,
    }
    return Assessment(findings, goal, spared, settings)
