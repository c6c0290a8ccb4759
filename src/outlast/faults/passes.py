"""Where a pass lies in its sequence, for models that generate with a cache and so see each token once."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from outlast.errors import InputError
from outlast.faults.cache import CacheWrites, cache_in, takes_cache
from outlast.faults.hooks import InertInCopies

_TOKENS = ("decoder_input_ids", "decoder_inputs_embeds", "input_ids", "inputs_embeds")


def outlet_of(model: nn.Module, site: str, name: str) -> tuple[nn.Module, Passes | CacheWrites]:
    """The module that puts out an activation or a part of the cache, and what knows its place in the text."""
    if site == "cache":
        return (writes := CacheWrites(model, name)), writes
    return model.get_submodule(name), Passes(model, name)


class Passes:
    """Follows the calls of the outermost module that takes a cache, among those that hold module `name`."""

    def __init__(self, model: nn.Module, name: str) -> None:
        path = name.split(".")
        holders = (model.get_submodule(".".join(path[:length])) for length in range(len(path)))
        self._holder = next(filter(takes_cache, holders), None)
        self._name, self._module = name, model.get_submodule(name)
        self._tokens: range | None = None  # Those of the pass under way, if it has a cache.

    @contextmanager
    def followed(self) -> Iterator[None]:
        """A block in which `start` knows of every pass."""
        if self._holder is None:
            yield
            return
        with (
            self._holder.register_forward_pre_hook(InertInCopies(self._begin), with_kwargs=True),
            self._holder.register_forward_hook(InertInCopies(self._end), always_call=True),
        ):
            yield

    def start(self, output: Tensor) -> int | None:
        """Where an input's output begins in that of its whole sequence; None if the pass has no cache."""
        if (tokens := self._tokens) is None:
            return None
        is_head = getattr(self._holder, "get_output_embeddings", lambda: None)() is self._module
        if output.ndim > 2 and (is_head or output.shape[1] == len(tokens)):  # A head may keep the last few.
            return (tokens.stop - output.shape[1]) * output.shape[2:].numel()
        if tokens.start:
            raise InputError(
                f"Cannot tell which tokens the output of {self._name!r} holds, as its second axis does not "
                "count them. Name another module, or generate with use_cache=False."
            )
        return None

    def _begin(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        cache = cache_in(kwargs)
        new = next((each for each in (*map(kwargs.get, _TOKENS), *args) if isinstance(each, Tensor)), None)
        if cache is not None and new is not None:
            seen = int(cache.get_seq_length())
            self._tokens = range(seen, seen + new.shape[1])

    def _end(self, *_: Any) -> None:
        self._tokens = None
