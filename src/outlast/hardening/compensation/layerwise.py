"""Solving a model's layers in the order that they run in, each on what the mended ones before it give."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from outlast import batches
from outlast.batches import Batch
from outlast.copying import copied
from outlast.crossbars.layers import showing, tiles_of
from outlast.faults.sites import sites_of
from outlast.hardening.compensation.cells import InCells
from outlast.hardening.compensation.holder import Holder
from outlast.hardening.compensation.lockstep import Pass, passes_may_overlap, release_freed_memory
from outlast.hardening.compensation.products import Product, Products, unpacking
from outlast.hardening.compensation.solver import Moments, write_best, write_nearest
from outlast.memory_limits import require_memory
from outlast.tasks.task import Task

_SAMPLES_PER_INPUT, _FEWEST_SAMPLES = 4, 2**13

type Pair = tuple[Pass, Pass]  # One batch, in the healthy model and in the mended one.


def mend(model: nn.Module, holders: dict[str, Holder], task: Task, parts: Sequence[Batch]) -> None:
    """Write the best values into a model's holders."""

    def run(subject: nn.Module, batch: Batch) -> None:
        task.outline(subject, batches.each(torch.clone, batch))

    with passes_may_overlap(), ExitStack() as undo:
        shown = {each.tiles: each.stored for each in holders.values() if isinstance(each, InCells)}
        undo.enter_context(showing(model, lambda tiles: shown[tiles] if tiles in shown else tiles()))
        stored = {name: each.stored for name, each in holders.items() if each.is_weight}
        healthy, clean = _twin(model, stored)
        undo.enter_context(unpacking(model, stored))
        undo.enter_context(unpacking(healthy, clean))

        uses = _uses(partial(run, healthy, parts[0]), clean, holders)
        solved = {product.origin.name for product, _ in uses}
        for name in [name for name in holders if name not in solved]:
            holders[name].write_nearest()
        passes = [
            undo.enter_context(closing(Pass(partial(run, subject, part), watched)))
            for part in parts
            for subject, watched in ((healthy, clean), (model, stored))
        ]
        pairs = list(zip(passes[::2], passes[1::2], strict=True))
        for product, recurs in uses:
            holder, weights = holders[product.origin.name], product.weights(clean[product.origin.name])
            moments = _moments(product, weights, pairs, recurs)
            if moments.is_usable:
                write_best(holder.memory(product), moments)
            else:
                write_nearest(holder.memory(product), weights)
            holder.show()
    for name, weight in clean.items():
        holders[name].finish(weight)


def _twin(model: nn.Module, stored: dict[str, Tensor]) -> tuple[nn.Module, dict[str, Tensor]]:
    """A copy that stays healthy, and its tensors of these names. It has no use for cells of its own."""
    memo: dict[int, Any] = {id(tiles): tiles for tiles in tiles_of(model).values()}
    twin = copied(model, memo)
    sites = sites_of(twin)
    shown = {name: memo[id(each)] for name, each in stored.items() if sites[name].kind == "cell"}
    return twin, {name: sites[name].tensor for name in stored} | shown


def _uses(
    run: Callable[[], None], stored: dict[str, Tensor], holders: dict[str, Holder]
) -> list[tuple[Product, bool]]:
    """The products that can be solved, in order, and whether each recurs in a pass."""
    firsts: dict[Hashable, Product] = {}
    counts: Counter[Hashable] = Counter()

    def note(product: Product) -> None:
        firsts.setdefault(product.key, replace(product, inputs=torch.empty(0)))
        counts[product.key] += 1

    with Products(stored, note) as products:
        run()
    by_name = defaultdict(list)
    for product in firsts.values():
        by_name[product.origin.name].append(product)
    covered = {name for name, own in by_name.items() if holders[name].is_covered_by(own)}
    fit = covered - products.read_otherwise
    return [(product, counts[key] > 1) for key, product in firsts.items() if product.origin.name in fit]


def _moments(product: Product, weights: Tensor, pairs: Sequence[Pair], recurs: bool) -> Moments:
    groups, inputs, _ = weights.shape
    require_memory(f"the moments of {product.origin.name}", 16 * groups * inputs**2)
    moments = Moments(weights)
    most = math.ceil(max(_SAMPLES_PER_INPUT * inputs, _FEWEST_SAMPLES) / len(pairs))
    for seed, pair in enumerate(pairs):
        for healthy, mended in _meetings(pair, product.key, recurs):
            moments.add(healthy.samples(most, seed), mended.samples(most, seed))
    release_freed_memory()
    return moments


def _meetings(pair: Pair, key: Hashable, recurs: bool) -> Iterator[tuple[Product, Product]]:
    """Both passes at a product. One that `recurs` is met every time, and the passes then start anew."""
    while (healthy := pair[0].until(key)) and (mended := pair[1].until(key)):
        # Routing by value, as among experts, may send the two different numbers of rows.
        yield healthy if healthy.inputs.shape == mended.inputs.shape else mended, mended
        if not recurs:
            return
    for each in pair:
        each.close()
