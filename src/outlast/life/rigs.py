"""Putting some runs of a design through their service. The rigs differ only in speed."""

from abc import ABC, abstractmethod
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor, nn

from outlast import calling, layers
from outlast.calling import Inputs
from outlast.cluster.cluster import Cluster
from outlast.cluster.feedback import member_outputs
from outlast.faults.damage import Damage
from outlast.faults.records import Target
from outlast.faults.schedule import Schedule
from outlast.faults.targets import locate
from outlast.hardening import scrubbing
from outlast.life.design import Design
from outlast.life.fleet import Fleet
from outlast.life.runs import Runs
from outlast.life.service import Service
from outlast.products import fast_products

_SAMPLE = slice(16)
_FLEET_WEIGHTS, _FLEET_RUNS = 2**18, 8  # So that a fleet and its optimiser stay in the cache.
_FLEET_ACTIVATIONS = 2**19


class Rig(ABC):
    """Some runs under way. `cleanup` takes the faults out again."""

    @staticmethod
    @abstractmethod
    def capacity(design: Design, service: Service) -> int:
        """How many runs of the design it takes at once: 0 if it cannot run it."""

    @abstractmethod
    def __init__(self, runs: Runs, cleanup: ExitStack) -> None: ...

    @abstractmethod
    def serve_until(self, time: int) -> bool:
        """Serve the whole batches and meet the failures up to `time`. Say if the answers may differ now."""

    @abstractmethod
    def answers(self) -> Tensor:
        """The answers to the test set, `[runs, rows, ...]`. Nothing learns from them."""

    @abstractmethod
    def passes(self) -> float:
        """Forward passes of the cluster for each input served, counting a backward pass as two."""


class PlainRig(Rig):
    """One run, through the calls that a user's own loop would make."""

    @staticmethod
    def capacity(design: Design, service: Service) -> int:
        return 1

    def __init__(self, runs: Runs, cleanup: ExitStack) -> None:
        design, service = runs.design, runs.service
        self._runs, self._strategy = runs, design.strategy
        self._labels = service.labels if design.strategy.teacher else None
        self._cluster, targets = self._build(design, runs.schedules)
        self._healer = None
        if design.strategy.feedback:
            self._healer = design.healer(self._cluster, self._for_all_runs(service.stream), service)
        self._damaged = cleanup.enter_context(Damage(self._cluster, targets))
        is_altered = any(map(layers.is_altered, nn.ModuleList(design.members).modules()))
        self._advance = scrubbing.advance if is_altered else Damage.advance
        self._reacts = self._healer is not None or design.strategy.judge == "weighted"
        self._ages = is_altered or any(target.hits.uses("decay") for target in targets)
        self._products = fast_products(self._cluster)
        self._served = 0

    def serve_until(self, time: int) -> bool:
        service, size, failed = self._runs.service, self._strategy.batch_size, self._damaged.failed
        while self._reacts and self._served + size <= time:
            rows = self._places(torch.from_numpy(self._runs.rows(self._served, self._served + size)))
            self._served += size
            self._advance(self._damaged, max(self._served - 1, self._damaged.time))
            inputs = calling.take(service.stream, rows)
            if self._healer is not None:
                self._healer(inputs, None if self._labels is None else self._labels[rows])
            else:
                with torch.no_grad():
                    self._cluster.verdict(member_outputs(self._cluster, inputs), served=True)
        self._advance(self._damaged, time)
        return self._reacts or self._ages or self._damaged.failed > failed

    def answers(self) -> Tensor:
        return self._answers()[None]

    def passes(self) -> float:
        return 1.0 if self._healer is None else max(self._healer.work.passes, 1.0)

    def _answers(self) -> Tensor:
        batches = calling.batches(self._for_all_runs(self._runs.service.test), self._rows_at_once)
        if self._healer is not None:
            return torch.cat(list(map(self._healer.answer, batches)))
        with torch.no_grad(), self._products:
            clones = (calling.each(torch.clone, batch) for batch in batches)
            return torch.cat([calling.call(self._cluster, batch) for batch in clones])

    @cached_property
    def _rows_at_once(self) -> int | None:
        return None

    def _build(self, design: Design, schedules: list[list[Schedule]]) -> tuple[Cluster, list[Target]]:
        cluster = design.cluster()
        return cluster, [
            replace(target, name=f"members.{place}.{target.name}")
            for place, own in enumerate(map(locate, cluster.members, schedules[0], strict=True))
            for target in own
        ]

    def _for_all_runs(self, inputs: Inputs) -> Inputs:
        return inputs

    def _places(self, rows: Tensor) -> Tensor:
        return rows[:, 0]


class FleetRig(PlainRig):
    """The same calls, on many runs of small dense networks at once."""

    @staticmethod
    def capacity(design: Design, service: Service) -> int:
        weights = sum(parameter.numel() for member in design.members for parameter in member.parameters())
        if not 0 < weights <= _FLEET_WEIGHTS or "nodes" in design.wears[0].on:
            return 0
        suits = Fleet.suits(design.members, calling.take(service.test, _SAMPLE))
        return min(_FLEET_WEIGHTS // weights, _FLEET_RUNS) if suits else 0

    def answers(self) -> Tensor:
        return self._answers().transpose(0, 1)

    @cached_property
    def _rows_at_once(self) -> int:
        units = max(each.shape[:3].numel() for each in self._cluster.parameters())
        fitting = min(max(_FLEET_ACTIVATIONS // units, 128), 1024)
        return calling.evened(fitting, len(self._runs.service.targets))

    def _build(self, design: Design, schedules: list[list[Schedule]]) -> tuple[Cluster, list[Target]]:
        fleet = Fleet(design.members, design.strategy.judge, len(schedules))
        return fleet, fleet.gather([list(map(locate, design.members, run, strict=True)) for run in schedules])

    def _for_all_runs(self, inputs: Inputs) -> Inputs:
        return calling.each(lambda tensor: tensor[:, None], inputs)

    def _places(self, rows: Tensor) -> Tensor:
        return rows
