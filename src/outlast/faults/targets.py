"""Binding a schedule to a model: which tensor each failure strikes, and with what numbers."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor, nn

from outlast.errors import InputError, listing
from outlast.faults.components import nodes_of
from outlast.faults.records import SITES, Hits, Target
from outlast.faults.schedule import Schedule
from outlast.faults.words import peak, storage, width

State = Mapping[str, Any]


def locate(model: nn.Module, schedule: Schedule, state: State | None = None) -> list[Target]:
    """Check a schedule against a model, whose `state` may be at hand, and group it by tensor.

    Tied weights are one tensor. Hits on weights get absolute offsets.
    """
    if not isinstance(schedule, Schedule):
        raise InputError(f"Expected a Schedule, such as wear.sample(model); got {type(schedule).__name__}.")
    state = state or model.state_dict(keep_vars=True)
    require_shapes(model, schedule)
    targets = _under_first_names(schedule, state).targets()
    for target in targets:
        site, name, hits = target.site, target.name, target.hits
        known = dict(model.named_modules(remove_duplicate=False)) if site == "activation" else state
        if name not in known:
            kind = "module" if site == "activation" else "tensor"
            raise InputError(f"The model has no {kind} {name!r}. It has: {listing(known)}.")
        if site == "weight":
            _bind_to_weight(name, state[name], hits)
        elif site == "node":
            if (nodes := nodes_of(model, name)) is None:
                raise InputError(f"Cannot reach the nodes of {name}: they are inside a fused layer.")
            require_inside(f"the nodes of {name}", nodes.count, hits)
    return targets


def require_shapes(model: nn.Module, schedule: Schedule) -> None:
    """Refuse a schedule read from a mask that is neither in its tensor's shape nor that tensor flattened."""
    state = model.state_dict() if schedule.shapes else {}
    for name, shape in schedule.shapes:
        if isinstance(own := state.get(name), Tensor) and shape not in (own.shape, (own.numel(),)):
            raise InputError(f"The mask for {name} has the shape {shape}, and the tensor {tuple(own.shape)}.")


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


def _under_first_names(schedule: Schedule, state: State) -> Schedule:
    first_name = {id(value): name for name, value in reversed(list(state.items()))}
    firsts = tuple(first_name[id(state[name])] if name in state else name for name in schedule.names)
    if firsts == schedule.names:
        return schedule
    failures = schedule.failures.copy()
    failures["tensor"][failures["site"] == SITES.index("weight")] += len(firsts)
    return Schedule.join([Schedule(failures, schedule.names + firsts)])


def _bind_to_weight(name: str, tensor: object, hits: Hits) -> None:
    if (stored := storage(tensor)) is None or stored.is_meta:
        raise InputError(f"Cannot reach {name}: it is packed, or holds no values yet.")
    require_inside(name, stored.numel(), hits)
    require_width(name, width(stored), hits)
    if hits.uses("peaks"):
        hits["offset"], hits["peaks"] = hits.packed("offset") + hits.packed("peaks") * peak(stored), 0
