"""Choosing where failures strike: among what a model stores, or among its nodes."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import takewhile

from torch import Tensor, fx, nn

from outlast.errors import InputError, listing, require_choice
from outlast.faults.kinds import Fault
from outlast.faults.sites import CHECK_BITS, Site, Sites, require_reach, sites_of, stored
from outlast.faults.words import width

# The kinds of site in each part of a model.
PARTS = {
    "memory": ("weight", "bias", "gain", "buffer", "scale", "zero_point", "check"),
    "links": ("weight", "cell"),
    "weights": ("weight", "cell"),
    "cells": ("cell",),
    "biases": ("bias",),
    "gains": ("gain",),
    "parameters": ("weight", "cell", "bias", "gain"),
    "buffers": ("buffer",),
    "scales": ("scale", "zero_point"),
    "nodes": ("node",),
}
_PLURALS = {kinds[0]: part for part, kinds in reversed(PARTS.items()) if len(kinds) == 1}
_PLURALS |= {"weight": "links", "scale": "scales", "zero_point": "zero points", "check": "check bits"}
NO_BITS_IN_CELLS = (
    "A crossbar's cells hold conductances, and have no bits. Use a fault such as stuck or noise."
)

# What pruning, weight norm, other parametrisations and crossbars make a layer's weight from.
_MAKINGS = re.compile(r"(?<![^.])(parametrizations\.weight\.original\d*|weight_(orig|[gv])|crossbar\.cells)$")
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_UNIT_BY_UNIT = tuple(f"torch.nn.modules.{name}" for name in ("activation", "batchnorm", "dropout"))
_MIX_UNITS = (nn.Softmax, nn.LogSoftmax, nn.Softmin, nn.Softmax2d, nn.GLU, nn.MultiheadAttention)


@dataclass(frozen=True)
class Group:
    """The numbers of one tensor, the nodes that it feeds, or a layer's output, as a matrix of `rows`."""

    name: str
    site: str
    size: int
    width: int
    rows: int = 1
    in_a_word: int = 1  # How many of the numbers share a word of memory.
    first: int = 0  # The index of the first. A language model computes no logits for most of a prompt.

    @property
    def columns(self) -> int:
        """The numbers in each row."""
        return self.size // self.rows

    def bits_under(self, fault: Fault) -> tuple[int, ...] | None:
        """The bits of each number that a fault can strike; None if it strikes numbers whole."""
        named = fault.positions(64)
        return named and tuple(bit for bit in named if bit < self.width)


def rows_in(shape: Sequence[int]) -> int:
    """The first axis counts rows, unless it is the only one."""
    return shape[0] if len(shape) > 1 else 1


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
    sites = sites_of(model)
    candidates = list(_groups(model, sites, {kind for part in on for kind in PARTS[part]}))
    known = [name for names, _ in candidates for name in names]
    what = " or ".join(on)
    if not known:
        offered = sorted({_PLURALS[site.kind] for site in sites.values()})
        raise InputError(f"The model has no {what}. It has: {listing(offered) or 'no parameters'}.")
    for pattern in (*match, *exclude):
        if not fits(known, [pattern]):
            raise InputError(f"The pattern {pattern!r} fits no {what}. These could match: {listing(known)}.")
    chosen = [
        (names[0], group)
        for names, group in candidates
        if (not match or fits(names, match)) and not (exclude and fits(names, exclude))
    ]
    if not chosen:
        raise InputError(f"The patterns exclude all {what}: {listing(known)}.")
    require_reach([name for name, group in chosen if group is None], what)
    fed = [name.rpartition(".")[0] for name, group in chosen if group and group.site == "node"]
    require_called(model, fed, "nodes")
    return [group for _, group in chosen if group is not None]


def require_called(model: nn.Module, layers: Sequence[str], what: str) -> None:
    """Refuse the layers of an exported graph, which only hold its weights, so that no hook on them runs."""
    graphs = (each for each in model.modules() if isinstance(each, fx.GraphModule) and _is_exported(each))
    idle = {module for graph in graphs for module in graph.modules()}
    if names := [name or "the model itself" for name in layers if model.get_submodule(name) in idle]:
        raise InputError(
            f"Cannot reach the {what} of {listing(names)}: an exported graph runs operators, and never calls "
            "its layers. Save it with `torch.export.save`, and pass what `outlast.load` makes of that file."
        )


def _is_exported(module: fx.GraphModule) -> bool:
    return any(str(node.target).startswith("aten.") for node in module.graph.nodes)


def left_out(model: nn.Module, groups: Sequence[Group]) -> str:
    """A sentence on the memory that faults in these groups spare, if they strike some and not all of it."""
    struck, sites = {group.name for group in groups if group.site == "weight"}, stored(sites_of(model))
    spared = [site for site in sites if site.name not in struck and (site.size or site.format is None)]
    if not (struck and spared):
        return ""
    partly = {site.kind for site in sites if site.name in struck}
    kinds = dict.fromkeys("some " * (site.kind in partly) + _PLURALS[site.kind] for site in spared)
    share = sum(site.bits for site in spared) / sum(site.bits for site in sites)
    size = f" ({share:.2%} of the stored bits)" if all(site.format for site in spared) else ""
    return f"Left out, and so assumed never to fail: {listing(kinds)}{size}."


def nodes_of(model: nn.Module, weight_name: str) -> Nodes | None:
    """The nodes that a weight feeds, or None if no module's output holds them."""
    layer_name, _, attribute = weight_name.rpartition(".")
    layer = model.get_submodule(layer_name)
    parent = model.get_submodule(layer_name.rpartition(".")[0])
    weight, bias = (getattr(layer, name, None) for name in ("weight", "bias"))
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
    elif getattr(weight, "ndim", 0) == 2 and isinstance(bias, Tensor) and bias.ndim == 1:
        count, axis = len(bias), -1
    else:
        return None
    siblings = list(parent) if isinstance(parent, nn.Sequential) and layer_name else [layer]
    return Nodes(layer, count, axis, tuple(takewhile(_keeps_units, siblings[siblings.index(layer) + 1 :])))


def _keeps_units(module: nn.Module) -> bool:
    homes = {ancestor.__module__ for ancestor in type(module).__mro__}
    return not homes.isdisjoint(_UNIT_BY_UNIT) and not isinstance(module, _MIX_UNITS)


def _groups(model: nn.Module, sites: Sites, kinds: set[str]) -> Iterator[tuple[list[str], Group | None]]:
    """Each tensor of these kinds once: every name that it goes by, and its group if that is in reach."""
    layers: set[str] = set()
    for site in stored(sites):
        # Check bits go with the words that they guard, and by their names too.
        guarded = sites.get(site.name.removesuffix(CHECK_BITS), site)
        if guarded.kind in kinds and (site.size or site.format is None):
            names = list(dict.fromkeys(site.names + guarded.names))
            yield names, _stored_group(site)
        if "node" in kinds and site.kind in PARTS["links"]:
            for name in sorted({_MAKINGS.sub("weight", name) for name in site.names} - layers):
                layers.add(name)
                nodes = nodes_of(model, name) if site.format else None
                bits = width(site.tensor) if site.tensor.is_floating_point() and not site.part else 32
                is_table = not (site.part or site.zeros or isinstance(site.tensor, nn.Parameter))
                if nodes or not is_table:
                    yield [name], Group(name, "node", nodes.count, bits) if nodes else None


def _stored_group(site: Site) -> Group | None:
    if (number := site.format) is None:
        return None
    in_a_word = 1 if site.kind == "check" else number.lanes * number.per_word  # Each guards another word.
    bits = 0 if site.kind == "cell" else number.bits  # A conductance has none to strike.
    return Group(site.name, "weight", site.size, bits, rows_in(site.tensor.shape), in_a_word)


def fits(names: Iterable[str], patterns: Sequence[str]) -> bool:
    """Whether any name fits any pattern, or lies in a module that does."""
    return any(fnmatchcase(name, p) or fnmatchcase(name, f"{p}.*") for name in names for p in patterns)
