"""Runs of a design in service, through the calls that a user's own loop would make."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from outlast import batches
from outlast.batches import Batch, Indices
from outlast.cluster.cluster import Cluster
from outlast.cluster.judges import Judge
from outlast.faults.damage import Damage, rewrite, settle
from outlast.faults.records import Target
from outlast.faults.targets import locate
from outlast.hardening import scrubbing
from outlast.healing.rewriting import words_of
from outlast.life.design import Design
from outlast.life.runs import Runs
from outlast.life.service import Service
from outlast.modules import forward, is_altered


class Serving:
    """One run of any design. `cleanup` takes the faults out again."""

    @staticmethod
    def capacity(design: Design, service: Service) -> int:
        """How many runs of the design it takes at once: 0 if it cannot run it."""
        return 1

    def __init__(self, runs: Runs, cleanup: ExitStack) -> None:
        design, service = runs.design, runs.service
        self.runs, self._runs, self._task = len(runs), runs, service.scorer.task
        self._labels = runs.labels
        self.cluster, targets = self.build(runs)
        self._repair = design.repair(self.cluster, service)
        self._damaged = cleanup.enter_context(Damage(self.cluster, targets))
        for member, mended in zip(self.cluster.members, design.mended, strict=False):
            rewrite(member, words_of(mended))
        is_protected = any(map(is_altered, nn.ModuleList(design.members).modules()))
        self._advance = partial(scrubbing.advance if is_protected else Damage.advance, self._damaged)
        self._is_heard = type(self.cluster.judge).observe is not Judge.observe  # By a judge that learns.
        self._ages = is_protected or any(target.hits.uses("decay") for target in targets)
        self._served = self._failed = 0
        self._log = {0.0: 0.0}  # The numbers written by each time.

    def build(self, runs: Runs) -> tuple[Cluster, list[Target]]:
        """Fresh hardware, and its failures."""
        cluster = runs.design.cluster()
        return cluster, [
            replace(target, name=f"members.{place}.{target.name}")
            for place, own in enumerate(map(locate, cluster.members, runs.schedules[0], strict=True))
            for target in own
        ]

    def advance(self, time: float) -> bool:
        """Serve the whole batches, and meet the failures, up to `time`."""
        size = self._runs.design.strategy.batch_size
        while (self._repair or self._is_heard) and self._served + size <= time:
            rows = torch.from_numpy(self._runs.rows(self._served, self._served + size).T.flatten())
            self._served += size
            self._advance(max(self._served - 1, self._damaged.time))
            self._serve(rows)
        self._advance(time)
        self._log[time] = self._repair.work.written if self._repair else 0
        before, self._failed = self._failed, self._damaged.failed
        return self._served > 0 or self._ages or self._failed > before

    def predict(self, runs: Indices, inputs: Batch) -> Any:
        """The outputs as they are now. Nothing learns from them."""
        if self._repair is None:
            return self._task.predict(self.cluster, inputs)
        return self._task.read(self._repair.answer(inputs), inputs)

    def passes(self) -> float:
        """Forward passes of the cluster for each input served, counting a backward pass as two."""
        return 1.0 if self._repair is None else max(self._repair.work.passes, 1.0)

    def written(self, time: float) -> float:
        """How many numbers a run's repair had written by a time that has passed."""
        return float(np.interp(time, list(self._log), list(self._log.values())))

    def _serve(self, rows: torch.Tensor) -> None:
        inputs = batches.take(self._runs.service.stream, rows)
        if self._repair is None:
            self.cluster.verdict(forward(self.cluster.member_outputs, inputs), served=True)
        else:
            labels = None if self._labels is None else batches.take(self._labels, rows)
            watched = [] if self._repair.counts_writes else list(words_of(self.cluster).values())
            before = [words.clone() for words in watched]
            self._repair(inputs, labels, is_heard=self._is_heard)
            for new, old in zip(watched, before, strict=True):
                self._repair.work.written += int((new != old).sum())
            settle(self.cluster)  # What it wrote into a failed cell is lost.
