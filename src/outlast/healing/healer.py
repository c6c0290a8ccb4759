"""Serving a model while it heals."""

import copy
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import RLock
from typing import Any

import torch
from torch import Tensor, nn

from outlast import batches
from outlast.batches import Batch
from outlast.cluster.cluster import Cluster
from outlast.errors import InputError, listing, require_between, require_choice
from outlast.examples import as_inputs, as_labels
from outlast.faults.damage import settle
from outlast.healing import checkpoints, migrations
from outlast.healing.anchored import Anchored
from outlast.healing.consensus import Consensus
from outlast.healing.coverage import Recent
from outlast.healing.health import Health, health_of
from outlast.healing.repair import Repair, Work
from outlast.healing.resuming import (
    built_in,
    name_of,
    protections,
    require_same_build,
    restore_weights,
    saved_task,
    weights_of,
)
from outlast.healing.rewriting import Rewriting
from outlast.modules import in_mode, learning
from outlast.tasks.choice import TASKS, Request, TaskLike
from outlast.tasks.probe import settled_task
from outlast.tasks.task import DROP, Task
from outlast.training.rules import Rule


class Healer:
    """Serves a `Cluster` or a single network, and mends it in place as it fails, without labels.

    Make it while the model is healthy. Threads may share it, and take turns.

    Args:
        model: A `Cluster`, or any module.
        inputs: Inputs like those that it will serve.
        task: What the outputs mean. A repair that learns needs it, unless the model declares it or there
            are `labels`.
        labels: Those of the inputs. Only `health` uses them, for a metric that needs true targets.
        repair: How to mend the model: by default `Anchored()`. `Frugal` heals with little memory and few
            writes. `Reload` and `Vote` rewrite its memory.
        feedback: "anchors" or "paper", which are short for `Anchored(anchors)` and `Consensus(rule)`.
        anchors: How many inputs to keep, with the model's outputs for them.
        rule: The steps of the paper's feedback.
        seed: Fixes the choice of anchors.

    >>> import outlast, torch
    >>> cluster = outlast.Cluster([torch.nn.Linear(4, 3) for _ in range(3)])
    >>> healer = outlast.Healer(cluster, torch.randn(500, 4), task="classification")
    >>> healer(torch.randn(64, 4)).shape, round(healer.health().lost.value, 6)
    (torch.Size([64, 3]), 0.0)
    """

    @learning()
    def __init__(
        self,
        model: nn.Module,
        inputs: Any,
        *,
        task: TaskLike = None,
        labels: Any = None,
        repair: Repair | None = None,
        feedback: str | None = None,
        anchors: int | None = None,
        rule: Rule | None = None,
        seed: int = 0,
    ) -> None:
        self._adopt(model, as_repair(repair, feedback, anchors, rule) or Anchored())
        inputs = as_inputs(inputs, model)
        labels = None if labels is None else as_labels(labels, inputs, model)
        self._axes, self._labels = _axes(inputs), None
        with self._serving():
            settled = None
            if self.repair.needs_task or task is not None:
                settled = settled_task(Request.of(task), self.cluster, inputs, labels, needs_labels=True)
            self.repair.attach(self.cluster, settled)
            self.repair.start(inputs, seed)
        if labels is not None and isinstance(self.repair, Anchored):
            self._labels = batches.take(labels, self.repair.chosen[: self.repair.witnesses])

    def __call__(self, inputs: Any, labels: Any = None) -> Any:
        """Answer a batch, as the cluster would, and then mend it. Give `labels` whenever there are any."""
        inputs = self._as_batch(inputs)
        if not (rows := batches.count(inputs)):
            return self.answer(inputs)
        with self._serving():
            answer = self.repair(inputs, None if labels is None else self._as_labels(labels, rows))
            self._recent.note(inputs)
        return _with_rows(answer, rows)

    def answer(self, inputs: Any) -> Any:
        """Answer a batch without learning from it."""
        inputs = self._as_batch(inputs)
        with self._serving():
            if not (rows := batches.count(inputs)):
                return Repair.answer(self.repair, inputs)
            return _with_rows(self.repair.answer(inputs), rows)

    def health(self, drop: float = DROP) -> Health:
        """Test the cluster on anchors that it never learns from.

        Args:
            drop: The loss of score that matters. It warns once half of it may be gone, or if it cannot tell.
        """
        require_between("drop", drop, 0)
        if not (isinstance(self.repair, Anchored) and self.repair.witnesses):
            raise InputError(
                f"Health is measured on anchors that are set aside, and {self.repair!r} has none."
            )
        with self._serving(), torch.no_grad():
            return health_of(self.repair, self._labels, self._recent, drop)

    @property
    def task(self) -> Task | None:
        """What the outputs are taken to mean; None if it was not told, and its repair needs no task."""
        return self.repair.task

    @property
    def work(self) -> Work:
        """How much has been computed so far."""
        return self.repair.work

    @property
    def storage_bytes(self) -> int:
        """The memory that its repair holds beside the model, such as anchors and an optimiser's state."""
        return self.repair.storage_bytes

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model's weights and all of the healer's state to one file."""
        names = {kind: name for name, kind in TASKS.items()}
        by_site = isinstance(self.repair, Rewriting)  # Which reaches the inside of a quantised tensor.
        with self._lock:
            state = {
                "weights": weights_of(self.cluster, by_site),
                "by_site": by_site,
                "protections": protections(self.cluster),
                "judge": type(self.cluster.judge).__name__,
                "learning": [name for name, each in self.cluster.named_parameters() if each.requires_grad],
                "task": self.task
                and {
                    "name": None if self.task.has_metric else names.get(type(self.task)),
                    "settings": self.task.settings(),
                },
                "repair": name_of(self.repair),
                "state": self.repair.state,
                "work": vars(self.work),
                "axes": self._axes,
                "labels": self._labels,
            }
            checkpoints.write(Path(path), state)

    @classmethod
    @learning()
    def load(
        cls,
        path: str | os.PathLike[str],
        model: nn.Module,
        rule: Rule | None = None,
        *,
        task: TaskLike = None,
        repair: Repair | None = None,
    ) -> Healer:
        """Carry on exactly where `save` left off. A file holds no code, so pass what was your own again.

        Args:
            path: The file.
            model: Built like the saved one. It gets the saved weights.
            rule: That of the paper's feedback, if one was given.
            task: The task, if it had a metric or several heads, or was a class of your own.
            repair: The repair, if it was a class of your own.
        """
        healer = cls.__new__(cls)
        cluster = model if isinstance(model, Cluster) else Cluster([model])
        saved = checkpoints.read(Path(path), _device(cluster))
        require_same_build(cluster, saved, path)
        saved = migrations.migrated(saved)
        healer._adopt(cluster, repair or built_in(saved, rule))
        if (found := name_of(healer.repair)) != saved["repair"]:
            raise InputError(f"{path} was saved with the repair {saved['repair']}, not {found}.")
        settled = saved["task"] and saved_task(saved["task"], task, path)
        restore_weights(cluster, saved)
        for name, parameter in cluster.named_parameters():
            parameter.requires_grad_(name in saved["learning"])
        healer._axes, healer._labels = saved["axes"], saved["labels"]
        healer.repair.attach(cluster, settled)
        healer.repair.state, healer.repair.work = saved["state"], Work(**saved["work"])
        healer.repair.resume()
        return healer

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=RLock())

    def _adopt(self, model: nn.Module, repair: Repair) -> None:
        self.cluster = model if isinstance(model, Cluster) else Cluster([model])
        self.repair, self._recent, self._lock = copy.copy(repair), Recent(), RLock()

    def _as_batch(self, inputs: Any) -> Batch:
        # Tensors go through unchecked: a serving loop must get its answers even if one row is NaN.
        if isinstance(inputs, Tensor | tuple | dict):
            device = _device(self.cluster)
            batch: Batch = batches.each(lambda each: torch.as_tensor(each, device=device), inputs)
        else:
            batch = as_inputs(inputs, self.cluster)
        if (axes := _axes(batch)) != self._axes:
            raise InputError(
                f"The healer was commissioned on inputs with {listing(self._axes)} axes, and these "
                f"have {listing(axes)}. Give a single input as a batch of one: x[None]."
            )
        return batch

    def _as_labels(self, labels: Any, rows: int) -> Any:
        def checked(values: Any) -> Tensor:
            tensor: Tensor = _with_rows(torch.as_tensor(values, device=_device(self.cluster)), rows)
            if len(tensor) != rows:
                raise InputError(f"There are {rows} rows of inputs but {len(tensor)} labels.")
            return tensor if tensor.is_floating_point() else tensor.long()

        if not (self.task and self.task.reads_labels):  # Nothing can be learnt from them.
            return None
        return batches.each(checked, labels) if isinstance(labels, dict | tuple) else checked(labels)

    @contextmanager
    def _serving(self) -> Iterator[None]:
        """One thread at a time, with dropout and batch statistics off whatever mode the model was left in."""
        with self._lock, in_mode(self.cluster.members, training=False):
            settle(self.cluster)  # The members are called past the cluster's own hooks.
            yield


def as_repair(
    repair: Repair | None, feedback: str | None, anchors: int | None, rule: Rule | None
) -> Repair | None:
    """The repair that the shorthands stand for, if any."""
    if repair is not None:
        if not isinstance(repair, Repair) or (feedback, anchors, rule) != (None, None, None):
            raise InputError(
                "`repair` takes a Repair, such as outlast.Anchored(), and no feedback, anchors or rule."
            )
        return repair
    require_choice("feedback", feedback or "anchors", ("anchors", "paper"))
    if feedback == "paper":
        return Consensus(rule)
    if rule is not None:
        raise InputError('A rule is for feedback="paper"; healing with anchors sizes its own steps.')
    if anchors is not None:
        return Anchored(anchors)
    return None if feedback is None else Anchored()


def _device(cluster: Cluster) -> torch.device:
    return next(cluster.parameters(), torch.empty(0)).device


def _axes(inputs: Batch) -> tuple[int, ...]:
    return tuple(sorted(tensor.ndim for tensor in batches.tensors(inputs)))


def _with_rows(answer: Any, rows: int) -> Any:
    """A model that ends in `squeeze()` loses the axis of a batch of one."""
    return answer[None] if rows == 1 and isinstance(answer, Tensor) and answer.shape[:1] != (1,) else answer
