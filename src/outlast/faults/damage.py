"""Putting a schedule's failures into a live model, and taking them out again."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.overrides import TorchFunctionMode

from outlast.errors import InputError
from outlast.examples import as_inputs
from outlast.faults.hooks import GlobalHook, InertInCopies
from outlast.faults.outputs import OutputFaults
from outlast.faults.records import Hits, Target
from outlast.faults.schedule import Schedule
from outlast.faults.sites import BLOCK_BYTES, CHECK_BITS, Site, Sites, sites_of
from outlast.faults.targets import locate
from outlast.faults.weights import WeightFaults
from outlast.faults.words import as_words
from outlast.modules import run_over, uncompiled

if TYPE_CHECKING:
    import pandas as pd


@contextmanager
def damage(model: nn.Module, schedule: Schedule) -> Iterator[Damage]:
    """Damage a model in place for the length of a `with` block, starting with the failures at time 0.

    Permanent faults hold under any optimiser. On the way out the faults are removed and learning is kept.

    Args:
        model: Any module, already in the type and on the device that it will run in.
        schedule: The failures, as from `Wear.sample`.

    Yields:
        The `Damage`, whose `advance` puts later failures in force.

    >>> import outlast, torch
    >>> model = torch.nn.Linear(4, 3)
    >>> wear = outlast.Wear(outlast.Dead(), when=outlast.Exactly(fraction=0.5))
    >>> with outlast.damage(model, wear.sample(model, horizon=100)) as damaged:
    ...     damaged.advance(100)
    ...     int((model.weight == 0).sum())
    6
    """
    sites = sites_of(model)
    with Damage(model, locate(model, schedule, sites), sites) as damaged:
        yield damaged


class Damage:
    """The failures in force in a model, up to `time`."""

    def __init__(self, model: nn.Module, targets: Sequence[Target], sites: Sites | None = None) -> None:
        sites = sites or sites_of(model)
        self.model, self.time = model, 0.0
        self._weights = [WeightFaults(sites[t.name], t.hits) for t in targets if t.site == "weight"]
        self._outputs = [OutputFaults(model, t) for t in targets if t.site != "weight"]
        self._all: list[WeightFaults | OutputFaults] = [*self._weights, *self._outputs]
        self._backups = list(_backups(self._weights, sites))
        self._tensors = [faults.tensor for faults in self._weights]
        self._packed = [site for site in sites.values() if site.write_back]
        self._undo = ExitStack()
        self._nested: list[Damage] = []  # Blocks opened later, on some of the same tensors.

    @property
    def failed(self) -> int:
        """The number of failures so far."""
        return sum(faults.struck for faults in self._all)

    def advance(self, time: float | None = None) -> None:
        """Put in force everything that has failed by `time`; by default, the whole schedule.

        Args:
            time: In the schedule's unit, and no earlier than the last call's.
        """
        if time is None:
            time = max([self.time, *(float(faults.hits["time"][-1]) for faults in self._all)])
        if self not in _IN_FORCE:
            raise InputError("The `with` block has ended, and the faults are gone.")
        if math.isnan(time) or time < self.time:
            raise InputError(f"Cannot go from time {self.time:g} to {time:g}: failures are not undone.")
        if self._nested:
            if time == self.time:
                return
            raise InputError(
                "A later `damage` block is open on the same weights, and would take these faults for clean "
                "values. Put both in one block: damage(model, first + second)."
            )
        self.time = time
        if self._backups:  # They save each word as it is once the earlier faults are back in force.
            self._settle_if_written()
        for faults in (*self._backups, *self._all):
            faults.advance(time)
        torch.clear_autocast_cache()  # It holds the weights as they were at their first use.

    def audit(self, inputs: Any) -> pd.DataFrame:
        """Planned against delivered, by tensor, found by running the model once on `inputs`.

        Of the failures `in_force`, those `without_effect` left the stored number as it was, and the
        `unused` lie in a layer that did not run.
        """
        import pandas as pd

        calls = [faults.calls for faults in self._outputs]
        with _ReadTracker() as reads:
            run_over(self.model, as_inputs(inputs, self.model))
        used = [id(tensor) in reads.seen for tensor in self._tensors]
        used += [faults.calls > before for faults, before in zip(self._outputs, calls, strict=True)]
        rows = [
            (faults.name, len(faults.hits), faults.struck, faults.without_effect, 0 if ran else faults.struck)
            for faults, ran in zip(self._all, used, strict=True)
        ]
        columns = ["tensor", "planned", "in_force", "without_effect", "unused"]
        return pd.DataFrame(rows, columns=columns).groupby("tensor", sort=False).sum()

    def __enter__(self) -> Damage:
        with ExitStack() as undo:
            for earlier in tuple(_IN_FORCE):
                earlier._give_way_to(self, undo)
            for backup in self._backups:
                undo.callback(backup.restore)
            for faults in self._weights:
                undo.callback(faults.restore)
                if faults.tensor.requires_grad:
                    undo.enter_context(faults.tensor.register_hook(faults.scale_gradient))
            for output in self._outputs:
                undo.enter_context(output.attached())
            if self._outputs:
                undo.enter_context(uncompiled())
            if self._weights:
                _AFTER_STEP.acquire()
                undo.callback(_AFTER_STEP.release)
                settling, checking = InertInCopies(self._settle_if_written), InertInCopies(self._after_load)
                undo.enter_context(self.model.register_forward_pre_hook(settling))
                holders = (module for faults in self._weights for module, _ in faults.site.holders)
                for module in dict.fromkeys([*holders, self.model]):
                    undo.enter_context(module.register_load_state_dict_post_hook(checking))
            _IN_FORCE.append(self)
            undo.callback(_IN_FORCE.remove, self)
            self.advance(0)
            self._undo = undo.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        for later in reversed(tuple(self._nested)):
            later.__exit__()
        self._undo.close()
        torch.clear_autocast_cache()

    def _give_way_to(self, later: Damage, undo: ExitStack) -> None:
        """Stop taking writes for learning, in the tensors that a `later` block strikes too."""
        struck = set(map(id, later._tensors))
        if shared := [faults for faults in self._weights if id(faults.tensor) in struck]:
            self._settle_if_written()
            self._nested.append(later)
            undo.callback(self._nested.remove, later)
            for faults in shared:
                undo.callback(setattr, faults, "is_overlaid", faults.is_overlaid)
                faults.is_overlaid = True

    def _after_load(self, module: nn.Module, _: object) -> None:
        """Compiled code runs no hook that could put the faults back later."""
        for site in (faults.site for faults in self._weights):
            if site.write_back:
                raise InputError(f"{site.name} is packed, and cannot be loaded while damaged.")
            for own in (getattr(module, name) for holder, name in site.holders if holder is module):
                if (attrgetter(site.part)(own) if site.part else own) is not site.tensor:
                    raise InputError(f"{site.name} was replaced while damaged. Load it without `assign`.")
        if module is self.model:
            self._settle_if_written()

    def _settle_if_written(self, *_: Any) -> None:
        if not torch.compiler.is_compiling():
            for faults in self._weights:
                faults.settle_if_written()


def settle(model: nn.Module) -> None:
    """Put a model's faults back if it was written to, as calling it would."""
    for damaged in tuple(_IN_FORCE):
        if damaged.model is model:
            damaged._settle_if_written()


def rewrite(model: nn.Module, words: Mapping[str, Tensor]) -> None:
    """Write integers over the sites of these names, as a memory would take them: stuck bits stay."""
    sites = sites_of(model) if words else {}
    # A packed layer's sites are copies, and a `damage` block would pack its own again.
    held = {_home(each.model, site.name): site for each in tuple(_IN_FORCE) for site in each._packed}
    written = []
    for name, new in words.items():
        site = held.get(_home(model, name), sites[name]) if held else sites[name]
        old = as_words(site.tensor.detach())
        if old.shape == new.shape and not torch.equal(old, new):  # A buffer may grow, as a cache does.
            old.copy_(new)
            written.append(site)
    tensors = {id(site.tensor) for site in written}
    for faults in (faults for each in tuple(_IN_FORCE) for faults in each._weights):
        if id(faults.tensor) in tensors:
            faults.settle(is_step=False)
    for site in written:
        if site.write_back:
            site.write_back()
    torch.clear_autocast_cache()


def _home(module: nn.Module, name: str) -> tuple[nn.Module, str]:
    """The innermost module on a site's path, and the rest of its name."""
    first, _, rest = name.partition(".")
    return (module, name) if (child := module._modules.get(first)) is None else _home(child, rest)


def _backups(weights: Sequence[WeightFaults], sites: Sites) -> Iterator[WeightFaults]:
    """Harmless hits on a word and its check bits when either is struck, so that they come back as a pair.

    After training, an old word under new check bits would decode to nonsense.
    """
    struck = {faults.name: faults.hits for faults in weights}
    for name in dict.fromkeys(name.removesuffix(CHECK_BITS) for name in struck):
        if (words := sites.get(name)) and (checks := sites.get(name + CHECK_BITS)):
            size = words.tensor.numel()
            lanes = 1 if size == checks.size else BLOCK_BYTES[checks.tensor.dtype] // words.tensor.itemsize
            on_words, on_checks = (struck.get(each.name, Hits(0)) for each in (words, checks))
            times = np.concatenate([on_words["time"], on_checks["time"]])
            blocks = np.concatenate([on_words["index"] // lanes, on_checks["index"]])
            yield _backup(checks, times, blocks)
            members = (blocks[:, None] * lanes + np.arange(lanes)).ravel()
            yield _backup(words, times.repeat(lanes)[members < size], members[members < size])


def _backup(site: Site, times: NDArray[Any], index: NDArray[Any]) -> WeightFaults:
    order, harmless = times.argsort(kind="stable"), Hits(len(times))
    harmless["time"], harmless["index"] = times[order], index[order]
    return WeightFaults(site, harmless)


_IN_FORCE: list[Damage] = []
_METADATA_READS = {"__get__", "data_ptr", "is_inference", "numel", "dim", "size"}


def _after_step(optimiser: torch.optim.Optimizer, *_: Any) -> None:
    stepped = {id(parameter) for group in optimiser.param_groups for parameter in group["params"]}
    for damaged in tuple(_IN_FORCE):
        if not stepped.isdisjoint(map(id, damaged._tensors)):
            for faults in damaged._weights:  # All of them, since a step rewrites check bits too.
                faults.settle()


_AFTER_STEP = GlobalHook(register_optimizer_step_post_hook, _after_step)


class _ReadTracker(TorchFunctionMode):
    """Notes every tensor that a computation uses."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: set[int] = set()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function.__name__ not in _METADATA_READS or isinstance(result, Tensor):
            for argument in (*args, *(kwargs or {}).values()):
                self.seen.update(map(id, argument if isinstance(argument, list | tuple) else [argument]))
        return result
