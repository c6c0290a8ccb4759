"""The outputs of layers, and the parts of a cache, that can suffer transient faults."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.ao.nn.quantized.modules.utils import WeightedQuantizedModule
from torch.nn.utils import parametrize

from outlast.errors import InputError, listing
from outlast.faults.cache import NO_CACHE, CacheWrites, cache_holders, cache_in, parts_of
from outlast.faults.components import Group, fits, require_called, rows_in
from outlast.faults.passes import Passes, outlet_of
from outlast.faults.sites import sites_of
from outlast.faults.wear import Wear
from outlast.faults.words import width
from outlast.modules import evaluating, seeded

type Run = Callable[[Tensor], Any]  # Runs a model on the rows with these numbers.
type Calls = dict[str, list[Group | None]]  # None for an output that has no row of values for each input.

_INDICES = torch.int64, torch.bool  # Narrower integers are codes, or their sums.


@dataclass(frozen=True)
class Activations:
    """What layers put out for one input, in each of their `calls`; and the layers that are out of reach."""

    calls: list[Group]
    spared: list[str]

    @property
    def left_out(self) -> str:
        """A sentence on the layers that are spared, if any are."""
        sentence = f"Left out, as they put out no row for each input: {listing(self.spared)}."
        return sentence if self.spared else ""

    @property
    def layers(self) -> list[Group]:
        """For each layer, the numbers that all its calls have."""
        least: dict[str, Group] = {}
        for call in self.calls:
            least[call.name] = min(least.get(call.name, call), call, key=lambda group: group.size)
        return list(least.values())


@evaluating()
def activations(model: nn.Module, wear: Wear, run: Run, rows: int) -> Activations:
    """What a wear's transient faults can strike, on data of so many `rows`.

    That is the cache, and the outputs of the layers that hold weights or of any that the wear matches.
    """
    layers = _layers(model, bool(wear.match)) if "activations" in wear.on else []
    cached = _cache_parts(model, run, rows) if "cache" in wear.on else []
    for pattern in (*wear.match, *wear.exclude):
        if not fits(known := layers + cached, [pattern]):
            raise InputError(f"The pattern {pattern!r} fits no layer. These could match: {listing(known)}.")
    sites = [
        (site, name)
        for site, names in (("activation", layers), ("cache", cached))
        for name in names
        if (not wear.match or fits([name], wear.match)) and not fits([name], wear.exclude)
    ]
    require_called(model, [name for site, name in sites if site == "activation"], "activations")
    # No axis but the batch's can have both lengths.
    two, three = (_calls(model, sites, run, torch.arange(count) % rows) for count in (2, 3))
    spared = [name for name in three if None in two[name] + three[name]]
    calls = [call for name in three if name not in spared for call in three[name] if call]
    if not calls:
        names = listing(name for _, name in sites)
        raise InputError(f"None of these layers puts out a row of values for each input: {names}.")
    return Activations(wear.among(calls), spared)


@contextmanager
def watching(model: nn.Module, sites: Sequence[tuple[str, str]], rows: int) -> Iterator[Calls]:
    """A block that notes what these (site, name) pairs put out for each of so many `rows`."""
    calls: Calls = defaultdict(list)
    with ExitStack() as hooks:
        for site, name in sites:
            module, passes = outlet_of(model, site, name)
            hooks.enter_context(passes.followed())
            hook = partial(_note_output, calls, Group(name, site, 0, 0), passes, rows)
            hooks.enter_context(module.register_forward_hook(hook))
        yield calls


def _calls(model: nn.Module, sites: Sequence[tuple[str, str]], run: Run, rows: Tensor) -> Calls:
    with seeded(0), watching(model, sites, len(rows)) as calls:
        try:
            run(rows)
        except (RuntimeError, ValueError, IndexError) as error:
            raise InputError(f"To find activations, the model must take {len(rows)} rows: {error}") from error
    return calls


def _cache_parts(model: nn.Module, run: Run, rows: int) -> list[str]:
    caches: dict[str, Any] = {}

    def note(holder: str, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        caches[holder] = cache_in(kwargs)

    with seeded(0), ExitStack() as hooks:
        for name, holder in cache_holders(model):
            hooks.enter_context(holder.register_forward_pre_hook(partial(note, name), with_kwargs=True))
        run(torch.arange(2) % rows)
    names = [
        name for holder, cache in caches.items() if cache is not None for name in parts_of(cache, holder)
    ]
    if not names:
        raise InputError(NO_CACHE)
    return names


def _layers(model: nn.Module, with_leaves: bool) -> list[str]:
    coded = {holder for site in sites_of(model).values() if site.zeros for holder, _ in site.holders}
    return [
        name
        for name, module in model.named_modules()
        if "parametrizations" not in name.split(".")
        and (_holds_weights(module) or ((with_leaves or module in coded) and not any(module.children())))
    ]


def _holds_weights(module: nn.Module) -> bool:
    has_own = next(module.parameters(recurse=False), None) is not None
    return has_own or parametrize.is_parametrized(module) or isinstance(module, WeightedQuantizedModule)


def _note_output(
    calls: Calls,
    blank: Group,
    passes: Passes | CacheWrites,
    rows: int,
    module: nn.Module,
    _: Any,
    output: Any,
) -> None:
    first, own = output[0] if type(output) in (tuple, list) else output, calls[blank.name]
    is_tensor = isinstance(first, Tensor) and not first.is_nested
    if not (is_tensor and first.dtype not in _INDICES and first.shape[:1] == (rows,)):
        own.append(None)
        return
    shape, start = first.shape[1:], passes.start(first) or 0
    group = replace(blank, size=shape.numel(), width=width(first), rows=rows_in(shape), first=start)
    if start and own and (before := own[-1]):  # The passes of one sequence make one call.
        own[-1] = replace(before, size=before.size + group.size, rows=before.rows + group.rows)
    else:
        own.append(group)
