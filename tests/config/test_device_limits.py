"""Limits that differ by device, from how they are written to the budgets that they leave."""

import pytest

from fitserve.config.parsers import ConfigError
from fitserve.fit.budget import Corrections, Limits, budget_for
from fitserve.fit.device_amounts import device_amounts_text, parse_device_amounts
from fitserve.fit.memory import HOST, Device, Hardware, Host
from fitserve.fit.sizes import GiB

CARDS = tuple(Device(name=f"CUDA{index}", total=16 * GiB, free=16 * GiB) for index in range(3))
MACHINE = Hardware(CARDS, Host(total=32 * GiB, free=32 * GiB))


def gib_for_each(limits):
    budget = budget_for(MACHINE, limits, Corrections(), {}, {})
    return [budget.of(name) / GiB for name in ("CUDA0", "CUDA1", "CUDA2", HOST)]


@pytest.mark.parametrize(
    "given",
    [
        {"command": "--max-vram CUDA0=0,CUDA1=8GiB"},
        {"command": "--max-vram ' cuda1 = 50%, cuda0=0GB,'"},
        {"command": "--max-vram CUDA0=1GiB --max-vram CUDA1=8G --max-vram CUDA0=0"},
        {"command": "--max-vram 8GiB,CUDA0=0,CUDA2=none"},
        {"MAX_VRAM": "CUDA0=0,CUDA1=8GiB"},
        {"file": 'max_vram = "CUDA0=0,CUDA1=8GiB"'},
        {"file": 'max_vram = ["CUDA0=0", "CUDA1=8GiB"]'},
        {"file": 'max_vram = { CUDA0 = 0, CUDA1 = "8GiB" }'},
        {"file": '[max_vram]\nCUDA0 = 0\nCUDA1 = "8GiB"'},
    ],
)
def test_each_spelling_leaves_the_same_budgets_and_is_shown_as_it_reads_back(configure, given):
    limits = configure(**given).limits
    assert gib_for_each(limits) == [0, 8, 15.5, 31.5]
    assert parse_device_amounts(device_amounts_text(limits.max_vram)) == limits.max_vram


def test_a_margin_can_name_a_card_or_the_host(configure):
    assert gib_for_each(configure("--margin CUDA0=2GiB,CPU=25%").limits) == [14, 15.5, 15.5, 24]


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ("8GiB,12GiB", "every device two sizes"),
        ("CUDA0=1GiB,cuda0=2GiB", "cuda0 two sizes"),
        ("CUDA0=0,5GiB", "comma inside a number"),
        ("1,024MiB", "comma inside a number"),
        ("CUDA0=8", "CUDA0: '8' would be bytes"),
        ("CUDA0=", "CUDA0: '' is not a size"),
        ("CUDA0:8GiB", "for each device CUDA0=0,CUDA1=8GiB"),
        ("=8GiB", "not a device's name"),
        ("CUDA0=0 CUDA1=8GiB", "not a device's name"),
    ],
)
def test_a_mistake_is_named(configure, value, words):
    with pytest.raises(ConfigError, match=f"--max-vram: .*{words}"):
        configure(f"--max-vram '{value}'")


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ("CUAD0=0", "max_vram names CUAD0, but there is no such device; the GPUs are CUDA0, CUDA1"),
        ("CPU=8GiB", "max_vram names CPU, which is the host; limit that with max_ram"),
        ("cuda1=0,far:1/0=8GiB", ""),
    ],
)
def test_a_name_that_no_device_has_is_found(value, words):
    assert Limits(max_vram=parse_device_amounts(value)).misnamed(["CUDA0", "CUDA1"], nodes=["far:1"]) == words
