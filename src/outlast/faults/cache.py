"""The keys and values that a Hugging Face model keeps while it generates."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from inspect import signature
from typing import Any

from torch import Tensor, nn

from outlast.errors import InputError
from outlast.faults.hooks import InertInCopies

NO_CACHE = (
    "Only a Hugging Face model that is generating has a cache of keys and values: pass task=Generation()."
)
_ARGUMENTS = ("cache", "past_key_values")  # What transformers calls it, and used to.
_NAME = re.compile(r"(?:(?P<holder>.+)\.)?(?P<kind>(cross_)?cache)\.(?P<layer>\d+)\.(?P<part>keys|values)")


class CacheWrites(nn.Identity):
    """All that is written to the part of a cache with this `name` goes through here, for hooks to strike.

    They see it as `[rows, positions, heads, width]`.
    """

    def __init__(self, model: nn.Module, name: str) -> None:
        super().__init__()
        found, holders = _NAME.fullmatch(name), dict(cache_holders(model))
        if not holders:
            raise InputError(NO_CACHE)
        if found is None or (found["holder"] or "") not in holders:
            example = f"{next(iter(holders))}.cache.0.keys".lstrip(".")
            raise InputError(f"{name!r} is no part of a cache. Those have names such as {example!r}.")
        self._holder = (holders[found["holder"] or ""],)  # In a tuple, or it would become a submodule.
        self._kind, self._layer, self._part = found["kind"], int(found["layer"]), found["part"]
        self._cache, self._seen = None, 0

    @contextmanager
    def followed(self) -> Iterator[None]:
        """A block in which the model's passes call this module."""
        with (
            self._holder[0].register_forward_pre_hook(InertInCopies(self._begin), with_kwargs=True),
            self._holder[0].register_forward_hook(InertInCopies(self._end), always_call=True),
        ):
            yield

    def start(self, output: Tensor) -> int:
        """Where what is being written begins, among the numbers of an input's whole sequence."""
        return self._seen * output.shape[2:].numel()

    def _begin(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        if (whole := cache_in(kwargs)) is None:
            return
        self._cache = cache = caches_of(whole).get(self._kind)
        if cache is None or self._layer >= (len(cache.layers) or self._layer + 1):
            raise InputError(f"The model has no {self._kind}.{self._layer}.")
        cache.update = partial(self._update, cache, cache.update)

    def _end(self, *_: Any) -> None:
        if self._cache is not None:
            vars(self._cache).pop("update", None)
        self._cache = None

    def _update(
        self, cache: Any, update: Any, keys: Tensor, values: Tensor, layer: int, *a: Any, **k: Any
    ) -> Any:
        parts = {"keys": keys, "values": values}
        if layer == self._layer:
            self._seen = int(cache.get_seq_length(layer))
            parts[self._part] = self(parts[self._part].transpose(1, 2)).transpose(1, 2)
        return update(*parts.values(), layer, *a, **k)


def cache_holders(model: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The outermost modules that take a cache, with their names."""
    if takes_cache(model):
        yield name, model
    else:
        for own, child in model.named_children():
            yield from cache_holders(child, f"{name}.{own}".lstrip("."))


def takes_cache(module: nn.Module) -> bool:
    """Whether a module has an argument for one."""
    return not signature(module.forward).parameters.keys().isdisjoint(_ARGUMENTS)


def cache_in(kwargs: dict[str, Any]) -> Any:
    """The cache among a call's arguments, or None."""
    return next((kwargs[name] for name in _ARGUMENTS if hasattr(kwargs.get(name), "get_seq_length")), None)


def caches_of(cache: Any) -> dict[str, Any]:
    """The decoder's own, and that of its attention to an encoder if there is one."""
    if hasattr(cache, "cross_attention_cache"):
        return {"cache": cache.self_attention_cache, "cross_cache": cache.cross_attention_cache}
    return {"cache": cache}


def parts_of(cache: Any, holder: str) -> Iterator[str]:
    """The names of the parts that have been written."""
    for kind, own in caches_of(cache).items():
        for place, layer in enumerate(own.layers):
            if getattr(layer, "keys", None) is not None:
                yield from (f"{holder}.{kind}.{place}.{part}".lstrip(".") for part in ("keys", "values"))
