"""Everything that a model stores, tensor by tensor."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from outlast.errors import InputError, listing
from outlast.faults.formats import NumberFormat

CHECK_BITS = "_ecc"
BLOCK_BYTES = {torch.int8: 8, torch.int16: 24}  # What a check word guards, if that is more than one number.

type Sites = dict[str, Site]
type Finder = Callable[[Any, Sites], Sites]

_FINDERS: dict[type | str, list[Finder]] = defaultdict(list)


class Scales(NamedTuple):
    """A `tensor` of scales, whose first axis goes with that `axis` of their codes."""

    tensor: Tensor
    axis: int


@dataclass(frozen=True, eq=False)
class Site:
    """Stored numbers that a fault can strike.

    Args:
        kind: "weight", "cell", "bias", "gain", "buffer", "scale", "zero_point" or "check".
        tensor: The plain tensor that holds them, so that a write to it reaches the model.
        format: What its bits mean, or None if they are out of reach.
        holders: Each module that has the tensor, with the attribute's name there.
        part: If that attribute is a wrapper, such as torchao's, the tensor's name in it.
        zeros: Gives the code that stands for 0, for each number or for all, where that is not code 0.
        write_back: Passes on a write, where `tensor` is only a copy of what the model computes with.
        names: Every name that it goes by in the model. The first is its own.
        is_view: Whether its memory is counted under another site.
        scales: For codes, their scales, if each channel has its own.
    """

    kind: str
    tensor: Tensor
    format: NumberFormat | None
    holders: tuple[tuple[nn.Module, str], ...] = ()
    part: str | None = None
    zeros: Callable[[], Tensor] | None = None
    write_back: Callable[[], None] | None = None
    names: tuple[str, ...] = ()
    is_view: bool = False
    scales: Scales | None = None

    @property
    def name(self) -> str:
        """Its first name."""
        return self.names[0]

    @property
    def size(self) -> int:
        """How many numbers it holds."""
        return self.tensor.numel() * self.format.per_word if self.format else 0

    @property
    def bits(self) -> int:
        """How many bits those take."""
        return self.size * self.format.bits if self.format else 0


def register_sites(*classes: type | str) -> Callable[[Finder], Finder]:
    """A decorator for a function that says what a kind of module, or of tensor subclass, stores.

    The function gets the object, and the sites that it seems to have, by their names within it. It returns
    the true ones. Within a tensor subclass, the codes have the name "".

    Args:
        classes: The classes, or their names, which spares importing them. Subclasses count too.
    """

    def register(finder: Finder) -> Finder:
        for each in classes:
            _FINDERS[each].append(finder)
        return finder

    return register


def sites_of(model: nn.Module) -> Sites:
    """The model's sites, under every name that they go by, in the order of its state dict."""
    import_module("outlast.faults.packed")  # With it come all the built-in finders.
    found, alike = _in_module(model), defaultdict(list)
    for name, site in found.items():
        alike[_layout(site.tensor)].append(name)
    sites: Sites = {}
    for names in alike.values():
        holders = tuple(dict.fromkeys(holder for name in names for holder in found[name].holders))
        sites |= dict.fromkeys(names, replace(found[names[0]], names=tuple(names), holders=holders))
    for view, whole in _views(sites):
        sites |= dict.fromkeys(view.names, replace(view, is_view=True))
        whole = sites[whole.name]
        own = (name for name in whole.names if sites[name] is whole)
        sites |= dict.fromkeys(own, replace(whole, names=whole.names + view.names))
    return {name: sites[name] for name in found}


def stored(sites: Sites) -> list[Site]:
    """Each piece of memory once."""
    return [site for name, site in sites.items() if name == site.name and not site.is_view]


def require_reach(names: list[str], what: str) -> None:
    """Refuse all that no fault can be put into."""
    if names:
        raise InputError(
            f"Cannot reach the {what} of {listing(names)}: they are sparse, opaque, not initialised, or "
            "inside a fused layer. Leave them out with `exclude`."
        )


def _in_module(module: nn.Module) -> Sites:
    found: Sites = {}
    for name, tensor in (*module._parameters.items(), *module._buffers.items()):
        if tensor is not None:
            for part, site in _in_tensor(tensor, _kind(name, tensor)).items():
                found[f"{name}.{part}" if part else name] = replace(site, holders=((module, name),))
    for name in [name for name in found if "." in name]:  # An attribute's name can hold no dot.
        if checks := found.pop(name.replace(".", "_") + CHECK_BITS, None):
            found[name + CHECK_BITS] = checks
    for name, value in vars(module).items():
        if isinstance(value, torch.ScriptObject):
            found[name] = Site("weight", torch.empty(0), None)
    for prefix, child in module._modules.items():
        if child is not None:
            found |= {f"{prefix}.{name}": site for name, site in _in_module(child).items()}
    return _revised(module, found)


def _in_tensor(tensor: Tensor, kind: str) -> Sites:
    if not hasattr(tensor, "__tensor_flatten__"):
        return {"": Site(kind, tensor, NumberFormat.of(tensor.dtype) if _is_plain(tensor) else None)}
    found = {}
    for place, part in enumerate(tensor.__tensor_flatten__()[0]):  # By convention the codes come first.
        own = "zero_point" if part.endswith("zero_point") else "scale" if "scale" in part else "buffer"
        for inner, site in _in_tensor(getattr(tensor, part), own if place else kind).items():
            name = ".".join(filter(None, (part if place else "", inner)))
            found[name] = replace(site, part=".".join(filter(None, (part, site.part))))
    return _revised(tensor, found)


def _revised(holder: object, found: Sites) -> Sites:
    for kind in reversed(type(holder).__mro__):
        for finder in (*_FINDERS.get(kind, ()), *_FINDERS.get(kind.__name__, ())):
            found = finder(holder, found)
    return found


def _kind(name: str, tensor: Tensor) -> str:
    if name.endswith(CHECK_BITS):
        return "check"
    if nn.parameter.is_lazy(tensor):
        return "bias" if "bias" in name else "weight"
    is_parameter = isinstance(tensor, nn.Parameter)
    if tensor.ndim >= 2 and (is_parameter or (tensor.itemsize == 1 and tensor.dtype != torch.bool)):
        return "weight"
    return "buffer" if not is_parameter else "bias" if "bias" in name else "gain"


def _is_plain(tensor: Tensor) -> bool:
    if nn.parameter.is_lazy(tensor):
        return False
    return tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_complex())


def _address(tensor: Tensor) -> int:
    """Where its first number lies, or 0 if it has none in memory."""
    return tensor.data_ptr() if type(tensor) in (Tensor, nn.Parameter) and _is_plain(tensor) else 0


def _layout(tensor: Tensor) -> object:
    if not (address := _address(tensor)) or not tensor.numel():
        return id(tensor)
    return tensor.device, address, tensor.dtype, tensor.shape, tensor.stride()


def _views(sites: Sites) -> Iterator[tuple[Site, Site]]:
    """Each site that shows, in another layout, all or a part of another's memory, and that other."""
    by_memory = defaultdict(list)
    for site in stored(sites):
        if _address(site.tensor) and site.size:
            by_memory[site.tensor.device, site.tensor.untyped_storage().data_ptr()].append(site)
    for sharing in (each for each in by_memory.values() if len(each) > 1):
        wholes: list[tuple[Site, range]] = []
        for site in sorted(sharing, key=lambda site: -site.tensor.nbytes):
            span = _span(site.tensor)
            if whole := next((each for each, own in wholes if span[0] in own and span[-1] in own), None):
                yield site, whole
            elif len(span) == site.tensor.nbytes:
                wholes.append((site, span))


def _span(tensor: Tensor) -> range:
    words = 1 + sum(stride * (size - 1) for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(tensor.data_ptr(), tensor.data_ptr() + words * tensor.itemsize)
