"""Making any module compute with its protected tensors, while it keeps its class and its names."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import groupby
from threading import Lock, get_ident
from types import CodeType, MethodType
from typing import Any

import torch
from torch import fx, nn

from outlast.faults.sites import Site
from outlast.hardening.clamps import ReplicaGuard, guards_of
from outlast.hardening.detectors import renew_detectors
from outlast.hardening.graphs import keep_whole
from outlast.hardening.passes import pass_over
from outlast.hardening.stores import Store, is_varied

_SHADOWS = Lock()
_READ_NO_WEIGHTS = ("outlast.", "transformers.", "torch.export.")  # By the modules that hooks come from.


def stores_of(model: nn.Module) -> list[Store]:
    """The protected tensors of a model and of every module in it, each once."""
    return list(dict.fromkeys(store for module in model.modules() for store in _read_by(module)))


def protect(model: nn.Module, sites: Iterable[Site]) -> list[Store]:
    """The stores of these sites, set up in place where they have none yet."""
    paths = {module: path for path, module in model.named_modules()}
    known, stores = {id(store.words): store for store in stores_of(model)}, []
    for site in sites:
        if id(site.tensor) not in known:
            module, attribute = site.holders[0]
            suffix = site.name.removeprefix(f"{paths[module]}.{attribute}".removeprefix("."))
            known[id(site.tensor)] = Store(list(site.holders), site.kind, site.part, suffix)
        stores.append(known[id(site.tensor)])
    held: dict[nn.Module, list[Store]] = {}
    for store in known.values():
        for module, _ in store.places:
            held.setdefault(module, []).append(store)
    # Every enclosing module reads, since any may be called alone, or use a child's weight without calling it.
    for module in model.modules():
        if inside := [store for each in module.modules() for store in held.get(each, ())]:
            _read_through(module, list(dict.fromkeys(inside)))
    if not any(isinstance(guard, ReplicaGuard) for guard in guards_of(model)):
        model.register_forward_pre_hook(ReplicaGuard(), prepend=True)
        model.register_load_state_dict_post_hook(_seal_plain_weights)
    return stores


@contextmanager
def unsealed(model: nn.Module) -> Iterator[None]:
    """Let a `with` block write to a hardened model's weights by hand. Optimisers do not need this.

    Errors are corrected on the way in, and the new weights get their check bits and checksums on the way out.

    Args:
        model: A coded or guarded model, or a module that holds some. Any other is left as it is.
    """
    stores = [store for store in stores_of(model) if store.sealed]
    for store in stores:
        store.repair()
    for store in stores:
        store.sealed = False
    try:
        yield
    finally:
        for store in stores:
            store.sealed = True
            store.seal()
        renew_detectors(model)


def _read_by(module: nn.Module) -> list[Store]:
    return forward.stores if isinstance(forward := vars(module).get("forward"), _Reading) else []


def _read_through(module: nn.Module, stores: list[Store]) -> None:
    if isinstance(module, fx.GraphModule):
        keep_whole(module)
    if not isinstance(forward := vars(module).get("forward"), _Reading):
        vars(module)["forward"] = _Reading(module, forward)
        module.register_load_state_dict_pre_hook(_supply_check_bits)
    vars(module)["forward"].stores = stores
    # Hooks run outside `forward`, and pruning's, for one, makes the weight from the parameters.
    for hooks in module._forward_pre_hooks, module._forward_hooks:
        for key, hook in hooks.items():
            if not getattr(hook, "__module__", "").startswith(_READ_NO_WEIGHTS):
                hooks[key] = _ReadingHook(hook)


def _supply_check_bits(module: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    """Numbers that come without their check bits are plain ones."""
    for store in _read_by(module):
        for key in (prefix + name for holder, name in store.places if holder is module):
            if (
                store.code
                and not store.code.inline
                and key in state
                and key + store.check_suffix not in state
            ):
                numbers = store.part_of(state[key]).detach().to(store.code.dtype)
                state[key + store.check_suffix] = store.code.remainder(numbers).to(store.code.check_dtype)


def _seal_plain_weights(model: nn.Module, _: object) -> None:
    """With its check bits among its own, only a word's value tells whether it was loaded plain."""
    stores = stores_of(model)
    inline = [store for store in stores if store.code and store.code.inline and store.sealed]
    if not _are_plain(inline):
        layers = (list(own) for _, own in groupby(inline, lambda store: store.places[0][0]))
        plain = (own for own in layers if _are_plain(own))
        inline = [each for own in plain if is_varied(torch.cat([*map(Store.syndromes, own)])) for each in own]
    for store in inline:
        store.seal()
    for store in stores:
        store.note_writes()


def _are_plain(stores: list[Store]) -> bool:
    """Plain weights fail their checks as often as random words do, and coded ones only once useless."""
    by_chance = sum(
        int(store.words.count_nonzero()) * (1 - 0.5**store.code.check_bits) for store in stores if store.code
    )
    return sum(sum(store.errors()) for store in stores) > 0.85 * by_chance


def _call_reading(stores: list[Store], function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    # The compiler traces neither threads nor locks, and its graphs need none.
    reader = None if torch.compiler.is_dynamo_compiling() else get_ident()
    passes = [pass_over(store, reader) for store in stores if reader not in store.readers]
    if not passes:
        return function(*args, **kwargs)
    lock = nullcontext() if reader is None else _SHADOWS
    try:
        with lock:
            for each in passes:
                each.begin()
        output = function(*args, **kwargs)
        for each in passes:
            each.complete()
        return output
    finally:
        with lock:
            for each in passes:
                each.end()


class _Reading:
    """A module's `forward`. Unlike a pair of hooks, it cleans up after Ctrl-C and serves direct calls.

    Users' pickles refer to this class by name.
    """

    _method = "forward"  # Older pickles may name another.

    def __init__(self, module: nn.Module, replaced: Callable[..., Any] | None) -> None:
        self.stores: list[Store] = []
        self._module, self._replaced = module, replaced

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The forward underneath. Export and text generation read its signature through this name."""
        return self._replaced or MethodType(getattr(type(self._module), self._method), self._module)

    @property
    def __code__(self) -> CodeType:
        """Export records where the forward is written."""
        return type(self._module).forward.__code__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._replaced is not None:
            return _call_reading(self.stores, self._replaced, args, kwargs)
        own = getattr(type(self._module), self._method)
        return _call_reading(self.stores, own, (self._module, *args), kwargs)


class _ReadingHook:
    """A hook of the user's, which sees its module's tensors as `forward` does."""

    def __init__(self, hook: Callable[..., Any]) -> None:
        self._hook = hook

    def __call__(self, module: nn.Module, *args: Any) -> Any:
        return _call_reading(_read_by(module), self._hook, (module, *args), {})
