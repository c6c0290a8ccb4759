"""Running rounds of pairs, tallying them, and remembering the faults that did most harm."""

from dataclasses import dataclass, replace

import numpy as np

from outlast.batches import slices
from outlast.campaigns import outcomes
from outlast.campaigns.campaign import Campaign
from outlast.campaigns.outcomes import Records
from outlast.campaigns.population import Population
from outlast.campaigns.workload import Workload
from outlast.faults.injections import Injections
from outlast.stats.rates import Floats
from outlast.stats.strata import Goal, Integers, Survey

_OUTCOMES = {
    "sdc": outcomes.CHANGED,
    "corrected": outcomes.CORRECTED,
    "non_finite": outcomes.NON_FINITE,
    "without_effect": outcomes.WITHOUT_EFFECT,
    "unused": outcomes.UNUSED,
}
_WORST = 20
_WITNESS = np.dtype([("row", np.int64), ("non_finite", np.bool_)])
_FAILURES_AT_ONCE, _PAIRS_AT_ONCE = 2**20, 2**24


@dataclass(frozen=True)
class WorstFaults:
    """Faults, worst first, and the `harm` that each is thought to do. A witness is a row that it changed."""

    faults: Injections
    harm: Floats
    witnesses: Records

    def joined_by(self, faults: Injections, harm: Floats, flags: Integers, rows: Integers) -> WorstFaults:
        """The worst of these and some more, with no component twice."""
        found = np.argsort(-harm, kind="stable")[: min(8 * _WORST, np.count_nonzero(harm))]
        ends = flags[found] & (outcomes.CHANGED | outcomes.NON_FINITE)
        columns = (2 * (ends == outcomes.CHANGED) + (ends != 0)).argmax(1)  # One with an answer shows more.
        witnesses = np.empty(len(found), _WITNESS)
        witnesses["row"] = np.broadcast_to(rows, flags.shape)[found, columns]
        witnesses["non_finite"] = flags[found, columns] & outcomes.NON_FINITE
        witnesses = np.append(self.witnesses, witnesses)
        faults, harm = (
            Injections(self.faults.schedule + faults.take(found)),
            np.append(self.harm, harm[found]),
        )
        _, distinct = np.unique(faults.firsts.failures[["site", "tensor", "index", "bit"]], return_index=True)
        distinct.sort()  # Ties stay in the order that they were met in.
        return WorstFaults(Injections(faults.take(distinct)), harm[distinct], witnesses[distinct]).ranked()

    def ranked(self) -> WorstFaults:
        """The worst few, in order."""
        order = np.argsort(-self.harm, kind="stable")[:_WORST]
        return WorstFaults(Injections(self.faults.take(order)), self.harm[order], self.witnesses[order])


@dataclass(frozen=True)
class Findings:
    """The tally of so many `pairs`, in which each fault met one input or `every_input`."""

    population: Population
    survey: Survey
    pairs: int
    every_input: bool
    worst: WorstFaults  # Their harm is the share of inputs that each was seen to corrupt.
    route: str
    stakes: float  # The unit of what was "lost" and "gained".


class Sampler:
    """The faults of a population, tried on a workload's inputs."""

    def __init__(self, campaign: Campaign, population: Population, workload: Workload, seed: int) -> None:
        self._campaign, self._population, self._rows = campaign, population, np.arange(len(workload))
        self._stakes, self._kinds = workload.stakes, workload.task.kinds
        self._rng = np.random.default_rng(seed)
        self._pairs = 0
        self._start_afresh()

    def sample(self, goal: Goal, every_input: bool) -> Findings:
        """Sample until the goal is reached, or count every pair if that turns out to be less work."""
        each = len(self._rows) if every_input else 1
        goal = goal if goal.budget is None else replace(goal, budget=goal.budget // each)
        aims = ("any_input", "sdc") if every_input else ("sdc",)
        census = np.inf if self._population.is_random else self._population.count * len(self._rows) / each
        drawn = 0
        while size := max(goal.next_round(drawn, self._survey.rate(aim)) for aim in aims):
            if census <= min(drawn + size, (goal.budget or np.inf) - drawn):
                return self.count()
            strata = self._survey.allocate(min(size, self._faults_at_once(each)), aims[0], self._rng)
            faults = Injections(self._population.draw(strata, self._rng))
            if every_input:
                self._tally(strata, faults, self._campaign.crossed(faults, self._rows, "Assessing"))
            else:
                rows = self._rng.integers(len(self._rows), size=len(faults))
                self._tally(strata, faults, self._campaign.paired(faults, rows, "Assessing"), rows[:, None])
            drawn += len(faults)
        if not every_input:
            self._rank_worst()
        return self._findings(every_input)

    def count(self) -> Findings:
        """Try every fault on every input."""
        self._start_afresh()
        for part in slices(self._population.count, self._faults_at_once(len(self._rows))):
            strata, listed = self._population.listed(part)
            faults = Injections(listed)
            self._tally(strata, faults, self._campaign.crossed(faults, self._rows, "Counting"))
        return self._findings(every_input=True)

    def _start_afresh(self) -> None:
        self._survey = self._population.survey()
        none = Injections(self._population.listed(slice(0, 0))[1])
        self._worst = WorstFaults(none, np.empty(0), np.empty(0, _WITNESS))

    def _tally(
        self, strata: Integers, faults: Injections, found: Records, rows: Integers | None = None
    ) -> None:
        """Each fault met its own of the `rows`, or else all."""
        flags, lost = found["flags"], found["lost"] / self._stakes
        shares = {name: (flags & flag != 0).mean(1) for name, flag in _OUTCOMES.items()}
        ends = flags & (outcomes.CHANGED | outcomes.ALARMED)
        shares["silent"] = (ends == outcomes.CHANGED).mean(1)
        shares["detected"] = (ends == outcomes.CHANGED | outcomes.ALARMED).mean(1)
        shares["harmful"] = (flags & (outcomes.CHANGED | outcomes.CORRECTED) != 0).mean(1)
        shares |= {"lost": lost.clip(0, 1).mean(1, float), "gained": (-lost).clip(0, 1).mean(1, float)}
        shares |= {kind: (found["differences"][..., k] != 0).mean(1) for k, kind in enumerate(self._kinds)}
        self._survey.record(strata, {**shares, "any_input": np.ceil(shares["sdc"])})
        self._pairs += flags.size
        harm = shares["sdc"]
        if rows is not None:  # Of the faults seen once, those from the worst strata are likeliest to be bad.
            harm = harm * self._survey.expected("sdc")[strata]
        self._worst = self._worst.joined_by(faults, harm, flags, self._rows if rows is None else rows)

    def _rank_worst(self) -> None:
        """One input says little about a fault, so a twentieth more work goes into ranking the worst."""
        if faults := self._worst.faults:
            count = int(np.clip(self._pairs // 20 // len(faults), 1, len(self._rows)))
            rows = np.sort(self._rng.choice(self._rows, count, replace=False))
            corrupted = (self._campaign.crossed(faults, rows, "Ranking")["flags"] & outcomes.CHANGED).sum(1)
            # The input that first showed a fault counts too.
            self._worst = replace(self._worst, harm=(corrupted + 1) / (count + 1)).ranked()

    def _findings(self, every_input: bool) -> Findings:
        route = self._campaign.route
        return Findings(
            self._population, self._survey, self._pairs, every_input, self._worst, route, self._stakes
        )

    def _faults_at_once(self, inputs_each: int) -> int:
        return max(1, min(_PAIRS_AT_ONCE // inputs_each, int(_FAILURES_AT_ONCE / self._population.extent)))
