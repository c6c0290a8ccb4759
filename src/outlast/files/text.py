"""Text as people type it: files in any common encoding, and names that differ only in case or spacing."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from outlast.errors import InputError

_FULL_WIDTH = {code + 0xFEE0: code for code in range(ord("!"), ord("~") + 1)}


@dataclass(frozen=True)
class TextColumn:
    """A column of text, as a place in `names` for each row."""

    codes: NDArray[np.intp]
    names: tuple[str, ...]
    merged: tuple[str, ...] = ()  # The names that were also spelled another way.

    @staticmethod
    def of(codes: NDArray[np.intp], spellings: Sequence[str]) -> TextColumn:
        """Names in alphabetical order. Spellings that differ only in case or spacing become the commonest."""
        keys, alike = list(map(plain_key, spellings)), dict[str, list[str]]()
        for index in np.argsort(-np.bincount(codes, minlength=len(keys)), kind="stable").tolist():
            alike.setdefault(keys[index], []).append(tidy(spellings[index]))
        place = {key: place for place, key in enumerate(sorted(alike))}
        places = np.array([place[key] for key in keys], np.intp)
        merged = tuple(alike[key][0] for key in place if len(set(alike[key])) > 1)
        return TextColumn(places[codes], tuple(alike[key][0] for key in place), merged)


def tidy(text: str) -> str:
    """Text with single spaces between words, none around them, and one way of writing each accent."""
    return unicodedata.normalize("NFC", " ".join(text.split()))


def plain_key(text: str) -> str:
    """What two spellings of one name share. A lone letter keeps its case: `a` and `A` can be two classes."""
    text = tidy(narrow(text))
    text = text.removesuffix(".") or text
    return text if len(text) == 1 else text.casefold()


def narrow(text: str) -> str:
    """Full-width characters as ASCII. Unicode's NFKC would also make `10³` the same as `103`."""
    return text if text.isascii() else text.translate(_FULL_WIDTH)


def read_utf8(path: Path) -> bytes:
    """A file in UTF-8, UTF-16 or Windows-1252, as UTF-8 with every line ending in a line feed."""
    data: bytes | None = path.read_bytes()
    if data and (not data.isascii() or b"\0" in data):
        data = _recoded(data)
    if data is None or b"\0" in data:
        raise InputError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252.")
    return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in data else data


def _recoded(data: bytes) -> bytes | None:
    from charset_normalizer import from_bytes

    # Tables are nothing like prose, so any encoding that fits is accepted, and Unicode is preferred.
    fitting = from_bytes(data, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=100)
    found = min(fitting, key=lambda match: match.encoding == "cp1252", default=None)
    return None if found is None else str(found).encode()
