"""Written figures for machines whose GPU and host share one pool."""

from dataclasses import replace as changed

import pytest
from msgspec.structs import replace

from fitserve.fit.budget import Corrections, Limits, budget_for, with_host_share
from fitserve.fit.memory import HOST, Device, Hardware, Host, footprints, usage_on
from fitserve.fit.sharing import Machine, Neighbour
from fitserve.fit.sizes import GiB, MiB
from fitserve.planning.surveyor import held_on_host
from tests.fit.toy import DENSE

MACHINES = {
    "Mac": Device(name="MTL0", total=11 * GiB, free=11 * GiB, unified=True, maps_weights=True),
    "DGX Spark": Device(name="CUDA0", total=16 * GiB, free=10 * GiB, unified=True, avoids_mmap=True),
    "Strix Halo": Device(
        name="Vulkan0", total=12 * GiB, free=12 * GiB, unified=True, reserved=2 * GiB, avoids_mmap=True
    ),
}
HOST_MEMORY = Host(total=16 * GiB, free=10 * GiB)


def budget(device, host=HOST_MEMORY, others=None):
    return budget_for(Hardware((device,), host), Limits(), Corrections(), others or {}, {})


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("shows_as_resident", [False, True])
def test_a_loaded_model_is_not_charged_for_its_own_memory_again(machine, shows_as_resident):
    device = MACHINES[machine]
    plan = DENSE.plan(budget(device))
    held, on_host = usage_on(plan.memory, device.name).total, usage_on(plan.memory, HOST).anonymous
    lost = held - device.reserved + on_host
    loaded = replace(device, free=device.free - held, held=held)
    ours = held_on_host(lost if shows_as_resident else on_host, on_host, [loaded])
    assert plan.settings.gpu_layers == 33
    assert budget(loaded, replace(HOST_MEMORY, free=HOST_MEMORY.free - lost, held=ours)) == plan.budget


@pytest.mark.parametrize("machine", MACHINES)
def test_evicting_a_neighbour_gives_the_host_its_memory_back(machine):
    device = MACHINES[machine]
    held = with_host_share({device.name: 8 * GiB}, [device])
    beside = Hardware((replace(device, free=device.free - 8 * GiB),), replace(HOST_MEMORY, free=10 * GiB - held[HOST]))
    shared = Machine(beside, Limits(), Corrections(), (Neighbour(model="other", held=held),))
    assert shared.budget(without=["other"]) == budget(device)
    assert shared.budget().devices[0].reserved == 0


@pytest.mark.parametrize("machine", MACHINES)
def test_a_plan_takes_no_more_than_the_one_pool_has(machine):
    room = budget(MACHINES[machine], replace(HOST_MEMORY, free=7 * GiB))
    plan = DENSE.plan(room, context=131072)
    taken = with_host_share(footprints(plan.memory), room.devices)[HOST] + plan.settings.prompt_cache
    assert room.host - 256 * MiB < taken <= room.host


@pytest.mark.parametrize(("machine", "mode"), [("Mac", "mmap"), ("DGX Spark", "none"), ("Strix Halo", "none")])
def test_an_integrated_gpu_reads_weights_without_mmap_unless_that_is_named(machine, mode):
    room = budget(MACHINES[machine])
    assert [DENSE.plan(room, **requested).settings.load_mode for requested in ({}, {"load_mode": "mmap"})] == [
        mode,
        "mmap",
    ]


def test_a_table_that_metal_and_the_host_both_map_counts_once():
    room = budget(MACHINES["Mac"], replace(HOST_MEMORY, free=7 * GiB))
    shares_it = changed(DENSE, shape=replace(DENSE.shape, shared_table_bytes=200 * MiB))
    apart, shared = (sum(footprints(toy.plan(room).memory).values()) for toy in (DENSE, shares_it))
    assert shared - apart == pytest.approx(200 * MiB, abs=20 * MiB)
