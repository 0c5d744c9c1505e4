"""The cards and Macs that `--assume-gpu` knows by name, and how much of its datasheet each kind achieves.

docs/cards.md has the published speeds that each kind's figures were fitted to.
"""

import difflib
import re
from typing import NamedTuple

from fitserve.fit.planner.throughput import Throughput
from fitserve.fit.sizes import GiB, parse_amount, parse_bandwidth, parse_bytes

MAX_ASSUMED_GPUS = 15  # with the CPU, all the backends that the engine's scheduler takes
ATTENTION_SHARE = 0.14  # of a prefill's FLOPS, which one token's attention achieves
USUAL_FLOP_PER_BYTE = 100  # on a GeForce's datasheet


class Kind(NamedTuple):
    name: str
    bandwidth_share: float
    layer_seconds: float
    flops_share: float

    def throughput(self, bandwidth: float, flops: float) -> Throughput:
        """What a card of this kind achieves, if its datasheet has these figures."""
        return Throughput(
            bandwidth=self.bandwidth_share * bandwidth,
            layer_seconds=self.layer_seconds,
            flops=self.flops_share * flops,
            attention_flops=ATTENTION_SHARE * self.flops_share * flops,
        )


GEFORCE = Kind("GeForce", 0.82, 22e-6, 1.17)
WORKSTATION = Kind("NVIDIA workstation", 0.78, 21e-6, 0.45)
DATA_CENTRE = Kind("Data centre", 0.72, 61e-6, 0.215)
RADEON = Kind("Radeon", 0.72, 36e-6, 0.46)
APPLE = Kind("Apple", 0.93, 87e-6, 0.73)


class Card(NamedTuple):
    name: str
    kind: Kind
    sizes: tuple[int, ...]  # GB as on the box, which are GiB; the first is taken if none is named
    gbps: int
    tflops: float  # dense, at 16 bits
    unified: bool = False  # the sizes are those of the machine's RAM

    @property
    def throughput(self) -> Throughput:
        return self.kind.throughput(self.gbps * 1e9, self.tflops * 1e12)


def _mac(name: str, sizes: tuple[int, ...], gbps: int, tflops: float) -> Card:
    return Card(name, APPLE, sizes, gbps, tflops, unified=True)


# A name has a row for each size that differs in speed. The figures follow `src/lib/data/gpus.json` in
# Marius-brt/VRAM-Calculator, except that the RTX 2080 Ti has its tensor cores' FLOPS. The M1, M1 Pro, M2 and M3 have
# Apple's bandwidths as other projects quote them, and FLOPS from their cores.
CARDS = (
    Card("RTX 2080 Ti", GEFORCE, (11,), 616, 54),
    Card("RTX 3060", GEFORCE, (12,), 360, 25),
    Card("RTX 3060 Ti", GEFORCE, (8,), 448, 32),
    Card("RTX 3070", GEFORCE, (8,), 448, 41),
    Card("RTX 3070 Ti", GEFORCE, (8,), 608, 43),
    Card("RTX 3080", GEFORCE, (10,), 760, 60),
    Card("RTX 3080", GEFORCE, (12,), 912, 61),
    Card("RTX 3080 Ti", GEFORCE, (12,), 912, 68),
    Card("RTX 3090", GEFORCE, (24,), 936, 71),
    Card("RTX 3090 Ti", GEFORCE, (24,), 1008, 80),
    Card("RTX 4060", GEFORCE, (8,), 272, 30),
    Card("RTX 4060 Ti", GEFORCE, (8, 16), 288, 44),
    Card("RTX 4070", GEFORCE, (12,), 504, 58),
    Card("RTX 4070 Super", GEFORCE, (12,), 504, 71),
    Card("RTX 4070 Ti", GEFORCE, (12,), 504, 80),
    Card("RTX 4070 Ti Super", GEFORCE, (16,), 672, 88),
    Card("RTX 4080", GEFORCE, (16,), 717, 97),
    Card("RTX 4080 Super", GEFORCE, (16,), 736, 104),
    Card("RTX 4090", GEFORCE, (24,), 1008, 165),
    Card("RTX 5060", GEFORCE, (8,), 448, 38),
    Card("RTX 5060 Ti", GEFORCE, (8, 16), 448, 47),
    Card("RTX 5070", GEFORCE, (12,), 672, 62),
    Card("RTX 5070 Ti", GEFORCE, (16,), 896, 88),
    Card("RTX 5080", GEFORCE, (16,), 960, 113),
    Card("RTX 5090", GEFORCE, (32,), 1792, 209),
    Card("RTX A4000", WORKSTATION, (16,), 448, 77),
    Card("RTX A5000", WORKSTATION, (24,), 768, 111),
    Card("RTX A6000", WORKSTATION, (48,), 768, 155),
    Card("RTX 4000 Ada", WORKSTATION, (20,), 360, 107),
    Card("RTX 6000 Ada", WORKSTATION, (48,), 960, 364),
    Card("RTX PRO 6000", WORKSTATION, (96,), 1792, 500),
    Card("A10", WORKSTATION, (24,), 600, 125),
    Card("A10G", WORKSTATION, (24,), 600, 70),
    Card("A40", WORKSTATION, (48,), 696, 150),
    Card("L4", WORKSTATION, (24,), 300, 121),
    Card("L40S", WORKSTATION, (48,), 864, 362),
    Card("DGX Spark", WORKSTATION, (128,), 273, 100, unified=True),
    Card("T4", DATA_CENTRE, (16,), 320, 65),
    Card("V100", DATA_CENTRE, (16, 32), 900, 125),
    Card("A30", DATA_CENTRE, (24,), 933, 165),
    Card("A100", DATA_CENTRE, (40,), 1555, 312),
    Card("A100", DATA_CENTRE, (80,), 1935, 312),
    Card("H100", DATA_CENTRE, (80,), 3350, 989),
    Card("H100 PCIe", DATA_CENTRE, (80,), 2000, 756),
    Card("H200", DATA_CENTRE, (141,), 4800, 989),
    Card("MI210", DATA_CENTRE, (64,), 1638, 181),
    Card("MI300X", DATA_CENTRE, (192,), 5300, 1307),
    Card("RX 7600 XT", RADEON, (16,), 288, 45),
    Card("RX 7700 XT", RADEON, (12,), 432, 70),
    Card("RX 7800 XT", RADEON, (16,), 624, 74),
    Card("RX 7900 GRE", RADEON, (16,), 576, 92),
    Card("RX 7900 XT", RADEON, (20,), 800, 103),
    Card("RX 7900 XTX", RADEON, (24,), 960, 123),
    Card("RX 9060 XT", RADEON, (8, 16), 320, 51),
    Card("RX 9070", RADEON, (16,), 640, 72),
    Card("RX 9070 XT", RADEON, (16,), 640, 97),
    Card("Strix Halo", RADEON, (128, 32, 64), 256, 59, unified=True),
    _mac("M1", (8, 16), 68, 2.6),
    _mac("M1 Pro", (16, 32), 200, 5.2),
    _mac("M1 Max", (32, 64), 400, 10.4),
    _mac("M1 Ultra", (64, 128), 800, 20.8),
    _mac("M2", (8, 16, 24), 100, 3.6),
    _mac("M2 Pro", (16, 32), 200, 6.8),
    _mac("M2 Max", (32, 64, 96), 400, 13.6),
    _mac("M2 Ultra", (64, 128, 192), 800, 27.2),
    _mac("M3", (8, 16, 24), 100, 3.5),
    _mac("M3 Pro", (18, 36), 150, 7.4),
    _mac("M3 Max", (36, 96), 300, 12.3),
    _mac("M3 Max", (48, 64, 128), 400, 16.4),
    _mac("M3 Ultra", (96, 256, 512), 819, 32.8),
    _mac("M4", (16, 24, 32), 120, 4.3),
    _mac("M4 Pro", (24, 48, 64), 273, 9.2),
    _mac("M4 Max", (36,), 410, 14.7),
    _mac("M4 Max", (48, 64, 128), 546, 18.4),
    _mac("M5", (16, 24, 32), 153, 15),
)


class AssumedCard(NamedTuple):
    """An imaginary GPU."""

    name: str  # the device's, as GPU0
    size: int
    bandwidth: float | None = None  # bytes a second, on its datasheet
    throughput: Throughput | None = None
    card: Card | None = None  # if it was asked for by name
    ram: int | None = None  # of the whole machine, if it shares that

    @property
    def is_mac(self) -> bool:
        return self.card is not None and self.card.kind is APPLE


# Words that people and drivers put around a card's name.
_FILLER = re.compile(
    r"\((?:r|tm)\)|\b(?:nvidia|geforce|tesla|amd|radeon|instinct|apple|mac ?book(?: pro| air)?|i?mac(?: studio| mini)?"
    r"|with|generation|blackwell|sxm\d?|hbm\de?|gpu|v?ram)\b"
)
_OTHER_NAMES = {"ryzenaimax395": "strixhalo", "8060s": "strixhalo", "gb10": "dgxspark"}
_SERIES = re.compile(r"^(?:rtx|rx)")
_SIZE = re.compile(r"\b(\d{1,3}) ?gi?b?\b")
_COUNT_FIRST = re.compile(r"\s*(?P<count>\d{1,2}) ?[xX\N{MULTIPLICATION SIGN}] ?(?P<card>\S.*)")
_COUNT_LAST = re.compile(r"(?P<card>.+) [xX\N{MULTIPLICATION SIGN}] ?(?P<count>\d{1,2})\s*")
_ONLY_A_SIZE = re.compile(r"[\d.\s]*(?:%|b|[kmgt](?:ib?|b)?)?\s*", re.IGNORECASE)
_LONGEST_NAME = 80


def assumed_cards(text: str) -> tuple[AssumedCard, ...]:
    """Read a list of sizes or names, as in `2x RTX 3090,8GB@272GB/s`. Raises `ValueError`."""
    descriptions: list[str] = []
    for part in text.split(","):
        repeated = _COUNT_FIRST.fullmatch(part) or _COUNT_LAST.fullmatch(part)
        descriptions += [repeated["card"]] * int(repeated["count"]) if repeated else [part]
    if not 0 < len(descriptions) <= MAX_ASSUMED_GPUS:
        raise ValueError(f"name 1 to {MAX_ASSUMED_GPUS} GPUs")
    cards = tuple(_assumed(f"GPU{index}", description) for index, description in enumerate(descriptions))
    whole_machine = next((card.card for card in cards if card.ram), None)
    if whole_machine and len(cards) > 1:
        raise ValueError(f"{whole_machine.name} shares its machine's RAM, so name it alone")
    return cards


def find_card(text: str) -> tuple[Card, int]:
    """The card that a name means, and its size in GB. Raises `ValueError`."""
    words = text[:_LONGEST_NAME].lower().replace("-", " ").replace("_", " ")
    size = _SIZE.search(words)
    key = _key(_SIZE.sub(" ", words))
    key = _OTHER_NAMES.get(key, key)
    rows = [card for card in CARDS if _key(card.name) == key]
    if not rows and key.endswith("pcie"):
        rows = [card for card in CARDS if _key(card.name) == key.removesuffix("pcie")]
    if not rows:
        names = {_key(card.name): card.name for card in CARDS}
        similar = [names[found] for found in difflib.get_close_matches(key, names, cutoff=0.7)]
        hint = f" (similar: {', '.join(similar)})" if similar else ""
        raise ValueError(
            f"{text.strip()!r} is neither a size nor a card that fitserve knows{hint}; "
            "give its memory and bandwidth, as in 24GB@936GB/s"
        )
    if not size:
        return rows[0], rows[0].sizes[0]
    for card in rows:
        if int(size[1]) in card.sizes:
            return card, int(size[1])
    sizes = ", ".join(map(str, sorted(size for card in rows for size in card.sizes)))
    raise ValueError(
        f"{rows[0].name} is known with {sizes} GB; for another, give its memory and bandwidth, as in 24GB@936GB/s"
    )


def _assumed(name: str, description: str) -> AssumedCard:
    what, at, speed = description.partition("@")
    bandwidth = parse_bandwidth(speed) if at else None
    is_model_number = what.strip().isdigit() and len(what.strip()) == 4
    if _ONLY_A_SIZE.fullmatch(what) and not is_model_number:
        throughput = GEFORCE.throughput(bandwidth, USUAL_FLOP_PER_BYTE * bandwidth) if bandwidth else None
        return AssumedCard(name, _size_on_the_box(what), bandwidth, throughput)

    card, gigabytes = find_card(what)
    bandwidth = bandwidth or card.gbps * 1e9
    throughput = card.kind.throughput(bandwidth, card.tflops * 1e12)
    size = gigabytes * GiB
    if not card.unified:
        return AssumedCard(name, size, bandwidth, throughput, card)
    return AssumedCard(name, _gpu_share(card, size), bandwidth, throughput, card, ram=size)


def _size_on_the_box(text: str) -> int:
    """Memory is sold in powers of two, so a card of 12GB has 12 GiB."""
    parse_amount(text)  # so that an error quotes what was typed
    size = parse_bytes(re.sub(r"(?i)([kmgt])b", r"\1iB", text))
    if not size:
        raise ValueError("a GPU's size must be above zero")
    return size


def _gpu_share(card: Card, ram: int) -> int:
    """How much of a unified memory the system lets the GPU have, unless it is told otherwise."""
    if card.kind is WORKSTATION:
        return ram
    return ram * 2 // 3 if card.kind is APPLE and ram <= 32 * GiB else ram * 3 // 4


def _key(name: str) -> str:
    letters = re.sub(r"[^a-z0-9]", "", _FILLER.sub(" ", name.lower()))
    return _SERIES.sub("", letters)
