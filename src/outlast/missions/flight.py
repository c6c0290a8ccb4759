"""A design's figures at a repair interval, and the search for the longest interval that will do."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, dataclass, field, replace
from functools import partial
from itertools import count

import numpy as np

from outlast.batches import slices
from outlast.evaluation.scorer import Z
from outlast.faults.upsets import Upsets
from outlast.jobs.jobs import Arrays, Pool
from outlast.missions.bench import Bench, Healthy, States
from outlast.missions.design import Design
from outlast.missions.exposure import Exposure, Look
from outlast.missions.leaks import Leaks, Part
from outlast.missions.requirement import Requirement
from outlast.stats.estimate import Estimate
from outlast.stats.rates import Floats, Sums, complement

type Figures = dict[str, Estimate]

_FIRST_ROUND, _TASKS_IN_A_ROUND = 8, 4
_BEFORE_GIVING_UP = 32  # States for a limit that they have not yet been seen to break.
_STATES_IN_A_TASK, _PATTERNS_IN_A_TASK = 512, 2**20
_WIDTH = 0.4  # Of an interval that is narrow enough, as a share of its value.
_SEARCHES, _WORTH_TRYING, _SLACK = 3, 1.25, 0.9
_SHORTEST_HOURS = 1 / 3600


@dataclass(frozen=True)
class Tally:
    """What the states of a `look` showed, as `Bench.try_states` gives it."""

    look: Look
    weight: Floats = field(default_factory=lambda: np.empty(0))
    wrong: Floats = field(default_factory=lambda: np.empty(0))
    down: Floats = field(default_factory=lambda: np.empty((0, 3)))

    def __len__(self) -> int:
        return len(self.weight)

    def extended(self, found: Sequence[Arrays]) -> Tally:
        """With further states."""
        names = "weight", "wrong", "down"
        return Tally(
            self.look, *(np.concatenate([getattr(self, k), *(each[k] for each in found)]) for k in names)
        )

    def padded(self, size: int) -> Tally:
        """As it would be with so many states, if no further one did harm."""
        more = size - len(self)
        return self.extended(
            [{"weight": np.ones(more), "wrong": np.zeros(more), "down": np.zeros((more, 3))}]
        )

    def repeated(self, size: int) -> Tally:
        """As it would be with so many states, if further ones were like these."""
        again = np.arange(size * bool(len(self))) % max(len(self), 1)
        return Tally(self.look, self.weight[again], self.wrong[again], self.down[again])

    def share(self, look: Look, samples: Floats, most: float) -> Floats:
        """The mean over all of a look's moments, and its two ends, each from its column of the `samples`."""
        if not (tried := self.look).chance:
            return np.zeros(3)
        w, z = self.weight[:, None], np.broadcast_to(samples / most, (len(self), 3))
        terms = w + 0 * z, w * z, w**2 + 0 * z, w**2 * z, (w * z) ** 2
        sums = Sums(*(each.sum(0) for each in terms), heaviest=np.full(3, 1 / (1 - tried.steered)))  # type: ignore[misc]
        found = (most * np.nan_to_num(sums.rates().diagonal())).clip(0, 1)
        chance = max(look.chance, tried.chance * look.load / tried.load)
        doubt = Z * tried.exposure.doubt
        return np.asarray(chance * found * [1, 1 / (1 + doubt), 1 + doubt]).clip(0, 1)


@dataclass(frozen=True)
class Flight:
    """One design on one mission. It draws at most so many `samples` for each look.

    `known` has the figures that no interval changes: the coverage, and the wrong answers of transient faults.
    `suspicion` says which bits of each part to steer states towards.
    """

    pool: Pool[Bench]
    number: int
    design: Design
    leaks: Leaks
    healthy: Healthy
    upsets: Upsets
    hours: float
    require: Requirement | None
    known: Figures
    suspicion: Mapping[Part, Floats]
    samples: int
    seed: int

    def fly(self, every: float, least: int = 0) -> list[Tally]:
        """Sample until the verdict is clear, and the figures are precise or rest on the `least` samples."""
        tallies = [Tally(look) for look in self._looks(every)]
        is_counted = not least and self._meets(tallies)  # Then it would, if all that got through did harm.
        unfinished = [] if is_counted else list(range(len(tallies)))
        for number in count():
            if not (places := [k for k in unfinished if self._can_grow(tallies[k])]):
                break
            for place in places:
                tallies[place] = self._doubled(tallies[place], (self.seed, self.number, place, number))
            unfinished = self._unfinished(tallies, least)
        return tallies

    def figures(self, tallies: list[Tally], looks: list[Look] | None = None) -> Figures:
        """The tallies' figures, or a cautious forecast of those of other `looks`."""
        looks, heaviest = looks or [tally.look for tally in tallies], self.healthy.heaviest
        wrong = tallies[0].share(looks[0], tallies[0].wrong[:, None], 1)
        down = [tally.share(look, tally.down, heaviest) for tally, look in zip(tallies, looks, strict=True)]
        lasts = np.prod([(1 - own) ** look.repeats for own, look in zip(down[1:], looks[1:], strict=True)], 0)
        return {
            "wrong_per_million": Estimate(
                *(1e6 * (wrong + astuple(self.known["transient"])).clip(0, 1)).tolist()
            ),
            "survival": Estimate(*lasts[[0, 2, 1]].tolist()),
            "availability": complement(Estimate(*down[0].tolist())),
            "coverage": self.known["coverage"],
        }

    def longest_interval(self, every: float, tallies: list[Tally]) -> float | None:
        """The longest that was tried and met the requirement. Each is forecast from the one before."""
        if self.require is None:
            return None
        best = every if self._meets(tallies) else 0.0
        if not self.design.repairs or self.design.reloads_at_once:
            return self.hours if best else None
        too_long, exposure = np.inf if best else every, tallies[0].look.exposure
        counted = _SLACK * _longest(
            lambda every: self._meets([Tally(look) for look in replace(exposure, every=every).looks()]),
            self.hours,
        )
        if best < counted < too_long and self._meets(self.fly(counted)):
            best = counted
        for _ in range(_SEARCHES):
            every = _longest(
                partial(self._forecast_meets, [t.repeated(self.samples) for t in tallies]), self.hours
            )
            every = min(every if every == self.hours else _SLACK * every, too_long / _WORTH_TRYING)
            if not every > max(best * _WORTH_TRYING, 2 * counted) and (every != self.hours or best == every):
                break
            tallies = self.fly(every)
            best, too_long = (every, too_long) if self._meets(tallies) else (best, every)
        return best or None

    def _meets(self, tallies: list[Tally], looks: list[Look] | None = None) -> bool:
        return bool(self.require and self.require.verdict(self.figures(tallies, looks)))

    def _looks(self, every: float) -> list[Look]:
        design, upsets = self.design, self.upsets
        rate = 0 if design.reloads_at_once else upsets.per_bit_day / 24
        every = min(every, self.hours) if design.repairs else self.hours
        if not (leaks := self.leaks).reaches(rate * every):
            leaks = Leaks(design.member, upsets.fault, rate * every, np.random.default_rng(self.seed))
        exposure = Exposure(
            leaks,
            leaks.weighed(self.suspicion),
            design.members,
            design.needed,
            clears=design.strategy.repair is not None,
            votes=design.votes,
            rate=rate,
            hours=self.hours,
            every=every,
        )
        return exposure.looks()

    def _forecast_meets(self, tallies: list[Tally], every: float) -> bool:
        return self._meets(tallies, replace(tallies[0].look.exposure, every=every).looks())

    def _can_grow(self, tally: Tally) -> bool:
        return tally.look.chance > 0 and len(tally) < self.samples

    def _doubled(self, tally: Tally, seed: tuple[int, ...]) -> Tally:
        more = min(max(len(tally), _FIRST_ROUND), self.samples - len(tally))
        sizes = more / _TASKS_IN_A_ROUND, _STATES_IN_A_TASK, _PATTERNS_IN_A_TASK / tally.look.patterns
        parts = slices(more, math.ceil(min(sizes)))
        seed += float(tally.look.exposure.every).as_integer_ratio()  # Other intervals get other samples.
        tasks = [States(self.number, tally.look, p.stop - p.start, (*seed, p.start)) for p in parts]
        return tally.extended(self.pool.map(Bench.try_states, tasks, self.design.strategy.name))

    def _unfinished(self, tallies: list[Tally], least: int) -> list[int]:
        """The looks that need more samples: for a limit that they could still decide, or for precision."""
        figures, undecided = self.figures(tallies), set()
        if self.require and self.require.verdict(figures) is None:
            at_best = self.require.verdicts(self.figures([each.padded(self.samples) for each in tallies]))
            as_seen = self.require.verdicts({k: Estimate(*[each.value] * 3) for k, each in figures.items()})
            verdicts = self.require.verdicts(figures)
            undecided = {k for k in verdicts if verdicts[k] is None and (at_best[k] or not as_seen[k])}
            if not least and not all(at_best.values()):  # A search has no use for a clear failure.
                return []
            # If there will be no verdict, the figures are all the answer.
            least = max(4 * least, _BEFORE_GIVING_UP * bool(least))
        losses = figures["wrong_per_million"], complement(figures["survival"])
        is_wide = [loss.high - loss.low > _WIDTH * loss.value for loss in losses]
        is_open = bool(undecided & {"wrong_per_million", "availability"}), "survival" in undecided
        risks = [each.look.chance * each.look.repeats / max(len(each), 1) for each in tallies[1:]]
        return [  # The first look gives all figures but survival. Of the others, the most doubtful goes on.
            place
            for kind, place in enumerate([0, 1 + int(np.argmax(risks))])
            if is_open[kind] or (is_wide[kind] and len(tallies[place]) < least)
        ]


def _longest(will_do: Callable[[float], bool], hours: float) -> float:
    """By bisection, on a logarithmic scale; 0 if even the shortest interval will not do."""
    low, high = min(_SHORTEST_HOURS, hours), hours
    if will_do(high) or not will_do(low):
        return high * will_do(high)
    while high > 1.02 * low:
        middle = (low * high) ** 0.5
        low, high = (middle, high) if will_do(middle) else (low, middle)
    return low
