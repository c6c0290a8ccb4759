"""How often a single fault changes a prediction, and where."""

import math
from collections.abc import Sequence
from typing import Any

from torch import nn

from outlast.campaigns.assessment import Assessment
from outlast.campaigns.campaign import MEMORY, start
from outlast.campaigns.gallery import worst_examples
from outlast.campaigns.population import Population
from outlast.campaigns.protections import corrects, has_detectors
from outlast.campaigns.sampler import Sampler
from outlast.campaigns.workload import Workload, campaign_arguments, transient_outputs
from outlast.errors import InputError, require_count
from outlast.evaluation.subject import data_in_words, model_in_words
from outlast.faults.components import Group
from outlast.faults.kinds import Fault
from outlast.faults.sites import sites_of
from outlast.faults.wear import Wear
from outlast.faults.wording import fault_in_words
from outlast.jobs.jobs import Jobs
from outlast.stats.strata import Goal
from outlast.tasks.choice import Prediction, Request, TaskLike


def assess(
    model: nn.Module,
    x: Any,
    fault: Fault | str = "bitflip",
    *,
    on: str | Sequence[str] | None = None,
    match: str | Sequence[str] = (),
    exclude: str | Sequence[str] = (),
    relative_margin: float | None = None,
    margin: float | None = None,
    budget: int | None = None,
    exhaustive: bool = False,
    any_input: bool = False,
    labels: Any = None,
    task: TaskLike = None,
    prediction: Prediction | None = None,
    tolerance: float | None = None,
    memory: float = MEMORY,
    seed: int = 0,
    jobs: Jobs | None = None,
) -> Assessment:
    """Estimate the share of (fault, input) pairs whose prediction changes: overall, by layer and by bit.

    Each pair ends as masked, corrected, detected or silent. Sampling stops once any of its goals is met.

    Args:
        model: It stays as it is, and is run in evaluation mode.
        x: A tensor, a tuple or dict of tensors, or a DataLoader.
        fault: What fails, one at a time.
        on: What it strikes, as in a `Wear`: by default all memory for a bit fault, and otherwise links.
            A language model's "cache" may stand beside those.
        match: Patterns for the names that can be struck; by default all.
        exclude: Patterns for those that cannot.
        relative_margin: Stop when the interval is within this share of the rate. With no other goal, 0.1.
        margin: Stop when the interval is within this of the rate.
        budget: Stop after this many pairs.
        exhaustive: Try every fault on every input.
        any_input: Try each sampled fault on every input, to find the share that corrupt at least one.
        labels: The targets of the inputs, which a DataLoader may bring.
        task: What the outputs mean. By default what the model declares, or a plain case.
        prediction: Short for a task: "class", "next-token", "logit", "probability", or a function of the
            healthy and the faulty outputs that returns a bool for each row.
        tolerance: Short for a `Regression` with that tolerance, on each of the model's outputs.
        memory: The bytes that each worker's caches may take.
        seed: Fixes the sample.
        jobs: Workers, progress and resuming.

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
    inputs, labels, settled = campaign_arguments(model, x, labels, Request.of(task, prediction, tolerance))
    workload = Workload.checked(model, inputs, labels, settled)
    if any_input and budget is not None and budget < len(workload):
        raise InputError(f"With any_input each fault takes {len(workload):,} pairs: more than the budget.")

    wear = Wear(fault, on, match=match, exclude=exclude)
    groups, spared = _places(workload, wear)
    population = Population(wear, groups)
    if exhaustive and population.is_random:
        raise InputError(f"{wear.fault} draws values at random, so it cannot be counted. Give a margin.")

    sites, most = [(group.site, group.name) for group in groups], budget or math.inf
    with start(workload, sites, faults=most, pairs=most, memory=memory, jobs=jobs, sorts=True) as campaign:
        sampler = Sampler(campaign, population, workload, seed)
        findings = sampler.count() if exhaustive else sampler.sample(goal, any_input)
    settings = {
        "model": model_in_words(model),
        "data": data_in_words(workload.inputs),
        "fault": repr(wear.fault),
        "fault_in_words": fault_in_words(wear.fault),
        "on": wear.on,
        "corrects": corrects(model),
        "detects": has_detectors(model),
        "left_out": spared,
        "match": wear.match,
        "exclude": wear.exclude,
        **({"exhaustive": True} if exhaustive else vars(goal)),
        "any_input": findings.every_input,
        "inputs": len(workload),
        "labels": workload.targets is not None,
        "task": str(settled),
        "score": workload.task.score_name(labelled=True),
        "unused_metric": settled.score_name(labelled=True) if settled.has_metric else None,
        "changed_if": settled.changed_if,
        "seed": seed,
    }
    stored = sites_of(model)
    parts = [stored[group.name].kind if group.site == "weight" else group.site for group in groups]
    return Assessment(
        findings, goal, settings, settled.kinds, worst_examples(workload, findings.worst), parts
    )


def _places(workload: Workload, wear: Wear) -> tuple[list[Group], str]:
    """What a wear can strike, and a sentence on what it spares."""
    if wear.is_transient:
        outputs = transient_outputs(workload.model, workload.inputs, workload.task, wear)
        return outputs.layers, outputs.left_out
    if "cache" not in wear.on:
        return wear.groups(workload.model), wear.left_out(workload.model)
    if wear.match or wear.exclude:
        raise InputError("With `match` or `exclude`, assess the cache apart from what the model stores.")
    groups, spared = _places(workload, Wear(wear.fault, [part for part in wear.on if part != "cache"]))
    return groups + _places(workload, Wear(wear.fault, "cache"))[0], spared
