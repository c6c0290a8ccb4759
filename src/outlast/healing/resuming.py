"""Matching a saved healer with the model, the repair and the task that it is to carry on with."""

import json
from typing import Any

from torch import Tensor

from outlast.cluster.cluster import Cluster
from outlast.errors import InputError
from outlast.faults.damage import rewrite
from outlast.faults.sites import sites_of, stored
from outlast.faults.words import as_words
from outlast.hardening.description import describe
from outlast.healing.anchored import Anchored
from outlast.healing.consensus import Consensus
from outlast.healing.frugal import Frugal
from outlast.healing.readback import Recompensate
from outlast.healing.repair import Repair
from outlast.healing.rewriting import Reload, Rewriting, Vote
from outlast.tasks.choice import TASKS, Request, TaskLike
from outlast.tasks.task import Task
from outlast.training.rules import Rule

_BUILT_IN: tuple[type[Repair], ...] = Anchored, Frugal, Reload, Vote, Recompensate


def built_in(saved: dict[str, Any], rule: Rule | None) -> Repair:
    """The repair to carry on with, when none is given."""
    kind = next((each for each in _BUILT_IN if each.__name__ == saved["repair"]), None)
    is_ours = kind and (not issubclass(kind, Rewriting) or "every" in saved["state"])
    return kind() if kind and is_ours and rule is None else Consensus(rule)


def saved_task(saved: dict[str, Any], task: TaskLike, path: object) -> Task:
    """The task that was saved, or the given one with its settings."""
    if not isinstance(given := Request.of(task).task, Task):
        if saved["name"] is None:
            raise InputError(f"{path} was saved with a task or a metric of your own. Pass that task again.")
        given = TASKS[saved["name"]]()
    if not isinstance(given, TASKS.get(saved["name"], Task)):
        raise InputError(f"{path} was saved with the task {saved['name']}, not {given}.")
    return given.replaced(**saved["settings"])


def weights_of(cluster: Cluster, by_site: bool) -> dict[str, Tensor]:
    """All that a cluster stores: as plain tensors, `by_site`, or else as its state dict."""
    if by_site:
        return {site.name: site.tensor for site in stored(sites_of(cluster))}
    return cluster.state_dict()


def restore_weights(cluster: Cluster, saved: dict[str, Any]) -> None:
    """Give a cluster the saved weights."""
    if saved.get("by_site"):
        rewrite(cluster, {name: as_words(each) for name, each in saved["weights"].items()})
    else:
        cluster.load_state_dict(saved["weights"])


def require_same_build(cluster: Cluster, saved: dict[str, Any], path: object) -> None:
    """Refuse a model that the saved weights do not belong in."""
    if saved.get("protections", found := protections(cluster)) != found:
        raise InputError(
            f"The model lacks the codes or guards of the one in {path}, or has others. "
            "Keep the hardened model with outlast.save, and pass what outlast.load gives."
        )
    own, weights = weights_of(cluster, by_site := saved.get("by_site", False)), saved["weights"]
    for name in sorted(own.keys() | weights.keys()):
        if name not in own or name not in weights or own[name].shape != weights[name].shape:
            raise InputError(f"The model is not built like the one in {path}: they differ at {name}.")
        if by_site and own[name].dtype != weights[name].dtype:
            raise InputError(f"{path} has {name} as {weights[name].dtype}, not as {own[name].dtype}.")
    if saved["judge"] != (judge := type(cluster.judge).__name__):
        raise InputError(f"{path} was saved with the judge {saved['judge']}, not {judge}.")


def name_of(repair: Repair) -> str:
    """What a file calls a repair."""
    return repr(repair) if isinstance(repair, Consensus) else type(repair).__name__


def protections(cluster: Cluster) -> str:
    """The codes and guards, as text to compare."""
    return json.dumps(describe(cluster), sort_keys=True)
