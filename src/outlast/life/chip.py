"""A measured fault map, which every member has from the start."""

from collections.abc import Sequence

import numpy as np
from torch import nn

from outlast.errors import InputError
from outlast.faults.schedule import Schedule
from outlast.faults.sites import sites_of
from outlast.faults.targets import locate


def as_chip(chip: Schedule | None, networks: Sequence[nn.Module]) -> Schedule | None:
    """The failures, checked against the networks, with row-major indices, and all at time 0."""
    if chip is None:
        return None
    for network in networks:
        locate(network, chip)
    if chip.has_tuples:
        chip = chip.flattened({name: site.tensor.shape for name, site in sites_of(networks[0]).items()})
    if chip.failures["time"].any():
        raise InputError(
            "`chip` lists what has failed before service, so all its times must be 0. Sample it with no "
            "horizon, and describe later failures with `wear`."
        )
    return chip


def on_top_of(chip: Schedule | None, later: Schedule) -> Schedule:
    """The chip's failures, and those of the `later` ones that strike something else."""
    if chip is None:
        return later
    both = chip + later
    rows = both.failures
    places = (rows["index"] * len(both.names) + rows["tensor"]) * 65 + rows["bit"]
    return both[(np.arange(len(both)) < len(chip)) | ~np.isin(places, places[: len(chip)])]
