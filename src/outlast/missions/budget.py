"""Choosing a code for each tensor, within a budget of storage or time."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass

import numpy as np
import pandas as pd
from scipy.optimize import Bounds, LinearConstraint, milp
from torch import nn

from outlast.errors import InputError, require_between
from outlast.faults.sites import sites_of
from outlast.hardening.codes import ChosenCodes, Dec, Secded, SpareBits, has_spare_bits
from outlast.hardening.memory import stores_of
from outlast.hardening.method import Context
from outlast.life.strategies import Strategy
from outlast.missions.design import Design, least_seconds
from outlast.missions.leaks import Leaks, part_of
from outlast.missions.parts import SingleUpsets

_SOLVER_SECONDS = 20


@dataclass(frozen=True, kw_only=True)
class Budget:
    """What protection may add, as shares of what the unprotected model takes.

    Args:
        storage: Of its bytes: 0.1 is a tenth more.
        time: Of its time for one answer, as measured on this machine.
    """

    storage: float | None = None
    time: float | None = None

    def __post_init__(self) -> None:
        if not self.limits:
            raise InputError("A budget needs a limit, such as storage=0.1 or time=0.05.")
        for name, limit in self.limits.items():
            require_between(name, limit, 0)

    @property
    def limits(self) -> dict[str, float]:
        """Those that were given."""
        return {name: limit for name, limit in asdict(self).items() if limit is not None}

    def __str__(self) -> str:
        return " and ".join(f"{100 * limit:g}% more {name}" for name, limit in self.limits.items())


def choose_codes(
    budget: Budget, plain: Design, context: Context, singles: SingleUpsets, density: float
) -> ChosenCodes:
    """Those that prevent most harm at a `density` of upsets per bit. The `singles` are drawn by tensor."""
    whole = {"storage": plain.storage_bytes, "time": plain.seconds(context.task, context.inputs)}
    options = pd.DataFrame(_options(plain.member, context, singles, density, whole["time"]))
    options = options[options["prevented"] > 0]
    costs = np.array([options[name] / whole[name] for name in budget.limits])
    limits = np.array(list(budget.limits.values()))
    fits = (costs <= limits[:, None]).all(0)
    if not fits.any():
        raise InputError(f"No code both helps and fits within {budget}. Allow more.")
    options, costs = options[fits], costs[:, fits]
    found = milp(  # In millionths, since the solver takes less than one for 0.
        -1e6 * options["prevented"] / options["prevented"].max(),
        integrality=1,
        bounds=Bounds(0, 1),
        constraints=[
            LinearConstraint(1e6 * costs, ub=1e6 * limits),
            LinearConstraint(pd.get_dummies(options["tensor"], dtype=float).T, ub=1),
        ],
        options={"mip_rel_gap": 1e-9, "time_limit": _SOLVER_SECONDS},
    )
    assert found.x is not None  # Choosing nothing always fits.
    chosen = options[found.x > 0.5]
    return ChosenCodes(tuple(zip(chosen["tensor"], chosen["code"], strict=True)))


def _options(
    model: nn.Module, context: Context, singles: SingleUpsets, density: float, plain_seconds: float
) -> Iterator[dict[str, str | float]]:
    """Each tensor under each code that it can take: the harm that is prevented, and the costs."""
    rates, factors = singles.harm()
    sites = {site.name: site for site in context.sites(model)}
    for code in SpareBits.name, Dec.name, Secded.name:
        names = [name for name, site in sites.items() if code != SpareBits.name or has_spare_bits(site)]
        if not names:
            continue
        coding = ChosenCodes(tuple((name, code) for name in names))
        design = Design.of(Strategy(code, 1, hardening=[coding]), model, context)
        leaks = Leaks(design.member, singles.upsets.fault, density, np.random.default_rng(context.seed))
        left = leaks.by_tensor(leaks.expected(np.array([density]))[0] * leaks.weighed(rates))
        stores, coded = {id(each.words): each for each in stores_of(design.member)}, sites_of(design.member)
        own = [stores[id(coded[name].tensor)] for name in names]
        # A pass costs more than its reads, so they are scaled up to what the whole design adds.
        seconds = np.array([least_seconds(store.read) for store in own])
        seconds *= max((design.seconds(context.task, context.inputs) - plain_seconds) / seconds.sum(), 1)
        for name, store, each in zip(names, own, seconds.tolist(), strict=True):
            bare = density * sites[name].bits * rates[part_of(sites[name])].mean()
            storage = store.checks.nbytes * (code != SpareBits.name)
            prevented = factors[name] * (bare - left[name])
            yield {"tensor": name, "code": code, "prevented": prevented, "storage": storage, "time": each}
