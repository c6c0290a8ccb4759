"""Compensating one chip's faults, layer by layer, from clean weights and unlabelled inputs."""

from collections import Counter
from dataclasses import dataclass

from torch import nn

from outlast.crossbars.layers import tiles_of
from outlast.errors import InputError, require_count
from outlast.faults.records import Hits
from outlast.faults.sites import Site, sites_of, stored
from outlast.faults.targets import locate
from outlast.hardening.compensation.calibration import calibration_batches
from outlast.hardening.compensation.cells import InCells
from outlast.hardening.compensation.holder import Holder
from outlast.hardening.compensation.layerwise import mend
from outlast.hardening.compensation.words import InWords
from outlast.hardening.memory import stores_of
from outlast.hardening.method import Context, Method
from outlast.modules import evaluating, in_mode


@dataclass(frozen=True)
class Compensate(Method):
    """Write around one chip's stuck cells, weights and bits, so that each layer keeps its outputs.

    It needs no labels and no backward pass, and prepares for no other failures.

    Args:
        rows: The most inputs to calibrate on.
        reroutes: Whether outputs may change sign and, within a crossbar's tile, inputs and outputs lines.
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
        with evaluating(), in_mode(model, training=False):
            mend(model, holders, context.task, calibration_batches(model, context.inputs, self.rows))

    def holders(self, model: nn.Module, context: Context) -> dict[str, Holder]:
        """The chosen crossbars, and the chosen tensors that have stuck bits, by their sites' names."""
        sites, crossbars = sites_of(model), tiles_of(model)
        targets = locate(model, context.chip(model), sites)
        failed = {each.name: _lasting(each.hits) for each in targets if each.site == "weight"}
        free_scales = _free_scales(stored(sites), failed)
        found: dict[str, Holder] = {}
        for site in context.chosen(sites):
            hits = failed.get(site.name, Hits(0))
            if site.kind == "cell":
                found[site.name] = InCells(site, hits, crossbars[site.name.rpartition(".")[0]], self.reroutes)
            elif len(hits):
                rescales = site.scales is not None and id(site.scales.tensor) in free_scales
                found[site.name] = InWords(site, hits, rescales=rescales, flips=self.reroutes)
        return found


def _lasting(hits: Hits) -> Hits:
    """Those that no write can undo."""
    return hits.take((hits["gain"] == 0) | (hits["hold"] != 0))


def _free_scales(sites: list[Site], failed: dict[str, Hits]) -> set[int]:
    """The scales that can change: they are sound, and serve one tensor."""
    if any(site.kind == "bias" and not site.tensor.is_floating_point() for site in sites):
        return set()  # Such a bias counts in units of its weight's scale.
    users = Counter(id(site.scales.tensor) for site in sites if site.scales)
    return {id(site.tensor) for site in sites if users[id(site.tensor)] == 1 and not failed.get(site.name)}
