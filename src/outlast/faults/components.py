"""Where failures can strike: a model's links, biases, gains and nodes."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn

from outlast.errors import InputError, listing, require_choice
from outlast.faults.words import storage, width

PARTS = {
    "links": ("links",),
    "weights": ("links",),
    "biases": ("biases",),
    "gains": ("gains",),
    "parameters": ("links", "biases", "gains"),
    "nodes": ("nodes",),
}
CHECK_BITS = "_ecc"

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_UNIT_BY_UNIT = tuple(f"torch.nn.modules.{name}" for name in ("activation", "batchnorm", "dropout"))
_MIX_UNITS = (nn.Softmax, nn.LogSoftmax, nn.Softmin, nn.Softmax2d, nn.GLU, nn.MultiheadAttention)


@dataclass(frozen=True)
class Group:
    """The components of one tensor: its elements, or the nodes that it feeds."""

    name: str
    site: str
    size: int
    width: int


@dataclass(frozen=True)
class Nodes:
    """A layer's units or channels. They lie along `axis` of its output, then pass through `followers`."""

    layer: nn.Module
    count: int
    axis: int
    followers: tuple[nn.Module, ...]


def select(
    model: nn.Module, on: Iterable[str], match: Sequence[str] = (), exclude: Sequence[str] = ()
) -> list[Group]:
    """The groups of the chosen parts whose names fit `match` and not `exclude`, in the model's own order."""
    for part in on:
        require_choice("kind of component", part, PARTS)
    parts = {kind for part in on for kind in PARTS[part]}
    candidates = list(_groups(model, parts))
    known = [name for _, names, _ in candidates for name in names]
    what = " or ".join(on)
    if not known:
        offered = sorted({part for part, _, _ in _groups(model, set(PARTS))})
        raise InputError(f"The model has no {what}. It has: {listing(offered) or 'no parameters'}.")
    for pattern in (*match, *exclude):
        if not fits(known, [pattern]):
            raise InputError(f"The pattern {pattern!r} fits no {what}. These could match: {listing(known)}.")
    chosen = [
        (names[0], group)
        for _, names, group in candidates
        if (not match or fits(names, match)) and not (exclude and fits(names, exclude))
    ]
    if not chosen:
        raise InputError(f"The patterns exclude all {what}: {listing(known)}.")
    if unreachable := [name for name, group in chosen if group is None]:
        raise InputError(
            f"Cannot reach the {what} of {listing(unreachable)}: they are packed, not initialised, or "
            "inside a fused layer. Leave them out with `exclude`."
        )
    return [group for _, group in chosen if group is not None]


def nodes_of(model: nn.Module, weight_name: str) -> Nodes | None:
    """The nodes that a weight feeds, or None if no module's output holds them."""
    layer_name, _, attribute = weight_name.rpartition(".")
    layer = model.get_submodule(layer_name)
    parent = model.get_submodule(layer_name.rpartition(".")[0])
    bias = getattr(layer, "bias", None)
    if attribute != "weight":
        return None
    if isinstance(parent, nn.MultiheadAttention):  # It uses its output projection without calling it.
        return Nodes(parent, parent.embed_dim, -1, ())
    if isinstance(layer, _CONVOLUTIONS):
        count, axis = layer.out_channels, -1 - len(layer.kernel_size)
    elif isinstance(layer, nn.Linear):
        count, axis = layer.out_features, -1
    elif isinstance(layer, nn.Embedding):
        count, axis = layer.embedding_dim, -1
    elif layer.get_parameter("weight").ndim == 2 and isinstance(bias, Tensor) and bias.ndim == 1:
        count, axis = len(bias), -1
    else:
        return None
    siblings = list(parent) if isinstance(parent, nn.Sequential) and layer_name else [layer]
    return Nodes(layer, count, axis, tuple(takewhile(_keeps_units, siblings[siblings.index(layer) + 1 :])))


def _keeps_units(module: nn.Module) -> bool:
    homes = {ancestor.__module__ for ancestor in type(module).__mro__}
    return not homes.isdisjoint(_UNIT_BY_UNIT) and not isinstance(module, _MIX_UNITS)


def _groups(model: nn.Module, parts: set[str]) -> Iterator[tuple[str, list[str], Group | None]]:
    """Each weight of these parts once: its part, every name that it goes by, and its group if reachable."""
    aliases: dict[int, tuple[Any, list[str]]] = {}
    for name, value in model.state_dict(keep_vars=True).items():
        aliases.setdefault(id(value), (value, []))[1].append(name)
    for value, names in aliases.values():
        part = _part(names[0], value)
        feeds_nodes = part == "links" and "nodes" in parts
        if part is None or not (part in parts or feeds_nodes):
            continue
        if (stored := storage(value)) is None:
            yield part if part in parts else "nodes", names, None
        elif stored.numel():
            # Check bits stored beside a weight also go by its name.
            guarded = [name.removesuffix(CHECK_BITS) for name in names if name.endswith(CHECK_BITS)]
            if part in parts:
                yield part, names + guarded, Group(names[0], "weight", stored.numel(), width(stored))
            if feeds_nodes and isinstance(value, nn.Parameter) and not guarded:
                yield from (("nodes", [name], _node_group(model, name, value)) for name in names)


def _node_group(model: nn.Module, name: str, weight: Tensor) -> Group | None:
    nodes = nodes_of(model, name)
    bits = width(weight) if weight.is_floating_point() else 32
    return None if nodes is None else Group(name, "node", nodes.count, bits)


def _part(name: str, value: object) -> str | None:
    if not isinstance(value, Tensor):
        return "links" if name.endswith(("_packed_params", ".param")) else None
    if torch.nn.parameter.is_lazy(value):
        return "biases" if "bias" in name else "links"
    is_parameter = isinstance(value, nn.Parameter)
    is_weight_code = value.is_quantized or value.dtype == torch.int8
    if value.ndim >= 2 and (is_parameter or is_weight_code):
        return "links"
    if is_parameter:
        return "biases" if "bias" in name.rpartition(".")[2] else "gains"
    return None


def fits(names: Iterable[str], patterns: Sequence[str]) -> bool:
    """Whether any name fits any pattern, or lies in a module that does."""
    return any(fnmatchcase(name, p) or fnmatchcase(name, f"{p}.*") for name in names for p in patterns)
