"""Binding a schedule to a model: which tensor each failure strikes, and with what numbers."""

from dataclasses import replace

import numpy as np
import torch
from torch import nn

from outlast.errors import InputError, listing
from outlast.faults.cache import CacheWrites
from outlast.faults.components import NO_BITS_IN_CELLS, nodes_of
from outlast.faults.records import SITES, Hits, Target
from outlast.faults.schedule import Schedule
from outlast.faults.sites import Site, Sites, require_reach, sites_of
from outlast.faults.words import peak


def locate(model: nn.Module, schedule: Schedule, sites: Sites | None = None) -> list[Target]:
    """Check a schedule against a model, whose `sites` may be at hand, and group it by tensor.

    Tied weights are one tensor. Hits on stored numbers become plain arithmetic on the tensor's elements.
    """
    if not isinstance(schedule, Schedule):
        raise InputError(f"Expected a Schedule, such as wear.sample(model); got {type(schedule).__name__}.")
    sites = sites or sites_of(model)
    require_shapes(model, schedule)
    if schedule.has_tuples:
        unpacked = {name: site for name, site in sites.items() if site.size == site.tensor.numel()}
        schedule = schedule.flattened({name: site.tensor.shape for name, site in unpacked.items()})
    targets = _under_first_names(schedule, sites).targets()
    stored = [target.name for target in targets if target.site == "weight"]
    if unknown := [name for name in stored if name not in sites]:
        raise InputError(f"The model has no tensor {listing(map(repr, unknown))}. It has: {listing(sites)}.")
    require_reach([name for name in stored if not sites[name].format or sites[name].tensor.is_meta], "memory")
    for target in (each for each in targets if each.site != "weight"):
        _require_output(model, target)
    return [
        replace(each, hits=_bound(sites[each.name], each.hits)) if each.site == "weight" else each
        for each in targets
    ]


def require_shapes(model: nn.Module, schedule: Schedule) -> None:
    """Refuse a schedule read from a mask that is neither in its tensor's shape nor that tensor flattened."""
    sites = sites_of(model) if schedule.shapes else {}
    for name, shape in schedule.shapes:
        if (site := sites.get(name)) and shape not in (own := site.tensor.shape, (site.size,)):
            raise InputError(f"The mask for {name} has the shape {shape}, and the tensor {tuple(own)}.")


def require_inside(what: str, size: int, hits: Hits) -> None:
    """Refuse hits beyond the end of a tensor."""
    if (last := hits["index"].max()) >= size:
        raise InputError(f"Index {last:,} is outside {what}, where indices run from 0 to {size - 1:,}.")


def require_width(what: str, bits: int, hits: Hits) -> None:
    """Refuse hits on bits that a number does not have."""
    if hits.uses("flip") or hits.uses("hold"):
        struck = np.asarray(hits.packed("flip") | hits.packed("hold")).view(np.uint64)
        if (top := int(struck.max()).bit_length() - 1) >= bits:
            raise InputError(f"There is no bit {top} in {what}, whose numbers have {bits} bits.")


def require_values(name: str, dtype: torch.dtype, hits: Hits) -> None:
    """Refuse to set values in a module's output of codes, which do not say what stands for zero."""
    if not dtype.is_floating_point and any(map(hits.uses, ("gain", "offset", "peaks", "decay"))):
        raise InputError(f"The output of {name} is integer codes, which only bit faults can strike.")


def _under_first_names(schedule: Schedule, sites: Sites) -> Schedule:
    firsts = tuple(sites[name].name if name in sites else name for name in schedule.names)
    if firsts == schedule.names:
        return schedule
    failures = schedule.failures.copy()
    failures["tensor"][failures["site"] == SITES.index("weight")] += len(firsts)
    return Schedule.join([Schedule(failures, schedule.names + firsts)])


def _require_output(model: nn.Module, target: Target) -> None:
    name, modules = target.name, dict(model.named_modules(remove_duplicate=False))
    if target.site == "cache":
        CacheWrites(model, name)  # Refuses a name that is not a cache's.
        return
    if (layer := name if target.site == "activation" else name.rpartition(".")[0]) not in modules:
        raise InputError(f"The model has no module {layer!r}. It has: {listing(modules)}.")
    if target.site == "node":
        if (nodes := nodes_of(model, name)) is None:
            raise InputError(f"Cannot reach the nodes of {name}: they are inside a fused layer.")
        require_inside(f"the nodes of {name}", nodes.count, target.hits)


def _bound(site: Site, hits: Hits) -> Hits:
    """The one place where a fault meets a number format."""
    number, stored = site.format, site.tensor.data
    assert number is not None
    require_inside(site.name, site.size, hits)
    require_width(site.name, number.bits, hits)
    if site.kind == "cell":
        if hits.uses("flip") or hits.uses("hold"):
            raise InputError(NO_BITS_IN_CELLS)
        # Its range is from 0 to 1 whatever was written, and a saturated cell is fully on.
        peaks = hits.packed("peaks")
        hits["offset"] = hits.packed("offset") + np.where(hits.packed("gain") == 0, abs(peaks), peaks)
        hits["peaks"] = 0
    if any(map(hits.uses, ("gain", "peaks", "decay"))):
        zeros = site.zeros().cpu() if site.zeros else torch.zeros(())
        if hits.uses("decay") and (zeros.any() or not number.is_native):
            raise InputError(f"Drift needs plain numbers, and {site.name} holds {number.name} codes.")
        if hits.uses("peaks"):
            hits["offset"] = hits.packed("offset") + hits.packed("peaks") * _range(site, zeros)
            hits["peaks"] = 0
        if zeros.any():
            own = zeros.expand(stored.shape).take(torch.tensor(hits["index"])) if zeros.ndim else zeros
            hits["offset"] = hits["offset"] + (1 - hits["gain"]) * (1 - hits["is_code"]) * own.numpy()
    return hits if number.is_native else number.on_words(hits, stored)


def _range(site: Site, zeros: torch.Tensor) -> float:
    """The furthest that any number lies from zero."""
    number, values = site.format, site.tensor.data
    assert number is not None
    if not number.is_native:
        patterns = number.read(values, torch.arange(site.size))
        values = number.decode(patterns).view(values.shape if number.per_word == 1 else -1)
    return peak(values.cpu().double() - zeros if zeros.any() else values)
