import pytest

from fitserve.fit.causes import Cause, Failure
from fitserve.fit.recovery.retry import GiveUp, Retry, Setback, after_crash, after_setbacks

KILLED = Setback(Failure(Cause.UNKNOWN, words="killed"), outside=True)
SHORT = Setback(Failure(Cause.KV_CACHE))
SEGFAULT = Setback(Failure(Cause.UNKNOWN, words="segfault"))


def test_a_lack_of_memory_is_learnt_from_at_once_and_a_kill_is_waited_out():
    assert after_setbacks([SHORT], by_choice=False) == Retry(0, SHORT.failure)
    assert after_setbacks([SHORT, KILLED], by_choice=False) == Retry(0.2, None)


def test_only_three_kills_in_a_row_while_loading_mean_memory():
    def taught(*history):
        return after_setbacks(history, by_choice=False).learn_from

    assert taught(KILLED, KILLED, KILLED).cause is Cause.OOM_KILLED
    assert taught(KILLED, SHORT, KILLED, KILLED) is None
    assert taught(KILLED._replace(loading=False), KILLED, KILLED) is None


@pytest.mark.parametrize(
    ("setback", "by_choice", "attempts"),
    [
        (SHORT, False, 16),
        (SHORT, True, 4),
        (SEGFAULT._replace(loading=False), False, 4),
        (Setback(Failure(Cause.NOT_MEMORY)), False, 1),
    ],
)
def test_every_load_ends(setback, by_choice, attempts):
    steps = [after_setbacks([setback] * count, by_choice=by_choice) for count in range(1, attempts + 1)]
    assert list(map(type, steps)) == [Retry] * (attempts - 1) + [GiveUp]


@pytest.mark.parametrize(
    ("crash", "held_requests", "teaches"),
    [(SEGFAULT, True, False), (SEGFAULT, False, True), (SHORT, True, True), (KILLED, False, False)],
)
def test_a_crash_teaches_only_if_nobody_else_can_have_caused_it(crash, held_requests, teaches):
    assert bool(after_crash(crash, in_a_row=1, held_requests=held_requests).learn_from) == teaches
