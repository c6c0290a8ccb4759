"""Error-correcting codes for the stored weights."""

from dataclasses import dataclass

from torch import nn

from outlast.errors import InputError, listing
from outlast.hardening.cyclic import code_for
from outlast.hardening.memory import protect
from outlast.hardening.method import Context, Method


class _Coding(Method):
    reads_rows = False

    def apply(self, model: nn.Module, context: Context) -> None:
        stores = dict(zip(names := context.parameters(model), protect(model, names), strict=True))
        if coded := [name for name, store in stores.items() if store.code is not None]:
            raise InputError(f"A weight takes one code, and these already have one: {listing(coded)}.")
        for store in stores.values():
            store.use(code_for(self.name, store.words.dtype))
            store.seal()


@dataclass(frozen=True)
class SpareBits(_Coding):
    """Spend each weight's lowest mantissa bits on guarding its sign and exponent, at no extra storage.

    A float32 keeps 11 bits of mantissa. A Golay code in the other 12 corrects three errors among the bits
    that matter, and a word with more reads as 0. The 16-bit types give up four bits to correct one.
    """

    name = "spare-bits"


@dataclass(frozen=True)
class Secded(_Coding):
    """Correct one error in each word, and read a word with two as 0. The weights keep every bit.

    Each word's check bits take a byte, in an int8 parameter named after the weight with `_ecc` added.
    """

    name = "secded"
