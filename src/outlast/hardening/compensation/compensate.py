"""Compensating one chip's faults, layer by layer, from clean weights and unlabelled inputs."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from outlast import batches
from outlast.batches import Batch
from outlast.copying import copied
from outlast.crossbars.layers import mapped_weights, tiles_of
from outlast.errors import InputError, require_count
from outlast.faults.records import Hits
from outlast.faults.sites import sites_of
from outlast.faults.targets import locate
from outlast.hardening.compensation.holders import Holder, InCells, InWords
from outlast.hardening.compensation.lockstep import Pass
from outlast.hardening.compensation.products import Product, Products
from outlast.hardening.compensation.solver import Moments, write_best, write_nearest
from outlast.hardening.memory import stores_of
from outlast.hardening.method import Context, Method
from outlast.memory_limits import require_memory
from outlast.modules import evaluating, in_mode

_MOST_BATCHES = 16
_SAMPLES_PER_INPUT, _FEWEST_SAMPLES = 8, 2**14


@dataclass(frozen=True)
class Compensate(Method):
    """Write around one chip's stuck cells, weights and bits, so that each layer keeps its outputs.

    It needs no labels and no backward pass, and prepares for no other failures.

    Args:
        rows: The most inputs to calibrate on.
        reroutes: Whether a crossbar's inputs and outputs may change lines, and outputs signs, within a tile.
    """

    rows: int = 512
    reroutes: bool = True

    name = "compensate"
    learns = True

    def __post_init__(self) -> None:
        require_count("rows", self.rows)

    def apply(self, model: nn.Module, context: Context) -> None:
        if stores_of(model):
            raise InputError("compensate writes plain weights. Apply it before any code or guard.")
        if not (holders := self.holders(model, context)):
            raise InputError(
                "compensate is for stuck cells, numbers and bits, and the chosen layers have none among "
                "these failures. Use retrain against other lasting failures, and a code against flips."
            )
        inputs = batches.take(context.inputs, batches.spread(batches.count(context.inputs), self.rows))
        size = max(batches.batch_size(inputs), math.ceil(batches.count(inputs) / _MOST_BATCHES))
        parts = [batches.take(inputs, rows) for rows in batches.slices(batches.count(inputs), size)]
        with evaluating(), in_mode(model, training=False):
            _mend(model, holders, partial(_run, context), parts)

    def holders(self, model: nn.Module, context: Context) -> dict[str, Holder]:
        """The chosen crossbars, and the chosen tensors that have stuck bits, by their sites' names."""
        sites, crossbars = sites_of(model), tiles_of(model)
        targets = locate(model, context.chip(model), sites)
        failed = {each.name: each.hits[lasts(each.hits)] for each in targets if each.site == "weight"}
        found: dict[str, Holder] = {}
        for site in context.chosen(sites):
            hits = failed.get(site.name, Hits(0))
            if site.kind == "cell":
                found[site.name] = InCells(site, hits, crossbars[site.name.rpartition(".")[0]], self.reroutes)
            elif len(hits):
                found[site.name] = InWords(site, hits)
        return found


def lasts(hits: Hits) -> Any:
    """Which hits no write can undo."""
    return (hits["gain"] == 0) | (hits["hold"] != 0)


def _run(context: Context, model: nn.Module, batch: Batch) -> None:
    context.task.run(model, batches.each(torch.clone, batch))


def _mend(
    model: nn.Module,
    holders: dict[str, Holder],
    run: Callable[[nn.Module, Batch], None],
    parts: Sequence[Batch],
) -> None:
    """Solve the layers in the order that they run in, each on what the mended ones before it give."""
    with ExitStack() as undo:
        # A mapped layer is shown a plain weight meanwhile, which is quicker than reading its cells each time.
        shown = {id(each.tiles): each.stored for each in holders.values() if isinstance(each, InCells)}
        for layer, name, tiles in mapped_weights(model):
            vars(layer)[name] = shown[id(tiles)] if id(tiles) in shown else tiles()
            undo.callback(vars(layer).pop, name)
        memo: dict[int, Any] = {id(tiles): tiles for tiles in tiles_of(model).values()}
        healthy = copied(model, memo)
        stored = {name: each.stored for name, each in holders.items() if each.is_weight}
        twins = sites_of(healthy)
        clean = {
            name: memo[id(each)] if isinstance(holders[name], InCells) else twins[name].tensor
            for name, each in stored.items()
        }

        uses = _uses(partial(run, healthy, parts[0]), clean, holders)
        solved = {name for name, _ in uses}
        for name in [name for name in holders if name not in solved]:
            holders[name].write_nearest()
        pairs = [
            (
                undo.enter_context(closing(Pass(partial(run, healthy, part), clean))),
                undo.enter_context(closing(Pass(partial(run, model, part), stored))),
            )
            for part in parts
        ]
        for key, (product, count) in uses.items():
            holder, weights = holders[product.origin.name], product.weights(clean[product.origin.name])
            require_memory(f"the moments of {product.origin.name}", 16 * len(weights) * weights.shape[1] ** 2)
            moments = Moments(weights)
            most = math.ceil(max(_SAMPLES_PER_INPUT * weights.shape[1], _FEWEST_SAMPLES) / len(pairs))
            for seed, pair in enumerate(pairs):
                for met in _meetings(*pair, key, count > 1):
                    moments.add(*(each.samples(most, seed) for each in met))
            memory = holder.memory(product)
            write_best(memory, moments) if moments.is_usable else write_nearest(memory, weights)
            holder.show()
    for name, holder in holders.items():
        holder.finish(clean.get(name))


def _uses(
    run: Callable[[], None], stored: dict[str, Tensor], holders: dict[str, Holder]
) -> dict[Any, tuple[Product, int]]:
    """The products that can be solved, in order, with how often each runs in a pass."""
    firsts: dict[Any, Product] = {}
    counts: Counter[Any] = Counter()

    def note(product: Product) -> None:
        firsts.setdefault(product.key, replace(product, inputs=torch.empty(0)))
        counts[product.key] += 1

    with Products(stored, note) as products:
        run()
    by_name: dict[str, list[Product]] = {}
    for product in firsts.values():
        by_name.setdefault(product.origin.name, []).append(product)
    fit = {
        name for name, own in by_name.items() if holders[name].is_covered_by(own)
    } - products.read_otherwise
    return {key: (product, counts[key]) for key, product in firsts.items() if product.origin.name in fit}


def _meetings(healthy: Pass, mended: Pass, key: Hashable, recurs: bool) -> Iterator[tuple[Product, Product]]:
    """Both passes at a product. One that `recurs` is met every time, so that the passes start anew after."""
    while True:
        first, second = healthy.until(key), mended.until(key)
        if first is None or second is None:
            healthy.close()
            mended.close()
            return
        # Routing by value, as among experts, may send the two different numbers of rows.
        yield first if first.inputs.shape == second.inputs.shape else second, second
        if not recurs:
            return
