"""What a campaign must know of a model's detectors, and of what corrects its faults."""

from collections.abc import Iterator
from contextlib import ExitStack

import torch
from torch import nn

from outlast import batches
from outlast.alarming import alarms
from outlast.campaigns.workload import Workload
from outlast.cluster.cluster import Cluster
from outlast.evaluation.model_copy import ModelCopy
from outlast.faults.sites import sites_of
from outlast.hardening.checksum import Sums
from outlast.hardening.clamps import guards_of
from outlast.hardening.detectors import detectors_of
from outlast.hardening.memory import stores_of


def has_detectors(model: nn.Module) -> bool:
    """Whether a model can raise an alarm."""
    return bool(detectors_of(model)) or _compares_members(model)


def corrects(model: nn.Module) -> bool:
    """Whether a model has a code, a guard or a vote."""
    return _most_members(model) > 1 or bool(stores_of(model)) or any(_bounds(model))


def summed_sites(workload: Workload) -> set[str] | None:
    """The sites whose every change raises the alarm, or None if it takes a run to tell when one is raised."""
    model = workload.model
    if not has_detectors(model):
        return set()
    if _compares_members(model) or not all(isinstance(each, Sums) for _, each in detectors_of(model)):
        return None
    model_copy, called = ModelCopy(model, workload.inputs, workload.task.run), set()
    layers = [(model_copy.model.get_submodule(name), each) for name, each in detectors_of(model)]
    with ExitStack() as stack:
        for layer, _ in layers:
            stack.enter_context(layer.register_forward_pre_hook(lambda layer, _: called.add(layer)))
        heard = stack.enter_context(alarms(model_copy.model))
        model_copy.run(batches.each(torch.clone, batches.take(workload.inputs, slice(2))))
    if heard.ever.any() or len(called) < len(layers):
        return None
    sites = sites_of(model)
    own = (f"{at}.{name}".lstrip(".") for at, each in detectors_of(model) for name in each.expects)
    return {name for first in own for name in sites[first].names}


def bare_workloads(workload: Workload) -> Iterator[Workload]:
    """The same sites with no code, guard or vote: for a cluster, once for each member to answer alone."""
    model = workload.model
    for member in range(_most_members(model) if corrects(model) else 0):
        bare = ModelCopy(model, workload.inputs, workload.task.run).model
        for store in stores_of(bare):
            store.sealed, store.limit = False, None
        for bounds in _bounds(bare):
            bounds.clear()
        for cluster in (each for each in bare.modules() if isinstance(each, Cluster)):
            vars(cluster)["forward"] = Cluster([cluster.members[member % cluster.size]]).forward
        yield Workload.checked(bare, workload.inputs, None, workload.task)


def _most_members(model: nn.Module) -> int:
    return max((each.size for each in model.modules() if isinstance(each, Cluster)), default=1)


def _compares_members(model: nn.Module) -> bool:
    return any(isinstance(each, Cluster) and each.tolerance is not None for each in model.modules())


def _bounds(model: nn.Module) -> list[dict[int, tuple[float, float]]]:
    return [guard.bounds for layer in model.modules() for guard in guards_of(layer)]
