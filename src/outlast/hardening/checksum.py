"""A checksum of everything that a model stores."""

from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from zlib_ng.zlib_ng import crc32

from outlast import batches
from outlast.errors import InputError, listing
from outlast.faults.sites import CHECK_BITS, Site, sites_of, stored
from outlast.faults.words import as_words
from outlast.hardening.detectors import Detector
from outlast.hardening.method import Context, Method
from outlast.modules import run_over

type Place = tuple[str, str, str | None]  # A module's name, its attribute, and the part of that.


@dataclass(frozen=True)
class Checksum(Method):
    """Raise the alarm for all rows of a pass if any stored bit has changed. Read it with `outlast.alarms`.

    Each tensor has a CRC-32, which catches every burst of up to 32 bits, and all but one in 4 billion of any
    other changes. The alarm lasts until the bits are right again, as after loading the clean weights.
    """

    name = "checksum"
    reads_rows = False

    def apply(self, model: nn.Module, context: Context) -> None:
        sites = sites_of(model)
        chosen = [site for site in context.chosen(sites) if site.size or site.format is None]
        if unreachable := [site.name for site in chosen if site.format is None]:
            raise InputError(
                f"Cannot read {listing(unreachable)}: they are sparse or opaque. Choose the others with "
                "`layers`."
            )
        if not chosen:
            raise InputError("The model stores nothing to protect.")
        (sums := Sums(dict.fromkeys(site.name for site in chosen))).renew(model)
        run_over(model, next(batches.split(context.inputs)), context.task.outline)
        if written := sums.mismatches(model):
            raise InputError(
                f"The model writes to {listing(written)} as it runs, which a checksum would take for a "
                "fault. Choose the others with `layers`."
            )
        sums.attach(model)


class Sums(Detector):
    """It expects a CRC-32 of each of these sites, by name."""

    name = Checksum.name
    _places: dict[str, Place | None] | None = None  # Listing the sites anew would take longer than summing.

    @property
    def storage_bytes(self) -> int:
        return 4 * len(self.expects)

    def suspects(self, layer: nn.Module, args: tuple[Any, ...], output: Any) -> Tensor:
        return torch.tensor(bool(self.mismatches(layer)))

    def mismatches(self, model: nn.Module) -> list[str]:
        """The names of the sites that have changed."""
        return [name for name, found in self._sums(model).items() if found != self.expects[name]]

    def renew(self, model: nn.Module) -> None:
        """Take what the sites and their check bits hold now for right."""
        names = (site.name for site in stored(sites_of(model)))
        self.expects = dict.fromkeys(name for name in names if name.removesuffix(CHECK_BITS) in self.expects)
        self._places = None
        self.expects = self._sums(model)

    def _sums(self, model: nn.Module) -> dict[str, int]:
        sites = {} if (places := self._places) and all(places.values()) else sites_of(model)
        if places is None:
            paths = {module: path for path, module in model.named_modules()}
            places = self._places = {name: _place(sites[name], paths) for name in self.expects}
        return {name: _crc(_at(model, at) if at else sites[name].tensor) for name, at in places.items()}


def _place(site: Site, paths: dict[nn.Module, str]) -> Place | None:
    """None if the site's tensor is only a copy of what the model computes with."""
    for module, name in site.holders:
        if _at(module, ("", name, site.part)) is site.tensor:
            return paths[module], name, site.part
    return None


def _at(model: nn.Module, place: Place) -> Any:
    """The stored tensor. During a pass, the attribute may be what a code has corrected it to."""
    path, name, part = place
    module = model.get_submodule(path)
    whole = (module._parameters if name in module._parameters else module._buffers).get(name)
    return reduce(getattr, part.split("."), whole) if part else whole


def _crc(tensor: Tensor) -> int:
    return crc32(np.ascontiguousarray(as_words(tensor.detach()).cpu().numpy()).data)
