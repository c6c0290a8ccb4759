"""Layers whose weights lie on tiles. Each keeps its class's code, and so works wherever that class does."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

from torch import Tensor, nn

from outlast.copying import copied
from outlast.crossbars.tiles import Tiles


class Mapped(nn.Module):
    """A layer whose `weight` is read from its `crossbar` at each use, and `in_proj_weight` likewise."""

    def __getattr__(self, name: str) -> Any:
        tiles = vars(self).get("_modules", {}).get(tiles_name(name)) if name.endswith("weight") else None
        return super().__getattr__(name) if tiles is None else tiles()

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, (plain_class(self),), self.__getstate__()  # type: ignore[no-untyped-call]


def tiles_name(weight: str) -> str:
    """The name of the submodule that holds a weight."""
    return weight.removesuffix("weight") + "crossbar"


def plain_class(layer: nn.Module) -> type:
    """A layer's class before it was mapped."""
    return type(layer).__bases__[1] if isinstance(layer, Mapped) else type(layer)


def mapped_weights(model: nn.Module) -> Iterator[tuple[nn.Module, str, Tiles]]:
    """Each layer that has tiles, with the name of the weight that they hold."""
    for layer in model.modules():
        for name, tiles in layer.named_children():
            if isinstance(tiles, Tiles):
                yield layer, name.removesuffix("crossbar") + "weight", tiles


def tiles_of(model: nn.Module) -> dict[str, Tiles]:
    """A model's tiles, by their names in it."""
    return {name: module for name, module in model.named_modules() if isinstance(module, Tiles)}


@contextmanager
def showing(model: nn.Module, weight_of: Callable[[Tiles], Tensor]) -> Iterator[None]:
    """A block in which each mapped layer computes with one plain tensor, and does not read its cells."""
    with ExitStack() as undo:
        for layer, name, tiles in mapped_weights(model):
            vars(layer)[name] = weight_of(tiles)
            undo.callback(vars(layer).pop, name)
        yield


def unrounded(model: nn.Module) -> nn.Module:
    """A model that answers as this one did before it was mapped."""
    if not (shared := {id(tiles): tiles for tiles in tiles_of(model).values()}):
        return model
    with showing(model, Tiles.clean):
        return copied(model, shared)


def connect(model: nn.Module) -> None:
    """Have each layer that has tiles read its weight from them."""
    for layer, _, _ in mapped_weights(model):
        layer.__class__ = _mapped_class(plain_class(layer))


@cache
def _mapped_class(plain: type) -> type[nn.Module]:
    return type(plain.__name__, (Mapped, plain), {"__module__": __name__})


def _blank(plain: type) -> nn.Module:
    return object.__new__(_mapped_class(plain))
