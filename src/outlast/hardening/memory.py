"""Making any module compute with its protected weights, while it keeps its class and its names.

For the length of one call, what each `Store` reads as shadows the parameter among the module's attributes.
Nothing decoded outlives the calls in progress: a kept copy would sit unprotected in the same failing memory.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import groupby
from threading import Lock, get_ident
from types import CodeType, MethodType
from typing import Any

import torch
from torch import nn

from outlast.hardening.stores import Store

_SHADOWS = Lock()


def stores_of(model: nn.Module) -> list[Store]:
    """The protected parameters of a model and of every module in it, each once."""
    forwards = (vars(module).get("forward") for module in model.modules())
    readers = (forward for forward in forwards if isinstance(forward, _Reading))
    return list(dict.fromkeys(store for reader in readers for store in reader.stores))


def protect(model: nn.Module, names: Iterable[str]) -> list[Store]:
    """The stores of these parameters, set up in place where they have none yet."""
    known = {id(store.words): store for store in stores_of(model)}
    places: dict[int, list[tuple[nn.Module, str]]] = {}
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            places.setdefault(id(parameter), []).append((module, name))
    keys = [id(model.get_parameter(name)) for name in names]
    known |= {key: Store(places[key]) for key in keys if key not in known}
    if _seal_plain_weights not in model._load_state_dict_post_hooks.values():
        model.register_load_state_dict_post_hook(_seal_plain_weights)
    # Every enclosing module reads, since any may be called alone, or use a child's weight without calling it.
    for module in model.modules():
        if inside := [known[id(each)] for each in module.parameters() if id(each) in known]:
            # Hooks run outside `forward`, and pruning's, for one, makes the weight from the parameters.
            has_hooks = bool(module._forward_pre_hooks or module._forward_hooks)
            for method in ["forward", *["_call_impl"] * has_hooks]:
                if not isinstance(vars(module).get(method), _Reading):
                    vars(module)[method] = _Reading(module, method)
            for reading in vars(module).values():
                if isinstance(reading, _Reading):
                    reading.stores = inside
    return [known[key] for key in keys]


@contextmanager
def unsealed(model: nn.Module) -> Iterator[None]:
    """Let a `with` block write to a hardened model's weights by hand. Optimisers do not need this.

    Errors are corrected on the way in, and the new weights get their check bits on the way out.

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


def _seal_plain_weights(model: nn.Module, _: object) -> None:
    """Give loaded weights their check bits if they have none, since decoding them would destroy them."""
    coded = [store for store in stores_of(model) if store.code is not None and store.sealed]
    if not _are_plain(coded):
        layers = (list(own) for _, own in groupby(coded, lambda store: store.places[0][0]))
        coded = [store for own in layers if _are_plain(own) and _fail_in_many_ways(own) for store in own]
    for store in coded:
        store.seal()


def _are_plain(stores: list[Store]) -> bool:
    """Plain weights fail their checks as often as random words do, and coded ones only once useless."""
    by_chance = sum(
        int(store.words.count_nonzero()) * (1 - 0.5**store.code.check_bits) for store in stores if store.code
    )
    return sum(store.unsound() for store in stores) > 0.85 * by_chance


def _fail_in_many_ways(stores: list[Store]) -> bool:
    """Faults can reach every word of one layer too, if it is tiny or a bit line fails, but in few ways."""
    return len(torch.cat([store.syndromes() for store in stores]).unique()) > 8


class _Reading:
    """A module's `method`. Unlike a pair of hooks, it cleans up after Ctrl-C and serves direct calls.

    Users' pickles refer to this class by name.
    """

    def __init__(self, module: nn.Module, method: str) -> None:
        self.stores: list[Store] = []
        self._module, self._method, self._replaced = module, method, vars(module).get(method)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The forward underneath. Export and text generation read its signature through this name."""
        return self._replaced or MethodType(getattr(type(self._module), self._method), self._module)

    @property
    def __code__(self) -> CodeType:
        """Export records where the forward is written."""
        return type(self._module).forward.__code__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # The compiler traces neither threads nor locks, and its graphs need none.
        reader = None if torch.compiler.is_dynamo_compiling() else get_ident()
        readings = [(store, store.read_for_pass()) for store in self.stores if reader not in store.readers]
        if not readings:
            return self._forward(args, kwargs)
        lock = nullcontext() if reader is None else _SHADOWS
        try:
            with lock:
                for store, weights in readings:
                    store.shadow(weights, reader)
            output = self._forward(args, kwargs)
            for store, weights in readings:
                store.note_if_unwritten(weights)
            return output
        finally:
            with lock:
                for store, _ in readings:
                    store.unshadow(reader)

    def _forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._replaced is not None:
            return self._replaced(*args, **kwargs)
        return getattr(type(self._module), self._method)(self._module, *args, **kwargs)
