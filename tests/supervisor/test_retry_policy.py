"""The load loop's policy: what is retried, when it stops, how long it waits, and what a failure teaches."""

import pytest

from fitserve.fit.causes import Cause, Failure
from fitserve.fit.recovery import retry
from fitserve.fit.recovery.retry import Setback, crash_blames_settings, failure_to_learn_from, pause_after_crash
from fitserve.protocol.errors import CannotServeError
from fitserve.supervisor.model.load import AttemptFailedError, retry_policy
from fitserve.supervisor.record.log import ModelLog
from tests.supervisor.stage import on_a_loop

KILLED = Setback(Failure(Cause.UNKNOWN, words="killed"), outside=True)
SHORT = Setback(Failure(Cause.KV_CACHE))
SEGFAULT = Setback(Failure(Cause.UNKNOWN, words="segfault"))


@pytest.fixture(autouse=True)
def the_real_pauses(monkeypatch):
    monkeypatch.setattr(retry, "LONGEST_PAUSE", 5)


async def fail_with(setbacks, most_attempts=16):
    """Returns the pauses between the attempts, and the error that ended them, if any."""
    pauses = []

    async def sleep(seconds):
        pauses.append(seconds)

    try:
        async for attempt in retry_policy(most_attempts, ModelLog("a")).copy(sleep=sleep):
            with attempt:
                if len(pauses) < len(setbacks):
                    raise AttemptFailedError(setbacks[: len(pauses) + 1])
    except CannotServeError as error:
        return pauses, error
    return pauses, None


@on_a_loop
async def test_a_lack_of_memory_is_tried_again_at_once_and_anything_else_after_a_growing_pause():
    assert await fail_with([SHORT, KILLED, SEGFAULT, SHORT]) == ([0, 0.2, 0.4, 0], None)
    assert (await fail_with([SEGFAULT] * 9))[0][-2:] == [5, 5]


@pytest.mark.parametrize(
    ("setback", "most_attempts", "attempts", "says"),
    [
        (SHORT, retry.MOST_ATTEMPTS, 16, "gave up after 16 attempts"),
        (SHORT, retry.MOST_OPTIONAL_ATTEMPTS, 4, "gave up after 4 attempts"),
        (SEGFAULT._replace(loading=False), 16, 4, "segfault"),
        (Setback(Failure(Cause.NOT_MEMORY, words="bad file")), 16, 1, "cannot be loaded: bad file"),
    ],
)
@on_a_loop
async def test_every_load_ends(setback, most_attempts, attempts, says):
    pauses, error = await fail_with([setback] * 99, most_attempts)
    assert len(pauses) + 1 == attempts and says in str(error)


def test_only_three_kills_in_a_row_while_loading_mean_memory():
    assert failure_to_learn_from([SHORT]) == SHORT.failure
    assert failure_to_learn_from([KILLED, KILLED, KILLED]).cause is Cause.OOM_KILLED
    assert failure_to_learn_from([KILLED, SHORT, KILLED, KILLED]) is None
    assert failure_to_learn_from([KILLED._replace(loading=False), KILLED, KILLED]) is None


@pytest.mark.parametrize(
    ("crash", "held_requests", "teaches"),
    [(SEGFAULT, True, False), (SEGFAULT, False, True), (SHORT, True, True), (KILLED, False, False)],
)
def test_a_crash_teaches_only_if_nobody_else_can_have_caused_it(crash, held_requests, teaches):
    assert crash_blames_settings(crash.failure, outside=crash.outside, held_requests=held_requests) == teaches


def test_only_repeated_crashes_are_waited_out():
    assert [pause_after_crash(count) for count in (1, 2, 3, 8)] == pytest.approx([0, 0.1, 0.3, 5])
