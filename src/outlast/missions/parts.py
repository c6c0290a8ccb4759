"""Single upsets, part by part: how many do harm, and how many of those a design corrects or detects."""

from dataclasses import astuple, dataclass

import numpy as np
import pandas as pd

from outlast.batches import Indices, slices
from outlast.campaigns.campaign import MEMORY, start
from outlast.campaigns.outcomes import CHANGED
from outlast.campaigns.workload import Workload
from outlast.faults.injections import Injections
from outlast.faults.schedule import Schedule
from outlast.faults.sites import Sites, sites_of
from outlast.faults.upsets import Upsets
from outlast.faults.wear import Seed, Wear
from outlast.jobs.jobs import Jobs, Pool
from outlast.missions.bench import Bench, Harms
from outlast.missions.design import Design
from outlast.missions.leaks import Leaks, Part, part_of, upsets_in
from outlast.stats.estimate import Estimate
from outlast.stats.rates import Floats, Sums, complement

_PAIRS_IN_A_ROW, _IN_A_TASK = 32, 128  # Rows are shared, since each costs a pass of the healthy model.


@dataclass(frozen=True)
class SingleUpsets:
    """Upsets in the unprotected model, each on one of the `rows`, drawn apart for each part of its memory.

    `parts` says which each one is in, and `bits` has the size of each part, by its kind or its name.
    """

    upsets: Upsets
    bits: pd.Series
    injections: Injections
    parts: Indices
    rows: Indices
    is_harmful: Floats
    sites: Sites

    @classmethod
    def tried(
        cls, workload: Workload, upsets: Upsets, by: str, pairs: int, seed: Seed, jobs: Jobs
    ) -> SingleUpsets:
        """Parts go `by` "kind" or "name". Half of the `pairs` are shared by their size, and half evenly."""
        rng, sites = np.random.default_rng(seed), sites_of(workload.model)
        groups = pd.Series(Wear(upsets.fault).groups(workload.model))
        labels = [getattr(sites[group.name], by) for group in groups]
        by_part = {str(label): list(own) for label, own in groups.groupby(labels)}
        bits = pd.Series({label: sum(g.size * g.width for g in own) for label, own in by_part.items()})
        counts = np.ceil(pairs / 2 * (bits / bits.sum() + 1 / len(bits))).astype(int)
        drawn = [
            Schedule(upsets_in(own, upsets.fault, counts[label], rng), [group.name for group in own])
            for label, own in by_part.items()
        ]
        injections = Injections(Schedule.join(drawn))
        rows = rng.choice(rng.permutation(len(workload))[: pairs // _PAIRS_IN_A_ROW + 1], len(injections))
        with start(workload, [], faults=pairs, pairs=pairs, memory=MEMORY, jobs=jobs) as campaign:
            flags = campaign.paired(injections, rows, "Single upsets")["flags"][:, 0]
        parts = np.arange(len(bits)).repeat(counts)
        return cls(upsets, bits, injections, parts, rows, (flags & CHANGED != 0).astype(float), sites)

    def _by_bit(self) -> dict[Part, Floats]:
        """How many upsets began at each bit of each part, and how many of those did harm."""
        firsts = self.injections.firsts
        counts = {part_of(site): np.zeros((2, 64)) for site in self.sites.values() if site.format}
        for place, name in enumerate(firsts.names):
            own = firsts.failures["tensor"] == place
            bits = firsts.failures["bit"][own]
            counts[part_of(self.sites[name])] += [
                np.bincount(bits, w, 64) for w in (None, self.is_harmful[own])
            ]
        return {part: own[:, : part[1]] for part, own in counts.items()}

    def suspicion(self) -> dict[Part, Floats]:
        """The square of each bit's harmful share, with no bias. It favours bits that always do harm."""
        return {part: k * (k - 1) / np.maximum(n * (n - 1), 1) for part, (n, k) in self._by_bit().items()}

    def harm(self) -> tuple[dict[Part, Floats], pd.Series]:
        """The harmful share at each bit of each kind of site, and a factor on that for each part.

        One harmful upset more is imagined for each kind, and each part starts from 1: none is taken for safe.
        """
        rates = {part: (k + 1 / len(k)) / (n + 1) for part, (n, k) in self._by_bit().items()}
        firsts = self.injections.firsts
        kinds = [rates[part_of(self.sites[name])] for name in firsts.names]
        usual = [kinds[tensor][bit] for tensor, bit in firsts.failures[["tensor", "bit"]].tolist()]
        factors = (np.bincount(self.parts, self.is_harmful) + 1) / (np.bincount(self.parts, usual) + 1)
        return rates, pd.Series(factors, self.bits.index)

    def under(self, design: Design, leaks: Leaks, number: int, pool: Pool[Bench]) -> pd.DataFrame:
        """A row for each part and one for all, with a column of estimates for each figure."""
        harmful, silent = np.flatnonzero(self.is_harmful), self.is_harmful.copy()
        is_plain = design.members == 1 and not design.recipe
        is_sealed = design.needed > 1 or design.has_checksum or leaks.stops_single_upsets
        if not (is_plain or is_sealed) and len(harmful):
            chosen = [harmful[part] for part in slices(len(harmful), _IN_A_TASK)]
            tasks = [Harms(number, self.injections.take(own), self.rows[own]) for own in chosen]
            found = pool.map(Bench.try_harms, tasks, design.strategy.name)
            silent[harmful] = np.concatenate([each["silent"] for each in found])
        everything = np.ones(len(silent))
        bits = np.append(self.bits, self.bits.sum())
        fit = bits * self.upsets.fit_per_bit
        if is_plain or is_sealed:
            coverage = [Estimate(*[float(is_sealed)] * 3)] * len(bits)
        else:
            coverage = list(map(complement, self._shares(silent, self.is_harmful)))
        silent_fit = [
            Estimate(*(rate * end * (not is_sealed) for end in astuple(share)))
            for rate, share in zip(fit.tolist(), self._shares(silent, everything), strict=True)
        ]
        columns = {"bits": bits, "fit": fit, "harmful": self._shares(self.is_harmful, everything)}
        index = pd.Index([*self.bits.index, "all"], name="part")
        return pd.DataFrame(columns | {"coverage": coverage, "silent_fit": silent_fit}, index)

    def _shares(self, marked: Floats, among: Floats) -> list[Estimate]:
        """The share of some upsets that are marked, in each part and then in all."""
        each = self.bits.to_numpy() / np.bincount(self.parts)
        weights = each[self.parts] * among
        terms = weights, weights * marked, weights**2, weights**2 * marked, weights**2 * marked
        sums = [np.append(np.bincount(self.parts, term), term.sum()) for term in terms]
        rates = Sums(*sums, heaviest=np.append(each, each.max())).rates()  # type: ignore[misc]
        return [
            Estimate(*own)
            for own in np.where(np.isnan(rates), np.array([[np.nan], [0], [1]]), rates).T.tolist()
        ]
