from itertools import pairwise

import pytest

from fitserve.fit.learned_limits import Backoff, Ceilings, LearnedLimits
from fitserve.fit.memory import Device, Hardware, Host, usage_on
from fitserve.fit.recovery.comeback import (
    HOUR,
    WEEK,
    after_a_kill,
    after_a_try,
    has_grown,
    is_step_up,
    lessons_to_try,
    probe_sizes,
    retrial_is_due,
    wait_is_over,
)
from fitserve.fit.sizes import GiB, MiB
from tests.fit.toy import DENSE, MOE, machine

SIZES = (3, 4, 5, 6, 8, 10, 12)


@pytest.mark.parametrize("toy", [DENSE, MOE])
@pytest.mark.parametrize("context", [None, 131072])
def test_a_roomier_gpu_is_a_step_up_and_a_fuller_one_never_is_whatever_the_host_gained(toy, context):
    for less, more in pairwise(SIZES):
        roomy, tight = toy.plan(machine(more, ram=32), context=context), toy.plan(machine(less), context=context)
        assert has_grown(roomy.budget, tight.budget)
        assert is_step_up(tight, roomy)
        assert not is_step_up(roomy, tight)


def test_the_same_settings_are_no_step_up():
    assert not is_step_up(DENSE.plan(machine(8, ram=32)), DENSE.plan(machine(8)))


def test_memory_that_moved_to_another_gpu_still_counts():
    assert is_step_up(DENSE.plan(machine(6, 4)), DENSE.plan(machine(4, 12)))


def wait_of(backoff, period=30):
    return next(
        seconds for seconds in range(0, WEEK + 30, 30) if wait_is_over(backoff, period, backoff.since + seconds)
    )


def test_each_try_doubles_the_wait_up_to_an_hour_and_a_long_calm_starts_afresh():
    backoff, waits = Backoff(since=1e9), []
    for _ in range(9):
        waits.append(wait_of(backoff))
        backoff = after_a_try(backoff, 30, backoff.since + waits[-1])
    assert waits == [30, 60, 120, 240, 480, 960, 1920, 3600, 3600]
    assert wait_of(after_a_try(backoff, 30, backoff.since + 3 * HOUR)) == 60
    assert wait_is_over(backoff, 30, backoff.since - 1), "a clock that was set back"


def test_a_try_that_kills_the_server_is_made_ever_more_rarely_and_never_under_traffic():
    backoff, waits = Backoff(), []
    for _ in range(4):
        backoff = after_a_kill(backoff, backoff.since + 1)
        waits.append(wait_of(backoff))
    assert waits == [30, 1920, 122_880, WEEK]
    learned = LearnedLimits(ceilings=Ceilings(ubatch=64), retrials=backoff)
    assert [retrial_is_due(learned, 30, 1e9, idle=idle) for idle in (True, False)] == [True, False]


def test_what_a_probe_can_test_needs_no_retrial():
    learned = LearnedLimits().with_withheld({"GPU0": 4 * GiB})
    assert not retrial_is_due(learned, 30, 1e9, idle=True)
    options = lessons_to_try(learned, retrial=False)
    assert [option.corrections.withheld for option in options] == [{}, {"GPU0": 2 * GiB}, {"GPU0": 4 * GiB}]


@pytest.mark.parametrize("withheld_mib", [600, 1000, 4096])
@pytest.mark.parametrize("context", [None, 60_000, 131_072])
def test_a_probe_cannot_pass_while_the_memory_is_withheld_and_never_asks_for_all_that_is_free(withheld_mib, context):
    known, total = LearnedLimits().with_withheld({"GPU0": withheld_mib * MiB}), 12 * GiB

    def plan(learned):
        return DENSE.plan(
            machine((total - 512 * MiB - sum(learned.corrections.withheld.values())) / GiB), context=context
        )

    held = usage_on(plan(known).memory, "GPU0").total
    hardware = Hardware((Device(name="GPU0", total=total, free=total - held, held=held),), Host(total=0, free=0))
    for tried in lessons_to_try(known, retrial=False)[:-1]:
        for size in probe_sizes(plan(tried), hardware, known, tried).values():
            assert total - held - withheld_mib * MiB < size < total - held
