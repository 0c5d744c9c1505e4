"""NVML is reached through the real pynvml, which is handed a stand-in for the driver's library."""

import ctypes
import shlex
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pynvml
import pytest
from pynvml import (
    NVML_ERROR_DRIVER_NOT_LOADED,
    NVML_ERROR_GPU_IS_LOST,
    NVML_ERROR_NO_PERMISSION,
    NVML_ERROR_NOT_SUPPORTED,
)

from fitserve.fit.memory import Device
from fitserve.fit.sizes import GiB
from fitserve.hardware import devices, unused_gpus
from fitserve.hardware.devices import NvidiaGpu, cross_check, nvml_free, read_gpus
from fitserve.hardware.unused_gpus import unused_gpu_advice


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("nvml") / "stand_in.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", path, Path(__file__).with_name("nvml_stand_in.c")], check=True)
    return ctypes.CDLL(str(path))


@pytest.fixture
def driver(library, tmp_path, monkeypatch):
    monkeypatch.setenv("NVML_STAND_IN", str(tmp_path / "gpus"))
    monkeypatch.setattr(pynvml, "nvmlLib", library)
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    monkeypatch.setattr(devices, "PCI_DEVICES", tmp_path)
    devices._nvml.cache_clear()
    devices._rated_bandwidth.cache_clear()

    def answer(*gpus, init=0):
        (tmp_path / "gpus").write_text("\n".join([str(init), *gpus]), encoding="latin-1")

    yield answer
    devices._nvml.cache_clear()
    devices._rated_bandwidth.cache_clear()


def gpu(bus="0A", free=10, *, name="Card A", handle=0, pci=0, memory=0):
    return f"{handle} {pci} {memory} 00000000:{bus}:00.0 {16 * GiB} {free * GiB} {name}"


def device(bus="0a", free=12, **more):
    return Device(**{"name": "GPU", "total": 16 * GiB, "free": free * GiB, "pci_id": f"0000:{bus}:00.0"} | more)


def test_gpus_come_with_pci_ids_as_the_engine_writes_them(driver):
    driver(gpu(), gpu("C1", 3, name="Card B"))
    assert read_gpus() == [
        NvidiaGpu("Card A", "0000:0a:00.0", 16 * GiB, 10 * GiB),
        NvidiaGpu("Card B", "0000:c1:00.0", 16 * GiB, 3 * GiB),
    ]


def test_a_cards_rated_bandwidth_follows_from_its_memory_clock_and_bus(driver):
    driver(gpu())
    rated, unknown = cross_check([device(), device("0b")])
    assert (rated.bandwidth, unknown.bandwidth) == (pytest.approx(936e9, rel=1e-3), None)


def test_a_card_that_nvml_does_not_see_is_rated_by_its_name(driver):
    driver()
    names = "AMD Radeon RX 7900 XTX (RADV NAVI31)", "Radeon RX 7600 XT", "NVIDIA GeForce RTX 4070 Laptop GPU"
    rated = cross_check([device(description=name) for name in names])
    assert [card.bandwidth for card in rated] == [960e9, 288e9, None]


@pytest.mark.parametrize("refusal", [NVML_ERROR_NOT_SUPPORTED, NVML_ERROR_NO_PERMISSION])
def test_a_refusal_leaves_the_engines_figure(driver, refusal):
    driver(gpu(memory=refusal), gpu("0B", pci=refusal))
    assert [(card.pci_id, card.free) for card in read_gpus()] == [("0000:0a:00.0", None), (None, 10 * GiB)]
    ours = (device(), device("0b"), device(pci_id=None))
    assert cross_check(ours) == ours


def test_one_bad_gpu_does_not_hide_the_others(driver):
    driver(gpu(handle=NVML_ERROR_GPU_IS_LOST), gpu("0B", name="\xf8\x95"))
    assert read_gpus() == [NvidiaGpu("NVIDIA GPU", "0000:0b:00.0", 16 * GiB, 10 * GiB)]


def test_no_driver_means_no_gpus(driver):
    driver(gpu(), init=NVML_ERROR_DRIVER_NOT_LOADED)
    assert read_gpus() == []


def test_no_package_means_no_gpus(driver, monkeypatch):
    driver(gpu())
    monkeypatch.setitem(sys.modules, "pynvml", None)
    assert read_gpus() == []


def test_the_lower_figure_wins_joined_by_pci_id_and_not_by_order(driver):
    driver(gpu("0A", 10), gpu("0B", 15))
    checked = cross_check([device("0b"), device("0a"), device("0a", endpoint="node:50052")])
    assert [card.free // GiB for card in checked] == [12, 10, 12]


def test_refresh_follows_memory_both_ways(driver):
    for free in (2, 15):
        driver(gpu(free=free))
        assert nvml_free([device(), device(endpoint="node:1")]) == [free * GiB, None]


def test_firmwares_share_is_found_for_unified_devices_only(driver, tmp_path):
    driver()
    (tmp_path / "0000:0a:00.0").mkdir()
    (tmp_path / "0000:0a:00.0/mem_info_vram_total").write_text(f"{4 * GiB}\n")
    ours = [device(unified=True), device(), device("0b", unified=True), device(unified=True, endpoint="node:1")]
    assert [card.reserved for card in cross_check(ours)] == [4 * GiB, 0, 0, 0]


@pytest.mark.parametrize("has_pip", [True, False])
def test_an_unused_gpu_gets_the_command_that_rebuilds_the_engine(driver, monkeypatch, has_pip):
    driver(gpu())
    monkeypatch.setattr(unused_gpus.util, "find_spec", lambda _: has_pip)
    sentence, _, command = unused_gpu_advice(["CPU", "RPC"], {}, [device(endpoint="node:1")])[0].partition(": ")
    words = shlex.split(command)
    assert "Card A" in sentence
    assert words[0] == "CMAKE_ARGS=-DGGML_CUDA=ON -DGGML_RPC=ON"
    assert words[1] == (sys.executable if has_pip else "uv")
    assert {sys.executable, "--no-cache-dir" if has_pip else "--no-cache"} <= set(words)
    assert words[-1] == f"llama-cpp-python=={metadata.version('llama-cpp-python')}"


def test_no_advice_where_the_gpu_is_usable_or_absent(driver):
    driver(gpu())
    for backend, seen in [
        ("CUDA", device()),
        ("Vulkan", device()),
        ("Vulkan", device(pci_id=None, description="Card A")),
    ]:
        assert unused_gpu_advice(["CPU", backend], {}, [seen]) == []
    driver()
    assert unused_gpu_advice(["CPU"], {}, []) == []


@pytest.mark.parametrize(
    ("vendor", "kind", "backends", "says"),
    [
        ("0x10de", "0x030200", ["CPU"], "-DGGML_CUDA=ON"),
        ("0x1002", "0x030000", ["CPU"], "-DGGML_VULKAN=ON"),
        ("0x1002", "0x030000", ["CPU", "Vulkan"], "Vulkan sees no device"),
        ("0x1002", "0x040300", ["CPU"], None),  # its sound card
        ("0x1a03", "0x030000", ["CPU"], None),  # a server's console
    ],
)
def test_a_gpu_is_found_without_its_driver(driver, tmp_path, vendor, kind, backends, says):
    driver(init=NVML_ERROR_DRIVER_NOT_LOADED)
    (tmp_path / "0000:0a:00.0").mkdir()
    for name, value in {"vendor": vendor, "class": kind}.items():
        (tmp_path / "0000:0a:00.0" / name).write_text(f"{value}\n")
    assert [says in advice for advice in unused_gpu_advice(backends, {}, [])] == [True] * bool(says)


@pytest.mark.parametrize(
    ("reason", "fix"),
    [
        ("CUDA driver version is insufficient for CUDA runtime version", "Install a driver"),
        ("system has unsupported display driver / cuda driver combination", "restart the machine"),
        ("unknown error", "nvidia_uvm"),
        ("no CUDA-capable device is detected", "nvidia-smi"),
    ],
)
def test_a_backend_that_cannot_start_gets_the_fix_for_its_reason(monkeypatch, reason, fix):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    (advice,) = unused_gpu_advice(["CPU", "CUDA"], {"CUDA": reason}, [])
    assert reason in advice and fix in advice
