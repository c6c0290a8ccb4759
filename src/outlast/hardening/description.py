"""A hardened model's protections as JSON values, to be saved beside its state dict."""

from typing import Any

from torch import nn

from outlast.errors import InputError, require_between
from outlast.faults.sites import sites_of, stored
from outlast.hardening.clamps import Guard, guards_of
from outlast.hardening.cyclic import code_for
from outlast.hardening.detectors import attach_detectors, describe_detectors, detectors_of
from outlast.hardening.memory import protect, stores_of
from outlast.hardening.stores import Store

_VERSION = 1
_BOUND_BYTES = 4


def describe(model: nn.Module) -> dict[str, Any]:
    """What protects a model, or `{}` if nothing does."""
    stores = stores_of(model)
    names = {id(site.tensor): site.name for site in stored(sites_of(model))} if stores else {}
    weights = {names[id(store.words)]: _described(store) for store in stores}
    activations = [
        {"layer": name, "after": guard.after, "bounds": [[at, *pair] for at, pair in guard.bounds.items()]}
        for name, layer in model.named_modules()
        for guard in guards_of(layer)
        if guard.bounds
    ]
    described = {"version": _VERSION, "weights": weights, "activations": activations}
    if detectors := describe_detectors(model):
        return described | {"detectors": detectors}
    return described if weights or activations else {}


def attach(model: nn.Module, description: dict[str, Any]) -> None:
    """Put described protections on a plain model, in place. Load the saved state dict afterwards."""
    if not description:
        return
    if (version := description.get("version")) != _VERSION:
        raise InputError(f"The protections have format {version}; this Outlast reads {_VERSION}. Upgrade it.")
    if describe(model):
        raise InputError("The model is already hardened. Saved protections go on a plain one.")
    try:
        weights, sites = description["weights"], sites_of(model)
        stores = protect(model, [sites[name] for name in weights]) if weights else []
        for store, (name, saved) in zip(stores, weights.items(), strict=True):
            store.limit, store.floor = _size(saved["limit"]), _size(saved.get("floor"))
            store.scrub_every = _size(saved["scrub_every"])
            if saved["code"] is not None:
                store.use(code_for(saved["code"], sites[name].format))
        for saved in description["activations"]:
            bounds = {int(at): (float(low), float(high)) for at, low, high in saved["bounds"]}
            Guard(bounds, bool(saved["after"])).attach(model.get_submodule(saved["layer"]))
        attach_detectors(model, description.get("detectors", []))
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(f"The saved protections do not fit this model: {error}") from error


def storage_bytes(model: nn.Module) -> int:
    """The bytes of a model's parameters, check bits, buffers and guards' bounds."""
    bounds = sum(each is not None for store in stores_of(model) for each in (store.floor, store.limit))
    bounds += sum(2 * len(guard.bounds) for layer in model.modules() for guard in guards_of(layer))
    expected = sum(detector.storage_bytes for _, detector in detectors_of(model))
    return sum(site.bits for site in stored(sites_of(model))) // 8 + bounds * _BOUND_BYTES + expected


def _described(store: Store) -> dict[str, Any]:
    store.require_code()
    described = {
        "code": store.code and store.code.name,
        "limit": store.limit,
        "scrub_every": store.scrub_every,
    }
    return described if store.floor is None else described | {"floor": store.floor}


def _size(value: float | None) -> float | None:
    if value is not None:
        require_between("A limit or an interval", value, 0)
    return value
