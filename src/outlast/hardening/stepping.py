"""Letting any optimiser train a protected model: its words are repaired before a step, and sealed after."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any
from weakref import WeakSet, finalize

from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from outlast.faults.hooks import GlobalHook

if TYPE_CHECKING:
    from outlast.hardening.stores import Store

_STORES: WeakSet[Store] = WeakSet()
_OPTIMISERS: WeakSet[Optimizer] = WeakSet()


def track(store: Store) -> None:
    """Look after a store in the steps of every optimiser, for as long as it lives."""
    _BEFORE_STEP.acquire()
    finalize(store, _BEFORE_STEP.release, from_finalizer=True)
    _STORES.add(store)


def _stepped_by(optimiser: Optimizer) -> list[Store]:
    stepped = {id(parameter) for group in optimiser.param_groups for parameter in group["params"]}
    # Not `store.words`: a model that has since lost the parameter must not upset other models' optimisers.
    firsts = ((store, *store.places[0]) for store in list(_STORES))
    return [store for store, module, name in firsts if id(module._parameters.get(name)) in stepped]


def _before_step(optimiser: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
    if not (stores := _stepped_by(optimiser)):
        return None
    if optimiser not in _OPTIMISERS:
        # An optimiser's own hooks run before global ones, so simulated stuck bits land on sealed words.
        optimiser.register_step_post_hook(_after_step)
        _OPTIMISERS.add(optimiser)
    for store in stores:
        store.repair()
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if closure is None:
        return None
    return args[:1], {**kwargs, "closure": lambda: _in_mid_step(closure, stores)}


def _in_mid_step(closure: Callable[[], Any], stores: list[Store]) -> Any:
    for store in stores:
        store.seal()
    loss = closure()
    for store in stores:
        store.repair()
    return loss


def _after_step(optimiser: Optimizer, *_: Any) -> None:
    for store in _stepped_by(optimiser):
        store.seal()


_BEFORE_STEP = GlobalHook(register_optimizer_step_pre_hook, _before_step)
