"""Amounts of memory that may differ by device, as in `CUDA0=0,CUDA1=8GiB`."""

import re
from collections.abc import Mapping

from msgspec import Struct

from fitserve.fit.sizes import Amount, amount_text, parse_amount

EXAMPLE = "CUDA0=0,CUDA1=8GiB"
OTHERS = ""  # in place of a name: every device that is not named
DEVICE_NAME = re.compile(r"[\w.:/\[\]%-]{1,100}", re.ASCII)
DECIMAL_COMMA = re.compile(r"(?:^|=)\s*\d+,\d")


class DeviceAmount(Struct, frozen=True):
    device: str
    amount: Amount | None  # None exempts the device from the amount for the others


DeviceAmounts = Amount | tuple[DeviceAmount, ...]  # a plain amount applies to each device


def amount_on(amounts: DeviceAmounts | None, device: str) -> Amount | None:
    if not isinstance(amounts, tuple):
        return amounts
    by_name = {entry.device.lower(): entry.amount for entry in amounts}
    return by_name.get(device.lower(), by_name.get(OTHERS))


def named_devices(amounts: DeviceAmounts | None) -> list[str]:
    if not isinstance(amounts, tuple):
        return []
    return [entry.device for entry in amounts if entry.device != OTHERS]


def device_amounts_text(amounts: DeviceAmounts) -> str:
    """A spelling that `parse_device_amounts` reads back as the same amounts."""
    if not isinstance(amounts, tuple):
        return amount_text(amounts)
    parts = []
    for entry in amounts:
        size = amount_text(entry.amount) if entry.amount else "none"
        parts.append(size if entry.device == OTHERS else f"{entry.device}={size}")
    return ",".join(parts)


def parse_device_amounts(value: object) -> DeviceAmounts | None:
    """Read text with commas, a table by device, or a list of texts, of which a later one beats an earlier one."""
    entries: dict[str, DeviceAmount] = {}
    for item in value if isinstance(value, list) else [value]:
        entries |= _parse_entries(item)
    others = entries.pop(OTHERS, DeviceAmount(OTHERS, None))
    named = [entries[key] for key in sorted(entries) if entries[key].amount or others.amount]
    if not named:
        return others.amount
    return (others, *named) if others.amount else tuple(named)


def _parse_entries(item: object) -> dict[str, DeviceAmount]:
    """By the device's name in lower case."""
    if isinstance(item, Mapping):
        parts = [f"{name}={size}" for name, size in item.items()]
    elif DECIMAL_COMMA.search(str(item)):
        raise ValueError(
            "has a comma inside a number; write 1.5GiB or 1024MiB, and put a size for all other devices first"
        )
    else:
        parts = [part for part in str(item).split(",") if part.strip()] or [""]

    entries = {}
    for entry in map(_parse_entry, parts):
        if entry.device.lower() in entries:
            whose = entry.device or "every device"
            raise ValueError(f"gives {whose} two sizes; name each device once, as in {EXAMPLE}")
        entries[entry.device.lower()] = entry
    return entries


def _parse_entry(part: str) -> DeviceAmount:
    name, equals, size = (piece.strip() for piece in part.rpartition("="))
    if equals and not DEVICE_NAME.fullmatch(name):
        raise ValueError(f"{name[:100]!r} is not a device's name; write sizes as in {EXAMPLE}")
    if size.lower() == "auto" or (equals and size.lower() == "none"):
        return DeviceAmount(name, None)
    try:
        return DeviceAmount(name, parse_amount(size))
    except ValueError as error:
        is_misspelt_pair = not equals and re.match(r"[A-Za-z]+\d", size)
        hint = f", or for each device {EXAMPLE}" if is_misspelt_pair else ""
        raise ValueError(f"{name}: {error}" if name else f"{error}{hint}") from None
