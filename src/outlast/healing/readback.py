"""Compensation in service: find the stuck cells by writing and reading back, and write around them."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn

from outlast import batches
from outlast.batches import Batch
from outlast.copying import copied
from outlast.crossbars.layers import tiles_of
from outlast.errors import InputError, require_count
from outlast.faults.damage import rewrite
from outlast.faults.formats import NumberFormat
from outlast.faults.records import blank_failures
from outlast.faults.schedule import Schedule
from outlast.faults.sites import Site, sites_of, stored
from outlast.hardening.compensation.compensate import Compensate
from outlast.hardening.memory import stores_of
from outlast.hardening.method import Context
from outlast.hardening.methods import applied
from outlast.healing.anchors import Anchors, from_bytes
from outlast.healing.rewriting import Rewriting, Words, distinct, words_of

_TESTED = ("weight", "cell", "bias", "gain")
_PASSES = 2  # Of the clean network and the mended one, over the inputs that are kept.


class Recompensate(Rewriting):
    """Finds what is stuck by writing and reading back, and then `Compensate`s for it from a clean copy.

    Args:
        every: The inputs between two rounds. In a `Strategy`, None leaves that to the study.
        rows: The most inputs to keep, and calibrate on.

    >>> import outlast, torch
    >>> model, x = torch.nn.Linear(4, 3), torch.randn(100, 4)
    >>> healer = outlast.Healer(model, x, task="regression", repair=outlast.Recompensate(every=100))
    >>> _ = healer(x)
    >>> healer.work.written
    45
    """

    needs_task = True

    def __init__(self, every: float | None = None, rows: int = 512) -> None:
        super().__init__(every)
        require_count("rows", rows)
        self.rows = rows

    def start(self, inputs: Batch, seed: int) -> None:
        super().start(inputs, seed)
        if stores_of(self.cluster):
            raise InputError("compensate writes plain weights, so it cannot serve under a code or a guard.")
        order = torch.randperm(batches.count(inputs), generator=torch.Generator().manual_seed(seed))
        with torch.no_grad():
            kept = Anchors.record(partial(self.task.predict, self.cluster), inputs, order, self.rows)
        clean = distinct([_clean_words(member) for member in self.cluster.members])
        self.state.update(inputs=(kept.codes, kept.low, kept.step), clean=clean)

    @property
    def routine_writes(self) -> int:
        """Two patterns to test with, and then the weights."""
        return sum(
            site.size * (1 + 2 * (site.kind in _TESTED)) for site in stored(sites_of(self.cluster.members))
        )

    def mend(self) -> None:
        inputs, clean = from_bytes(*self.state["inputs"]), self.state["clean"]
        method = Compensate(rows=batches.count(inputs))
        for place, member in enumerate(self.cluster.members):
            context = Context(read_back(member), 0, inputs, None, self.task)
            mended = _as_it_was(member, clean[place % len(clean)])
            if method.holders(mended, context):
                mended = applied(mended, (method,), context)
            rewrite(member, words_of(mended))
        self.work.written += self.routine_writes
        self.work.forward += _PASSES * batches.count(inputs)


def read_back(model: nn.Module) -> Schedule:
    """The numbers and bits that read the same after all zeros and after all ones are written."""

    def tested() -> list[Site]:
        return [site for site in stored(sites_of(model)) if site.kind in _TESTED]

    sites, held = tested(), words_of(model)
    held, readings = {site.name: held[site.name].clone() for site in sites}, []
    for fill in (torch.zeros_like, lambda words: ~torch.zeros_like(words)):
        rewrite(model, {name: fill(words) for name, words in held.items()})
        readings.append(
            [_number(site).read(site.tensor.detach(), torch.arange(site.size)) for site in tested()]
        )
    rewrite(model, held)
    found = [part for each in zip(sites, *readings, strict=True) for part in _stuck(*each)]
    return Schedule.join(found) if found else Schedule(blank_failures(0), [])


def _stuck(site: Site, zeros: Tensor, ones: Tensor) -> Iterator[Schedule]:
    number = _number(site)
    index = (zeros ^ ones != number.field).nonzero()[:, 0]
    zeros, ones = zeros[index], ones[index]
    values = number.decode(zeros)
    is_whole = (zeros == ones) & values.isfinite()
    yield _failures(site, "stuck", index=index[is_whole], value=values[is_whole])
    rows, bits = ((~(zeros ^ ones) * ~is_whole)[:, None] >> torch.arange(number.bits) & 1).nonzero().T
    yield _failures(site, "stuckbit", index=index[rows], bit=bits, value=zeros[rows] >> bits & 1)


def _failures(site: Site, fault: str, **columns: Tensor) -> Schedule:
    failures = blank_failures(len(columns["index"]))
    failures["fault"] = fault
    for name, values in columns.items():
        failures[name] = values.numpy()
    return Schedule(failures, [site.name])


def _number(site: Site) -> NumberFormat:
    """A cell's conductance is simulated in a whole float."""
    return NumberFormat.of(site.tensor.dtype) if site.kind == "cell" or not site.format else site.format


def _clean_words(member: nn.Module) -> Words:
    """What it stores, with a crossbar's clean weights in the place of its cells."""
    weights = {f"{name}.cells": tiles.clean() for name, tiles in tiles_of(member).items()}
    return words_of(member) | weights


def _as_it_was(member: nn.Module, clean: Words) -> nn.Module:
    fresh, crossbars = copied(member), {f"{name}.cells" for name in tiles_of(member)}
    rewrite(fresh, {name: words for name, words in clean.items() if name not in crossbars})
    for name, tiles in tiles_of(fresh).items():
        tiles.cells.data.zero_()
        tiles.remember(clean[f"{name}.cells"])
    return fresh
