from hypothesis import given, settings
from hypothesis import strategies as st

from fitserve.fit.budget import Corrections, Limits
from fitserve.fit.memory import Device, Hardware, Host
from fitserve.fit.settings import RequestedSettings
from fitserve.fit.sharing import Machine, Neighbour, choose_victims, eviction_order, sacrifices
from fitserve.fit.sizes import GiB
from tests.fit.toy import DENSE

REQUESTED = RequestedSettings(context=32768)


def machine_with(held, free, withheld=0):
    neighbours = tuple(
        Neighbour(model=str(i), held={"GPU0": size * GiB}, evictable=True) for i, size in enumerate(held)
    )
    card = Device(name="GPU0", total=(sum(held) + free) * GiB, free=free * GiB)
    hardware = Hardware((card,), Host(total=64 * GiB, free=60 * GiB))
    return Machine(hardware, Limits(), Corrections(withheld={"GPU0": withheld * GiB}), neighbours)


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(st.lists(st.integers(0, 8), max_size=4), st.integers(0, 10))
def test_the_victims_are_enough_and_each_is_needed(held, free):
    def plan(budget):
        return DENSE.plan(budget, context=REQUESTED.context)

    def losses(gone):
        return sacrifices(plan(machine.budget(gone)), REQUESTED)

    machine = machine_with(held, free)
    order = eviction_order(machine.neighbours)
    victims = choose_victims(machine, order, REQUESTED, plan)
    assert losses(victims) <= losses(order)
    assert not any(losses(set(victims) - {victim}) <= losses(order) for victim in victims)


def test_the_idle_and_least_recently_used_come_first():
    neighbours = [
        Neighbour(model="busy", evictable=True, last_used=1),
        Neighbour(model="recent", evictable=True, idle=True, last_used=9),
        Neighbour(model="old", evictable=True, idle=True, last_used=2),
        Neighbour(model="must stay", idle=True),
    ]
    assert eviction_order(neighbours) == ["old", "recent", "busy"]
    assert eviction_order(neighbours, idle_since=5) == ["old"]


def test_memory_that_a_neighbour_was_given_is_not_withheld():
    assert machine_with([10], free=2, withheld=11).credible_withheld() == {"GPU0": 2 * GiB}
    assert machine_with([], free=2, withheld=11).credible_withheld() == {"GPU0": 11 * GiB}
