from itertools import pairwise

import pytest

from fitserve.fit.comeback import has_grown, is_step_up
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
