"""Error-correcting codes for all that a model stores."""

from abc import abstractmethod
from dataclasses import dataclass

import torch
from torch import nn

from outlast.errors import InputError, listing
from outlast.faults.sites import Site
from outlast.hardening.cyclic import SPARE_BITS, Code, code_for
from outlast.hardening.memory import protect
from outlast.hardening.method import Context, Method
from outlast.hardening.stores import LEARNT

_STATISTICS = ("running_mean", "running_var")


class Coding(Method):
    """A method that gives each tensor a code."""

    reads_rows = False

    @abstractmethod
    def codes(self, sites: list[Site]) -> list[Code]:
        """The code for each site."""

    def apply(self, model: nn.Module, context: Context) -> None:
        self._encode(model, context.sites(model))

    def _encode(self, model: nn.Module, sites: list[Site]) -> None:
        codes = self.codes(sites)
        stores = protect(model, sites)
        if coded := [site.name for site, store in zip(sites, stores, strict=True) if store.code is not None]:
            raise InputError(f"A weight takes one code, and these already have one: {listing(coded)}.")
        for store, code in zip(stores, codes, strict=True):
            store.use(code)
            store.seal()


@dataclass(frozen=True)
class SpareBits(Coding):
    """Spend each weight's lowest mantissa bits on guarding its sign and exponent, at no extra storage.

    A float32 keeps 11 bits of mantissa. A Golay code in the other 12 corrects three errors among the bits
    that matter, and a word with more is lost. The 16-bit types give up four bits to correct one.
    What has no bits to spare, such as an integer or a scale, gets `Secded`.
    """

    name = "spare-bits"

    def codes(self, sites: list[Site]) -> list[Code]:
        if not any(map(has_spare_bits, sites)):
            types = listing(dict.fromkeys(site.tensor.dtype for site in sites))
            raise InputError(f"spare-bits has no code for {types}, with no bits to spare here. Use secded.")
        return [_code(self.name if has_spare_bits(site) else Secded.name, site) for site in sites]


@dataclass(frozen=True)
class Secded(Coding):
    """Correct one error in each number, and detect two. The numbers keep every bit.

    Each number's check bits take a byte, in an int8 tensor whose name ends in `_ecc`. Numbers of 8 bits or
    fewer share a byte among 64 bits, which adds an eighth.
    """

    name = "secded"

    def codes(self, sites: list[Site]) -> list[Code]:
        return [_code(self.name, site) for site in sites]


@dataclass(frozen=True)
class Dec(Coding):
    """Correct two errors in each block of 24 bytes, or a burst of up to six adjacent bits. Adds a twelfth.

    The numbers keep every bit. Each block has two bytes in an int16 tensor whose name ends in `_ecc`.
    """

    name = "dec"

    def codes(self, sites: list[Site]) -> list[Code]:
        return [_code(self.name, site) for site in sites]


@dataclass(frozen=True)
class ChosenCodes(Coding):
    """Each of some tensors under a code of its own, as `mission` chooses them for a budget."""

    by_tensor: tuple[tuple[str, str], ...]

    def label(self) -> str:
        return "budget"

    def apply(self, model: nn.Module, context: Context) -> None:
        names = dict(self.by_tensor)
        self._encode(model, [site for site in context.sites(model) if site.name in names])

    def codes(self, sites: list[Site]) -> list[Code]:
        names = dict(self.by_tensor)
        return [_code(names[site.name], site) for site in sites]


def has_spare_bits(site: Site) -> bool:
    """Whether rounding does no harm. It would move a scale's every weight, and a table's every use."""
    if site.name.endswith(_STATISTICS):
        return site.tensor.dtype == torch.float32
    return site.kind in LEARNT and site.tensor.dtype in SPARE_BITS


def _code(name: str, site: Site) -> Code:
    assert site.format is not None
    return code_for(name, site.format)
