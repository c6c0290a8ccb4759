"""Applying methods to a copy of a model, and choosing those worth trying against a wear."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from outlast.copying import copied
from outlast.crossbars.layers import tiles_of
from outlast.errors import InputError, listing, require_between, require_choice, require_count
from outlast.faults.kinds import as_hits
from outlast.faults.records import SITES, Failures, blank_failures
from outlast.faults.schedule import Schedule
from outlast.faults.sites import Site
from outlast.faults.wear import Wear
from outlast.faults.words import peak
from outlast.hardening.checks import CheckActivations as CheckActivations
from outlast.hardening.checksum import Checksum as Checksum
from outlast.hardening.codes import Secded, SpareBits, has_spare_bits
from outlast.hardening.compensation.compensate import Compensate
from outlast.hardening.compensation.holder import Holder
from outlast.hardening.cyclic import Code
from outlast.hardening.detectors import renew_detectors
from outlast.hardening.guards import GuardActivations, GuardWeights, can_be_guarded
from outlast.hardening.learning import Resample, Retrain
from outlast.hardening.memory import stores_of
from outlast.hardening.method import METHODS as METHODS
from outlast.hardening.method import Context, Method
from outlast.hardening.scrubbing import Scrub as Scrub  # Importing a method is what gives it its name.
from outlast.modules import seeded
from outlast.training.resampled import require_time_to_drift

type Methods = str | Method | Sequence[str | Method]
type Recipe = tuple[Method, ...]

_MISLED_WORDS = 0.01  # In a mission.
_MOST_RETRAINED = 10**6  # Parameters. Beyond that, `retrain` takes hours where `compensate` takes a minute.


def applied(model: nn.Module, recipe: Recipe, context: Context) -> nn.Module:
    """A copy of the model with the methods applied in order."""
    with torch.inference_mode(False), seeded(context.seed):
        model = copied(model)
        for method in recipe:
            method.apply(model, context)
            for tiles in tiles_of(model).values() if method.learns else ():
                tiles.round()
            renew_detectors(model)
    model.zero_grad()
    return model


def as_methods(methods: Methods) -> Recipe:
    """Methods from objects, names, or names joined by `+`."""
    recipe: list[Method] = []
    for entry in methods if isinstance(methods, list | tuple) else [methods]:
        if isinstance(entry, Method):
            recipe.append(entry)
            continue
        for name in map(str.strip, entry.split("+")) if isinstance(entry, str) else [repr(entry)]:
            require_choice("method", name, METHODS)
            recipe.append(METHODS[name]())
    require_count("The number of methods", len(recipe))
    return tuple(recipe)


def name_of(recipe: Recipe) -> str:
    """The methods' labels, joined by `+`."""
    return "+".join(method.label() for method in recipe) or "none"


def checked_context(model: nn.Module, context: Context) -> Context:
    """The context, checked against the model. One chip's horizon is at least its last failure."""
    wear, horizon = context.wear, context.horizon
    if not isinstance(wear, Wear | Schedule):
        raise InputError(f"`wear` must be a Wear or one chip's Schedule; got {type(wear).__name__}.")
    require_between("horizon", horizon, 0)
    require_count("seed", context.seed, low=0)
    if isinstance(wear, Schedule):
        horizon = max(horizon, float(wear.failures["time"].max(initial=0)))
    chosen = {name: value.detach() for name, value in context.parameters(model).items() if value.numel()}
    if broken := [name for name, value in chosen.items() if not math.isfinite(peak(value))]:
        raise InputError(
            f"Hardening starts from healthy weights, but there is NaN or infinity in {listing(broken)}."
        )
    require_time_to_drift(as_hits(_typical_failures(model, wear)), horizon)
    return replace(context, horizon=horizon)


def candidates(model: nn.Module, context: Context) -> list[Recipe]:
    """The recipes that could help against the mission's failures at little storage, simplest first."""
    stuck = _stuck_weights(model, context)
    compensating: list[Recipe] = [(Compensate(),)] if stuck else []
    out_of_reach = [each for each in stuck if each.site.kind == "cell" or each.site.write_back]
    if (
        out_of_reach
        and isinstance(context.wear, Schedule)
        and sum(len(each.hits) for each in out_of_reach) == len(context.wear)
    ):
        return compensating  # Nothing else can write such memory.
    failures = _typical_failures(model, context.wear)
    hits, in_weights = as_hits(failures), failures["site"] == SITES.index("weight")
    in_bits = (hits["flip"] | hits["hold"]) != 0
    unbounded = in_bits | (hits["offset"] != 0)

    guards: Recipe = ()
    if (unbounded & in_weights).any() and any(map(can_be_guarded, context.sites(model))):
        guards += (GuardWeights(),)
    guards += (GuardActivations(),) if (unbounded & ~in_weights).any() else ()
    recipes = [guards, *compensating] if guards else compensating
    if in_bits.all():
        return [*_coded(model, context, guards), *recipes] if in_weights.any() else recipes
    parameters = sum(each.numel() for each in context.parameters(model).values())
    if not parameters or (compensating and parameters > _MOST_RETRAINED):
        return recipes
    if isinstance(context.wear, Schedule):
        return [*recipes, (*guards, Retrain())]
    clips = (None, 2.0) if (hits["peaks"] != 0)[in_weights].any() else (None,)
    return [*recipes, *((*guards, Resample(clip)) for clip in clips)]


def _stuck_weights(model: nn.Module, context: Context) -> list[Holder]:
    """Those that `compensate` could write around, if the failures are one chip's."""
    if isinstance(context.wear, Wear) or stores_of(model):
        return []
    return [holder for holder in Compensate().holders(model, context).values() if holder.is_weight]


def _coded(model: nn.Module, context: Context, guards: Recipe) -> list[Recipe]:
    """The code that suits the weights, with the guards, and without them if it is enough."""
    sites, coded = context.sites(model), {id(store.words) for store in stores_of(model) if store.code}
    if any(id(site.tensor) in coded for site in sites):
        return []
    method = SpareBits() if has_spare_bits(max(sites, key=lambda site: site.bits)) else Secded()
    if not guards:
        return [(method,)]
    return [(method,)] * _is_enough(method.codes(sites), sites, model, context) + [(method, *guards)]


def _is_enough(codes: list[Code], sites: list[Site], model: nn.Module, context: Context) -> bool:
    """Whether a wrong repair, which a guard would catch and a few runs may miss, is most unlikely."""
    wear = context.wear
    if isinstance(wear, Schedule):  # One chip is scored exactly.
        return True
    rate = min(wear.expected(model, context.horizon) / wear.components(model), 1)
    misled = (
        site.tensor.numel() / code.lanes * code.chance_misled(rate)
        for site, code in zip(sites, codes, strict=True)
        if can_be_guarded(site)
    )
    return sum(misled) < _MISLED_WORDS


def _typical_failures(model: nn.Module, wear: Wear | Schedule) -> Failures:
    """Failures of every kind and at every site that the wear has, however low its rate."""
    if isinstance(wear, Schedule):
        return wear.failures
    sites = sorted({SITES.index(group.site) for group in wear.groups(model)})
    failures = blank_failures(1000 * len(sites))
    failures["site"], failures["bit"] = np.repeat(sites, 1000), 0
    wear.fault.draw(failures, np.random.default_rng(0))
    return failures
