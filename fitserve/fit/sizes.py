"""Parse and print amounts of memory."""

import re
from contextlib import suppress

from msgspec import Struct

KiB = 2**10
MiB = 2**20
GiB = 2**30

_UNITS = {"TiB": 2**40, "TB": 10**12, "GiB": GiB, "GB": 10**9, "MiB": MiB, "MB": 10**6, "KiB": KiB}
_AMOUNT = re.compile(r"\s*(\d+(?:\.\d+)?|\.\d+)\s*(%|b|[kmgt](?:ib?|b)?)?\s*", re.IGNORECASE | re.ASCII)
_BANDWIDTH = re.compile(r"\s*(\d{1,6}(?:\.\d+)?)\s*(?:([gt])(i?)b?(?:/s|ps)?)?\s*", re.IGNORECASE | re.ASCII)


class Amount(Struct, frozen=True):
    """A number of bytes, or a share of whatever it is applied to."""

    bytes: int | None = None
    share: float | None = None

    def of(self, total: int) -> int:
        if self.bytes is not None:
            return self.bytes
        return int(total * (self.share or 0))


def parse_amount(text: str | int) -> Amount:
    """`GB` is decimal; `GiB`, `Gi` and a bare `G` are binary; a bare number is bytes."""
    match = _AMOUNT.fullmatch(str(text))
    if not match or len(match[1]) > 20:
        raise ValueError(f"{text!r} is not a size; write one like 512MiB, 8GiB or 80%")
    number, unit = float(match[1]), (match[2] or "").lower()
    if unit == "%":
        if number > 100:
            raise ValueError(f"{text!r} is more than all of the memory; use at most 100%")
        return Amount(share=number / 100)
    if not unit and 0 < number < 1:
        raise ValueError(f"{text!r} has no unit; write {number * 100:g}% for a share, or {match[1]}GiB")
    if not unit and 0 < number < MiB:
        raise ValueError(f"{text!r} would be bytes; add a unit, as in {match[1]}MiB or {match[1]}GiB")
    base = 1000 if unit in ("kb", "mb", "gb", "tb") else 1024
    power = "bkmgt".index(unit[:1] or "b")
    size = int(number * base**power)
    if size >= 2**60:
        raise ValueError(f"{text!r} is more memory than any machine has")
    return Amount(bytes=size)


def amount_text(amount: Amount) -> str:
    """A short spelling that `parse_amount` reads back as the same amount."""
    if amount.bytes is None:
        spellings = [f"{(amount.share or 0) * 100:.{decimals}f}%" for decimals in range(18)]
    else:
        units = {name: size for name, size in _UNITS.items() if size <= amount.bytes}
        spellings = [f"{round(amount.bytes / size, 2):g}{name}" for name, size in units.items()]
        spellings.append(f"{amount.bytes}B")
    for spelling in spellings:
        with suppress(ValueError):  # rounding may have taken it out of range
            if parse_amount(spelling) == amount:
                return spelling
    return spellings[-1]


def parse_bytes(text: str | int) -> int:
    amount = parse_amount(text)
    if amount.bytes is None:
        raise ValueError(f"{text!r} cannot be a percentage; write a size like 512MiB or 8GiB")
    return amount.bytes


def parse_bandwidth(text: str) -> float:
    """Bytes a second. A bare number is GB/s, as cards are sold."""
    match = _BANDWIDTH.fullmatch(text.lower())
    if not match or not float(match[1]):
        raise ValueError(f"{text!r} is not a bandwidth; write one like 936GB/s")
    number, prefix, binary = match.groups()
    base = 1024.0 if binary else 1000.0
    power = 4 if prefix == "t" else 3
    return float(number) * base**power


def mib(size: int) -> str:
    """Show a size in MiB. It is rounded up, so that a shortfall is never shown as zero."""
    return f"{(size + MiB - 1) // MiB:,} MiB"
